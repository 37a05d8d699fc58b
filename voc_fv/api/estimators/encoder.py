"""Transformers that fit a PCA and a vocabulary to bags of descriptors, and encode each bag as one vector."""

from abc import ABC, abstractmethod
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import check_scalar
from sklearn.utils.validation import check_is_fitted

from voc_fv.api.estimators.descriptor_sets import DescriptorSequence, ListTransformer, as_descriptor_sequence
from voc_fv.api.estimators.mixture import (
    MIN_WARNING_TOL,
    DirichletMixture,
    GaussianMixture,
    create_rng,
    warn_if_not_converged,
)
from voc_fv.api.functions import as_dmm, as_gmm
from voc_fv.backend import select_device
from voc_fv.config import Channel, parse_settings
from voc_fv.config.yaml_values import convert_to_builtin
from voc_fv.encoders import BagOfWords, DirichletFisher, Encoder, Fisher, Llc, SuperVector, Vlad
from voc_fv.errors import DataError
from voc_fv.images.views import Views
from voc_fv.model.channel import FittedChannel
from voc_fv.model.embedder import Embedder, stack_vectors
from voc_fv.model.fitting import draw_sample, fit_channel
from voc_fv.vocabularies import em
from voc_fv.vocabularies.base import Vocabulary
from voc_fv.vocabularies.kmeans import Codebook


class _BagEncoder(ListTransformer, ABC):
    """The base class of the encoders. It runs one config channel, whose keys are the subclass's parameters."""

    _encoder_type: ClassVar[type[Encoder]]

    @abstractmethod
    def _set_vocabulary(self, fit_state: em.FitState) -> None:
        """Store the vocabulary of the EM result `fit_state` in the fitted attributes."""

    @abstractmethod
    def _get_vocabulary(self) -> Vocabulary:
        """Return the vocabulary that the fitted attributes define."""

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the PCA and the vocabulary to a sample of `X`, which has a (T, D) array per image. `y` is ignored."""
        device = select_device(self.device, self.workers)
        sample_size = check_scalar(self.n_samples, "n_samples", Integral, min_val=1)
        bags = self._validate_bags(X)
        seed = int(create_rng(self.random_state).integers(2**63))
        if not len(bags) or not bags.dim:
            raise DataError("X has no descriptors to fit to.")
        sample = draw_sample(bags.create_batch(device), bags.descriptor, sample_size, seed)
        descriptor_dim = sample.vectors.shape[1]
        settings = self._create_channel_settings(descriptor_dim)
        channel, fit_state = fit_channel(settings, sample, create_rng(self.random_state), device)
        warn_if_not_converged(fit_state, max(self.tol, MIN_WARNING_TOL))
        self.n_features_in_ = descriptor_dim
        self.pca_ = channel.pca
        self.n_iter_ = len(fit_state.log_likelihoods)
        self._set_vocabulary(fit_state)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit to the bags `X`, and return their vectors. `y` is ignored."""
        bags = self._validate_bags(X)  # X may be a generator, which can be consumed only once
        return self.fit(bags).transform(bags)

    def transform(self, X: Any) -> np.ndarray:
        """Encode `X`, which has a (T, D) array per image, as a float32 matrix with one row per image."""
        channel = self._create_fitted_channel()
        device = select_device(self.device, self.workers)
        bags = self._validate_bags(X, self.n_features_in_)
        embedder = Embedder({"": channel}, device)
        raw_vectors = channel.encode_batch(bags.create_batch(device), bags.descriptor, Views())
        return stack_vectors(
            device.map(lambda vector: embedder.fuse_channels([vector]), raw_vectors), channel.dim, len(bags)
        )

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return a name for each output column, such as mean_3_12: the term, the word and the dimension after PCA.

        `input_features` is only checked for its length.
        """
        names = self._create_fitted_channel().get_feature_names()
        if input_features is not None and len(input_features) != self.n_features_in_:
            raise DataError(
                f"input_features should have length equal to {self.n_features_in_}; got {len(input_features)}."
            )
        return np.array(names, object)

    def _validate_bags(self, X: Any, dim: int | None = None) -> DescriptorSequence:
        """Return `X` as a lazy sequence of descriptors, which must have dimension `dim` if that is set."""
        return as_descriptor_sequence(X, dim, probabilities=self._encoder_type is DirichletFisher)

    def _create_fitted_channel(self) -> FittedChannel:
        """Return the channel that the current parameters and the fitted attributes define."""
        check_is_fitted(self)
        return FittedChannel(self._create_channel_settings(self.n_features_in_), self.pca_, self._get_vocabulary())

    def _create_channel_settings(self, descriptor_dim: int) -> Channel:
        """Validate the parameters as the settings of a channel. `pca_dim` is limited to `descriptor_dim`."""
        pca_settings = None
        if (pca_dim := getattr(self, "pca_dim", None)) is not None:
            pca_settings = {"dim": min(int(check_scalar(pca_dim, "pca_dim", Integral, min_val=1)), descriptor_dim)}
        em_settings = self._select_parameters("max_iter", "tol", "variance_floor")
        settings = {
            "pca": pca_settings,
            "vocabulary": {"size": convert_to_builtin(self.n_components), **em_settings},
            "encoder": self._encoder_type().model_dump() | self._select_parameters(*self._encoder_type.model_fields),
            "normalize": self._select_parameters("alpha", "per_component"),
        }
        return parse_settings(Channel, settings, type(self).__name__)

    def _select_parameters(self, *names: str) -> dict[str, Any]:
        """Return those of the parameters `names` that this encoder has, converted to built-in Python types."""
        values = {name: convert_to_builtin(getattr(self, name)) for name in names if hasattr(self, name)}
        return values | {name: bool(values[name]) for name in ("weights", "per_component") if name in values}

    def _create_mixture[M: GaussianMixture | DirichletMixture](
        self, mixture_type: type[M], fit_state: em.FitState
    ) -> M:
        """Return a fitted `mixture_type` with this encoder's parameters and the EM result `fit_state`."""
        names = ("n_components", "max_iter", "tol", "variance_floor", "random_state", "device", "workers")
        mixture = mixture_type(**{name: getattr(self, name) for name in names})
        mixture._set_fitted_attributes(fit_state)
        return mixture


class FisherEncoder(_BagEncoder):
    """Encodes each image's (T, D) descriptors, or their file, as a power- and L2-normalized Fisher vector.

    A row has 2·K·P values. An image with no descriptors becomes a row of zeros.

    Parameters
    ----------
    n_components : K, the number of Gaussians
    pca_dim : P, the number of principal components (at most D), or None for no PCA
    alpha : the exponent of the power normalization sign(z)·|z|^alpha
    per_component : L2-normalize each Gaussian's block before the whole vector
    weights : append the K − 1 weight terms
    n_samples : the number of descriptors that `fit` samples, divided equally among the images
    max_iter, tol, variance_floor, random_state, device, workers : as for GaussianMixture

    Attributes
    ----------
    pca_ : `.mean` (D,) and `.components` (P, D), or None
    gmm_ : the fitted GaussianMixture
    n_iter_ : the number of EM iterations
    """

    _encoder_type = Fisher

    def __init__(
        self,
        n_components: int = 64,
        *,
        pca_dim: int | None = 64,
        alpha: float = 0.5,
        per_component: bool = False,
        weights: bool = False,
        n_samples: int = 250_000,
        max_iter: int = 30,
        tol: float = 1e-4,
        variance_floor: float = 0.01,
        random_state: Any = None,
        device: str = "auto",
        workers: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.pca_dim = pca_dim
        self.alpha = alpha
        self.per_component = per_component
        self.weights = weights
        self.n_samples = n_samples
        self.max_iter = max_iter
        self.tol = tol
        self.variance_floor = variance_floor
        self.random_state = random_state
        self.device = device
        self.workers = workers

    def _set_vocabulary(self, fit_state: em.FitState) -> None:
        self.gmm_ = self._create_mixture(GaussianMixture, fit_state)

    def _get_vocabulary(self) -> Vocabulary:
        return as_gmm(self.gmm_)


class DirichletEncoder(_BagEncoder):
    """Encodes each image's (T, D) probability vectors as a Dirichlet Fisher vector of K·D values.

    The parameters are as in FisherEncoder. There is no PCA.

    Attributes
    ----------
    dmm_ : the fitted DirichletMixture
    """

    _encoder_type = DirichletFisher

    def __init__(
        self,
        n_components: int = 64,
        *,
        alpha: float = 0.5,
        per_component: bool = False,
        n_samples: int = 250_000,
        max_iter: int = 30,
        tol: float = 1e-4,
        variance_floor: float = 0.01,
        random_state: Any = None,
        device: str = "auto",
        workers: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.alpha = alpha
        self.per_component = per_component
        self.n_samples = n_samples
        self.max_iter = max_iter
        self.tol = tol
        self.variance_floor = variance_floor
        self.random_state = random_state
        self.device = device
        self.workers = workers

    def _set_vocabulary(self, fit_state: em.FitState) -> None:
        self.dmm_ = self._create_mixture(DirichletMixture, fit_state)

    def _get_vocabulary(self) -> Vocabulary:
        return as_dmm(self.dmm_)


class _CodebookEncoder(_BagEncoder):
    """The base class of the encoders whose vocabulary is a k-means codebook."""

    def _set_vocabulary(self, fit_state: em.FitState) -> None:
        self.cluster_centers_ = fit_state.model.centers

    def _get_vocabulary(self) -> Vocabulary:
        return Codebook(np.asarray(self.cluster_centers_, np.float64))


class VladEncoder(_CodebookEncoder):
    """Encodes each bag as the K·P sums of its residuals from the K words of a k-means codebook (VLAD).

    The parameters are as in FisherEncoder.

    Attributes
    ----------
    pca_, n_iter_ : as for FisherEncoder
    cluster_centers_ : (K, P) the visual words
    """

    _encoder_type = Vlad

    def __init__(
        self,
        n_components: int = 64,
        *,
        pca_dim: int | None = 64,
        alpha: float = 0.5,
        per_component: bool = False,
        n_samples: int = 250_000,
        max_iter: int = 30,
        tol: float = 1e-4,
        random_state: Any = None,
        device: str = "auto",
        workers: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.pca_dim = pca_dim
        self.alpha = alpha
        self.per_component = per_component
        self.n_samples = n_samples
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.device = device
        self.workers = workers


class SuperVectorEncoder(_CodebookEncoder):
    """Encodes each bag as K·(1 + P) values: for each word, its count weighted by `s`, and then its residuals.

    The other parameters and the attributes are as in VladEncoder.
    """

    _encoder_type = SuperVector

    def __init__(
        self,
        n_components: int = 64,
        *,
        pca_dim: int | None = 64,
        alpha: float = 0.5,
        per_component: bool = False,
        s: float = 0.1,
        n_samples: int = 250_000,
        max_iter: int = 30,
        tol: float = 1e-4,
        random_state: Any = None,
        device: str = "auto",
        workers: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.pca_dim = pca_dim
        self.alpha = alpha
        self.per_component = per_component
        self.s = s
        self.n_samples = n_samples
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.device = device
        self.workers = workers


class BagOfWordsEncoder(_CodebookEncoder):
    """Encodes each bag as K values: the fraction of its descriptors that is nearest to each word.

    The parameters and attributes are as in VladEncoder.
    """

    _encoder_type = BagOfWords

    def __init__(
        self,
        n_components: int = 1024,
        *,
        pca_dim: int | None = 64,
        alpha: float = 0.5,
        n_samples: int = 250_000,
        max_iter: int = 30,
        tol: float = 1e-4,
        random_state: Any = None,
        device: str = "auto",
        workers: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.pca_dim = pca_dim
        self.alpha = alpha
        self.n_samples = n_samples
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.device = device
        self.workers = workers


class LlcEncoder(_CodebookEncoder):
    """Encodes each bag as K values: each word's maximum weight in the descriptors' locality-constrained codes.

    A code uses a descriptor's nearest `neighbours` words, and `beta` regularizes it. The other parameters and the
    attributes are as in VladEncoder.
    """

    _encoder_type = Llc

    def __init__(
        self,
        n_components: int = 1024,
        *,
        pca_dim: int | None = 64,
        alpha: float = 1.0,
        neighbours: int = 5,
        beta: float = 1e-4,
        n_samples: int = 250_000,
        max_iter: int = 30,
        tol: float = 1e-4,
        random_state: Any = None,
        device: str = "auto",
        workers: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.pca_dim = pca_dim
        self.alpha = alpha
        self.neighbours = neighbours
        self.beta = beta
        self.n_samples = n_samples
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.device = device
        self.workers = workers
