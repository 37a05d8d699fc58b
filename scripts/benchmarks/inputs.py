"""Inputs shared by the benchmark sections: the time unit P, photographs, and models fitted to them.

P is the time of the float32 matrix product that scores one image: 73,505 x 193 times 193 x 512.
"""

import os
from functools import cached_property
from pathlib import Path

import numpy as np
from harness import ResultTable, draw_descriptor_sample, format_duration, list_image_paths, measure_time, read_image
from threadpoolctl import threadpool_info

import voc_fv
from voc_fv.backend import Device, create_cpu_device
from voc_fv.descriptors import Hog, Sift
from voc_fv.vocabularies import em
from voc_fv.vocabularies.kmeans import Codebook, KmeansTrainer
from voc_fv.vocabularies.pca import fit_pca
from voc_fv.vocabularies.sample import DescriptorSample

THREAD_COUNT = 2
DEVICE_KWARGS = {"device": "cpu", "workers": THREAD_COUNT}
KMEANS_TOLERANCE = 1e-5  # k-means stops when no assignment changes, as in faiss
REFERENCE_MATMUL_SHAPE = (73_505, 193, 512)


class BenchmarkContext:
    """The result table and the cached inputs, from the data set `dataset_root`. Files go in `scratch_directory`."""

    def __init__(self, dataset_root: Path, scratch_directory: Path):
        self.dataset_root = dataset_root
        self.scratch_directory = scratch_directory
        self.table = ResultTable()
        self.device: Device = create_cpu_device(THREAD_COUNT)
        # Vocabularies are fitted to the first half of the images, and everything is timed on the second.
        paths = list_image_paths(dataset_root)
        self.train_paths = paths[: len(paths) // 2]
        self.test_paths = paths[len(paths) // 2 :]
        left = np.ones(REFERENCE_MATMUL_SHAPE[:2], np.float32)
        right = np.ones(REFERENCE_MATMUL_SHAPE[1:], np.float32)
        output = left @ right
        self.reference_seconds = measure_time(lambda: np.matmul(left, right, out=output))  # P
        architecture = get_blas_architecture("numpy")
        self.table.add_row("P", f"{format_duration(self.reference_seconds)} (BLAS kernels: {architecture})")

    def estimate_matmul_seconds(self, *dimensions):
        """Return the time of a float32 product with prod(`dimensions`) multiply-adds, at the throughput of P."""
        return self.reference_seconds * np.prod(dimensions, dtype=float) / np.prod(REFERENCE_MATMUL_SHAPE)

    @cached_property
    def images(self):
        """Five decoded test images of 500 x 375 pixels, in either orientation."""
        return [image for image in map(read_image, self.test_paths) if sorted(image.shape[:2]) == [375, 500]][:5]

    @cached_property
    def hog_sample(self):
        """(200,000, 144) HOG descriptors from the training images."""
        return draw_descriptor_sample(Hog(), self.train_paths, 200_000)

    @cached_property
    def project_hog(self):
        """A function that projects HOG descriptors to 96 dimensions with PCA."""
        return fit_pca([self.hog_sample], 96, self.device).create_projector(self.device)

    @cached_property
    def projected_hog_sample(self):
        """(200,000, 96) `hog_sample` after PCA."""
        return self.project_hog(self.hog_sample)

    @cached_property
    def sift_sample(self):
        """(250,000, 128) SIFT descriptors from the training images."""
        return draw_descriptor_sample(Sift(), self.train_paths, 250_000)

    def fit_hog_gmm(self, component_count, row_count=None, max_iter=10):
        """Fit `component_count` Gaussians to the first `row_count` rows of `projected_hog_sample` (None for all)."""
        mixture = voc_fv.GaussianMixture(
            component_count, max_iter=max_iter, variance_floor=0.01, random_state=0, **DEVICE_KWARGS
        )
        return mixture.fit(self.projected_hog_sample[:row_count])

    def fit_kmeans_codebook(self, rows, word_count, max_iter) -> Codebook:
        """Fit `word_count` visual words to `rows` with at most `max_iter` k-means iterations."""
        trainer = KmeansTrainer(DescriptorSample(self.device.split_into_blocks(rows, word_count), self.device))
        initial_codebook = trainer.initialize_model(word_count, np.random.default_rng(0))
        return em.fit_model(trainer, initial_codebook, max_iter, KMEANS_TOLERANCE).model

    @cached_property
    def faiss(self):
        """The `faiss` module, configured with NumPy's BLAS architecture and `THREAD_COUNT` threads."""
        # faiss bundles an old OpenBLAS, which detects a new processor as a very old one unless this variable is set.
        os.environ.setdefault("OPENBLAS_CORETYPE", get_blas_architecture("numpy"))
        import faiss

        faiss.omp_set_num_threads(THREAD_COUNT)
        self.table.add_row("faiss's BLAS kernels", get_blas_architecture("faiss"))
        return faiss


def get_blas_architecture(package_name: str) -> str:
    """Return the CPU architecture that the BLAS bundled with `package_name` has selected, or "" if it is unknown."""
    for pool in threadpool_info():
        if package_name in pool["filepath"] and pool.get("architecture"):
            return pool["architecture"]
    return ""


def repeat_ten_times(rows: np.ndarray) -> np.ndarray:
    """Return ten copies of `rows` (N, D), stacked as (10N, D)."""
    return np.tile(rows, (10, 1))
