"""Channels and the trained model: how they are fitted, and how they turn pixels into a vector and then scores.

Array shapes use N for the number of images, C for classes, T for patches, K for vocabulary components and D for a
vector's dimension. A raw vector is a channel's vector before normalization.
"""
