"""Functions that compute the Fisher vector of one image from its descriptors and a fitted mixture."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from voc_fv.backend import Device, select_device
from voc_fv.config import parse_settings
from voc_fv.encoders import BoundEncoder, DirichletFisher, Fisher
from voc_fv.encoders.normalize import Normalize, Normalizer
from voc_fv.errors import DataError
from voc_fv.sources.bags import as_descriptors, as_probabilities
from voc_fv.vocabularies.dirichlet import Dmm
from voc_fv.vocabularies.gmm import Gmm

FisherSettings = Fisher | DirichletFisher


def fisher_vector(
    X: ArrayLike | None,
    gmm: Any,
    alpha: float = 1.0,
    l2: bool = False,
    weights: bool = False,
    *,
    device: str = "auto",
    workers: int | None = None,
) -> np.ndarray:
    """Compute the Fisher vector of one image's descriptors.

    Parameters
    ----------
    X : (T, D) descriptors
    gmm : a fitted GaussianMixture of K components, from voc_fv or scikit-learn, with diagonal covariances
    alpha : the exponent of the power normalization sign(z)·|z|^alpha
    l2 : scale the result to unit L2 norm
    weights : append the K − 1 weight terms
    device : "auto", "cpu" or "cuda"
    workers : the number of CPU threads, or None for every core

    Returns
    -------
    (2·K·D,): all mean blocks, then all sigma blocks. Float64 if X is, and otherwise float32.
    """
    mixture = as_gmm(gmm)
    descriptors = as_descriptors(X, mixture.means.shape[1])
    return _encode_descriptors(Fisher(weights=bool(weights)), mixture, descriptors, alpha, l2, device, workers)


def dirichlet_fisher_vector(
    X: ArrayLike | None,
    dmm: Any,
    alpha: float = 1.0,
    l2: bool = False,
    *,
    device: str = "auto",
    workers: int | None = None,
) -> np.ndarray:
    """Compute the Dirichlet Fisher vector of one image's probability vectors.

    Parameters
    ----------
    X : (T, D) rows that sum to 1
    dmm : a fitted DirichletMixture of K components
    alpha, l2, device, workers : as for `fisher_vector`

    Returns
    -------
    (K·D,): one block of D values per component
    """
    mixture = as_dmm(dmm)
    descriptors = as_probabilities(as_descriptors(X, mixture.alphas.shape[1]))
    return _encode_descriptors(DirichletFisher(), mixture, descriptors, alpha, l2, device, workers)


def _encode_descriptors(
    encoder: FisherSettings,
    mixture: Gmm | Dmm,
    descriptors: np.ndarray,
    alpha: float,
    l2: bool,
    device_name: str,
    workers: int | None,
) -> np.ndarray:
    """Return the Fisher vector of the (T, D) `descriptors` under `mixture`, in their dtype.

    `encoder` selects the terms. `alpha`, `l2`, `device_name` and `workers` are as in `fisher_vector`.
    """
    settings = parse_settings(Normalize, {"alpha": alpha}, "Fisher vector")
    parameters = tuple((array.shape, array.tobytes()) for array in vars(mixture).values())
    bound_encoder, device = _create_bound_encoder(
        encoder, parameters, descriptors.dtype == np.float64, device_name, workers
    )
    if not len(descriptors):
        return np.zeros(bound_encoder.shape.dim, descriptors.dtype)
    blocks = device.split_into_blocks(descriptors, max(len(mixture), descriptors.shape[1]))
    statistics = device.map_and_sum(bound_encoder.compute_statistics, blocks)
    normalizer = Normalizer(settings, bound_encoder.shape, 1, device)
    raw_vectors = bound_encoder.compute_vector(statistics)[None, :]
    vectors = normalizer(raw_vectors) if l2 else normalizer.apply_power(raw_vectors)
    return device.to_numpy(vectors)[0].astype(descriptors.dtype)


@lru_cache(maxsize=2)
def _create_bound_encoder(
    encoder: FisherSettings,
    parameters: tuple[tuple[tuple[int, ...], bytes], ...],
    use_float64: bool,
    device_name: str,
    workers: int | None,
) -> tuple[BoundEncoder, Device]:
    """Return `encoder` bound to a mixture, and the device that `device_name` and `workers` select.

    `parameters` has the (shape, float64 bytes) of each array of the mixture. The result is cached because callers
    encode many images with one mixture, and is keyed by value because the arrays may be modified in place.
    """
    device = select_device(device_name, workers)
    arrays = [np.frombuffer(data).reshape(shape) for shape, data in parameters]
    mixture: Any = encoder.vocabulary_type(*arrays)
    return encoder.bind_vocabulary(mixture, device, use_float64), device


def as_dmm(estimator: Any) -> Dmm:
    """Return the parameters of the fitted DirichletMixture `estimator` as a float64 `Dmm`."""
    if not hasattr(estimator, "alphas_"):
        raise DataError(f"dmm must be a fitted DirichletMixture; got {estimator!r}.")
    return Dmm(np.asarray(estimator.weights_, np.float64), np.asarray(estimator.alphas_, np.float64))


def as_gmm(estimator: Any) -> Gmm:
    """Return the parameters of the fitted diagonal GaussianMixture `estimator` as a float64 `Gmm`."""
    if not hasattr(estimator, "covariances_"):
        raise DataError(f"gmm must be a fitted GaussianMixture; got {estimator!r}.")
    if estimator.covariance_type != "diag":
        raise DataError(f"gmm must have covariance_type='diag'; got '{estimator.covariance_type}'.")
    return Gmm(
        np.asarray(estimator.weights_, np.float64),
        np.asarray(estimator.means_, np.float64),
        np.asarray(estimator.covariances_, np.float64),
    )
