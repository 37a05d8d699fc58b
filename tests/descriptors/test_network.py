"""The network descriptor, on tiny models with random weights."""

import json
import shutil
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CLASSES,
    build_tiny_arguments,
    copy_model_with_edited_config,
    create_strict_device,
    parse_executed_stages,
    read_hdf5_array,
    read_results_json,
    run_predict_for_scores,
    run_vocfv,
)
from helpers.references import compute_relative_error
from scipy.special import softmax

import voc_fv
from voc_fv.backend import create_cpu_device
from voc_fv.config import load_config
from voc_fv.descriptors import Network, pretrained
from voc_fv.model.devices import select_device_for_configs
from voc_fv.store import DiskOutputCache
from voc_fv.workflow import resource_estimation

SMALL_FISHER_SETTINGS = {"channels.patches.vocabulary.size": 4, "channels.patches.pca.dim": 8}
SMALL_FISHER_OVERRIDES = [f"{key}={value}" for key, value in SMALL_FISHER_SETTINGS.items()]
needs_torch = pytest.mark.skipif(not find_spec("transformers"), reason='needs the extra "deep"')


@pytest.fixture(scope="session")
def models_directory(tmp_path_factory):
    """A directory with one subdirectory per tiny checkpoint."""
    import torch
    import transformers

    torch.manual_seed(0)
    vit_settings = {
        "hidden_size": 24,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "patch_size": 8,
        "image_size": 32,
    }
    resnet_config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 24], depths=[1, 1], num_labels=20)
    directory = tmp_path_factory.mktemp("models")
    for name, model in {
        "resnet": transformers.ResNetForImageClassification(resnet_config),
        "headless": transformers.ResNetModel(resnet_config),
        "convnext": transformers.ConvNextForImageClassification(
            transformers.ConvNextConfig(num_stages=2, hidden_sizes=[8, 24], depths=[1, 1], num_labels=20)
        ),
        "dino": transformers.Dinov2Model(transformers.Dinov2Config(**vit_settings)),
        "vit": transformers.ViTForImageClassification(transformers.ViTConfig(**vit_settings, intermediate_size=24)),
    }.items():
        model.save_pretrained(directory / name)
        (directory / name / "preprocessor_config.json").write_text(
            json.dumps({"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2] * 3})
        )
    return directory


@pytest.fixture
def pixels(rng):
    return rng.integers(0, 256, (32, 128, 3), np.uint8)


@pytest.fixture
def forward_passes(monkeypatch):
    """A list to which each forward pass appends one item."""
    forward_passes = []
    run_image = pretrained.Backbone.run_image

    def record_and_run(*args):
        forward_passes.append(1)
        return run_image(*args)

    monkeypatch.setattr(pretrained.Backbone, "run_image", record_and_run)
    return forward_passes


@pytest.fixture
def publish_commit(tmp_path, monkeypatch):
    """A function that makes a directory the latest commit of "maker/net", in an isolated offline hub cache."""
    repository = tmp_path / "hub/models--maker--net"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def publish_commit(directory, commit):
        shutil.copytree(directory, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)
        pretrained.checkpoint._resolve_directory.cache_clear()  # simulates a new process

    return publish_commit


def run_with_transformers(model_class, directory, pixels):
    """Load `directory` with the transformers `model_class`, and return its outputs for `pixels`."""
    import torch

    batch = torch.tensor((pixels / 255 - [0.4, 0.5, 0.6]) / 0.2, dtype=torch.float32).permute(2, 0, 1)[None]
    with torch.no_grad():
        return model_class.from_pretrained(directory).eval()(batch)


def build_arguments(config, voc, model, *settings, work="out"):
    """Return command-line arguments that run `config` on `voc` with a small `model`, and override `settings`."""
    defaults = (f"descriptor.model={model}", "descriptor.sizes=[48,64]", "descriptor.window=1", "svm.c=10")
    args = [config, "--data", voc, "--work", work, "--device", "cpu"]
    for setting in (*defaults, *settings):
        args += ["--set", setting]
    return args


@needs_torch
def test_cell_features_match_the_last_hidden_state(models_directory, pixels):
    import transformers

    actual = voc_fv.dense_network(pixels, models_directory / "dino", sizes=[64])
    expected = run_with_transformers(transformers.AutoModel, models_directory / "dino", pixels).last_hidden_state[0, 1:]
    assert compute_relative_error(actual.vectors, expected.numpy()) < 0.02
    np.testing.assert_array_equal(actual.positions[[0, 1, -1]], [[4, 4], [12, 4], [124, 28]])
    actual = voc_fv.dense_network(pixels, models_directory / "resnet", sizes=[64])
    expected = (
        run_with_transformers(transformers.AutoModel, models_directory / "resnet", pixels)
        .last_hidden_state[0]
        .flatten(1)
        .T
    )
    assert compute_relative_error(actual.vectors, expected.numpy()) < 0.02
    assert len(voc_fv.dense_network(pixels[..., 0], models_directory / "vit", sizes=[64, 32]).vectors) == 64 + 16


@needs_torch
def test_logits_of_a_full_image_window_match_the_model_prediction(models_directory, pixels):
    import transformers

    def extract_output(name, window=2):
        return voc_fv.dense_network(pixels, models_directory / "resnet", sizes=[64], output=name, window=window).vectors

    expected = run_with_transformers(
        transformers.AutoModelForImageClassification, models_directory / "resnet", pixels
    ).logits
    assert compute_relative_error(extract_output("logits", 99), expected.numpy()) < 0.02
    probabilities = softmax(extract_output("logits"), axis=1)
    assert probabilities.shape == (3 * 15, 20)
    np.testing.assert_allclose(extract_output("probabilities"), probabilities, atol=1e-6)
    np.testing.assert_allclose(extract_output("log-probabilities"), np.log(probabilities), atol=1e-5)
    np.testing.assert_allclose(
        extract_output("log-ratios"), np.log(probabilities[:, :-1] / probabilities[:, -1:]), atol=1e-5
    )


@needs_torch
@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ("dmm-fv", ["vocabulary.size=4"]),
        ("semantic-fv", ["vocabulary.size=4", "pca.dim=8", "append=[position,scale]"]),
        ("probability-fv", ["vocabulary.size=4", "pca.dim=8"]),
        ("mean-logits", []),
        ("resnet-probe", []),
        ("deep-probe", []),
        ("deep-fv", SMALL_FISHER_OVERRIDES),
    ],
)
def test_bundled_network_configs_train_and_predict(config, settings, models_directory, voc):
    args = build_arguments(config, voc, models_directory / "resnet", *settings)
    run_vocfv("check", *args)
    assert not Path("out").exists()
    run_vocfv("run", *args)
    assert read_results_json()["map"] > 0.6
    np.testing.assert_allclose(
        run_predict_for_scores(voc / "JPEGImages/000024.jpg"), read_hdf5_array("out/scores.h5", "scores")[0], atol=2e-3
    )


@needs_torch
@pytest.mark.parametrize("command", ["run", "extract"])
@pytest.mark.parametrize("options", [[], ["--cache", "not/yet/there"]])
def test_disk_space_check_includes_network_outputs(
    models_directory, voc, command, options, forward_passes, monkeypatch
):
    monkeypatch.setattr("voc_fv.support.files.DISK_RESERVE_BYTES", 0)
    monkeypatch.setattr("voc_fv.support.files.get_free_bytes", lambda path: 10**6)
    args = build_arguments("resnet-probe", voc, models_directory / "resnet", "descriptor.sizes=[400]")
    assert "but its disk has 1.0 MB free" in run_vocfv(command, *args, *options, expect_failure=True).stderr
    assert not forward_passes


@needs_torch
def test_network_runs_once_per_image_and_size(models_directory, voc, forward_passes):
    run_vocfv(
        "run", *build_arguments("dmm-fv", voc, models_directory / "resnet", "vocabulary.size=4"), "--cache", "shared"
    )
    assert len(forward_passes) == 36 * 2
    next(Path("shared").glob("*/*")).write_bytes(b"truncated")
    run_vocfv(
        "run",
        *build_arguments("mean-logits", voc, models_directory / "resnet", "seed=1", work="other"),
        "--cache",
        "shared",
    )
    assert len(forward_passes) == 36 * 2 + 1
    run_vocfv("run", *build_arguments("mean-logits", voc, models_directory / "resnet", work="own"))
    run_vocfv("clean", "mean-logits", "--work", "own")
    assert not list(Path("own").rglob("*.npz")) and len(list(Path("shared").rglob("*.npz"))) == 36 * 2


@needs_torch
def test_channels_with_the_same_network_share_a_forward_pass(models_directory, voc, forward_passes):
    run_vocfv("run", *build_arguments("deep-fv", voc, models_directory / "dino", *SMALL_FISHER_OVERRIDES))
    assert read_results_json()["dimension"] == 2 * 4 * 8 + 2 * 24 and len(forward_passes) == 36 * 2
    run_predict_for_scores(voc / "JPEGImages/000024.jpg")
    assert len(forward_passes) == 37 * 2
    settings = {"descriptor.model": str(models_directory / "dino"), "descriptor.sizes": [48], **SMALL_FISHER_SETTINGS}
    images = sorted(voc.glob("JPEGImages/*"))[:5]
    forward_passes.clear()
    voc_fv.ImageEncoder("deep-fv", settings, device="cpu").fit(images).transform(images[:2])
    assert len(forward_passes) == 5 + 2


@needs_torch
@pytest.mark.parametrize("config", ["deep-probe", "deep-fv"])
def test_saved_model_uses_its_pinned_revision_after_a_new_hub_commit(config, models_directory, voc, publish_commit):
    publish_commit(models_directory / "resnet", "a" * 40)
    settings = SMALL_FISHER_OVERRIDES if config == "deep-fv" else []
    run_vocfv("run", *build_arguments(config, voc, "maker/net", *settings))
    assert "a" * 40 in read_hdf5_array("out/model.h5", "config").decode()
    publish_commit(models_directory / "convnext", "b" * 40)
    scores = run_predict_for_scores(voc / "JPEGImages/000024.jpg")
    np.testing.assert_allclose(scores, read_hdf5_array("out/scores.h5", "scores")[0], atol=2e-3)


@needs_torch
def test_saved_model_without_a_scaling_key_uses_mean_std(models_directory, voc):
    directory = shutil.copytree(models_directory / "resnet", Path("local-model").absolute())
    processor = {"image_mean": [0.4] * 3, "image_std": [0.2] * 3, "do_normalize": False}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    run_vocfv("run", *build_arguments("mean-logits", voc, directory, "descriptor.scaling=mean-std"))
    image = voc / "JPEGImages/000024.jpg"
    expected = read_hdf5_array("out/scores.h5", "scores")[0]

    def predict_with_descriptor_settings(**overrides):
        with copy_model_with_edited_config("old.h5") as config:
            old_settings = {key: config["descriptor"][key] for key in ("kind", "model", "output", "sizes", "window")}
            config["descriptor"] = old_settings | overrides
        return run_predict_for_scores(image, "old.h5")

    np.testing.assert_allclose(predict_with_descriptor_settings(), expected, atol=2e-3)
    assert not np.allclose(predict_with_descriptor_settings(scaling="processor"), expected, atol=0.05)


@needs_torch
def test_result_files_of_a_pretrained_network_are_named_comp2(models_directory, voc):
    run_vocfv("run", *build_tiny_arguments(voc))
    comp1_path = shutil.copy("out/results/comp1_cls_test_down.txt", ".")
    run_vocfv("run", *build_arguments("deep-probe", voc, models_directory / "resnet"))
    assert {path.name for path in Path("out/results").iterdir()} == {f"comp2_cls_test_{name}.txt" for name in CLASSES}
    assert (
        json.loads(run_vocfv("score", "out/results", "--data", voc, "--json").stdout)["map"]
        == read_results_json()["map"]
    )
    shutil.copy(comp1_path, "out/results")
    assert "both comp1 and comp2" in run_vocfv("score", "out/results", "--data", voc, expect_failure=True).stderr


@needs_torch
def test_network_uses_all_workers_on_a_cuda_device_if_pytorch_has_no_cuda(models_directory, pixels, monkeypatch):
    import torch

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    network = Network(model=str(models_directory / "dino"), sizes=(64,))
    thread_counts = []
    initial_thread_count = torch.get_num_threads()
    assert network.dim  # loads the model before the hook is registered
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: thread_counts.append(torch.get_num_threads())):
        expected = network.extract_patches(pixels, create_cpu_device(3)).vectors
        assert set(thread_counts) == {1}
        thread_counts.clear()
        actual = network.extract_patches(pixels, replace(create_strict_device(), name="cuda", workers=3)).vectors
    assert set(thread_counts) == {3} and torch.get_num_threads() == initial_thread_count
    assert compute_relative_error(actual, expected) < 1e-3


@needs_torch
def test_auto_device_selects_the_gpu_for_a_network_only_if_pytorch_has_cuda(models_directory, voc, monkeypatch):
    run_vocfv("run", *build_arguments("deep-probe", voc, models_directory / "dino"))
    monkeypatch.setattr("voc_fv.model.devices.select_device", lambda *_: replace(create_strict_device(), name="cuda"))
    for is_available, choice, expected_device in [
        (False, "auto", "cpu"),
        (False, "cuda", "cuda"),
        (True, "auto", "cuda"),
    ]:
        monkeypatch.setattr("torch.cuda.is_available", lambda result=is_available: result)
        assert voc_fv.load_model("out", choice).device.name == expected_device
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert select_device_for_configs([load_config("fast")], "auto", 2).name == "cuda"
    assert (
        "CPU"
        in run_vocfv("check", *build_arguments("deep-probe", voc, models_directory / "dino"), "--device", "auto").stderr
    )


@needs_torch
def test_resource_estimate_counts_all_cells_of_a_shared_forward_pass_once(models_directory, voc, monkeypatch):
    cell_counts = []
    count_cells = resource_estimation._count_network_cells

    def record_cell_counts(experiment):
        cell_counts.append(count_cells(experiment))
        return cell_counts[-1]

    monkeypatch.setattr(resource_estimation, count_cells.__name__, record_cell_counts)
    for config, settings in (("deep-fv", SMALL_FISHER_OVERRIDES), ("deep-probe", [])):
        run_vocfv("check", *build_arguments(config, voc, models_directory / "dino", *settings))
        assert list(cell_counts[-1].values()) == [36 * (5 * 7 + 7 * 9)]


@needs_torch
def test_output_cache_key_includes_the_precision(models_directory, pixels, monkeypatch):
    uncached = Network(model=str(models_directory / "dino"), sizes=(64,))
    cached = uncached.with_output_cache(DiskOutputCache(Path("shared")))
    vectors = {}
    for precision in ("bfloat16", "float32"):
        monkeypatch.setattr(pretrained.runtime, "select_cpu_precision", lambda result=precision: result)
        vectors[precision] = cached.extract_patches(pixels, create_cpu_device()).vectors
        np.testing.assert_array_equal(vectors[precision], uncached.extract_patches(pixels, create_cpu_device()).vectors)
    assert compute_relative_error(*vectors.values()) > 1e-3


@needs_torch
def test_changed_checkpoint_invalidates_the_model_and_stage_files(models_directory, voc):
    directory = shutil.copytree(models_directory / "resnet", Path("local-model").absolute())
    run_vocfv("run", *build_arguments("mean-logits", voc, directory))
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0] * 3, "image_std": [1] * 3}))
    assert "other weights" in run_vocfv("predict", "out", voc / "JPEGImages/000024.jpg", expect_failure=True).stderr
    assert parse_executed_stages(run_vocfv("run", *build_arguments("mean-logits", voc, directory)))[0] == "extract"
    copied_directory = shutil.copytree(directory, Path("copy").absolute())
    run_vocfv("run", *build_arguments("mean-logits", voc, copied_directory, work="fresh"))
    np.testing.assert_array_equal(
        read_hdf5_array("out/scores.h5", "scores"), read_hdf5_array("fresh/scores.h5", "scores")
    )


@needs_torch
def test_checkpoint_change_during_a_run_raises_an_error(models_directory, photograph):
    """The same check stops a cluster worker whose weights differ from the client's."""
    directory = shutil.copytree(models_directory / "resnet", Path("local-model").absolute())
    descriptor = Network(model=str(directory), sizes=(64,)).with_output_cache(lambda _, compute: compute())
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0] * 3, "image_std": [1] * 3}))
    with pytest.raises(ValueError, match="than this run began with"):
        descriptor.extract_patches(photograph, create_cpu_device())


@needs_torch
def test_relative_model_path_resolves_from_another_working_directory(models_directory, voc, monkeypatch):
    shutil.copytree(models_directory / "convnext", "nets/local-model")
    run_vocfv("run", *build_arguments("mean-logits", voc, "nets/local-model"))
    monkeypatch.chdir("out")
    scores = run_predict_for_scores(voc / "JPEGImages/000024.jpg", ".")
    np.testing.assert_allclose(scores, read_hdf5_array("scores.h5", "scores")[0], atol=2e-3)


@needs_torch
def test_clean_keeps_the_outputs_of_an_unfinished_run(models_directory, voc):
    run_vocfv(
        "run",
        *build_arguments("mean-logits", voc, models_directory / "resnet", "vocabulary.size=50000"),
        expect_failure=True,
    )
    assert "not finished" in run_vocfv("clean", "mean-logits", "--work", "out", expect_failure=True).stderr
    assert list(Path("out").rglob("*.npz"))


@needs_torch
@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("vit", "classifies whole images only"),
        ("headless", "has no weights for classifier"),
        ("resnet", "pca.dim: 256 is more than the descriptor's 20"),
        ("absent", "is not a directory"),
        (".", "has no config.json"),
    ],
)
def test_unsuitable_model_is_rejected(model, message, models_directory, voc):
    assert (
        message
        in run_vocfv(
            "run", *build_arguments("semantic-fv", voc, models_directory / model, "pca.dim=256"), expect_failure=True
        ).stderr
    )
    assert not list(Path("out").glob("*.h5"))


def test_missing_extra_error_includes_the_install_command(voc, monkeypatch):
    monkeypatch.setattr(pretrained.checkpoint, "find_spec", lambda name: None)
    assert (
        'pip install ".[deep]"'
        in run_vocfv("run", *build_arguments("deep-fv", voc, "/no/model"), expect_failure=True).stderr
    )


@needs_torch
@pytest.mark.parametrize("window", [1, 2])
def test_network_attributions_sum_to_the_score_and_cover_the_image(models_directory, voc, window, pixels):
    descriptor = f"{{kind: network, model: {models_directory / 'dino'}, sizes: [48, 64], window: {window}}}"
    settings = [*SMALL_FISHER_OVERRIDES, f"descriptor={descriptor}"]
    run_vocfv("run", "deep-fv", "--data", voc, "--work", "out", *(f"--set={setting}" for setting in settings))
    model = voc_fv.load_model("out", "cpu")
    *attributions_by_size, pooled = list(model.explainer(pixels).iter_attributions(0))
    total = sum(attributions.values.sum() for attributions in (*attributions_by_size, pooled))
    assert total == pytest.approx(model.scores(pixels)[0, 0] - model.biases[0], abs=1e-3)
    np.testing.assert_allclose(pooled.boxes, [[0.5, 0.5, 1, 1]] * 2)
    centers, box_sizes = np.hsplit(attributions_by_size[0].boxes, 2)
    np.testing.assert_allclose(
        [(centers - box_sizes / 2).min(axis=0), (centers + box_sizes / 2).max(axis=0)], [[0, 0], [1, 1]], atol=1e-6
    )
