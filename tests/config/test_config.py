"""Tests for config loading, overrides and validation errors."""

import json
import re
from pathlib import Path

import pytest

from voc_fv.config import Config, load_config
from voc_fv.descriptors import Network, Precomputed, Sift
from voc_fv.encoders import Llc, SuperVector
from voc_fv.errors import ConfigError
from voc_fv.evaluation.published import TABLE_1
from voc_fv.support.settings import flatten_settings


def load_config_from_text(text, *overrides):
    """Write the YAML `text` to custom.yaml, and load it with `overrides`."""
    Path("custom.yaml").write_bytes(text.encode())
    return load_config("custom.yaml", overrides)


def test_bundled_configs_have_the_published_vector_dimensions():
    dimensions = {name: load_config(name).vector_dim for name in TABLE_1}
    assert dimensions["exp1"] == dimensions["exp2"] == 2 * 512 * 96 + 511
    assert [dimensions[name] // 1000 for name in ("llc", "sv", "ifk", "ifk-sp", "ifk-fine-sp")] == [
        200,
        1056,
        40,
        327,
        327,
    ]


def test_yaml_accepts_bom_crlf_exponents_and_empty_documents():
    config = load_config_from_text(
        "\ufeffvocabulary:\r\n  tol: 1e-4\r\ndata: {train: no}\r\ndescriptor: {step: 2}\r\n", "svm.c=1e2", "pca=null"
    )
    assert (config.vocabulary.tol, config.data.train, config.svm.c, config.pca) == (0.0001, "no", 100, None)
    assert load_config_from_text("# nothing") == Config()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("vocabulary: {sise: 4}", "vocabulary.sise: unknown key. Did you mean 'size'?"),
        ("normalise: {alpha: 1}", "normalise: unknown key. Did you mean 'normalize'?"),
        ("descriptor: {kind: sift, smothing: 0}", "descriptor.smothing: unknown key. Did you mean 'smoothing'?"),
        ("pca: {dims: 4}", "pca.dims: unknown key. Did you mean 'dim'?"),
        ("seed: 1\nseed: 2", 'line 2: found duplicate key "seed". Keep one'),
        ("pca: {dim: 9.5}", "pca.dim: should be an integer"),
        ("pca: {dim: true}", "pca.dim: should be an integer"),
        ("pca: {dim: 200}", "pca.dim: 200 is more than the descriptor's 144"),
        ("pca: 96", "pca: should be a section"),
        ("svm: {c: -1}", "svm.c: should be greater than 0 or 'auto', not -1"),
        ("normalize: {alpha: .nan}", "normalize.alpha: should be"),
        ("descriptor: {cell_sizes: 4}", "descriptor.cell_sizes: should be a list"),
        ("descriptor: {cell_sizes: []}", "descriptor.cell_sizes: should be a non-empty list"),
        ("descriptor: {cell_sizes: [4, 0]}", "descriptor.cell_sizes: should be greater than 0, not 0"),
        (
            "descriptor: {kind: surf}",
            "descriptor.kind: should be one of 'hog', 'sift', 'colour', 'network', 'precomputed', not 'surf'",
        ),
        ("pooling: {grids: [[2]]}", "pooling.grids: should be a pair"),
        ("vocabulary: {samples: 5}", "vocabulary.samples: must be at least 512"),
        ("encoder: {kind: dirichlet}", "encoder.kind: dirichlet needs descriptors that are probability vectors"),
        ("{encoder: {kind: dirichlet}, descriptor: {kind: network, output: logits}, pca: null}", "probability vectors"),
        ("{encoder: {kind: dirichlet}, descriptor: {kind: network, output: probabilities}}", "Use pca: null"),
        ("{encoder: {kind: bow}, normalize: {per_component: true}}", "one value per word"),
        ("descriptor: {mirror: true}", "descriptor.mirror: needs an even"),
        ("channels: {a: {pca: {dims: 4}}}", "channels.a.pca.dims: unknown key. Did you mean 'dim'?"),
        ("channels: {a: {wieght: 4}}", "channels.a.wieght: unknown key. Did you mean 'weight'?"),
        ("channels: {a: {descriptor: {kind: colour}, pca: {dim: 99}}}", "channel a: pca.dim: 99 is more"),
        ("channels: {../a: {}}", "is used in file names"),
        ("{descriptor: {kind: precomputed}, augment: {test: {flip: true}}}", "flips and crops need images"),
        ("descriptor: {kind: precomputed, width: 64}", "pca.dim: 96 is more than the descriptor's 64"),
        ("channels: {a: {descriptor: {kind: precomputed}}, b: {}}", "all must share a precomputed descriptor"),
        ("channels: [a]", "channels: should be a section"),
        ("svm: {c: 1", "line 1: not valid YAML"),
        ("- 1", "expected sections"),
        pytest.param("seed: " + "[" * 5000, "nests over 32 deep", id="deep"),
        ("pca: &a {dim: *a}", "nests over 32 deep"),
        pytest.param(
            "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(14)),
            "expands to over 100,000 values",
            id="aliases",
        ),
        ("svm: {loss: squared, c: 1000000}", "svm.c: must lie between 0.000001 and 10,000 for the squared loss"),
        ("image: {max_side: 1000000000000}", "image.max_side: should be less than or equal to 100000"),
        ("image: {max_side: 90000, min_side: 90000}", "image.min_side: should be less than or equal to 4096"),
        ("descriptor: {cell_sizes: [4, 1000000000000]}", "descriptor.cell_sizes: should be less than or equal to 4096"),
        ("pooling: {grids: [[100000, 100000]]}", "pooling.grids: should be less than or equal to 64"),
    ],
)
def test_invalid_config_error_names_the_key_and_the_fix(text, message):
    with pytest.raises(ConfigError, match=rf"^custom\.yaml.*{re.escape(message)}"):
        load_config_from_text(text)


@pytest.mark.parametrize(
    ("override", "message"), [("svm.c", "KEY=VALUE"), ("seed.x=1", "has no keys"), ("svm.C=1", "svm.C")]
)
def test_invalid_override_raises_config_error(override, message):
    with pytest.raises(ConfigError, match=message):
        load_config_from_text("seed: 0", override)


def test_unknown_config_name_suggests_a_bundled_config():
    with pytest.raises(ConfigError, match="Did you mean 'quick'"):
        load_config("quik")


def test_every_setting_is_documented():
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text(encoding="utf-8")
    for config in (
        Config(),
        Config(descriptor=Precomputed()),
        load_config("demo", ["windows.channels=[a]", "channels={a: {}}"]).model_copy(update={"channels": {}}),
        Config(descriptor=Sift(), encoder=Llc()),
        Config(descriptor=Network(), encoder=SuperVector()),
    ):
        assert [key for key, _ in flatten_settings(config.model_dump()) if f"`{key}`" not in manual] == []


def test_best_boxes_is_best_with_windows():
    best, with_boxes = load_config("best"), load_config("best-boxes")
    channels = {name: with_boxes.channels[name] for name in best.channels}
    assert with_boxes.model_copy(update={"channels": channels, "windows": None}) == best
    assert with_boxes.channels.keys() - channels.keys() == set(with_boxes.windows.channels)


def test_large_network_size_increases_max_side_unless_it_is_set():
    assert load_config("deep-fv").image.max_side == 512
    assert load_config("deep-fv", ["descriptor.sizes=[224,800]", "image.min_side=600"]).image.max_side == 1200
    assert load_config("deep-fv", ["descriptor.sizes=[800]", "image.max_side=512"]).image.max_side == 512


@pytest.mark.parametrize("path", [r"C:\Users\me", r"D:\data", r"C:\temp\new", r"E:\Pictures", r".\train", r"my\images"])
def test_double_quoted_windows_path_error_suggests_working_quotes(path):
    for arguments in ([f'data: {{root: "{path}"}}'], ["", f'data.root="{path}"']):
        with pytest.raises(ConfigError, match=r"line 1: .*single quotes"):
            load_config_from_text(*arguments)
    assert str(load_config_from_text(f"data: {{root: '{path}'}}").data.root) == str(Path(path))
    assert str(load_config_from_text(f"data: {{root: {json.dumps(path)}}}").data.root) == str(Path(path))
