"""HOG, SIFT and color descriptors, compared with reference implementations."""

import numpy as np
import pytest
from helpers import vlfeat
from helpers.references import compute_relative_error
from PIL import Image
from scipy.spatial.distance import cdist
from skimage.feature import hog

import voc_fv
from voc_fv.backend import create_cpu_device
from voc_fv.config import load_config
from voc_fv.descriptors import Color, Descriptor, Hog, Sift


@pytest.mark.parametrize("cell_size", [4, 5, 8])
def test_textbook_hog_matches_scikit_image(photograph, device, cell_size):
    textbook_hog = Hog(
        cell_sizes=(cell_size,), step=cell_size, signed=False, interpolate=False, root=False, min_gradient=0
    )
    expected = hog(photograph, 9, (cell_size, cell_size), (4, 4), "L2-Hys").reshape(-1, 144)
    np.testing.assert_allclose(textbook_hog.extract_patches(photograph, device).vectors, expected, atol=2e-4)


def compute_reference_hog(gray, x, y, cell_size):
    """Return the default HOG descriptor of the patch of `gray` centered on (`x`, `y`), with a loop over its pixels.

    The patch must not touch the image's borders.
    """
    gradient_y, gradient_x = np.gradient(gray / 255)
    histogram = np.zeros((4, 4, 9))
    cell_centers = (np.arange(4) - 1.5) * cell_size
    for row in range(int(y - 3 * cell_size), int(y + 3 * cell_size)):
        for column in range(int(x - 3 * cell_size), int(x + 3 * cell_size)):
            weights_y = np.maximum(1 - abs(row + 0.5 - y - cell_centers) / cell_size, 0)
            weights_x = np.maximum(1 - abs(column + 0.5 - x - cell_centers) / cell_size, 0)
            votes = np.outer(weights_y, weights_x) * np.hypot(gradient_y[row, column], gradient_x[row, column])
            angle = np.degrees(np.arctan2(gradient_y[row, column], gradient_x[row, column])) % 360
            lower_bin, fraction = divmod(angle / 40, 1)
            histogram[..., int(lower_bin) % 9] += votes * (1 - fraction)
            histogram[..., int(lower_bin + 1) % 9] += votes * fraction
    clipped = np.minimum(histogram.ravel() / np.linalg.norm(histogram), 0.2)
    return np.sqrt(clipped / clipped.sum())


@pytest.mark.parametrize(("cell_size", "step"), [(4, 3), (5, 1.4), (6, 3)])
def test_default_hog_matches_the_reference_implementation(photograph, device, cell_size, step):
    vectors, frames = Hog(cell_sizes=(cell_size,), step=step).extract_patches(photograph, device)
    positions = frames[:, :2]
    for point in ([40, 50], [120, 90]):
        row = np.abs(positions - point).sum(axis=1).argmin()
        np.testing.assert_allclose(
            vectors[row], compute_reference_hog(photograph, *positions[row], cell_size), atol=3e-4
        )


@pytest.mark.parametrize("descriptor", [Hog(), Hog(orientations=18, root=False), Sift(), Sift(step=2.5, smoothing=0)])
def test_descriptors_on_each_device_match_the_cpu(photograph, device, descriptor: Descriptor):
    image = np.pad(photograph[:70, :90], ((0, 0), (50, 0)), "constant")
    actual = descriptor.extract_patches(image, device)
    expected = descriptor.extract_patches(image, create_cpu_device())
    assert 0 < len(expected.vectors) < descriptor.count_patches(*image.shape)
    np.testing.assert_array_equal(actual.frames, expected.frames)
    assert compute_relative_error(actual.vectors, expected.vectors) < 1e-4


@pytest.mark.parametrize(
    "descriptor",
    [Hog(cell_sizes=(4,), step=2, orientations=8, mirror=True), Sift(cell_sizes=(4,), step=1, mirror=True)],
    ids=["hog", "sift"],
)
def test_mirror_takes_each_patch_from_the_image_or_its_mirror_image(descriptor, rng, device):
    image = rng.integers(0, 256, (30, 40), np.uint8)
    unmirrored = descriptor.model_copy(update={"mirror": False})

    def extract_vectors_with_frames(descriptor: Descriptor, image):
        return np.hstack(descriptor.extract_patches(np.ascontiguousarray(image), device))

    flipped_image = image[:, ::-1]
    actual = extract_vectors_with_frames(descriptor, image)
    candidates = np.vstack(
        [extract_vectors_with_frames(unmirrored, image), extract_vectors_with_frames(unmirrored, flipped_image)]
    )
    assert cdist(actual, candidates).min(axis=1).max() < 2e-3
    assert cdist(actual, extract_vectors_with_frames(descriptor, flipped_image)).min(axis=1).max() < 2e-3


def test_color_descriptor_is_the_mean_and_std_of_each_cell(rng, device):
    image = rng.integers(0, 256, (30, 40, 3), np.uint8)
    vectors, frames = Color(cell_sizes=(3,), step=5).extract_patches(image, device)
    red, green, blue = image.transpose(2, 0, 1) / 255
    opponents = np.dstack([(red + green + blue) / 3**0.5, (red - green) / 2**0.5, (red + green - 2 * blue) / 6**0.5])
    assert len(vectors) == 4 * 6
    for vector, (left, top) in zip(vectors, frames[:, :2].astype(int) - 6, strict=True):
        cells = opponents[top : top + 12, left : left + 12].reshape(4, 3, 4, 3, 3)
        expected = np.dstack([cells.mean(axis=(1, 3)), cells.std(axis=(1, 3))]).ravel()
        np.testing.assert_allclose(vector * np.abs(vector), expected, atol=1e-4)
    np.testing.assert_array_equal(
        voc_fv.dense_colour(image[..., 0]).vectors, voc_fv.dense_colour(image[..., [0] * 3]).vectors
    )


@pytest.mark.skipif(not vlfeat.library, reason="VLFeat is not installed")
@pytest.mark.parametrize("source", ["photograph", "real_photographs"])
def test_sift_matches_vlfeat_phow(source, request):
    if source == "photograph":
        images = [request.getfixturevalue(source)]
    else:
        images = [np.asarray(Image.open(path).convert("L")) for path in request.getfixturevalue(source)[:3]]
    for gray in images:
        expected, frames = map(np.concatenate, zip(*vlfeat.extract_phow(gray), strict=True))
        vectors, positions = voc_fv.dense_sift(gray, root=False)
        np.testing.assert_allclose(positions - 0.5, frames[:, :2])
        has_contrast = frames[:, 3] >= 0.005
        assert (vectors * expected).sum(axis=1)[has_contrast].min() > 0.999  # VLFeat's arctangent is approximate
        assert len(Sift().extract_patches(gray, create_cpu_device()).vectors) == pytest.approx(
            has_contrast.sum(), rel=2e-3
        )


def test_patch_counts_match_the_paper(rng):
    features = voc_fv.dense_hog(rng.integers(0, 256, (375, 500), np.uint8))
    assert (features.vectors.shape, features.positions.shape) == ((73_505, 144), (73_505, 2))
    typical_voc_shapes = [(375, 500), (375, 500), (333, 500), (500, 334)]
    mean_count = np.mean([load_config("exp2").descriptor.count_patches(*size) for size in typical_voc_shapes])
    assert mean_count == pytest.approx(300_000, rel=0.05)


def test_mean_patch_spacing_equals_a_fractional_step(photograph):
    columns = np.unique(voc_fv.dense_hog(photograph, [4], 1.4).positions[:, 0])
    assert set(np.diff(columns)) == {1, 2}
    assert np.diff(columns).mean() == pytest.approx(1.4, abs=0.01)


def test_uniform_patches_are_zero_or_dropped_by_min_gradient():
    uniform_image = np.full((50, 50), 77, np.uint8)
    vectors = voc_fv.dense_hog(uniform_image).vectors
    assert len(vectors) and not vectors.any()
    assert voc_fv.dense_hog(uniform_image, min_gradient=0.001).vectors.shape == (0, 144)


@pytest.mark.parametrize(
    ("shape", "expected_count"), [((1, 1), 0), ((15, 300), 0), ((16, 193), 60), ((193, 16), 60), ((16, 16), 1)]
)
def test_small_images_give_the_expected_patch_count(shape, expected_count, rng, device):
    image = rng.integers(0, 256, shape, np.uint8)
    vectors = Hog().extract_patches(image, device).vectors
    assert vectors.shape == (expected_count, 144)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), 1, rtol=1e-5)
    assert np.isfinite(Sift().extract_patches(image, device).vectors).all()


def test_descriptors_are_independent_of_pixel_dtype_and_layout(photograph):
    expected = voc_fv.dense_hog(photograph).vectors
    for equivalent_image in (
        photograph / 255,
        photograph.astype(np.uint16) * 257,
        np.dstack([photograph] * 3),
        np.asfortranarray(photograph),
    ):
        np.testing.assert_allclose(voc_fv.dense_hog(equivalent_image).vectors, expected, atol=1e-3)


@pytest.mark.parametrize(
    "image", [np.zeros(9), np.full((20, 20), 200.0), np.full((20, 20), np.nan), np.zeros((20, 20), int)]
)
def test_arrays_of_invalid_shape_dtype_or_range_are_rejected(image):
    with pytest.raises(ValueError, match="image must have"):
        voc_fv.dense_hog(image)


def test_sampled_descriptors_are_a_subset_of_the_full_grid(photograph, rng):
    all_vectors = {row.tobytes() for row in voc_fv.dense_hog(photograph).vectors}
    sample = {row.tobytes() for row in Hog().sample_patches(photograph, create_cpu_device(), 100, rng).vectors}
    assert len(sample) == 100 and sample <= all_vectors


def test_gradient_angles_and_magnitudes_match_numpy(rng, device):
    random_gradients = rng.normal(size=(2, 90, 70)).astype(np.float32)
    exact_gradients = np.array(np.meshgrid([-1, 0, 1], [-1, 1]), np.float32)  # multiples of 45°
    for (gradient_y, gradient_x), tolerance in ((random_gradients, 1e-7), (exact_gradients, 0)):
        magnitudes, turns = map(
            device.to_numpy, device.kernels.convert_to_polar(device.to_device(gradient_y), device.to_device(gradient_x))
        )
        np.testing.assert_allclose(magnitudes, np.hypot(gradient_y, gradient_x), rtol=1e-6)
        expected = np.arctan2(gradient_y, gradient_x, dtype=np.float64) / (2 * np.pi)
        np.testing.assert_allclose(turns, expected, rtol=0, atol=tolerance if device.name == "cpu" else 2e-7)
