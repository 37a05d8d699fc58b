"""Compares each documented network family with its library's own pipeline, on tiny models with random weights."""

import json
from importlib.util import find_spec

import numpy as np
import pytest
from helpers.references import compute_relative_error
from PIL import Image

import voc_fv
from voc_fv.descriptors.pretrained import runtime

torch = pytest.importorskip("torch", reason='needs the extra "deep"')
transformers = pytest.importorskip("transformers", reason='needs the extra "deep"')

IMAGE_SIZE = 64
SQUARE_SIZE = {"height": IMAGE_SIZE, "width": IMAGE_SIZE}
SHORTEST_EDGE_SIZE = {"shortest_edge": IMAGE_SIZE}
NORMALIZATION = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
BIT_PROCESSOR = {"image_processor_type": "BitImageProcessor"}
ENCODER_CONFIG = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
VIT_CONFIG = ENCODER_CONFIG | {"patch_size": 8, "image_size": IMAGE_SIZE}
TEXT_CONFIG = ENCODER_CONFIG | {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 1}
EFFICIENTNET_CONFIG = {"width_coefficient": 0.25, "depth_coefficient": 0.1, "hidden_dim": 320}
MOBILEVIT_CONFIG = {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8, 8, 8, 8, 8, 8, 24], "num_attention_heads": 2}
SWIN_CONFIG = {"image_size": IMAGE_SIZE, "embed_dim": 12, "depths": [2, 2], "num_heads": [2, 2], "window_size": 4}

# The model class, its config, its processor's settings, and the number of class and register tokens.
FAMILIES = {
    "resnet": ("ResNetForImageClassification", {"hidden_sizes": [8, 24], "depths": [1, 1]}, {"crop_pct": 1}, 0),
    "convnext": ("ConvNextModel", {"num_stages": 2, "hidden_sizes": [8, 24], "depths": [1, 1]}, {"crop_pct": 1}, 0),
    "efficientnet": ("EfficientNetModel", EFFICIENTNET_CONFIG, {"size": SQUARE_SIZE, "include_top": True}, 0),
    "mobilevit": ("MobileViTModel", MOBILEVIT_CONFIG, {}, 0),
    "vit": ("ViTForImageClassification", VIT_CONFIG, {"size": SQUARE_SIZE}, 1),
    "not normalized": ("ViTModel", VIT_CONFIG, {"size": SQUARE_SIZE, "do_normalize": False}, 1),
    "dinov2": ("Dinov2Model", VIT_CONFIG, BIT_PROCESSOR, 1),
    "dinov2 with registers": ("Dinov2WithRegistersModel", VIT_CONFIG | {"num_register_tokens": 4}, BIT_PROCESSOR, 5),
    "clip": ("CLIPModel", {"vision_config": VIT_CONFIG, "text_config": TEXT_CONFIG}, {}, 1),
    "siglip": ("SiglipModel", {"vision_config": VIT_CONFIG, "text_config": TEXT_CONFIG}, {"size": SQUARE_SIZE}, 0),
    "swin": ("SwinForImageClassification", SWIN_CONFIG, {"size": SQUARE_SIZE}, 0),
}
# The architecture, its arguments, and the number of class and register tokens.
TIMM_MODELS = {
    "convolutions": ("test_resnet", {}, 0),
    "vit": ("test_vit", {"img_size": IMAGE_SIZE, "depth": 1}, 1),
    "swin": ("swin_tiny_patch4_window7_224", {"img_size": IMAGE_SIZE, "depths": [2, 2], "num_heads": [2, 2]}, 0),
}


@pytest.fixture(autouse=True)
def force_float32(monkeypatch):
    monkeypatch.setattr(runtime, "select_cpu_precision", lambda: "float32")


@pytest.fixture
def pixels(rng):
    """A random RGB image of the processors' input size, so that they neither resize nor crop it."""
    return rng.integers(0, 256, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)


def randomize_weights(model):
    """Reinitialize `model` so that its output depends on its input, and return it in eval mode.

    With the default initialization, some models have tiny weights, or a layer that is scaled by zero.
    """
    torch.manual_seed(0)
    for name, weights in model.named_parameters():
        if weights.ndim > 1:
            torch.nn.init.normal_(weights, std=weights[0].numel() ** -0.5)
        elif not name.endswith("bias"):
            torch.nn.init.uniform_(weights, 0.5, 1.5)
    if batch_norms := [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]:
        for layer in batch_norms:
            layer.momentum = 1
        with torch.no_grad():
            model.train()(torch.randn(8, 3, IMAGE_SIZE, IMAGE_SIZE))
    return model.eval()


def save_model(family, model_directory):
    """Save a random model of `family` to `model_directory`, and return its vision backbone."""
    class_name, config, processor_settings, _ = FAMILIES[family]
    model_class = getattr(transformers, class_name)
    model = randomize_weights(model_class(model_class.config_class(**config)))
    model.save_pretrained(model_directory)
    settings = {"size": SHORTEST_EDGE_SIZE, "crop_size": SQUARE_SIZE} | NORMALIZATION | processor_settings
    (model_directory / "preprocessor_config.json").write_text(json.dumps(settings))
    return getattr(model, "vision_model", model.base_model)


def extract_vectors(pixels, model_directory, sizes=(IMAGE_SIZE,), **settings):
    """Return vocfv's descriptors of `pixels` for the model in `model_directory`, with the descriptor `settings`."""
    return voc_fv.dense_network(pixels, model_directory, sizes=list(sizes), device="cpu", **settings).vectors


def assert_close_in_float16(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3 * float(expected.abs().mean()))


def assert_same_features(pixels, model_directory, tokens, pooler_output, prefix_token_count):
    """Assert that vocfv's outputs for `pixels` and the model in `model_directory` match `tokens` and `pooler_output`.

    The first `prefix_token_count` rows of `tokens` are class and register tokens.
    """
    patches = tokens[prefix_token_count:]
    assert_close_in_float16(extract_vectors(pixels, model_directory), patches)
    assert_close_in_float16(extract_vectors(pixels / 255, model_directory), patches)
    pooled = torch.cat([tokens[0], patches.mean(0)]) if prefix_token_count else pooler_output.flatten()
    assert_close_in_float16(extract_vectors(pixels, model_directory, output="pooled"), pooled[None])
    assert np.abs(extract_vectors(255 - pixels, model_directory) - patches.numpy()).mean() > 0.05 * patches.abs().mean()
    # Other sizes and aspect ratios are accepted too.
    assert len(extract_vectors(pixels[:20], model_directory, sizes=[96])) > len(patches)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_features_match_transformers(family, pixels, tmp_path):
    model = save_model(family, tmp_path)
    outputs = model(
        **transformers.AutoImageProcessor.from_pretrained(tmp_path)(Image.fromarray(pixels), return_tensors="pt")
    )
    hidden_state = outputs.last_hidden_state[0]
    tokens = hidden_state.flatten(1).T if hidden_state.ndim == 3 else hidden_state
    assert_same_features(pixels, tmp_path, tokens, outputs.pooler_output, FAMILIES[family][-1])


@pytest.mark.skipif(not find_spec("timm"), reason='needs the extra "timm"')
@pytest.mark.parametrize("family", TIMM_MODELS)
@torch.no_grad()
def test_features_match_timm(family, pixels, tmp_path):
    import timm

    architecture, arguments, prefix_token_count = TIMM_MODELS[family]
    scaling = {
        "input_size": (3, IMAGE_SIZE, IMAGE_SIZE),
        "crop_pct": 1,
        "mean": NORMALIZATION["image_mean"],
        "std": NORMALIZATION["image_std"],
    }
    model = randomize_weights(timm.create_model(architecture, pretrained_cfg_overlay=scaling, **arguments))
    timm.models.save_for_hf(model, tmp_path, model_args=arguments, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    hidden_state = model.forward_features(transform(Image.fromarray(pixels))[None])
    tokens = {
        "convolutions": hidden_state[0].flatten(1).T,
        "vit": hidden_state[0],
        "swin": hidden_state[0].flatten(0, 1),
    }[family]
    assert_same_features(
        pixels, tmp_path, tokens, model.forward_head(hidden_state, pre_logits=True), prefix_token_count
    )


def test_swin_features_are_independent_of_previous_images(pixels, tmp_path):
    save_model("swin", tmp_path)
    expected = extract_vectors(pixels, tmp_path)
    assert len(extract_vectors(pixels[:16], tmp_path, sizes=[32])) == 4 * 8  # no narrower than a window
    np.testing.assert_array_equal(extract_vectors(pixels, tmp_path), expected)


@torch.no_grad()
def test_mean_std_scaling_ignores_do_normalize(pixels, tmp_path):
    model = save_model("not normalized", tmp_path)
    batch = (
        torch.tensor((pixels / 255 - NORMALIZATION["image_mean"]) / NORMALIZATION["image_std"])
        .float()
        .permute(2, 0, 1)[None]
    )
    assert_close_in_float16(
        extract_vectors(pixels, tmp_path, scaling="mean-std"), model(batch).last_hidden_state[0, 1:]
    )


def test_processor_settings_are_read_from_nested_processor_config(pixels, tmp_path):
    save_model("clip", tmp_path)
    expected = extract_vectors(pixels, tmp_path)
    processor_path = tmp_path / "preprocessor_config.json"
    settings = json.loads(processor_path.read_text())
    processor_path.unlink()
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": settings}))
    np.testing.assert_array_equal(extract_vectors(pixels, tmp_path), expected)
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": settings | {"image_std": 1}}))
    assert not np.allclose(extract_vectors(pixels, tmp_path), expected, atol=0.01)


@pytest.mark.parametrize("family", ["resnet", "mobilevit", "swin", "dinov2"])
@torch.no_grad()
def test_bfloat16_features_match_transformers(family, pixels, tmp_path, monkeypatch):
    """On CPUs with bfloat16 support, this also tests the reordered oneDNN weights."""
    monkeypatch.setattr(runtime, "select_cpu_precision", lambda: "bfloat16")
    model = save_model(family, tmp_path).to(torch.bfloat16).to(memory_format=torch.channels_last)
    batch = transformers.AutoImageProcessor.from_pretrained(tmp_path)(
        Image.fromarray(pixels), return_tensors="pt"
    ).pixel_values
    hidden_state = model(batch.to(torch.bfloat16, memory_format=torch.channels_last)).last_hidden_state[0].float()
    tokens = hidden_state.flatten(1).T if hidden_state.ndim == 3 else hidden_state
    assert compute_relative_error(extract_vectors(pixels, tmp_path), tokens[FAMILIES[family][-1] :].numpy()) < 0.02


@pytest.mark.parametrize("bias", [True, False])
@torch.no_grad()
def test_int16_features_match_transformers(bias, pixels, tmp_path, monkeypatch):
    """One linear layer has an input width that the int16 kernel does not support."""
    monkeypatch.setattr(runtime, "select_cpu_precision", lambda: "int16")
    wide_config = VIT_CONFIG | {"hidden_size": 64, "intermediate_size": 40, "qkv_bias": bias}
    monkeypatch.setitem(FAMILIES, "wide", ("ViTModel", wide_config, {"size": SQUARE_SIZE}, 1))
    model = save_model("wide", tmp_path)
    batch = transformers.AutoImageProcessor.from_pretrained(tmp_path)(
        Image.fromarray(pixels), return_tensors="pt"
    ).pixel_values
    actual = extract_vectors(pixels, tmp_path)
    assert compute_relative_error(actual, model(batch).last_hidden_state[0, 1:].numpy()) < 1e-3
    mean_std_vectors = extract_vectors(pixels, tmp_path, scaling="mean-std")
    monkeypatch.setattr(runtime, "select_cpu_precision", lambda: "float32")
    assert not np.array_equal(actual, extract_vectors(pixels, tmp_path))
    np.testing.assert_array_equal(mean_std_vectors, extract_vectors(pixels, tmp_path, scaling="mean-std"))
