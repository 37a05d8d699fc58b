"""Runs in a work directory: the dependency graph of its files, their cache keys, and the commands that use them."""
