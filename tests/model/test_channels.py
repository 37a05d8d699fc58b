"""Channels, views, appended positions and the normalization options, through the CLI and through Python."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    TINY_SETTINGS,
    build_tiny_arguments,
    parse_executed_stages,
    read_hdf5_array,
    read_results_json,
    run_predict_for_scores,
    run_vocfv,
    write_class_directories,
)
from helpers.references import compute_relative_error
from PIL import Image

import voc_fv
from voc_fv.backend import create_cpu_device
from voc_fv.config import load_config
from voc_fv.encoders.normalize import Normalize, Normalizer, VectorShape
from voc_fv.images.views import Views

TWO_CHANNELS = (
    "channels={shape: {weight: 3}, tint: {descriptor: {kind: colour, cell_sizes: [4], step: 4}, pca: {dim: 6}}}"
)
ALL_OPTIONS = (
    TWO_CHANNELS,
    "append=[position,scale]",
    "pca.whiten=0.5",
    "augment={train: {flip: true, crops: 1}, test: {flip: true, crops: 5}}",
    "normalize={alpha: 0.5, per_component: true, information: estimated}",
    "pooling.grids=[[1,1],[2,1]]",
)


def get_image_paths(voc, indices):
    return [voc / f"JPEGImages/{index:06}.jpg" for index in indices]


@pytest.mark.parametrize("encoder", ["fisher", "vlad"])
def test_all_options_combined_agree_in_eval_predict_and_python(voc, encoder):
    settings = (*ALL_OPTIONS, f"encoder.kind={encoder}")
    run_vocfv("check", *build_tiny_arguments(voc, *settings))
    run_vocfv("run", *build_tiny_arguments(voc, *settings))
    shutil.copy("out/model.h5", "standalone.h5")
    assert read_results_json()["map"] > 0.8
    np.testing.assert_allclose(
        run_predict_for_scores(*get_image_paths(voc, [24]), "standalone.h5"),
        read_hdf5_array("out/scores.h5", "scores")[0],
        atol=1e-3,
    )
    vectors = voc_fv.load_model("standalone.h5").embed(get_image_paths(voc, range(24, 28)))
    assert vectors.shape[1] == read_results_json()["dimension"]
    shape_dim = read_hdf5_array("out/shape.encodings-test.h5", "vectors").shape[1]
    np.testing.assert_allclose(np.sum(vectors[:, :shape_dim] ** 2, axis=1), 0.75, atol=1e-5)
    np.testing.assert_allclose(np.sum(vectors[:, shape_dim:] ** 2, axis=1), 0.25, atol=1e-5)

    estimator = voc_fv.ImageEncoder("demo", read_results_json()["settings"], device="cpu")
    assert estimator.fit_transform(get_image_paths(voc, range(24))).shape == (24, vectors.shape[1])
    assert compute_relative_error(estimator.transform(get_image_paths(voc, range(24, 28))), vectors) < 1e-3


@pytest.mark.parametrize(
    ("setting", "rebuilt_stages"),
    [
        ("channels.tint.weight=2", []),
        ("channels.tint.normalize.information=estimated", []),
        ("channels.shape=null", []),
        ("channels.tint.augment.test.flip=true", ["encode test (tint)"]),
        (
            "channels.tint.append=[position]",
            ["fit-gmm (tint)", "encode trainval (tint)", "encode folds (tint)", "encode test (tint)"],
        ),
    ],
)
def test_changing_one_channel_does_not_rebuild_other_channels(voc, setting, rebuilt_stages):
    run_vocfv("run", *build_tiny_arguments(voc, TWO_CHANNELS))
    assert parse_executed_stages(run_vocfv("run", *build_tiny_arguments(voc, TWO_CHANNELS, setting))) == [
        *rebuilt_stages,
        "train",
        "eval",
    ]
    run_vocfv("clean", "demo", "--work", "out")
    assert not [path for path in Path("out").iterdir() if "encodings" in path.name or "descriptors" in path.name]


def test_channels_inherit_individual_keys():
    config = load_config("demo", [*TINY_SETTINGS, TWO_CHANNELS, "channels.shape.descriptor.step=9"])
    shape, tint = config.channels.values()
    assert (shape.descriptor.cell_sizes, shape.descriptor.step, shape.pca.dim) == ((3, 4), 9, 12)
    assert (tint.descriptor.kind, tint.pca.dim, tint.vocabulary.size) == ("colour", 6, 6)


@pytest.mark.parametrize("setting", ["descriptor.step=4", "pca={dim: 32}", "pca=null"])
def test_override_shadowed_by_channel_is_rejected(setting):
    with pytest.raises(ValueError, match=r"channel hog has its own.*as in channels\.hog\."):
        load_config("fast", [setting])
    config = load_config("fast", ["vocabulary.size=64", "channels.hog.vocabulary.size=32"])
    assert [channel.vocabulary.size for channel in config.channels.values()] == [32, 64]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["channels.color.pca.dim=32"], "no channel 'color'.*'colour'"),
        (["channels.color=null"], "no channel 'color'"),
        (["channels.colour=null", "channels.hog=null"], "last channel"),
        (["descriptor.step=4", "channels.colour=null", "channels.hog.descriptor.clip=0.3"], "hog has its own"),
    ],
)
def test_invalid_channel_override_is_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        load_config("fast", settings)


def test_empty_channel_inherits_all_settings():
    Path("two.yaml").write_text("pca: {dim: 7}\nchannels:\n  plain:\n  other: {weight: 2}\n")
    assert load_config("two.yaml").channels["plain"].pca.dim == 7


def test_estimator_accepts_whole_sections_and_rejects_too_few_descriptors():
    encoder = voc_fv.ImageEncoder("quick", {"descriptor": {"kind": "colour"}, "image.min_side": 0}, device="cpu")
    with pytest.raises(ValueError, match="give 0 descriptors"):
        encoder.fit([np.zeros((8, 8), np.uint8)] * 3)


def test_appended_features_are_position_and_scale(voc):
    run_vocfv("run", *build_tiny_arguments(voc, "append=[scale,position]", "vocabulary.size=1"))
    mean = read_hdf5_array("out/gmm.h5", "means")[0, -3:]
    variance = read_hdf5_array("out/gmm.h5", "variances")[0, -3:]
    np.testing.assert_allclose(mean, [0.5, 0.5, np.log2(3.45) / 4], atol=0.02)
    np.testing.assert_allclose(variance[:2], [(13 * 4 / 64) ** 2 / 12, (9 * 4 / 48) ** 2 / 12], rtol=0.2)


def test_stored_descriptors_give_same_appended_features(voc):
    settings = build_tiny_arguments(voc, "append=[position,scale]")
    run_vocfv("run", *settings)
    expected = read_hdf5_array("out/encodings-test.h5", "vectors")
    run_vocfv("extract", *settings, "--all")
    Path("out/encodings-test.h5").unlink()
    run_vocfv("encode", *settings)
    assert compute_relative_error(read_hdf5_array("out/encodings-test.h5", "vectors"), expected) < 1e-4


def test_views_are_the_image_its_crops_and_their_mirror_images():
    image = np.arange(200).reshape(10, 20)
    views = list(Views(flip=True, crops=5, crop_size=0.6).iter_views(image))
    assert [view[0, 0] for view in views[::2]] == [0, 44, 0, 8, 80, 88]
    assert views[-1].shape == (6, 12)
    assert all((view[:, ::-1] == mirrored).all() for view, mirrored in zip(views[::2], views[1::2], strict=True))


def test_flip_augmentation_makes_vector_mirror_invariant(voc):
    image = Image.open(*get_image_paths(voc, [24]))
    image.save("a.png")
    image.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save("b.png")
    for flip in ("false", "true"):
        run_vocfv("run", *build_tiny_arguments(voc, "append=[position]", f"augment.test.flip={flip}"))
        vector, mirrored_vector = voc_fv.load_model("out").embed(["a.png", "b.png"])
        assert (compute_relative_error(vector, mirrored_vector) < 0.01) == (flip == "true")


def test_split_used_for_training_and_test_is_encoded_with_both_view_sets(voc):
    run = run_vocfv("run", *build_tiny_arguments(voc, "data.test=trainval", "augment.train.flip=true"))
    assert parse_executed_stages(run)[3:6] == ["encode trainval", "encode folds", "encode trainval-as-test"]


def test_estimated_information_is_mean_square_of_training_vectors(voc):
    run_vocfv("run", *build_tiny_arguments(voc, "normalize={alpha: 1, information: estimated}"))
    information = np.mean(read_hdf5_array("out/encodings-trainval.h5", "vectors") ** 2, axis=0)
    expected = read_hdf5_array("out/encodings-test.h5", "vectors")[0] / np.sqrt(information)
    actual = voc_fv.load_model("out").embed(get_image_paths(voc, [24]))[0]
    assert compute_relative_error(actual, expected / np.linalg.norm(expected)) < 1e-3


def test_per_component_normalization_keeps_negligible_component_near_zero():
    normalize = Normalizer(Normalize(alpha=1, per_component=True), VectorShape(3, 2), 1, create_cpu_device())
    np.testing.assert_allclose(
        normalize(np.array([[3, 4, 0, 1, 1e-9, 0]])) * 2**0.5, [[0.6, 0.8, 0, 1, 0, 0]], atol=1e-6
    )


class TestSweep:
    @pytest.fixture
    def voc(self, voc):
        """The VOC data set with train and val splits, and with corrupt test labels, which a sweep must not read."""
        for path in (voc / "ImageSets/Main").glob("*trainval.txt"):
            lines = path.read_text().splitlines(keepends=True)
            path.with_name(path.name.replace("trainval", "train")).write_text("".join(lines[:15]))
            path.with_name(path.name.replace("trainval", "val")).write_text("".join(lines[15:]))
        for path in [*(voc / "ImageSets/Main").glob("*_test.txt"), *(voc / "Annotations").iterdir()]:
            path.write_bytes(b"\xff not labels")
        return voc

    def test_ranks_trials_with_same_ap_as_run_and_shares_stages(self, voc):
        axes = ("descriptor.cell_sizes=[3,4],[3]", "vocabulary.size=1,6", "svm.c=0.01,10")
        sweep = run_vocfv("sweep", *build_tiny_arguments(voc), *axes, "--json")
        stages = parse_executed_stages(sweep)
        expected_counts = {"extract": 2, "fit-pca": 2, "fit-gmm": 4, "encode val": 4, "train": 8}
        assert {stage: stages.count(stage) for stage in expected_counts} == expected_counts
        records = json.loads(sweep.stdout)
        assert [record["map"] for record in records] == sorted((record["map"] for record in records), reverse=True)
        last_trial_settings = map("=".join, records[-1]["settings"].items())
        run_vocfv(
            "run",
            *build_tiny_arguments(
                voc, *last_trial_settings, "data.train=train", "data.test=val", work_directory="single-run"
            ),
        )
        assert read_results_json("single-run")["ap"] == records[-1]["ap"]

        rerun = run_vocfv("sweep", *build_tiny_arguments(voc), *axes)
        assert parse_executed_stages(rerun) == []
        assert "9 val images, from 15 training" in rerun.stdout
        assert rerun.stdout.split()[:4] == ["descriptor.cell_sizes", "vocabulary.size", "svm.c", "mAP"]
        run_vocfv("clean", "demo", "--work", "out")
        assert not list(Path("out").rglob("*.h5"))

    @pytest.mark.parametrize("test_split", ["test", "val", None])
    def test_holds_out_a_third_without_usable_val_split(self, test_split):
        write_class_directories(Path("photos/train" if test_split else "photos"), 9 if test_split else 12)
        if test_split:
            write_class_directories(Path("photos", test_split), 2, seed=1)
        arguments = build_tiny_arguments("photos", f"data.test={test_split or 'test'}")
        run_vocfv("run", *arguments)
        for record in json.loads(run_vocfv("sweep", *arguments, "seed=0,1", "--json").stdout):
            assert record["split"] == "held-out"
            assert 3 <= record["images"] < record["training_images"]
            assert record["row"]["seeds"] == 2
            assert record["map_interval"][0] < record["map"]
            assert record["images"] + record["training_images"] == read_results_json()["training_images"]

    def test_remaining_trials_are_ranked_when_one_fails(self, voc):
        sweep = run_vocfv("sweep", *build_tiny_arguments(voc), "descriptor.cell_sizes=[20],[3],[4]")
        assert [line.split()[1][0] in "01" for line in sweep.stdout.splitlines()[1:4]] == [True, True, False]
        assert "Trial 1 failed" in sweep.stderr
        assert "[20]" in sweep.stdout.splitlines()[3]
        assert (
            "Every trial"
            in run_vocfv("sweep", *build_tiny_arguments(voc), "descriptor.cell_sizes=[20]", expect_failure=True).stderr
        )

    @pytest.mark.parametrize(
        ("axis", "message"),
        [
            ("svm.c", "KEY=A,B"),
            ("svm.c=1,-1", "greater than 0"),
            ("data.test=a,b", "same data"),
            ("pca.dim=[4", "YAML"),
        ],
    )
    def test_invalid_axis_is_rejected_before_any_trial(self, voc, axis, message):
        assert message in run_vocfv("sweep", *build_tiny_arguments(voc), axis, expect_failure=True).stderr
        assert not Path("out").exists()
