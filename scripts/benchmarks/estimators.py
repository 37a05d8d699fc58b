"""Benchmarks complete pipelines through the Python API."""

from functools import partial

import numpy as np
from harness import measure_time, read_image
from skimage import feature
from sklearn import decomposition
from sklearn.pipeline import make_pipeline

import voc_fv
from benchmarks.inputs import DEVICE_KWARGS, BenchmarkContext


def run_estimator_benchmarks(context: BenchmarkContext):
    """Compare `FisherEncoder` with scikit-image, and the per-image time of two image pipelines with P."""
    table = context.table
    paths = context.test_paths[:60]
    typical_sets = [voc_fv.dense_hog(read_image(path), step=8, device="cpu").vectors for path in paths]
    small_sets = [rows[::20] for rows in typical_sets[:4]]
    for descriptor_sets, component_count in ((small_sets, 16), (typical_sets, 128)):
        encoder = voc_fv.FisherEncoder(component_count, n_samples=30_000, random_state=0, **DEVICE_KWARGS)
        seconds = measure_time(partial(encoder.fit_transform, descriptor_sets))
        peer_seconds = measure_time(partial(_fit_transform_with_skimage, descriptor_sets, component_count))
        shape_label = f"{len(descriptor_sets)} x {len(descriptor_sets[0]):,}"
        label = f"FisherEncoder.fit_transform, {shape_label}, {component_count} Gaussians"
        table.check_speedup(label, seconds, "scikit-image", peer_seconds)
    pipeline = make_pipeline(voc_fv.DenseHog(), voc_fv.FisherEncoder(512, pca_dim=96, max_iter=5, **DEVICE_KWARGS))
    for label, transformer in (
        ("DenseHog + FisherEncoder at Exp 1's size, per image", pipeline),
        ("ImageEncoder('fast'), per image", voc_fv.ImageEncoder("fast", **DEVICE_KWARGS)),
    ):
        seconds = measure_time(partial(transformer.fit(context.train_paths).transform, paths))
        table.check_overhead(label, seconds / len(paths), "P", context.reference_seconds)


def _fit_transform_with_skimage(descriptor_sets, component_count):
    """Fit PCA and `component_count` Gaussians to a sample of `descriptor_sets`; return each set's Fisher vector."""
    sample = np.random.default_rng(0).permutation(np.concatenate(descriptor_sets))[:30_000]
    pca = decomposition.PCA(64).fit(sample)
    gmm_kwargs = {"covariance_type": "diag", "max_iter": 30, "reg_covar": 1e-5, "random_state": 0}
    gmm = feature.learn_gmm(pca.transform(sample), n_modes=component_count, gm_args=gmm_kwargs)
    return [feature.fisher_vector(pca.transform(rows), gmm, improved=True) for rows in descriptor_sets]
