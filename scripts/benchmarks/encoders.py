"""Benchmarks each encoder on 500 descriptors, on those of one image, and on ten times as many."""

from functools import partial

import numpy as np
from harness import measure_time
from helpers import vlfeat
from helpers.references import compute_relative_error, compute_skimage_fisher_vector
from scipy import sparse
from skimage import feature
from sklearn import mixture

import voc_fv
from benchmarks.inputs import DEVICE_KWARGS, BenchmarkContext, repeat_ten_times
from voc_fv import encoders
from voc_fv.descriptors import Sift
from voc_fv.vocabularies.kmeans import Codebook
from voc_fv.vocabularies.neighbors import NeighborIndex


def _to_sklearn_gmm(gmm, dtype=np.float32):
    """Return a scikit-learn mixture with the parameters of the fitted `gmm`, converted to `dtype`."""
    sklearn_gmm = mixture.GaussianMixture(len(gmm.weights_), covariance_type="diag")
    sklearn_gmm.weights_ = gmm.weights_.astype(dtype)
    sklearn_gmm.means_ = gmm.means_.astype(dtype)
    sklearn_gmm.covariances_ = gmm.covariances_.astype(dtype)
    sklearn_gmm.precisions_cholesky_ = sklearn_gmm.covariances_**-0.5
    return sklearn_gmm


def run_fisher_benchmarks(context: BenchmarkContext):
    """Compare the speed of `fisher_vector` with scikit-image and VLFeat, and its accuracy with float64."""
    table = context.table
    gmm = context.fit_hog_gmm(512)
    encode = partial(voc_fv.fisher_vector, **DEVICE_KWARGS)
    descriptor_sets = [context.project_hog(voc_fv.dense_hog(image, device="cpu").vectors) for image in context.images]
    small_set = descriptor_sets[0][::147][:500]
    for inputs, model, min_speedup in (([small_set], context.fit_hog_gmm(16, 5000), 1), (descriptor_sets, gmm, 5)):
        implementations = [(encode, model), (feature.fisher_vector, _to_sklearn_gmm(model))]
        if vlfeat.library:
            implementations.append((vlfeat.compute_fisher_vector, model))
        # Interleave the implementations, so that background load affects them equally.
        seconds_by_image = []
        for rows in inputs:
            calls = [partial(function, rows, function_model) for function, function_model in implementations]
            seconds_by_image.append([measure_time(call) for call in calls])
        mean_seconds = np.mean(seconds_by_image, axis=0)
        label = f"fisher_vector, {len(inputs[0]):,} x 96, {model.n_components} Gaussians"
        table.check_speedup(label, mean_seconds[0], "scikit-image", mean_seconds[1], min_speedup)
        if vlfeat.library:
            table.check_speedup(label, mean_seconds[0], "VLFeat", mean_seconds[2])
    large_set = repeat_ten_times(descriptor_sets[0])
    seconds = measure_time(partial(encode, large_set, gmm))
    table.check_overhead(f"  {len(large_set):,} rows", seconds, "one product", 10 * context.reference_seconds)

    errors = []
    cosines = []
    for rows in descriptor_sets:
        expected = compute_skimage_fisher_vector(rows, _to_sklearn_gmm(gmm, np.float64))
        errors.append(compute_relative_error(encode(rows, gmm), expected))
        power_normalized = np.sign(expected) * np.abs(expected) ** 0.125
        cosines.append(encode(rows, gmm, 0.125, True) @ power_normalized / np.linalg.norm(power_normalized))
    table.check_at_most("  worst relative error, against scikit-image in float64", max(errors), 5e-4)
    table.check_at_least("  worst cosine after alpha 0.125", min(cosines), 0.9999, decimals=6)


def run_codebook_encoder_benchmarks(context: BenchmarkContext):
    """Compare the bag-of-words, VLAD, super-vector and LLC encoders with implementations that use faiss."""
    table = context.table
    device = context.device
    faiss = context.faiss
    image_rows = Sift().extract_patches(context.images[0], device).vectors

    def time_encoder(encoder, codebook: Codebook, rows):
        bound_encoder = encoder.bind_vocabulary(codebook, device)
        return measure_time(
            lambda: bound_encoder.compute_vector(
                device.map_and_sum(bound_encoder.compute_statistics, device.split_into_blocks(rows, len(codebook)))
            )
        )

    def find_exact_neighbors(codebook: Codebook, rows, neighbor_count):
        return faiss.knn(rows, np.float32(codebook.centers), neighbor_count)[1]

    def sum_by_word_with_faiss(codebook: Codebook, rows):
        coordinates = (find_exact_neighbors(codebook, rows, 1)[:, 0], np.arange(len(rows)))
        return sparse.csr_array((np.ones(len(rows), np.float32), coordinates), (len(codebook), len(rows))) @ rows

    small_codebook, typical_codebook, large_codebook = (
        context.fit_kmeans_codebook(context.sift_sample[:100_000], word_count, 2) for word_count in (16, 1024, 25_000)
    )
    small_rows = image_rows[:: len(image_rows) // 500][:500].copy()
    for codebook, rows in (
        (small_codebook, small_rows),
        (typical_codebook, image_rows),
        (typical_codebook, repeat_ten_times(image_rows)),
    ):
        peer_seconds = measure_time(partial(sum_by_word_with_faiss, codebook, rows))
        for encoder in (encoders.BagOfWords(), encoders.Vlad(), encoders.SuperVector()):
            label = f"{encoder.kind}, {len(rows):,} x 128, {len(codebook):,} words"
            table.check_speedup(label, time_encoder(encoder, codebook, rows), "faiss + SciPy", peer_seconds)

    seconds = time_encoder(encoders.Llc(), small_codebook, small_rows)
    search_seconds = measure_time(partial(find_exact_neighbors, small_codebook, small_rows, 5))
    table.check_overhead("llc, 500 x 128, 16 words", seconds, "faiss's exact search alone", search_seconds)
    for rows in (image_rows, repeat_ten_times(image_rows)):
        seconds = time_encoder(encoders.Llc(search="lists"), large_codebook, rows)
        peer_seconds = time_encoder(encoders.Llc(search="faiss"), large_codebook, rows)
        label = f"llc, {len(rows):,} x 128, 25,000 words"
        table.check_speedup(label, seconds, "by faiss's inverted file", peer_seconds, min_speedup=2)

    queries = image_rows[::10].copy()
    exact_neighbors = find_exact_neighbors(large_codebook, queries, 5)

    def measure_recall(search_method):
        neighbors = NeighborIndex(np.float32(large_codebook.centers), search_method).find_nearest(queries, 5)
        return (neighbors[:, :, None] == exact_neighbors[:, None]).any(axis=2).mean()

    table.check_at_least("  recall of the 5 nearest words", measure_recall("lists"), 0.9)
    table.add_row("  by faiss's inverted file", f"{measure_recall('faiss'):.3f}")
