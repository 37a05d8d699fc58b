"""Independent reference implementations, for the tests and the benchmarks."""

import numpy as np
from skimage import feature


def compute_relative_error(actual, expected):
    """Return |`actual` − `expected`| / |`expected`|, in the L2 norm over all entries."""
    return float(np.linalg.norm(np.subtract(actual, expected, dtype=np.float64)) / np.linalg.norm(expected))


def compute_skimage_fisher_vector(descriptors, gmm):
    """Return scikit-image's float64 Fisher vector of the (T, D) `descriptors` under `gmm`, in vocfv's layout.

    scikit-image puts K weight terms first, which are dropped, and its sigma terms have the opposite sign.
    """
    vector = feature.fisher_vector(descriptors.astype(np.float64), gmm)
    mean_terms, sigma_terms = np.split(vector[gmm.n_components :], 2)
    return np.concatenate([mean_terms, -sigma_terms])
