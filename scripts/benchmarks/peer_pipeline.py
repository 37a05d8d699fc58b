"""An equivalent of `vocfv run` in scikit-image and scikit-learn, for comparison. It prints the test accuracy.

Arguments: LABELS_CSV SAMPLE_SIZE COMPONENT_COUNT MAX_ITER
"""

import csv
import sys
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from skimage import feature, io
from sklearn.decomposition import PCA
from sklearn.svm import LinearSVC


def extract_hog(path):
    """Return the (T, 144) HOG descriptors of the image at `path`."""
    gray_image = io.imread(path, as_gray=True).astype(np.float32)
    return feature.hog(gray_image, pixels_per_cell=(8, 8), cells_per_block=(4, 4)).reshape(-1, 144)


def main(labels_path: Path, sample_size: int, component_count: int, max_iter: int):
    records = list(csv.DictReader(labels_path.read_text(encoding="utf-8").splitlines()))
    labels = np.array([record["label"] for record in records])
    is_train = np.array([record["split"] == "train" for record in records])
    with get_context("fork").Pool(2) as pool:  # the later steps use two BLAS threads
        descriptor_sets = pool.map(extract_hog, [record["path"] for record in records])
    train_sets = [descriptor_sets[index] for index in np.flatnonzero(is_train)]
    sample = np.random.default_rng(0).permutation(np.concatenate(train_sets))[:sample_size]
    pca = PCA(96).fit(sample)
    gmm_kwargs = {"covariance_type": "diag", "max_iter": max_iter, "tol": 0, "reg_covar": 1e-5, "random_state": 0}
    gmm = feature.learn_gmm(pca.transform(sample), n_modes=component_count, gm_args=gmm_kwargs)
    vectors = np.array(
        [feature.fisher_vector(pca.transform(rows), gmm, improved=True, alpha=0.125) for rows in descriptor_sets]
    )
    print(LinearSVC().fit(vectors[is_train], labels[is_train]).score(vectors[~is_train], labels[~is_train]))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
