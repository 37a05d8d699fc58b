"""Compares the fused kernels with float64 references, on a GPU and in Triton's interpreter with truncated products."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("triton")
from helpers import build_tiny_arguments, read_hdf5_array, read_results_json, run_vocfv, write_class_directories
from helpers.references import compute_relative_error, compute_skimage_fisher_vector
from helpers.simulated_gpu import create_simulated_gpu
from scipy.ndimage import correlate1d
from scipy.special import logsumexp, softmax
from sklearn.mixture import GaussianMixture
from triton.runtime.errors import OutOfResources

import voc_fv
from voc_fv.backend import Device, array_kernels, create_cpu_device, select_device
from voc_fv.backend.gpu_kernels.tiles import TILE_CONFIG_BY_SHARED_MEMORY
from voc_fv.backend.linear_scores import LinearScores
from voc_fv.backend.projection import Projection
from voc_fv.descriptors import Hog
from voc_fv.encoders import Fisher
from voc_fv.errors import DataError, DeviceError
from voc_fv.vocabularies.gmm import Gmm
from voc_fv.vocabularies.kmeans import Codebook
from voc_fv.vocabularies.pca import fit_pca
from voc_fv.vocabularies.statistics import Scorer

TOLERANCE = 1e-4


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request) -> Device:
    """A device with fused kernels: the interpreter, or a real GPU."""
    if request.param == "interpreter":
        return create_simulated_gpu(truncate_products=True)
    try:
        gpu = select_device("cuda")
    except DeviceError:
        pytest.skip("no usable GPU")
    if gpu.fused_kernels is None:
        pytest.skip("no fused kernels on this GPU")
    return gpu


@pytest.fixture
def no_fallback(device, monkeypatch):
    """Remove the array posterior kernel after `device` is selected, so that falling back to it fails the test."""
    monkeypatch.delattr(array_kernels, array_kernels.PosteriorKernel.__name__)


def compute_fisher_vectors(rows, gmm: Gmm, device: Device):
    """Return the Fisher vector of `rows` under `gmm` from `device`, and from scikit-image in float64."""
    encoder = Fisher(weights=False).bind_vocabulary(gmm, device)
    actual = device.to_numpy(encoder.compute_vector(encoder.compute_statistics(device.to_device(rows))))
    sklearn_gmm = GaussianMixture(len(gmm), covariance_type="diag")
    sklearn_gmm.weights_ = gmm.weights
    sklearn_gmm.means_ = gmm.means
    sklearn_gmm.covariances_ = gmm.variances
    sklearn_gmm.precisions_cholesky_ = gmm.variances**-0.5
    return actual, compute_skimage_fisher_vector(rows, sklearn_gmm)


def make_gmm_and_rows(rng, row_count, variance_scale=1.0) -> tuple[Gmm, np.ndarray]:
    """Return a mixture of 40 Gaussians, and `row_count` samples. `variance_scale` applies to the first five.

    The first two components overlap, so that errors in their scores change the posteriors.
    """
    means = rng.normal(2, 1, (40, 8))
    variances = rng.uniform(0.3, 3, (40, 8))
    variances[:5] *= variance_scale
    means[1] = means[0] + 0.3 * np.sqrt(variances[0])
    variances[1] = variances[0]
    components = rng.integers(40, size=row_count)
    rows = rng.normal(means[components], np.sqrt(variances[components])).astype(np.float32)
    return Gmm(rng.dirichlet(np.full(40, 3)), means, variances), rows


def assert_sums_match_dense_softmax(device: Device, rng, row_count, component_count, feature_count, is_hard):
    """Check the posterior sums of `device` on a random model and rows of the given sizes, against float64."""
    rows = rng.normal(size=(row_count, feature_count)).astype(np.float32)
    slopes = rng.normal(0, 6 / feature_count**0.5, (component_count, feature_count))
    offsets = rng.normal(-50, 2, component_count)
    model = LinearScores(device.to_device, slopes, offsets, np.ones(feature_count), is_hard)
    actual = Scorer(model, device).sum_statistics([rows])

    scores = rows @ slopes.T + offsets
    if is_hard:
        posteriors = np.eye(component_count)[scores.argmax(axis=1)]
        log_likelihoods = scores.max(axis=1)
    else:
        posteriors = softmax(scores, axis=1)
        log_likelihoods = logsumexp(scores, axis=1)
    np.testing.assert_allclose(actual.mass, posteriors.sum(axis=0), rtol=TOLERANCE)
    assert compute_relative_error(actual.sums, posteriors.T @ rows) < TOLERANCE
    assert actual.log_likelihood == pytest.approx(log_likelihoods.sum(), rel=1e-6)


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("is_hard", [False, True])
@pytest.mark.parametrize(
    ("row_count", "component_count", "feature_count"),
    [(1, 1, 1), (63, 5, 17), (129, 65, 97), (300, 129, 193), (65, 7, 209)],
)
def test_sums_match_dense_softmax(row_count, component_count, feature_count, is_hard, device, rng):
    assert_sums_match_dense_softmax(device, rng, row_count, component_count, feature_count, is_hard)


@pytest.mark.parametrize("shared_memory_bytes", TILE_CONFIG_BY_SHARED_MEMORY)
def test_each_tile_config_handles_a_partial_last_block(shared_memory_bytes, rng):
    device = create_simulated_gpu(shared_memory_bytes=shared_memory_bytes, multiprocessor_count=8)
    device = replace(device, get_free_bytes=lambda: 2**20)
    assert_sums_match_dense_softmax(device, rng, 300, 70, 16, is_hard=False)
    assert device.fused_kernels.launcher.launch_counts["sum_row_chunks"] == 2


def test_truncation_error_does_not_accumulate_over_a_full_chunk(rng):
    device = create_simulated_gpu(multiprocessor_count=1, truncate_products=True)
    rows = rng.uniform(1, 2, (4096, 16)).astype(np.float32)  # positive, so that every sum grows
    model = LinearScores(device.to_device, np.zeros((3, 16)), np.zeros(3), np.ones(16))
    expected = [rows.sum(axis=0, dtype=float) / 3] * 3
    assert compute_relative_error(Scorer(model, device).sum_statistics([rows]).sums, expected) < 2e-6


@pytest.mark.usefixtures("no_fallback")
def test_low_mass_components_are_accurate_on_real_descriptors(photograph, device):
    vectors = Hog().extract_patches(photograph, create_cpu_device()).vectors
    rows = fit_pca([vectors], 96, create_cpu_device()).create_projector(create_cpu_device())(vectors)
    fitted = voc_fv.GaussianMixture(130, max_iter=5, tol=1, variance_floor=0.01, random_state=0, device="cpu").fit(rows)
    gmm = Gmm(fitted.weights_, fitted.means_, fitted.covariances_)
    actual, expected = compute_fisher_vectors(rows[:500], gmm, device)
    assert compute_relative_error(actual, expected) < TOLERANCE

    # Power normalization with a small exponent amplifies low-mass components, so compare each component separately.
    actual_by_component = np.hstack(np.split(actual.reshape(260, 96), 2))
    expected_by_component = np.hstack(np.split(expected.reshape(260, 96), 2))
    magnitudes = np.abs(expected_by_component).max(axis=1)
    assert (magnitudes < 1e-20).sum() > 10
    errors = [
        compute_relative_error(actual_by_component[k] / magnitudes[k], expected_by_component[k] / magnitudes[k])
        for k in np.flatnonzero(magnitudes > 1e-40)
    ]
    assert max(errors) < 2e-4


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("variance_scale", [1e-2, 3e-3])
def test_low_variance_components_are_accurate(variance_scale, device, rng):
    gmm, rows = make_gmm_and_rows(rng, 600, variance_scale)
    assert compute_relative_error(*compute_fisher_vectors(rows, gmm, device)) < TOLERANCE


@pytest.mark.parametrize("variance_scale", [1e-4, 1e-7])
def test_very_low_variance_components_fall_back_to_float64(variance_scale, device, rng):
    gmm, rows = make_gmm_and_rows(rng, 600, variance_scale)
    assert compute_relative_error(*compute_fisher_vectors(rows, gmm, device)) < 1e-6


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_outlier_row_and_row_at_origin_are_accurate_at_any_scale(scale, device, rng):
    gmm, rows = make_gmm_and_rows(rng, 50)
    scaled_gmm = Gmm(gmm.weights, gmm.means * scale, gmm.variances * scale**2)
    for extra_row in (np.full(8, 2000 * scale), scaled_gmm.origin):
        all_rows = np.vstack([rows * scale, extra_row]).astype(np.float32)
        assert compute_relative_error(*compute_fisher_vectors(all_rows, scaled_gmm, device)) < TOLERANCE


@pytest.mark.usefixtures("no_fallback")
def test_data_offset_by_9999_is_accurate(device, rng):
    gmm, rows = make_gmm_and_rows(rng, 100)
    shifted_rows = rows + np.float32(9999)
    actual, _ = compute_fisher_vectors(shifted_rows, replace(gmm, means=gmm.means + 9999), device)
    _, expected = compute_fisher_vectors(shifted_rows - np.float32(9999), gmm, device)
    assert compute_relative_error(actual, expected) < TOLERANCE


@pytest.mark.usefixtures("no_fallback")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e30])
def test_non_finite_or_overflowing_values_raise_data_error(value, device, rng):
    gmm, rows = make_gmm_and_rows(rng, 100)
    rows[77, 3] = value
    with pytest.raises(DataError, match="NaN, infinity"):
        Scorer(gmm.to_linear_scores(device), device).sum_statistics([rows])


@pytest.mark.usefixtures("no_fallback")
def test_duplicate_visual_words_get_equal_mass(device, rng):
    centers = rng.normal(size=(20, 8))
    rows = rng.normal(size=(100, 8)).astype(np.float32)
    actual = Scorer(Codebook(np.repeat(centers, 2, axis=0)).to_linear_scores(device), device).sum_statistics([rows])
    nearest_indices = ((rows[:, None] - centers) ** 2).sum(axis=2).argmin(axis=1)
    counts = np.bincount(nearest_indices, minlength=20)
    np.testing.assert_allclose(actual.mass, np.repeat(counts / 2, 2))


def test_out_of_resources_falls_back_to_array_kernels_and_warns_once(rng, monkeypatch, caplog):
    device = create_simulated_gpu()
    launcher = device.fused_kernels.launcher
    original_launch_kernel = launcher.launch_kernel

    def launch_or_raise(kernel, *arguments, **options):
        if kernel.__name__ == "sum_row_chunks":
            raise OutOfResources(2**18, 2**17, "shared memory")
        original_launch_kernel(kernel, *arguments, **options)

    monkeypatch.setattr(launcher, "launch_kernel", launch_or_raise)
    for _ in range(2):
        assert_sums_match_dense_softmax(device, rng, 10, 3, 4, is_hard=False)
    assert caplog.text.count("Falling back to the array kernels") == 1


@pytest.mark.parametrize(("shape", "tap_count", "anchor"), [((9, 130, 9), 8, 2), ((3, 2, 1), 7, 3)])
def test_separable_filter_matches_scipy(shape, tap_count, anchor, device: Device, rng):
    planes = rng.random(shape, np.float32)
    taps = rng.random(tap_count, np.float32)
    row_indices = np.arange(0, shape[0], 2)
    expected = planes.astype(float)
    for axis in (0, 1):
        expected = correlate1d(expected, taps, axis, mode="nearest", origin=anchor - tap_count // 2)
    actual = device.kernels.apply_separable_filter(device.to_device(planes), taps, anchor, row_indices)
    assert compute_relative_error(device.to_numpy(actual), expected[row_indices]) < 1e-6


@pytest.mark.parametrize(("bin_count", "root", "output_dim"), [(9, True, 96), (9, False, 130), (2, True, 1)])
def test_patch_histograms_match_array_kernels(bin_count, root, output_dim, device: Device, rng):
    cells = rng.random((400, bin_count)) ** 6
    weights = rng.uniform(0.5, 1, 16 * bin_count)
    cells[:160] = 0  # some patches have no gradient
    corners = rng.integers(250, size=70)
    corners[0] = 0
    offsets = 10 * np.arange(16)
    mean = rng.random(16 * bin_count) / 10
    axes = rng.normal(size=(16 * bin_count, output_dim))
    vectors, totals = array_kernels.compute_patch_histograms(cells, corners, offsets, weights, 0.2, root)
    expected_outputs = (vectors, totals, (vectors - mean) @ axes, totals)

    inputs = (
        device.to_device(cells, np.float32),
        device.to_device(corners),
        device.to_device(offsets),
        device.to_device(weights, np.float32),
    )
    projection = Projection(device.to_device(mean, np.float32), device.to_device(axes, np.float32))
    actual_outputs = (
        *device.kernels.compute_patch_histograms(*inputs, 0.2, root),
        *device.kernels.compute_projected_histograms(*inputs, 0.2, root, projection),
    )
    for actual, expected in zip(actual_outputs, expected_outputs, strict=True):
        assert compute_relative_error(device.to_numpy(actual), expected) < 1e-5


def test_full_run_uses_fused_kernels_and_matches_cpu(monkeypatch):
    for split, image_count in (("train", 2), ("test", 1)):
        write_class_directories(Path("data", split), image_count, seed=image_count)
    settings = ("descriptor.cell_sizes=[8]", "descriptor.step=8", "vocabulary.samples=90", "vocabulary.size=3")
    arguments = build_tiny_arguments("data", *settings, "vocabulary.max_iter=2")
    device = create_simulated_gpu()
    with monkeypatch.context() as patch:
        patch.setattr("voc_fv.model.devices.select_device", lambda *_: device)
        run_vocfv("run", *arguments)
    gpu_vectors = read_hdf5_array("out/encodings-test.h5", "vectors")
    launch_counts = device.fused_kernels.launcher.launch_counts
    assert launch_counts["compute_patch_descriptors"] >= 6 + 9
    assert launch_counts["sum_row_chunks"] > 9 + 2
    assert read_results_json()["map"] > 0.8

    Path("out/encodings-test.h5").unlink()
    run_vocfv("encode", *arguments)
    cpu_vectors = read_hdf5_array("out/encodings-test.h5", "vectors")
    assert compute_relative_error(gpu_vectors, cpu_vectors) < TOLERANCE
