"""Models with `windows`: window vectors against their formula, training, resuming, and prediction."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CLASSES,
    build_tiny_arguments,
    parse_executed_stages,
    read_hdf5_array,
    run_predict_for_scores,
    run_vocfv,
)
from helpers.objects import OBJECT_SIZE, WINDOW_SETTINGS, format_voc_xml, generate_scene, write_object_dataset
from helpers.references import compute_relative_error
from PIL import Image
from scipy.special import softmax

import voc_fv
from voc_fv.backend import create_cpu_device
from voc_fv.encoders.windows import GRID_SIZE, compute_iou
from voc_fv.model.window_encoder import WindowEncoder
from voc_fv.model.window_training import WindowTrainingState
from voc_fv.workflow.build import Build

COLOR_CHANNEL = "channels.tint={descriptor: {kind: colour, cell_sizes: [4], step: 4}, pca: {dim: 5}, weight: 0.5}"
TWO_CHANNEL_SETTINGS = (*WINDOW_SETTINGS, COLOR_CHANNEL, "windows.channels=[parts, tint]", "encoder.weights=false")


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A directory with a data set in photos/, and a two-channel run with windows in out/."""
    directory = tmp_path_factory.mktemp("windows")
    with pytest.MonkeyPatch.context() as patch:  # force nonzero fusion weights: so easy a set needs no windows
        patch.setattr("voc_fv.model.training.fit_fusion_weights", lambda scores, *_: np.full(scores.shape[1], 0.7))
        run_vocfv(
            "run",
            *build_tiny_arguments(
                write_object_dataset(directory / "photos"), *TWO_CHANNEL_SETTINGS, work_directory=directory / "out"
            ),
        )
    return directory


@pytest.fixture
def copied_run(run_directory):
    """Copies `run_directory` into the current directory."""
    shutil.copytree(run_directory, ".", dirs_exist_ok=True)


def compute_reference_window_vector(channel, image, rectangles):
    """Return the (K, R, 2·D) normalized Fisher vector of `image` in `channel`, for a window's (R, 4) `rectangles`."""
    patches = channel.settings.descriptor.extract_patches(image, create_cpu_device())
    descriptors = channel.settings.create_projector(channel.pca, create_cpu_device())(patches).astype(float)
    gmm = channel.vocabulary
    z = (descriptors[:, None] - gmm.means) / np.sqrt(gmm.variances)
    posteriors = softmax(np.log(gmm.weights) - (z**2 + np.log(gmm.variances)).sum(axis=2) / 2, axis=1)
    cells = patches.frames[:, 1::-1] / image.shape[:2] * GRID_SIZE // 1
    region_vectors = []
    for rectangle in rectangles:
        is_inside = ((cells >= rectangle[:2]) & (cells < rectangle[2:])).all(axis=1)
        region_posteriors = posteriors * is_inside[:, None]
        raw = np.einsum("tk,tkd->kd", region_posteriors, np.dstack([z, (z**2 - 1) / np.sqrt(2)]))
        roots = np.sign(raw) * np.sqrt(np.abs(raw))
        roots[region_posteriors.sum(axis=0) < 0.5] = 0
        region_vectors.append(roots / np.linalg.norm(roots, axis=1, keepdims=True).clip(1e-30))
    return np.stack(region_vectors, axis=1) / np.linalg.norm(region_vectors)


def test_window_vectors_and_scores_match_reference(run_directory, rng, monkeypatch):
    monkeypatch.setattr("voc_fv.model.window_encoder.MIN_POSTERIOR", 0)
    model = voc_fv.load_model(run_directory / "out", "cpu")
    image = np.asarray(generate_scene("down", rng)[0])
    channels = model.embedder.channels
    encoder = WindowEncoder(model.config.windows, channels)
    grids = encoder.encode_cells(image)
    vectors = encoder.compute_vectors(grids, np.arange(len(encoder.regions)))
    for window in (0, 40, 333, -300):
        channel_vectors = encoder.split_by_channel(vectors[window])
        for actual, channel, weight in zip(channel_vectors, channels.values(), (2 / 3, 1 / 3), strict=True):
            expected = weight**0.5 * compute_reference_window_vector(channel, image, encoder.regions[window])
            assert compute_relative_error(actual, expected) < 5e-3

    weights = rng.normal(size=(35, encoder.dim)).astype(np.float32)
    assert compute_relative_error(encoder.score_windows(grids, weights), vectors @ weights.T) < 1e-5


def test_best_window_overlaps_object(run_directory, rng):
    model = voc_fv.load_model(run_directory / "out", "cpu")
    ious = []
    for name in CLASSES * 3:
        image, (left, top) = generate_scene(name, rng)
        best_window = model.explainer(np.asarray(image)).best_windows[model.get_class_index(name)]
        box = np.array([[top, left, top + OBJECT_SIZE, left + OBJECT_SIZE]]) / np.tile(image.size[::-1], 2) * GRID_SIZE
        ious.append(compute_iou(box, model.config.windows.rectangles[[best_window]])[0, 0])
    assert np.mean(ious) > 0.4


def test_held_out_scores_match_test_scores_on_average(run_directory):
    test_scores = read_hdf5_array(run_directory / "out/windows-test.h5", "vectors")
    test_scores = test_scores + read_hdf5_array(run_directory / "out/windows.h5", "biases")
    held_out = np.sort(read_hdf5_array(run_directory / "out/windows.h5", "held_out")).mean(axis=0)
    np.testing.assert_allclose(np.sort(test_scores).mean(axis=0), held_out, atol=0.2 * np.ptp(held_out))


def test_negative_test_images_score_about_zero_when_folds_disagree():
    """On noise, each fold's classifier has a different best window."""
    root = write_object_dataset(Path("photos"), 36, 36)
    for index, path in enumerate(sorted(root.glob("*/*.png"))):
        Image.fromarray(np.random.default_rng(index).integers(0, 256, (96, 128), np.uint8)).save(path)
    run_vocfv("run", *build_tiny_arguments(root, *WINDOW_SETTINGS, "vocabulary.size=16"))
    scores = read_hdf5_array("out/windows-test.h5", "vectors") + read_hdf5_array("out/windows.h5", "biases")
    standardized_mean = (
        scores[read_hdf5_array("out/scores.h5", "labels") < 0].mean()
        / read_hdf5_array("out/windows.h5", "held_out").std()
    )
    assert abs(standardized_mean) < 0.4


def test_predict_and_explain_reproduce_run_scores(copied_run):
    model = pickle.loads(pickle.dumps(voc_fv.load_model("out", "cpu")))
    image = "photos/test/0.png"
    expected = read_hdf5_array("out/scores.h5", "scores")[
        read_hdf5_array("out/scores.h5", "ids").tolist().index(b"test/0.png")
    ]
    np.testing.assert_allclose(run_predict_for_scores(image), expected, atol=1e-4)
    assert np.abs(model.score_vectors(model.embed(image))[0] - expected).max() > 0.1
    evidence = model.explainer(model.config.source.load_file(Path(image)))
    attribution_sums = [sum(block.values.sum() for block in evidence.iter_attributions(column)) for column in range(3)]
    np.testing.assert_allclose(attribution_sums + model.biases, expected, atol=1e-3)
    assert model.predict(np.zeros((50, 50), np.uint8)) == model.predict(np.eye(3, dtype=np.uint8)) == [[]]


def test_check_counts_images_with_boxes():
    root = write_object_dataset(Path("photos"), 12, 6)
    assert "in 12 of 12 training images" in run_vocfv("check", *build_tiny_arguments(root, *WINDOW_SETTINGS)).stdout


def test_changed_box_rebuilds_only_dependent_stages(copied_run):
    assert parse_executed_stages(
        run_vocfv("run", *build_tiny_arguments("photos", *TWO_CHANNEL_SETTINGS, "svm.c=3"))
    ) == ["train", "eval"]
    annotation_path = Path("photos/train/0.xml")
    annotation_path.write_text(annotation_path.read_text().replace("<xmax>", "<xmax>1"))
    run = run_vocfv("run", *build_tiny_arguments("photos", *TWO_CHANNEL_SETTINGS))
    assert parse_executed_stages(run) == ["windows", "windows test", "train", "eval"]


def test_interrupted_training_resumes_bit_identically_with_other_worker_count(copied_run, run_directory, monkeypatch):
    original_method = WindowTrainingState.process_batch

    def raise_after_21_batches(training, *arguments):
        if training.completed_batch_count == 21:
            raise KeyboardInterrupt
        original_method(training, *arguments)

    Path("out/windows.h5").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(WindowTrainingState, "process_batch", raise_after_21_batches)
        patch.setattr(Build, "should_checkpoint", lambda *_: True)
        run_vocfv(
            "windows", *build_tiny_arguments("photos", *TWO_CHANNEL_SETTINGS), "--workers", 1, expect_failure=True
        )
    resumed_run = run_vocfv("windows", *build_tiny_arguments("photos", *TWO_CHANNEL_SETTINGS), "--workers", 3)
    assert "resuming after 21 batches" in resumed_run.stderr
    for name in ("weights", "held_out"):
        np.testing.assert_array_equal(
            read_hdf5_array("out/windows.h5", name), read_hdf5_array(run_directory / "out/windows.h5", name)
        )


def test_held_out_accuracy_is_near_chance_on_arbitrary_labels_with_duplicates(rng):
    for index in range(40):
        image, (left, top) = generate_scene("down", rng)
        name = "ab"[index % 2]
        for path in (Path(f"photos/{index}.png"), Path(f"photos/{index}-duplicate.jpg")):
            path.parent.mkdir(exist_ok=True)
            image.save(path)
            path.with_suffix(".xml").write_text(format_voc_xml(name, left, top, left + OBJECT_SIZE, top + OBJECT_SIZE))
    run_vocfv("run", *build_tiny_arguments("photos", *WINDOW_SETTINGS, "windows.passes=3", "data.cross_validate=true"))
    is_correct = read_hdf5_array("out/windows.h5", "held_out").argmax(axis=1) == read_hdf5_array(
        "out/scores.h5", "labels"
    ).argmax(axis=1)
    assert 0.3 < is_correct.mean() < 0.7


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["windows.channels=[other]"], "'other' is not among"),
        (["windows.channels=[parts, parts]"], "named twice"),
        (["encoder={kind: vlad}"], "must have Fisher vectors"),
        ([], "learns from boxes, and the trainval split has none"),
    ],
)
def test_invalid_window_configuration_is_rejected(voc, settings, message):
    assert (
        message in run_vocfv("run", *build_tiny_arguments(voc, *WINDOW_SETTINGS, *settings), expect_failure=True).stderr
    )
