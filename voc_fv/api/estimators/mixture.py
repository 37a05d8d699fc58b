"""Gaussian and Dirichlet mixtures as scikit-learn estimators."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import logsumexp, softmax
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state, check_scalar
from sklearn.utils.validation import check_is_fitted, validate_data

from voc_fv.api.functions import as_dmm, as_gmm
from voc_fv.backend import Device, create_cpu_device, select_device
from voc_fv.errors import ConfigError
from voc_fv.sources.bags import as_probabilities
from voc_fv.vocabularies import em
from voc_fv.vocabularies.base import Vocabulary
from voc_fv.vocabularies.dirichlet import Dmm
from voc_fv.vocabularies.gmm import Gmm
from voc_fv.vocabularies.sample import DescriptorSample
from voc_fv.vocabularies.statistics import Scorer

# A vocabulary need not converge, so the encoders warn only if EM still gains this many nats per row.
MIN_WARNING_TOL = 0.05


def create_rng(random_state: Any) -> np.random.Generator:
    """Return a generator for `random_state`. An integer gives the same stream as a config's `seed` of that value."""
    if not isinstance(random_state, Integral | np.random.Generator):
        random_state = check_random_state(random_state).randint(2**31)
    return np.random.default_rng(random_state)


def warn_if_not_converged(fit_state: em.FitState, tol: float) -> None:
    """Issue a `ConvergenceWarning` unless the last EM iteration of `fit_state` gained less than `tol`."""
    if not fit_state.has_converged(tol):
        message = f"EM had not converged after {len(fit_state.log_likelihoods)} iterations. Increase max_iter or tol."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)


class _BaseMixture(DensityMixin, BaseEstimator, ABC):
    """The fitting and scoring methods that the mixture estimators share."""

    _model_type: ClassVar[type[Vocabulary]]

    @abstractmethod
    def _set_parameters(self, model: Any) -> None:
        """Store the parameters of `model`, an instance of `_model_type`, in the fitted attributes."""

    @abstractmethod
    def _get_model(self) -> Any:
        """Return the instance of `_model_type` that the fitted attributes define."""

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the mixture to the (T, D) array `X` by EM. `y` is ignored."""
        check_scalar(self.n_components, "n_components", Integral, min_val=1)
        check_scalar(self.max_iter, "max_iter", Integral, min_val=1)
        check_scalar(self.tol, "tol", Real, min_val=0)
        check_scalar(self.variance_floor, "variance_floor", Real, min_val=0, include_boundaries="neither")
        X = self._validate_input(X, ensure_min_samples=2)
        device = select_device(self.device, self.workers)
        trainer = self._model_type.create_trainer(
            DescriptorSample(self._split_rows(X, device), device), self.variance_floor
        )
        initial_model = self._get_initial_model()
        if initial_model is None:
            initial_model = trainer.initialize_model(self.n_components, create_rng(self.random_state))
        fit_state = em.fit_model(trainer, initial_model, self.max_iter, self.tol)
        warn_if_not_converged(fit_state, self.tol)
        return self._set_fitted_attributes(fit_state)

    def _set_fitted_attributes(self, fit_state: em.FitState) -> Self:
        """Set all fitted attributes from the EM result `fit_state`, and warn if it dropped components."""
        self._set_parameters(fit_state.model)
        self.n_features_in_ = len(fit_state.model.origin)
        self.lower_bounds_ = list(fit_state.log_likelihoods)
        self.lower_bound_ = fit_state.log_likelihoods[-1]
        self.n_iter_ = len(fit_state.log_likelihoods)
        self.converged_ = fit_state.has_converged(self.tol)
        if dropped_count := self.n_components - len(fit_state.model):
            message = f"Dropped {dropped_count} of {self.n_components} components, which had no rows."
            warnings.warn(message, stacklevel=3)
        return self

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean log-likelihood of the rows of the (T, D) array `X`. `y` is ignored."""
        X = self._validate_test_input(X)
        device = select_device(self.device, self.workers)
        scorer = Scorer(self._get_model().to_linear_scores(device, use_float64=X.dtype == np.float64), device)
        return scorer.sum_statistics(self._split_rows(X, device)).log_likelihood / len(X)

    def score_samples(self, X: Any) -> np.ndarray:
        """Return the (T,) log-likelihoods of the rows of the (T, D) array `X`."""
        return self._apply_to_log_joint(X, logsumexp)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the (T, K) posteriors of the components for the (T, D) array `X`."""
        return self._apply_to_log_joint(X, softmax)

    def predict(self, X: Any) -> np.ndarray:
        """Return the (T,) indices of the most probable components for the (T, D) array `X`."""
        return self._apply_to_log_joint(X, np.argmax)

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit the mixture to the (T, D) array `X`, and return `predict(X)`. `y` is ignored."""
        return self.fit(X).predict(X)

    def _apply_to_log_joint(self, X: Any, function: Callable[..., np.ndarray]) -> np.ndarray:
        """Return `function(log_joint, axis=1)`, where log_joint[t, k] = log p(X[t], k) is computed in row blocks."""
        X = self._validate_test_input(X)
        device = create_cpu_device(self.workers)
        linear_scores = self._get_model().to_linear_scores(device)

        def process_block(block: np.ndarray) -> np.ndarray:
            features = linear_scores.feature_map(device.to_device(block), np.float64)
            return function(features @ linear_scores.slopes.T + linear_scores.offsets, axis=1)

        return np.concatenate(list(device.map(process_block, self._split_rows(X, device))))

    def _validate_test_input(self, X: Any) -> np.ndarray:
        """Check that the mixture is fitted, and return `X` validated against `n_features_in_`."""
        check_is_fitted(self)
        return self._validate_input(X, reset=False)

    def _split_rows(self, X: np.ndarray, device: Device) -> list[Any]:
        """Split the (T, D) array `X` into row blocks of a size that suits `device`."""
        return device.split_into_blocks(X, max(self.n_components, X.shape[1]))

    def _validate_input(self, X: Any, **options: Any) -> np.ndarray:
        """Return `X` as a (T, D) float array. `options` are passed to scikit-learn's `validate_data`."""
        return validate_data(self, X, dtype=[np.float32, np.float64], **options)

    def _get_initial_model(self) -> Any:
        """Return the initial model that the parameters specify, or None to let the trainer initialize it."""
        return None


class GaussianMixture(_BaseMixture):
    """A mixture of Gaussians with diagonal covariances. Parameters and attributes follow scikit-learn's.

    Parameters
    ----------
    n_components : K. A component whose posteriors sum to less than 0.5 is dropped, with a warning.
    max_iter, tol : EM stops once the mean log-likelihood gains less than `tol`, or else warns after `max_iter`
    variance_floor : the minimum variance, as a fraction of the data's variance in that dimension
    weights_init, means_init, precisions_init : (K,), (K, D) and (K, D). Without them, EM starts from k-means.
    random_state : an integer, a generator, or None
    device : "auto", "cpu" or "cuda"
    workers : the number of CPU threads, or None for every core

    Attributes
    ----------
    weights_ : (K,)
    means_, covariances_, precisions_ : (K, D)
    n_iter_, converged_ : the number of EM iterations, and whether the last one gained less than `tol`
    lower_bound_, lower_bounds_ : the mean log-likelihood at the last iteration, and at each iteration
    """

    covariance_type = "diag"
    _model_type = Gmm

    def __init__(
        self,
        n_components: int = 1,
        *,
        max_iter: int = 100,
        tol: float = 1e-4,
        variance_floor: float = 1e-6,
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        device: str = "auto",
        workers: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.max_iter = max_iter
        self.tol = tol
        self.variance_floor = variance_floor
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.device = device
        self.workers = workers

    def _set_parameters(self, model: Gmm) -> None:
        self.weights_ = model.weights
        self.means_ = model.means
        self.covariances_ = model.variances
        self.precisions_ = 1 / self.covariances_

    def _get_model(self) -> Gmm:
        return as_gmm(self)

    def _get_initial_model(self) -> Gmm | None:
        """Return the mixture of `weights_init`, `means_init` and `precisions_init`, or None if all three are None."""
        initial_arrays = (self.weights_init, self.means_init, self.precisions_init)
        if all(array is None for array in initial_arrays):
            return None
        weights, means, precisions = (np.asarray(array, np.float64) for array in initial_arrays)
        shape = (self.n_components, self.n_features_in_)
        expected_shapes = (shape[:1], shape, shape)
        actual_shapes = (weights.shape, means.shape, precisions.shape)
        if actual_shapes != expected_shapes:
            raise ConfigError(
                f"weights_init, means_init and precisions_init must all be set, with shapes {expected_shapes}; "
                f"got {actual_shapes}."
            )
        if not ((weights > 0).all() and (precisions > 0).all()):
            raise ConfigError(
                "weights_init and precisions_init must be positive; "
                f"got minima {weights.min():g} and {precisions.min():g}."
            )
        return Gmm(weights / weights.sum(), means, 1 / precisions)


class DirichletMixture(_BaseMixture):
    """A mixture of Dirichlet distributions, for rows that are probability vectors.

    It has the methods of GaussianMixture. Probabilities are clipped below at 1e-38.

    Parameters
    ----------
    n_components, max_iter, tol, random_state, device, workers : as for GaussianMixture
    variance_floor : the minimum dispersion of a component (about 1/Σα), as a fraction of the data's dispersion

    Attributes
    ----------
    weights_ : (K,)
    alphas_ : (K, D)
    """

    _model_type = Dmm

    def __init__(
        self,
        n_components: int = 1,
        *,
        max_iter: int = 100,
        tol: float = 1e-4,
        variance_floor: float = 1e-6,
        random_state: Any = None,
        device: str = "auto",
        workers: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.max_iter = max_iter
        self.tol = tol
        self.variance_floor = variance_floor
        self.random_state = random_state
        self.device = device
        self.workers = workers

    def _set_parameters(self, model: Dmm) -> None:
        self.weights_ = model.weights
        self.alphas_ = model.alphas

    def _get_model(self) -> Dmm:
        return as_dmm(self)

    def _validate_input(self, X: Any, **options: Any) -> np.ndarray:
        """Return `X` as (T, D) probability vectors. `options` are passed to scikit-learn's `validate_data`."""
        return as_probabilities(super()._validate_input(X, **options))
