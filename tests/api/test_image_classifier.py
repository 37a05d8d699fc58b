"""`ImageClassifier` and `run_experiment`, against the command line and within scikit-learn."""

import io
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    CLASSES,
    TINY_SETTINGS,
    build_tiny_arguments,
    create_striped_image,
    read_hdf5_array,
    read_results_json,
    run_predict_for_scores,
    run_vocfv,
    write_class_directories,
)
from helpers.bags import generate_bag
from PIL import Image
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import voc_fv
from voc_fv import store
from voc_fv.support.yaml_text import parse_yaml

SETTINGS = {key: parse_yaml(value, key) for key, value in (setting.split("=") for setting in TINY_SETTINGS)}


def create_classifier(**settings):
    """Return a small CPU classifier, with `settings` as additional config overrides."""
    return voc_fv.ImageClassifier("demo", SETTINGS | settings, device="cpu")


def generate_images(rng, count):
    """Return `count` striped images that cycle through the three classes, and their class indices."""
    class_indices = np.arange(count) % 3
    return [create_striped_image([CLASSES[index]], rng) for index in class_indices], class_indices


@pytest.mark.parametrize("convert_path", [str, Image.open], ids=["paths", "PIL images"])
def test_the_classifier_saves_the_model_of_a_run_on_the_same_images(convert_path):
    paths = sorted(write_class_directories(Path("photos/train")).glob("*/*"))
    test_paths = sorted(write_class_directories(Path("photos/test"), 2, seed=1).glob("*/*"))
    run_vocfv("run", *build_tiny_arguments("photos", "svm.c=auto", "normalize.information=estimated"))
    classifier = create_classifier(**{"svm.c": "auto", "normalize.information": "estimated"})
    classifier.fit([convert_path(path) for path in paths], [path.parent.name for path in paths])
    np.testing.assert_allclose(
        classifier.decision_function(test_paths), read_hdf5_array("out/scores.h5", "scores"), atol=1e-5
    )

    classifier.save("saved/model.h5")
    np.testing.assert_allclose(
        run_predict_for_scores(test_paths[0], "saved"), run_predict_for_scores(test_paths[0]), atol=1e-5
    )
    with (
        store.open_stage_file(Path("saved/model.h5")) as saved_file,
        store.open_stage_file(Path("out/model.h5")) as run_file,
    ):
        assert saved_file.describe_arrays().keys() == run_file.describe_arrays().keys()
        np.testing.assert_allclose(saved_file.read("novelty/limits"), run_file.read("novelty/limits"), atol=1e-5)
    with pytest.raises(voc_fv.VocfvError, match="did not write it"):
        classifier.save(paths[0])
    with pytest.raises(voc_fv.VocfvError, match="vocfv fit-gmm"):
        classifier.save("out/gmm.h5")


def test_the_classifier_works_in_pipelines_searches_and_grouped_cross_validation(rng):
    images, class_indices = generate_images(rng, 24)
    labels = 10 * class_indices
    groups = np.arange(24) // 3
    classifier = create_classifier()
    assert is_classifier(classifier) and clone(classifier).get_params() == classifier.get_params()
    with pytest.raises(NotFittedError):
        classifier.predict(images)
    accuracies = cross_val_score(classifier, images, labels, cv=GroupKFold(2), groups=groups, params={"groups": groups})
    assert accuracies.min() > 0.8

    pipeline = make_pipeline(FunctionTransformer(lambda batch: [np.asarray(image) for image in batch]), classifier)
    grid = {"imageclassifier__settings": [SETTINGS | {"svm.c": c} for c in (1, 10)]}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss").fit(images, labels)
    predictions = search.predict(images)
    assert predictions.dtype == labels.dtype and (predictions == labels).all()
    assert search.classes_.tolist() == [0, 10, 20]


def test_groups_and_exact_duplicates_share_a_fold(rng):
    images, class_indices = generate_images(rng, 12)
    groups = [f"patient{index // 2}" for index in range(12)]
    classifier = create_classifier().fit([*images, images[0]], [*class_indices, 0], [*groups, "another"])
    assert classifier.model_.training_record.groups.tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 0]


def test_two_classes_have_one_margin_and_an_indicator_matrix_keeps_its_dtype(rng):
    images, class_indices = generate_images(rng, 18)
    classifier = create_classifier().fit(images, class_indices == 1)
    assert ((classifier.decision_function(images) > 0) == classifier.predict(images)).all()
    assert classifier.predict_proba(images).shape == (18, 2)

    indicators = pd.DataFrame({"across": class_indices == 0, "not slanted": class_indices != 2})
    predictions = classifier.fit(images, indicators).predict(images)
    assert predictions.dtype == bool and (predictions == indicators.to_numpy()).all()
    assert classifier.model_.classes == ["across", "not slanted"]


def test_a_classifier_of_bags_pickles_its_model_without_internal_names(rng):
    labels = list(CLASSES) * 6
    bags = [generate_bag(label, rng) for label in labels]
    classifier = voc_fv.ImageClassifier("precomputed", {"vocabulary.size": 3}, device="cpu").fit(bags, labels)
    unpickled = pickle.loads(pickle.dumps(classifier))
    np.testing.assert_array_equal(unpickled.predict_proba(bags), classifier.predict_proba(bags))
    strings = [value for _, value, _ in pickletools.genops(pickle.dumps(classifier.model_)) if isinstance(value, str)]
    assert [value for value in strings if "voc_fv" in value] == ["voc_fv:load_model"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0] * 6, "positives and negatives"), (np.linspace(0, 1, 6), "'continuous'"), ([0, 1], "inconsistent numbers")],
)
def test_invalid_labels_raise_value_errors(labels, message, rng):
    with pytest.raises(ValueError, match=message):
        create_classifier().fit(generate_images(rng, 6)[0], labels)


def test_run_experiment_returns_the_results_of_the_equivalent_command(voc):
    actual_results = voc_fv.run_experiment("demo", data=voc, work_directory="out", settings=SETTINGS, device="cpu")
    assert actual_results == read_results_json() and actual_results["map"] > 0.9
    assert "up to date" in run_vocfv("run", *build_tiny_arguments(voc)).stderr


def test_nullable_labels_missing_groups_and_open_files_are_accepted():
    paths = sorted(write_class_directories(Path("photos"), 4, ("0", "1", "2")).glob("*/*"))
    labels = pd.Series(np.arange(12) // 4, dtype="Int64")
    files = [io.BytesIO(path.read_bytes()) for path in paths]
    classifier = create_classifier().fit(files, labels, [np.nan, None, ""] * 3 + ["a"] * 2 + ["b"])
    assert classifier.predict(paths).dtype.kind == "i"
    assert len(set(classifier.model_.training_record.groups)) == 11
    with pytest.raises(ValueError, match="missing labels; got one at index 11"):
        classifier.fit(paths, [*labels[:-1], None])

    classifier.save("model.h5")
    assert "trained on" in run_vocfv("eval", "model.h5", "--data", "photos").stderr
