"""Models that are fitted to a sample of descriptors: the PCA, and the mixture or codebook that an encoder uses.

Array shapes use T for the number of descriptors (rows), D for their dimension, K for the number of components (visual
words), and L for the dimension of the feature map in which a vocabulary's scores are linear.
"""
