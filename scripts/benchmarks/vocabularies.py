"""Benchmarks PCA, the Gaussian and Dirichlet mixtures and k-means on 500 rows, a typical sample, and ten times that."""

from functools import partial

import numpy as np
from harness import draw_descriptor_sample, measure_time, measure_time_and_result
from helpers import vlfeat
from scipy.special import softmax
from sklearn import decomposition, mixture

import voc_fv
from benchmarks.inputs import DEVICE_KWARGS, BenchmarkContext, repeat_ten_times
from voc_fv.descriptors import Hog
from voc_fv.vocabularies.dirichlet import DmmTrainer
from voc_fv.vocabularies.pca import fit_pca
from voc_fv.vocabularies.sample import DescriptorSample


def run_pca_benchmarks(context: BenchmarkContext):
    """Compare the time to fit PCA with that of scikit-learn."""
    for rows in (context.hog_sample[:500], context.hog_sample, repeat_ten_times(context.hog_sample)):
        seconds = measure_time(partial(fit_pca, context.device.split_into_blocks(rows, 144), 96, context.device))
        peer_seconds = measure_time(partial(decomposition.PCA(96, svd_solver="covariance_eigh").fit, rows))
        context.table.check_speedup(f"PCA, {len(rows):,} x 144", seconds, "scikit-learn", peer_seconds)


def _measure_iteration_time(fit, extra_iteration_count):
    """Return the seconds per iteration of `fit(max_iter)`, excluding its setup time.

    It compares a fit of one iteration with a fit that has `extra_iteration_count` more.
    """
    long_fit_seconds = measure_time(partial(fit, 1 + extra_iteration_count))
    short_fit_seconds = measure_time(partial(fit, 1))
    return (long_fit_seconds - short_fit_seconds) / extra_iteration_count


def run_gmm_benchmarks(context: BenchmarkContext):
    """Compare an EM iteration and a complete fit of a Gaussian mixture with scikit-learn and VLFeat."""
    table = context.table
    rows = context.projected_hog_sample
    gmm = context.fit_hog_gmm(512, max_iter=1)
    init_kwargs = {"weights_init": gmm.weights_, "means_init": gmm.means_, "precisions_init": gmm.precisions_, "tol": 0}
    float32_kwargs = {key: np.float32(value) for key, value in init_kwargs.items()} | {"weights_init": gmm.weights_}

    def fit_with_vocfv(training_rows, max_iter):
        voc_fv.GaussianMixture(512, max_iter=max_iter, **init_kwargs, **DEVICE_KWARGS).fit(training_rows)

    def fit_with_sklearn(max_iter):
        mixture.GaussianMixture(512, covariance_type="diag", max_iter=max_iter, **float32_kwargs).fit(rows)

    label = "EM iteration, 200,000 x 96, 512 Gaussians"
    seconds = _measure_iteration_time(partial(fit_with_vocfv, rows), 6)
    table.check_speedup(label, seconds, "scikit-learn", _measure_iteration_time(fit_with_sklearn, 1), 15)
    if vlfeat.library:
        table.check_speedup(label, seconds, "VLFeat", _measure_iteration_time(partial(vlfeat.run_em, rows, gmm), 2), 8)
    seconds = _measure_iteration_time(partial(fit_with_vocfv, repeat_ten_times(rows)), 2)
    matmul_seconds = context.estimate_matmul_seconds(2, 2_000_000, 193, 512)
    table.check_overhead("  2,000,000 rows", seconds, "its two products", matmul_seconds)

    held_out_rows = context.project_hog(draw_descriptor_sample(Hog(), context.test_paths, 100_000))
    for row_count, component_count in ((500, 16), (50_000, 128)):
        model = voc_fv.GaussianMixture(component_count, max_iter=30, tol=1e-3, random_state=0, **DEVICE_KWARGS)
        peer = mixture.GaussianMixture(component_count, covariance_type="diag", max_iter=30, random_state=0)
        seconds = measure_time(partial(model.fit, rows[:row_count]))
        peer_seconds = measure_time(partial(peer.fit, rows[:row_count]))
        label = f"GaussianMixture.fit, {row_count:,} x 96, {component_count} Gaussians"
        table.check_speedup(label, seconds, "scikit-learn", peer_seconds)
    log_likelihood = model.score(held_out_rows)
    peer_log_likelihood = peer.score(held_out_rows)
    value = f"{log_likelihood:.3f}; scikit-learn {peer_log_likelihood:.3f}"
    table.add_row("  held-out log-likelihood", value, "within 0.1", log_likelihood > peer_log_likelihood - 0.1)


def run_dirichlet_benchmarks(context: BenchmarkContext):
    """Compare fitting and encoding with a Dirichlet mixture with the matrix products of a dense E step.

    The probabilities come from a random classifier of 1,000 classes on HOG, so that no network is needed.
    """
    table = context.table
    device = context.device
    rng = np.random.default_rng(0)
    classifier_weights = rng.normal(0, 8, (96, 1000)).astype(np.float32)
    probabilities = softmax(context.projected_hog_sample @ classifier_weights, axis=1)
    for row_count, component_count, max_ratio in (
        (500, 16, None),
        (20_000, 32, 2),
        (200_000, 32, 2),
        (200_000, 128, 2),
    ):
        rows = probabilities[:row_count]
        trainer = DmmTrainer(DescriptorSample(device.split_into_blocks(rows, 1000), device), 0.01)
        model = trainer.run_iteration(trainer.initialize_model(component_count, rng))[0]
        seconds = measure_time(partial(trainer.run_iteration, model))
        label = f"Dirichlet EM iteration, {row_count:,} x 1,000, {component_count} components"
        table.check_overhead(label, seconds, "its two products", _time_e_step_matmuls(rows, component_count), max_ratio)
    for row_count, component_count in ((500, 16), (20_000, 32)):
        rows = probabilities[:row_count]
        estimator = voc_fv.DirichletMixture(
            component_count, max_iter=10, tol=0, variance_floor=0.01, random_state=0, **DEVICE_KWARGS
        )
        seconds = measure_time(partial(estimator.fit, rows))
        label = f"DirichletMixture.fit, {row_count:,} rows, {component_count} components"
        table.check_overhead(label, seconds, "10 x 2 products", 10 * _time_e_step_matmuls(rows, component_count))
    for rows in (probabilities[-500:], probabilities[-5000:], probabilities[-50_000:]):
        seconds = measure_time(partial(voc_fv.dirichlet_fisher_vector, rows, estimator, **DEVICE_KWARGS))
        label = f"dirichlet_fisher_vector, {len(rows):,} rows, 32 components"
        table.check_overhead(label, seconds, "its two products", _time_e_step_matmuls(rows, 32))


def _time_e_step_matmuls(rows, component_count):
    """Return the seconds of a dense E step's two products, scores and sums, for `rows` and `component_count`."""
    slopes = np.ones((rows.shape[1], component_count), np.float32)
    scores = np.empty((len(rows), component_count), np.float32)
    return measure_time(lambda: np.matmul(rows, slopes, out=scores).T @ rows)


def run_kmeans_benchmarks(context: BenchmarkContext):
    """Compare the time and the quantization error of k-means with those of faiss."""
    table = context.table
    faiss = context.faiss
    # At the typical size, k-means++ initialization takes a fifth of the time. faiss starts from random rows.
    for row_count, word_count, min_speedup in ((500, 16, 1), (25_000, 256, 0.7), (250_000, 1024, 1)):
        rows = context.sift_sample[:row_count]
        peer = faiss.Kmeans(128, word_count, niter=20, min_points_per_centroid=1)
        seconds, codebook = measure_time_and_result(partial(context.fit_kmeans_codebook, rows, word_count, 20))
        peer_seconds = measure_time(partial(peer.train, rows))
        label = f"k-means, {row_count:,} x 128, {word_count:,} words, up to 20 iterations"
        table.check_speedup(label, seconds, "faiss", peer_seconds, min_speedup)
    error = faiss.knn(rows, np.float32(codebook.centers), 1)[0].mean()
    peer_error = faiss.knn(rows, np.float32(peer.centroids), 1)[0].mean()
    table.add_row(
        "  mean squared error", f"{error:.4f}; faiss {peer_error:.4f}", "within 1%", error <= 1.01 * peer_error
    )
