"""The bag encoders, against reference formulas and scikit-learn's conventions."""

import pickle

import numpy as np
import pytest
from helpers import CLASSES, create_striped_image
from helpers.encoders import ENCODER_CLASSES
from helpers.references import compute_relative_error
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

import voc_fv


@pytest.fixture
def bags(rng):
    """Four bags of probability vectors, which every encoder accepts."""
    return [rng.dirichlet(rng.uniform(2, 9, 6), count).astype(np.float32) for count in (90, 150, 40, 200)]


def compute_vlad(rows, words):
    """Return the (K, P) sums of the residuals of the (T, P) `rows` from their nearest `words`."""
    nearest = cdist(rows, words).argmin(axis=1)
    return np.array([(rows[nearest == k] - word).sum(axis=0) for k, word in enumerate(words)])


def count_assignments(rows, words):
    """Return the (K,) numbers of `rows` that are nearest to each of `words`."""
    return np.bincount(cdist(rows, words).argmin(axis=1), minlength=len(words))


def compute_super_vector(rows, words):
    """Return the (K, 1 + P) super vector of `rows` for the codebook `words`, with s = 0.3."""
    roots = np.sqrt(count_assignments(rows, words) / len(rows))[:, None]
    return np.hstack([0.3 * roots, compute_vlad(rows, words) / len(rows) / np.maximum(roots, 1e-30)])


def compute_llc(rows, words):
    """Return the (K,) max-pooled LLC codes of `rows` for the codebook `words`, with 2 neighbors and beta = 0.01."""
    codes = np.zeros((len(rows), len(words)))
    for code, row, neighbors in zip(codes, rows, cdist(rows, words).argsort(axis=1)[:, :2], strict=True):
        gram = (words[neighbors] - row) @ (words[neighbors] - row).T
        weights = np.linalg.solve(gram + 0.01 * np.trace(gram) * np.eye(2), np.ones(2))
        code[neighbors] = weights / weights.sum()
    return codes.max(axis=0)


@pytest.mark.parametrize(
    ("encoder", "reference"),
    [
        (voc_fv.VladEncoder(), compute_vlad),
        (voc_fv.VladEncoder(per_component=True), lambda rows, words: normalize(compute_vlad(rows, words), "l1")),
        (voc_fv.BagOfWordsEncoder(), count_assignments),
        (voc_fv.SuperVectorEncoder(s=0.3), compute_super_vector),
        (voc_fv.LlcEncoder(neighbours=2, beta=0.01, alpha=0.5), compute_llc),
    ],
)
def test_encoder_matches_its_reference_formula(encoder, reference, bags):
    vectors = encoder.set_params(n_components=5, pca_dim=4, random_state=0).fit_transform(bags)
    projected = [(bag - encoder.pca_.mean) @ encoder.pca_.components.T for bag in bags]
    raw_vectors = np.array([reference(rows, encoder.cluster_centers_).ravel() for rows in projected])
    assert compute_relative_error(vectors, normalize(np.sign(raw_vectors) * np.abs(raw_vectors) ** 0.5)) < 1e-4


def test_dirichlet_encoder_matches_dirichlet_fisher_vector(bags):
    encoder = voc_fv.DirichletEncoder(3, random_state=0).fit(bags)
    expected = [voc_fv.dirichlet_fisher_vector(bag, encoder.dmm_, 0.5, True) for bag in bags]
    assert compute_relative_error(encoder.transform(bags), expected) < 1e-5
    with pytest.raises(ValueError, match="probability vectors"):
        encoder.transform([2 * bags[0]])


@pytest.mark.parametrize("encoder_type", ENCODER_CLASSES)
def test_encoder_follows_scikit_learn_conventions(encoder_type, bags):
    encoder = encoder_type(3, random_state=0)
    for method in (lambda: encoder.transform(bags), encoder.get_feature_names_out):
        with pytest.raises(NotFittedError):
            method()
    initial_params = encoder.get_params()
    vectors = encoder.fit_transform(iter([*bags, None]))
    assert encoder.get_params() == initial_params and encoder.n_features_in_ == 6
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), [1, 1, 1, 1, 0], atol=1e-6)
    for encoder_copy in (pickle.loads(pickle.dumps(encoder)), clone(encoder).fit([*bags, None])):
        np.testing.assert_array_equal(encoder_copy.transform(bags), vectors[:-1])
    names = encoder.get_feature_names_out()
    assert names.dtype == object and len(set(names)) == len(names) == vectors.shape[1]
    with pytest.raises(ValueError, match="input_features"):
        encoder.get_feature_names_out(["one"])


def test_feature_names_match_their_columns(bags):
    encoder = voc_fv.FisherEncoder(3, pca_dim=None, weights=True, alpha=1, random_state=0).fit(bags)
    gmm = encoder.gmm_
    rows = bags[0]
    columns = dict(zip(encoder.get_feature_names_out(), encoder.transform([rows])[0], strict=True))
    posteriors = gmm.predict_proba(rows)[:, 1]
    standardized = (rows - gmm.means_[1]) / gmm.covariances_[1] ** 0.5
    ratio = (posteriors @ standardized[:, 4]) / (posteriors @ (standardized[:, 2] ** 2 - 1) / 2**0.5)
    assert columns["mean_1_4"] / columns["sigma_1_2"] == pytest.approx(ratio, rel=1e-3)
    assert list(columns)[-2:] == ["weight_1", "weight_2"]


def test_pipeline_and_image_encoder_return_feature_names(rng):
    images = [np.asarray(create_striped_image([name], rng)) for name in CLASSES]
    pipeline = make_pipeline(voc_fv.DenseHog([4]), voc_fv.SuperVectorEncoder(2, pca_dim=1, random_state=0))
    names = pipeline.set_output(transform="default").fit(images).get_feature_names_out()
    assert names.tolist() == ["count_0", "residual_0_0", "count_1", "residual_1_0"]
    encoder = voc_fv.ImageEncoder("fast", {"vocabulary.size": 2, "pooling.grids": [[1, 2]]})
    column_count = encoder.fit_transform(images).shape[1]
    names = encoder.get_feature_names_out()
    assert (len(names), names[0], names[-1]) == (column_count, "hog_region0_mean_0_0", "colour_region1_sigma_1_47")
