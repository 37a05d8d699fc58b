"""Compatibility of the estimators with scikit-learn and OpenCV."""

import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import CLASSES, create_striped_image, write_class_directories
from helpers.encoders import ENCODER_CLASSES
from helpers.references import compute_relative_error
from sklearn import mixture
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.utils import estimator_checks

from voc_fv import DenseHog, DirichletMixture, FisherEncoder, GaussianMixture, ImageEncoder, dense_hog, fisher_vector
from voc_fv.descriptors import Hog
from voc_fv.images import ImageSize


@estimator_checks.parametrize_with_checks([GaussianMixture(2, max_iter=5)])
def test_gaussian_mixture_passes_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "estimator",
    [DenseHog(), ImageEncoder(), DirichletMixture(), *(encoder_type() for encoder_type in ENCODER_CLASSES)],
    ids=repr,
)
@pytest.mark.parametrize(
    "check",
    [
        "estimator_cloneable",
        "estimator_repr",
        "no_attributes_set_in_init",
        "parameters_default_constructible",
        "get_params_invariance",
        "set_params",
        "do_not_raise_errors_in_init_or_set_params",
        "valid_tag_types",
        "mixin_order",
    ],
)
def test_estimators_pass_the_scikit_learn_checks_that_need_no_data(estimator, check):
    getattr(estimator_checks, f"check_{check}")(type(estimator).__name__, estimator)


def test_dense_hog_parameters_match_config_keys_and_defaults():
    assert DenseHog().get_params() == Hog().model_dump(exclude={"kind"}) | ImageSize().model_dump()


def test_gaussian_mixture_methods_match_scikit_learn(rng):
    rows = rng.normal(size=(300, 3)) * [1, 2, 3]
    gmm = GaussianMixture(4, random_state=0).fit(rows)
    reference_gmm = mixture.GaussianMixture(4, covariance_type="diag")
    reference_gmm.weights_ = gmm.weights_
    reference_gmm.means_ = gmm.means_
    reference_gmm.precisions_cholesky_ = gmm.precisions_**0.5
    for method in ("score", "score_samples", "predict", "predict_proba"):
        np.testing.assert_allclose(getattr(gmm, method)(rows), getattr(reference_gmm, method)(rows), atol=1e-5)


def test_grid_search_fits_a_pipeline_on_image_paths():
    paths = sorted(write_class_directories(Path("photos")).glob("*/*"))
    labels = [path.parent.name for path in paths]
    pipeline = make_pipeline(DenseHog([4]), FisherEncoder(4, pca_dim=8, random_state=0), LinearSVC())
    grid = {"densehog__step": np.arange(4, 6), "fisherencoder__n_components": np.array([2, 4])}
    search = GridSearchCV(clone(pipeline), grid, cv=2, error_score="raise").fit(paths, labels)
    assert search.best_score_ > 0.9
    unpickled = pickle.loads(pickle.dumps(search.best_estimator_))
    np.testing.assert_array_equal(unpickled.decision_function(paths), search.decision_function(paths))


def test_encoder_matches_fisher_vector_for_lazy_and_in_memory_bags(rng):
    images = [np.asarray(create_striped_image([name], rng)) for name in CLASSES * 2]
    lazy_bags = DenseHog().transform(images)
    np.testing.assert_array_equal(lazy_bags[1], dense_hog(images[1], min_gradient=0.001).vectors)
    encoder = FisherEncoder(3, pca_dim=None, weights=True, alpha=1, random_state=0).fit(lazy_bags)
    expected = [fisher_vector(rows, encoder.gmm_, 1, True, True) for rows in lazy_bags]
    for bags in (lazy_bags, list(lazy_bags), np.array(list(lazy_bags))):
        assert compute_relative_error(encoder.transform(bags), expected) < 1e-5


def test_fisher_encoder_accepts_opencv_descriptors(photograph):
    images = [photograph, photograph.T.copy(), np.zeros((50, 50), np.uint8)]
    bags = [cv2.SIFT_create().detectAndCompute(image, None)[1] for image in images]
    encoder = FisherEncoder(4, pca_dim=16, random_state=0)
    vectors = encoder.fit_transform(bags)
    assert vectors.shape == (3, 128)
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), [1, 1, 0], atol=1e-6)
    with pytest.raises(ValueError, match=r"\(T, 128\)"):
        encoder.transform(bags[0])


def test_em_warns_when_it_has_not_converged(rng, recwarn):
    rows = rng.normal(size=(600, 4))
    GaussianMixture(2, max_iter=1000, random_state=0).fit(rows)
    FisherEncoder(2, random_state=0).fit([rows])
    assert not recwarn
    with pytest.warns(ConvergenceWarning):
        GaussianMixture(5, max_iter=2, random_state=0).fit(rows)
    with pytest.warns(ConvergenceWarning):
        FisherEncoder(5, max_iter=1, random_state=0).fit([rows])
