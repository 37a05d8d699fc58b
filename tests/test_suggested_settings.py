"""A command succeeds with the setting or option that its message suggests.

The remedies of the data set readers are tested in datasets/test_remedies.py, and more of the config's in
config/test_remedies.py. Each test matches only the text of the remedy.
"""

import json
import re
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CLASSES,
    build_tiny_arguments,
    create_striped_image,
    read_results_json,
    run_vocfv,
    write_class_directories,
)
from helpers.bags import generate_bag, make_bag_arguments, write_bags
from PIL import Image
from sklearn.exceptions import ConvergenceWarning

import voc_fv
from voc_fv.config import load_config
from voc_fv.errors import ConfigError, DataError

SMALL_SETTINGS = {"pca.dim": 6, "vocabulary.size": 2, "vocabulary.samples": 500}
needs_torch = pytest.mark.skipif(not find_spec("transformers"), reason='needs the extra "deep"')


def assert_suggests(remedy, *arguments):
    """Assert that the command line `arguments` fails with a message that contains `remedy`, and return the message."""
    message = run_vocfv(*arguments, expect_failure=True).output
    assert remedy in message
    return message


def raises_with_remedy(error_type, remedy):
    """Return a context manager that expects an `error_type` whose message contains `remedy`."""
    return pytest.raises(error_type, match=re.escape(remedy))


def read_report_images(work_directory):
    """Return the set of JPEG data URLs in the report.html of `work_directory`."""
    report = Path(work_directory, "report.html").read_text(encoding="utf-8")
    return set(re.findall(r"data:image/jpeg;base64,[\w+/=]+", report))


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """A data set with one subdirectory per class. Tests must not modify it."""
    return write_class_directories(tmp_path_factory.mktemp("data") / "images", images_per_class=5)


@pytest.fixture(scope="module")
def model_directory(image_directory, tmp_path_factory):
    """The work directory of a finished run on `image_directory`. Tests must not modify it."""
    work_directory = tmp_path_factory.mktemp("model") / "out"
    run_vocfv("run", *build_tiny_arguments(image_directory, work_directory=work_directory))
    return work_directory


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    """A directory with two tiny checkpoints that cannot classify patches: "headless" and "vit"."""
    import transformers

    resnet_config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 24], depths=[1, 1])
    vit_config = transformers.ViTConfig(
        hidden_size=24, num_hidden_layers=1, num_attention_heads=2, intermediate_size=24, patch_size=8, image_size=32
    )
    networks = {
        "headless": transformers.ResNetModel(resnet_config),
        "vit": transformers.ViTForImageClassification(vit_config),
    }
    directory = tmp_path_factory.mktemp("checkpoints")
    for name, network in networks.items():
        network.save_pretrained(directory / name)
        processor_settings = {"image_mean": [0.5] * 3, "image_std": [0.2] * 3}
        (directory / name / "preprocessor_config.json").write_text(json.dumps(processor_settings))
    return directory


@pytest.mark.parametrize(
    ("config", "overrides", "remedy", "corrected_overrides"),
    [
        ("demo", ["svm.c"], "svm.c=10", ["svm.c=10"]),
        ("demo", ["pca.dim=200"], "Lower it", ["pca.dim=128"]),
        ("quick", ["channels.colour.pca.dim=200"], "pca: null", ["channels.colour.pca=null"]),
        ("quick", ["channels.extra.weight=2"], "channels.extra={", ["channels.extra={weight: 2}"]),
        (
            "quick",
            ["channels.hog=null", "channels.lines=null", "pca.dim=4"],
            "channels.colour.pca.dim",
            ["channels.hog=null", "channels.lines=null", "channels.colour.pca.dim=4"],
        ),
        (
            "demo",
            ["encoder.kind=llc", "normalize.per_component=true"],
            "must be false",
            ["encoder.kind=llc", "normalize.per_component=false"],
        ),
        (
            "quick",
            ["channels.lines.descriptor.mirror=true"],
            "descriptor.signed and descriptor.interpolate",
            [f"channels.lines.descriptor.{key}=true" for key in ("mirror", "signed", "interpolate")],
        ),
    ],
)
def test_config_loads_with_the_suggested_setting(config, overrides, remedy, corrected_overrides):
    with raises_with_remedy(ConfigError, remedy):
        load_config(config, overrides)
    load_config(config, corrected_overrides)


def test_both_suggested_bounds_of_c_are_valid():
    with raises_with_remedy(ConfigError, "between") as error_info:
        load_config("demo", ["svm={loss: squared, c: 1.0e+30}"])
    for bound in re.search(r"between (\S+) and (\S+)", str(error_info.value)).groups():
        assert load_config("demo", ["svm.loss=squared", f"svm.c={bound.replace(',', '')}"]).svm.c > 0


@needs_torch
@pytest.mark.parametrize("name", ["headless", "vit"])
def test_features_output_works_for_a_network_that_cannot_classify_patches(checkpoint_directory, image_directory, name):
    settings = ["descriptor={kind: network, sizes: [32], output: logits}"]
    settings.append(f"descriptor.model={checkpoint_directory / name}")
    assert_suggests("descriptor.output: features", "run", *build_tiny_arguments(image_directory, *settings))
    run_vocfv("extract", *build_tiny_arguments(image_directory, *settings, "descriptor.output=features"))


@needs_torch
def test_local_network_loads_without_a_revision_and_with_null_pca(checkpoint_directory):
    overrides = ["descriptor={kind: network, revision: main}", f"descriptor.model={checkpoint_directory / 'headless'}"]
    for remedy, override in (("Remove descriptor.revision", "descriptor.revision=null"), ("pca: null", "pca=null")):
        with raises_with_remedy(ConfigError, remedy):
            load_config("demo", overrides).check_networks()
        overrides.append(override)
    load_config("demo", overrides).check_networks()


def test_min_side_gives_enough_descriptors_for_small_images(rng):
    for class_name in CLASSES:
        Path("small", class_name).mkdir(parents=True)
        for index in range(5):
            create_striped_image([class_name], rng, (12, 12)).save(f"small/{class_name}/{index}.png")
    assert_suggests("image.min_side", "run", *build_tiny_arguments("small", "vocabulary.size=16"))
    for stage in ("extract", "fit-pca", "fit-gmm"):
        run_vocfv(stage, *build_tiny_arguments("small", "vocabulary.size=16", "image.min_side=48"))


def test_smaller_vocabulary_fits_a_small_sample():
    write_bags("bags", count=5)
    assert_suggests("vocabulary.size", "run", *make_bag_arguments("bags", "vocabulary.size=2000"))
    run_vocfv("extract", *make_bag_arguments("bags", "vocabulary.size=3"))


def test_precomputed_config_runs_on_array_files():
    write_bags("bags", count=5)
    assert_suggests("vocfv run precomputed --data DIR", "run", *build_tiny_arguments("bags"))
    run_vocfv("run", "precomputed", "--data", "bags", "--device", "cpu")


def test_quick_config_accepts_image_files(image_directory):
    assert_suggests("such as quick", "run", *make_bag_arguments(image_directory))
    source = load_config("quick").source
    assert not source.get_incompatibility_reason(source.read_metadata(image_directory / "down/0.png"))


@pytest.mark.parametrize(("command", "output"), [("embed", "vectors.npz"), ("explain", "overlays")])
def test_skip_bad_images_option(model_directory, image_directory, command, output):
    Path("empty.png").touch()
    arguments = [command, model_directory, image_directory / "down/0.png", "empty.png", "--output", output]
    assert_suggests("--skip-bad-images", *arguments)
    run_vocfv(*arguments, "--skip-bad-images")
    assert Path(output).exists()


def test_skip_bad_images_setting(image_directory):
    shutil.copytree(image_directory, "damaged")
    Path("damaged/down/empty.png").touch()
    assert_suggests("--set data.skip_bad_images=true", "run", *build_tiny_arguments("damaged"))
    run_vocfv("extract", *build_tiny_arguments("damaged", "data.skip_bad_images=true"))


def test_suggested_commands_build_the_inputs_of_a_stage(image_directory):
    message = assert_suggests("vocfv extract", "fit-gmm", *build_tiny_arguments(image_directory))
    *stage_commands, _run_command = re.findall(r"vocfv (\S+ demo .*)", message)
    for command in stage_commands:
        run_vocfv(*shlex.split(command))
    run_vocfv("fit-gmm", *build_tiny_arguments(image_directory))
    assert Path("out/gmm.h5").exists()


def test_force_cleans_an_unfinished_run(image_directory):
    run_vocfv("extract", *build_tiny_arguments(image_directory))
    assert_suggests("--force", "clean", *build_tiny_arguments(image_directory))
    run_vocfv("clean", *build_tiny_arguments(image_directory), "--force")
    assert not list(Path("out").glob("*.h5"))


def test_explicit_work_directory_replaces_a_model_of_other_images(model_directory):
    shutil.copytree(model_directory, "work/demo")
    write_class_directories(Path("other"), images_per_class=4, class_names=("a", "b", "c"), seed=1)
    arguments = build_tiny_arguments("other", work_directory="work/demo")
    option_index = arguments.index("--work")
    assert_suggests(f"--work {Path('work/demo')}", "run", *arguments[:option_index], *arguments[option_index + 2 :])
    run_vocfv("run", *arguments)
    assert list(voc_fv.load_model("work/demo", "cpu").classes) == ["a", "b", "c"]


def test_other_work_directory_preserves_a_user_file(image_directory):
    Path("out").mkdir()
    Path("out/model.h5").write_text("notes")
    assert_suggests("--work", "run", *build_tiny_arguments(image_directory))
    run_vocfv("extract", *build_tiny_arguments(image_directory, work_directory="other"))
    assert Path("out/model.h5").read_text() == "notes"


def test_eval_makes_runs_on_different_images_comparable(model_directory):
    write_class_directories(Path("other/train"), images_per_class=3, seed=1)
    write_class_directories(Path("other/test"), images_per_class=1, seed=2)
    run_vocfv("run", *build_tiny_arguments("other"))
    assert_suggests("vocfv eval MODEL --data DIR --work DIR", "compare", "out", model_directory)
    arguments = ["eval", model_directory / "model.h5", "--device", "cpu"]
    assert_suggests("--data", *arguments)
    assert_suggests("another --work", *arguments, "--data", "other", "--work", "out")
    run_vocfv(*arguments, "--data", "other", "--work", "evaluated")
    assert len(json.loads(run_vocfv("compare", "out", "evaluated", "--json").stdout)) == 2


def test_vocabulary_is_reused_with_the_settings_of_its_model(model_directory, image_directory):
    option = ["--vocabulary", model_directory]
    assert_suggests(
        "config that it was trained with", "run", *build_tiny_arguments(image_directory, "channels.edges={}"), *option
    )
    message = assert_suggests("omit --vocabulary", "run", *build_tiny_arguments(image_directory, "pca.dim=8"), *option)
    key, value = re.search(r"(pca\.dim) = (\d+)", message).groups()
    run_vocfv("run", *build_tiny_arguments(image_directory, f"{key}={value}"), *option)
    run_vocfv("extract", *build_tiny_arguments(image_directory, "pca.dim=8", work_directory="refitted"))


def test_sweep_accepts_each_suggested_argument():
    arguments = ["sweep", *make_bag_arguments(write_bags("bags", count=5))]
    assert_suggests("svm.c=1,10", *arguments, "svm.c=")
    assert_suggests("--set", *arguments, "svm.c=1,10", "eval.metric=area")
    arguments += ["--set", "eval.metric=area", "svm.c=1,10"]
    assert "seed=0,1,2" in run_vocfv(*arguments).stdout
    assert len(json.loads(run_vocfv(*arguments, "seed=0,1,2", "--json").stdout)) == 6


def test_classifier_fits_with_the_suggested_arguments(image_directory):
    paths = sorted(image_directory.glob("*/*.png"))
    labels = [path.parent.name for path in paths]
    config = {"channels": {"edges": {}}, "windows": {"channels": ["edges"]}}
    Path("boxes.yaml").write_text(json.dumps(config))
    with raises_with_remedy(ConfigError, "settings={'windows': None}"):
        voc_fv.ImageClassifier("boxes.yaml", SMALL_SETTINGS, device="cpu").fit(paths, labels)
    classifier = voc_fv.ImageClassifier("boxes.yaml", SMALL_SETTINGS | {"windows": None}, device="cpu")
    classifier.fit(paths, labels)
    image = np.asarray(Image.open(paths[0]))
    with raises_with_remedy(DataError, "[image]"):
        classifier.predict(image)
    assert len(classifier.predict([image])) == 1


def test_encoder_accepts_the_suggested_bag_shapes(rng):
    bags = [generate_bag(class_name, rng, dim=128) for class_name in CLASSES]
    with raises_with_remedy(DataError, "FisherEncoder"):
        voc_fv.ImageEncoder("demo", SMALL_SETTINGS, device="cpu").fit(bags)
    encoder = voc_fv.FisherEncoder(2, random_state=0, device="cpu").fit(bags)
    descriptor = bags[0][0]
    grid = bags[0][:30].reshape(5, 6, -1)
    for invalid_input, remedy, corrected_input in (
        (bags[0], "[bag]", [bags[0]]),
        ([bags[0], descriptor], "array[None]", [bags[0], descriptor[None]]),
        ([grid], "array.reshape(-1, array.shape[-1])", [grid.reshape(-1, grid.shape[-1])]),
    ):
        with raises_with_remedy(DataError, remedy):
            encoder.transform(invalid_input)
        assert len(encoder.transform(corrected_input)) == len(corrected_input)


def test_gray_images_that_resemble_bags_are_accepted_with_a_channel_axis(rng):
    images = [rng.integers(0, 256, (height, 128), np.uint8) for height in (40, 50)]
    encoder = voc_fv.ImageEncoder("demo", SMALL_SETTINGS, device="cpu")
    with raises_with_remedy(DataError, "(H, W, 1)"):
        encoder.fit(images)
    assert len(encoder.fit_transform([image[..., None] for image in images])) == 2


@pytest.mark.parametrize("parameters", [{"max_iter": 1000}, {"tol": 10}])
def test_em_converges_with_a_higher_max_iter_or_tol(rng, parameters):
    descriptors = rng.normal(size=(300, 4))
    mixture = voc_fv.GaussianMixture(5, max_iter=2, random_state=0, device="cpu")
    with pytest.warns(ConvergenceWarning, match="max_iter or tol"):
        mixture.fit(descriptors)
    assert mixture.set_params(**parameters).fit(descriptors).converged_


@pytest.mark.parametrize("dtype", [int, bool])
def test_average_precision_accepts_the_suggested_label_conversion(dtype):
    labels = np.array([1, 0, 0], dtype)
    scores = [0.9, 0.2, 0.1]
    with raises_with_remedy(DataError, "np.where(labels, 1, -1)"):
        voc_fv.average_precision(labels, scores)
    assert voc_fv.average_precision(np.where(labels, 1, -1), scores) == pytest.approx(1)


def test_explain_and_report_show_16_bit_images_like_their_8_bit_equivalents(rng):
    """The images have 12 significant bits and different maxima, so scaling each one separately changes the output."""
    for split, divisors in (("train", (1, 1, 2)), ("test", (3,))):
        for class_name in CLASSES:
            for index, divisor in enumerate(divisors):
                pixels = np.asarray(create_striped_image([class_name], rng).convert("L")) // divisor
                for data_name, values in (("8-bit", pixels), ("16-bit", pixels * np.uint16(16))):
                    Path(data_name, split, class_name).mkdir(parents=True, exist_ok=True)
                    Image.fromarray(values).save(Path(data_name, split, class_name, f"{index}.png"))
    run_vocfv("run", *build_tiny_arguments("16-bit"))
    assert read_results_json()["settings"]["image"]["value_range"] == [0, 4095]

    overlays = []
    for data_name in ("8-bit", "16-bit"):
        run_vocfv("explain", "out", f"{data_name}/test/down/0.png", "--output", f"{data_name}-overlays")
        (overlay_path,) = Path(f"{data_name}-overlays").glob("*.png")
        overlays.append(np.asarray(Image.open(overlay_path)))
        run_vocfv("eval", "out/model.h5", "--data", data_name, "--work", f"{data_name}-results", "--device", "cpu")
    np.testing.assert_array_equal(overlays[0], overlays[1])

    expected_images = read_report_images("8-bit-results")
    assert expected_images
    assert read_report_images("16-bit-results") == expected_images
    assert read_report_images("out") >= expected_images
