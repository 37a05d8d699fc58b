"""Files written by a released version must be fully readable by every later version. Never regenerate the fixtures."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    build_tiny_arguments,
    copy_model_with_edited_config,
    read_hdf5_array,
    run_predict_for_scores,
    run_vocfv,
)

import voc_fv
from voc_fv import store
from voc_fv.store.stage_file import FORMAT_VERSION

FIXTURE_DIRECTORIES = {
    version: Path(__file__).parents[1] / f"format-{version}" for version in range(1, FORMAT_VERSION + 1)
}


@pytest.mark.parametrize("version", FIXTURE_DIRECTORIES)
def test_every_array_of_every_stage_file_is_readable(version):
    stages = set()
    for path in FIXTURE_DIRECTORIES[version].glob("*.h5"):
        assert f"format {version}" in run_vocfv("info", path).stdout
        with store.open_stage_file(path) as file:
            stages.add(file.header.stage)
            for name, (expected_shape, _) in file.describe_arrays().items():
                assert np.shape(file.read(name)) == expected_shape, name
    assert stages == {"extract", "fit-pca", "fit-gmm", "encode", "train", "eval"}


@pytest.mark.parametrize("directory", FIXTURE_DIRECTORIES.values(), ids=FIXTURE_DIRECTORIES)
def test_stored_model_reproduces_its_stored_scores(directory):
    with store.open_stage_file(directory / "scores.h5") as file:
        expected = file.read("scores")[file.read("ids").index("000024")]
    np.testing.assert_allclose(voc_fv.load_model(directory).scores(directory / "000024.jpg")[0], expected, atol=1e-3)


@pytest.mark.parametrize("name", ["windows", "codebook", "dirichlet"])
def test_calibrated_model_reproduces_its_scores_probabilities_and_labels(name):
    directory = FIXTURE_DIRECTORIES[3] / name
    expected = json.loads((directory / "expected.json").read_text())
    input_path = directory / expected["input"]
    loaded_model = voc_fv.load_model(directory, "cpu")
    unpickled_model = pickle.loads(pickle.dumps(loaded_model))
    for model in (loaded_model, unpickled_model):
        np.testing.assert_allclose(model.scores(input_path)[0], expected["scores"], atol=1e-3)
        np.testing.assert_allclose(model.predict_proba(input_path)[0], expected["probabilities"], atol=1e-3)
        assert model.predict(input_path) == [expected["labels"]]
    for path in directory.glob("*.h5"):
        assert "format 3" in run_vocfv("info", path).stdout


def test_llc_model_without_a_search_setting_uses_faiss(voc, monkeypatch):
    monkeypatch.setattr("voc_fv.vocabularies.neighbors.MAX_EXACT_SEARCH_SIZE", 100)
    settings = ["encoder.kind=llc", "encoder.search=faiss", "vocabulary.size=1200", "vocabulary.max_iter=1"]
    run_vocfv("run", *build_tiny_arguments(voc, *settings))
    with copy_model_with_edited_config("old.h5") as config:
        del config["encoder"]["search"]
    assert voc_fv.load_model("old.h5").config.encoder.search == "faiss"
    actual = run_predict_for_scores(voc / "JPEGImages/000024.jpg", "old.h5")
    np.testing.assert_allclose(actual, read_hdf5_array("out/scores.h5", "scores")[0], atol=1e-3)


def test_saving_or_pickling_an_older_model_keeps_its_numerics():
    model = voc_fv.load_model(Path(__file__).parents[1] / "format-2", "cpu")
    model.save("copy.h5")
    for copy in (voc_fv.load_model("copy.h5"), pickle.loads(pickle.dumps(model))):
        assert all(channel.without_anchors for channel in copy.embedder.channels.values())
        assert copy.calibration is None and copy.get_settings() == model.get_settings()
