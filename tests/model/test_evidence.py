"""Evidence maps: `Model.explain`, `vocfv explain` and the maps in the report."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import build_tiny_arguments, run_vocfv, write_class_directories
from helpers.bags import make_bag_arguments, write_bags
from helpers.objects import IMAGE_HEIGHT, IMAGE_WIDTH, OBJECT_SIZE, generate_scene, write_object_dataset
from PIL import ExifTags, Image

import voc_fv
from voc_fv.backend import create_cpu_device
from voc_fv.datasets import DataSettings, load_dataset
from voc_fv.encoders import BagOfWords, DirichletFisher, Fisher, Vlad
from voc_fv.errors import DataError, StageError
from voc_fv.model.evidence import PatchAttributions, _rasterize_attributions
from voc_fv.vocabularies.dirichlet import Dmm
from voc_fv.vocabularies.gmm import Gmm
from voc_fv.vocabularies.kmeans import Codebook

NO_WEIGHTS = "encoder.weights=false"
SETTINGS_BY_NAME = {
    "baseline": [NO_WEIGHTS],
    "pyramid": [NO_WEIGHTS, "pooling.grids=[[1,1],[2,2],[3,1]]", "normalize={alpha: 0.5, per_component: true}"],
    "flips and crops": [NO_WEIGHTS, "augment={train: {flip: true}, test: {flip: true, crops: 5}}", "append=[position]"],
    "mirrored": [NO_WEIGHTS, "descriptor.mirror=true", "descriptor.orientations=8", "append=[position]"],
    "channels": [NO_WEIGHTS, "channels={a: {}, b: {descriptor: {kind: colour, cell_sizes: [4]}, weight: 0.2}}"],
    "anchors": [NO_WEIGHTS, "descriptor.step=1", "vocabulary.size=64", "normalize.information=estimated"],
    "vlad": ["encoder={kind: vlad}"],
    "bow": ["encoder={kind: bow}", "vocabulary.size=24"],
}


@pytest.fixture(scope="module")
def dataset_root(tmp_path_factory):
    return write_object_dataset(tmp_path_factory.mktemp("objects"), test_count=3)


@pytest.fixture(scope="module")
def work_directory(dataset_root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("work")
    run_vocfv("run", *build_tiny_arguments(dataset_root, work_directory=directory))
    return directory


@pytest.mark.parametrize("settings", SETTINGS_BY_NAME.values(), ids=SETTINGS_BY_NAME)
def test_patch_attributions_sum_to_score_and_heatmap_peaks_on_object(dataset_root, settings, rng):
    run_vocfv("run", *build_tiny_arguments(dataset_root, *settings))
    model = voc_fv.load_model("out", "cpu")
    class_index = model.get_class_index("down")
    hit_count = 0
    for _ in range(4):
        image, (left, top) = generate_scene("down", rng)
        expected_sum = (model.scores(image)[0] - model.biases)[class_index]
        evidence = model.explainer(np.asarray(image))
        attribution_sum = sum(attributions.values.sum() for attributions in evidence.iter_attributions(class_index))
        heatmap = model.explain(image, "down")
        assert heatmap.shape == (IMAGE_HEIGHT, IMAGE_WIDTH)
        assert attribution_sum == pytest.approx(expected_sum, abs=1e-3)
        assert heatmap.sum(dtype=float) == pytest.approx(expected_sum, abs=1e-3)
        y, x = np.unravel_index(heatmap.argmax(), heatmap.shape)
        if top <= y < top + OBJECT_SIZE and left <= x < left + OBJECT_SIZE:
            hit_count += 1
    assert hit_count >= 3


@pytest.mark.parametrize("encoder", [Fisher(weights=False), DirichletFisher(), Vlad(), BagOfWords()], ids=repr)
def test_encoder_adjoint_matches_transpose_of_vector_computation(encoder, rng):
    rows = rng.dirichlet(np.ones(5), 200).astype(np.float32)
    weights = np.full(3, 1 / 3)
    vocabulary = {
        Gmm: Gmm(weights, rows[:3].astype(float), rng.uniform(0.01, 0.1, (3, 5))),
        Dmm: Dmm(weights, rng.uniform(0.5, 3, (3, 5))),
        Codebook: Codebook(rows[:3].astype(float)),
    }[encoder.vocabulary_type]
    bound = encoder.bind_vocabulary(vocabulary, create_cpu_device())
    statistics = bound.compute_statistics(rows)
    direction = rng.normal(size=bound.shape.dim)
    slopes, offsets = bound.apply_adjoint(bound.shape.group_by_word(direction))
    actual = (np.sum(slopes * statistics.sums) + offsets @ statistics.mass) / len(rows)
    assert actual == pytest.approx(direction @ bound.compute_vector(statistics), rel=1e-9)


def test_heatmap_has_full_image_size_after_exif_orientation(work_directory, rng):
    model = voc_fv.load_model(work_directory, "cpu")
    image = generate_scene("down", rng)[0].resize((1280, 960))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # rotate by 90° clockwise for display
    image.save("rotated.jpg", exif=exif)
    heatmap = model.explain("rotated.jpg", "across")
    assert heatmap.shape == (1280, 960)
    assert heatmap.sum(dtype=float) == pytest.approx((model.scores("rotated.jpg") - model.biases)[0, 0], abs=1e-3)
    assert not model.explain(np.zeros((5, 7), np.uint8), "down").any()
    with pytest.raises(DataError, match=r"no class 'dwon'.*down"):
        model.explain(image, "dwon")


def test_explain_command_draws_each_image_and_overwrites_only_its_own_outputs(work_directory, rng):
    image, (left, top) = generate_scene("down", rng)
    for directory in ("a", "b"):
        Path(directory).mkdir()
        image.save(f"{directory}/x.png")
    red_minus_blue = {}
    for class_name, options in (("down", []), ("across", ["--class", "across"])):
        assert class_name in run_vocfv("explain", work_directory, "a", "b/x.png", "-o", "maps", *options).stdout
        overlay = np.asarray(Image.open("maps/x.evidence-2.png").resize(image.size), int)
        center_pixel = overlay[top + OBJECT_SIZE // 2, left + OBJECT_SIZE // 2]
        red_minus_blue[class_name] = center_pixel[0] - center_pixel[2]
    assert red_minus_blue["down"] > 60
    assert red_minus_blue["across"] < -60
    image.save("maps/x.evidence.png")
    assert "did not write it" in run_vocfv("explain", work_directory, "a", "-o", "maps", expect_failure=True).stderr


def test_explain_outputs_are_not_read_as_input_images(work_directory, dataset_root):
    root = Path(shutil.copytree(dataset_root, "photos"))
    image_count = len(list((root / "test").glob("*.png")))
    for directory in ("test", "test", "test/maps"):
        run_vocfv("explain", work_directory, root / "test", "-o", root / directory)
        assert len(list((root / directory).glob("*.evidence*"))) == image_count
    assert len(load_dataset(DataSettings(root=str(root))).test) == image_count


def test_rasterization_spreads_each_attribution_over_its_box():
    attributions = PatchAttributions(np.array([[0.25, 0.5, 0.5, 0.2], [1, 1, 0.4, 0.4]]), np.array([3.0, -2.0]))
    expected = np.zeros((10, 20))
    expected[4:6, :10] = 3 / 20
    expected[8:, 16:] = -2 / 8
    np.testing.assert_allclose(_rasterize_attributions([attributions], 10, 20), expected, atol=1e-7)


def test_report_has_heatmap_for_each_image(work_directory):
    page = (work_directory / "report.html").read_text(encoding="utf-8")
    assert page.count('alt="Evidence for') >= page.count('class="enlarged"') > 0


@pytest.mark.parametrize("kind", ["llc", "super-vector"])
def test_explain_rejects_nonlinear_encoder(kind):
    photos = write_class_directories(Path("photos"))
    run_vocfv("run", *build_tiny_arguments(photos, f"encoder={{kind: {kind}}}"))
    assert f"the encoder {kind} is not" in run_vocfv("explain", "out", photos, "-o", "maps", expect_failure=True).stderr
    assert not Path("maps").exists()


def test_explain_rejects_precomputed_descriptors():
    run_vocfv("run", *make_bag_arguments(write_bags("bags")))
    model = voc_fv.load_model("out")
    with pytest.raises(StageError, match="no image"):
        model.explain(np.ones((9, 9)), model.classes[0])
