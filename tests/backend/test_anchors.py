"""Tests of anchor pruning for dense patches, and of the PCA projection that is fused into the histogram kernel."""

from dataclasses import replace

import numpy as np
import pytest
from helpers.references import compute_relative_error
from scipy import ndimage
from scipy.special import softmax
from skimage import data

from voc_fv.backend import array_kernels, cpu_kernels, create_cpu_device
from voc_fv.backend.cpu_kernels import anchors, product
from voc_fv.backend.lattice import Lattice
from voc_fv.backend.projection import Projection
from voc_fv.config import load_config
from voc_fv.descriptors import Hog
from voc_fv.descriptors.grid import compute_patch_starts, create_grid_frames
from voc_fv.images.views import Views
from voc_fv.model.encoding import prepare_blocks, sample_descriptors
from voc_fv.model.fitting import fit_channel
from voc_fv.vocabularies.gmm import Gmm
from voc_fv.vocabularies.statistics import Scorer


@pytest.fixture(params=[False, True], ids=["float32", "int16"])
def product_precision(request, monkeypatch):
    """Run the test with the float32 and with the int16 matrix product, regardless of the CPU."""
    monkeypatch.setattr(product, "is_int16_fast", lambda: request.param)


@pytest.fixture
def pruned_row_counts(monkeypatch):
    """A list that receives, for each scoring plan, the number of rows that are scored only against shortlists."""
    counts = []
    original_create_plans = anchors.create_plans

    def create_and_record_plans(*arguments):
        for plan in original_create_plans(*arguments):
            counts.append(len(plan.row_indices) - plan.exhaustive_count)
            yield plan

    monkeypatch.setattr(anchors, "create_plans", create_and_record_plans)
    return counts


@pytest.mark.parametrize(
    ("height", "width", "missing_fraction"), [(40, 50, 0), (41, 67, 0.05), (1, 700, 0), (900, 1, 0.1)]
)
def test_lattice_statistics_match_dense_softmax(
    height, width, missing_fraction, product_precision, pruned_row_counts, rng
):
    field = ndimage.gaussian_filter(rng.normal(size=(height, width, 12)), (4, 4, 0), mode="wrap")
    field /= field.std()
    field[height // 2 :, width // 2 :] += 3  # a discontinuity
    x_coordinates = compute_patch_starts(2 * width, 1, 1.4)[:width] + 8.5
    y_coordinates = compute_patch_starts(2 * height, 1, 1.4)[:height] + 8.5
    frames = create_grid_frames(x_coordinates, y_coordinates, 8)
    is_present = rng.random(len(frames)) >= missing_fraction
    rows = field.reshape(-1, 12)[is_present].astype(np.float32)
    variances = np.full((70, 12), 0.3)
    variances[0] = 1e-6  # ill-conditioned in both int16 and float32, and matches only the row that is its mean
    gmm = Gmm(np.full(70, 1 / 70), rows[rng.permutation(len(rows))[:70]].astype(np.float64), variances)
    actual = Scorer(
        gmm.to_linear_scores(create_cpu_device(), keep_small_posteriors=True), create_cpu_device()
    ).accumulate_statistics(None, rows, Lattice(frames[is_present, :2], 8, 6))

    distances = ((rows[:, None] - gmm.means) ** 2 / variances + np.log(variances)).sum(axis=2)
    posteriors = softmax(-distances / 2, axis=1)
    centered = rows - gmm.origin
    assert compute_relative_error(actual.mass, posteriors.sum(axis=0)) < 2e-3
    assert actual.mass[0] == pytest.approx(1)
    assert compute_relative_error(actual.sums, posteriors.T @ np.hstack([centered, centered**2])) < 2e-3
    assert sum(pruned_row_counts) > len(rows) / 4


@pytest.mark.parametrize(
    ("step", "expected_gaps"), [(1.4, [3, 5, 6, 7]), (3, [0, 6, 6, 12]), (4, [0, 0, 8, 12]), (8, [0, 0, 0, 16])]
)
def test_anchor_gap_is_at_most_the_cell_size(step, expected_gaps):
    hog = Hog(cell_sizes=[4, 6, 8, 16], step=step)
    actual_gaps = [
        hog.get_lattice(create_grid_frames(np.ones(1), np.ones(1), cell_size)).max_anchor_spacing
        for cell_size in hog.cell_sizes
    ]
    assert actual_gaps == expected_gaps


@pytest.mark.parametrize("hog", [Hog(step=8), Hog(step=1, mirror=True, orientations=8)])
def test_sparse_or_mirrored_patches_have_no_lattice(hog):
    assert hog.get_lattice(create_grid_frames(np.ones(1), np.ones(1), 10)) is None


@pytest.fixture(scope="module")
def channel():
    """A fitted exp2 channel with 64 components, the minimum for anchor pruning."""
    settings = load_config("exp2", ["vocabulary={size: 64, max_iter: 5}", "pca.dim=40"]).all_channels[""]
    return fit_channel(
        settings,
        sample_descriptors(settings.descriptor, 0, create_cpu_device(), data.camera()[200:], 8000, 0),
        0,
        create_cpu_device(),
    )[0]


def test_pruned_fisher_vector_is_close_to_the_exact_one(channel, photograph, product_precision, pruned_row_counts):
    hog = channel.settings.descriptor
    pruned = channel.create_image_encoder(hog, Views(), create_cpu_device())(photograph)
    assert sum(pruned_row_counts) > hog.count_patches(*photograph.shape) / 2

    pruned_row_counts.clear()
    exact = replace(channel, without_anchors=True).create_image_encoder(hog, Views(), create_cpu_device())(photograph)
    rows = channel.pca.create_projector(create_cpu_device())(
        hog.extract_patches(photograph, create_cpu_device()).vectors
    )
    encoder = channel.settings.encoder.bind_vocabulary(channel.vocabulary, create_cpu_device())
    reference = encoder.compute_vector(encoder.compute_statistics(rows))
    assert sum(pruned_row_counts) == 0
    assert compute_relative_error(exact, reference) < 1e-4
    power_normalized = [np.sign(vector) * np.abs(vector) ** 0.125 for vector in (pruned, exact)]
    cosine_similarity = np.dot(*power_normalized) / np.prod(np.linalg.norm(power_normalized, axis=1))
    assert cosine_similarity > 0.999


def test_stored_and_streamed_descriptors_have_equal_lattices(photograph):
    hog = Hog(cell_sizes=[2, 4, 4, 8], step=1.4)
    image = photograph.copy()
    image[:50] = 0  # flat patches are dropped
    image[90:, 100:] = 0
    streamed_blocks = list(
        prepare_blocks(hog, hog.extract_blocks(image, create_cpu_device()), image.shape, create_cpu_device())
    )
    stored_blocks = list(
        prepare_blocks(
            hog,
            hog.split_into_blocks(hog.extract_patches(image, create_cpu_device()), create_cpu_device()),
            image.shape,
            create_cpu_device(),
        )
    )
    assert len(streamed_blocks) > 4
    np.testing.assert_equal([tuple(block) for block in stored_blocks], [tuple(block) for block in streamed_blocks])


@pytest.mark.parametrize("allow_int16", [False, True])
def test_projected_histograms_match_the_array_kernel(allow_int16, rng, monkeypatch):
    monkeypatch.setattr(product, "is_int16_fast", lambda: True)
    cases = [(1, 2, 1, True), (24, 9, 96, True), (53, 8, 77, False), (30, 17, 33, True)]
    for patch_count, bin_count, output_dim, use_sqrt in cases:
        dim = 16 * bin_count
        cells = rng.random((100, bin_count), np.float32) ** 4
        first_cells = rng.integers(0, 70, patch_count)
        axes = np.linalg.qr(rng.normal(size=(dim, output_dim)))[0].astype(np.float32)
        projection = Projection(np.full(dim, 0.05, np.float32), axes, allow_int16)
        arguments = cells, first_cells, 2 * np.arange(16), np.ones(dim, np.float32), 0.2, use_sqrt, projection
        actual_vectors, actual_totals = cpu_kernels.compute_projected_histograms(*arguments)
        expected_vectors, expected_totals = array_kernels.compute_projected_histograms(*arguments)
        np.testing.assert_allclose(actual_vectors, expected_vectors, atol=6e-5 if allow_int16 else 1e-6)
        np.testing.assert_allclose(actual_totals, expected_totals, rtol=1e-5)
