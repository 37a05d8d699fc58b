"""The Fisher vector of a diagonal Gaussian mixture (Daróczy, Benczúr and Rónyai 2013, section 2.3).

Each gradient of the log-likelihood (eq. 2.2 to 2.4) is divided by the square root of its Fisher information
(eq. 2.6 to 2.8), and by √T to make it a mean over the T descriptors. With z = (x_t − μ_k) / σ_k:

    mean k      Σ_t γ_tk·z              / (T·√w_k)
    sigma k     Σ_t γ_tk·(z² − 1)       / (T·√(2·w_k))
    weight k    Σ_t (γ_tk/w_k − γ_t1/w_1) / (T·√(1/w_k + 1/w_1))      for k > 1

The vector concatenates all mean blocks, then all sigma blocks, then the weight terms.
"""

from functools import cached_property
from typing import Literal

import numpy as np

from voc_fv.backend import Array, Device
from voc_fv.encoders.base import Encoder, PosteriorEncoder, make_indexed_names
from voc_fv.encoders.normalize import VectorShape
from voc_fv.vocabularies.gmm import Gmm
from voc_fv.vocabularies.statistics import PosteriorStatistics, Scorer


class Fisher(Encoder):
    """Settings of the Gaussian-mixture Fisher vector. `weights` appends the K − 1 mixture-weight gradients."""

    kind: Literal["fisher"] = "fisher"
    weights: bool = True

    vocabulary_type = Gmm
    is_linear = True

    def get_vector_shape(self, word_count: int, descriptor_dim: int) -> VectorShape:
        weight_term_count = word_count - 1 if self.weights else 0
        return VectorShape(word_count, descriptor_dim, part_count=2, tail_size=weight_term_count)

    def get_feature_names(self, word_count: int, descriptor_dim: int) -> list[str]:
        names = make_indexed_names("mean", word_count, descriptor_dim) + make_indexed_names(
            "sigma", word_count, descriptor_dim
        )
        if self.weights:
            names += make_indexed_names("weight", word_count)[1:]
        return names

    def bind_vocabulary(self, vocabulary: Gmm, device: Device, use_float64: bool = False) -> "BoundFisher":
        """Return an encoder for the mixture `vocabulary` on `device`. `use_float64` selects float64 posteriors."""
        return BoundFisher(self, vocabulary, device, use_float64)


class BoundFisher(PosteriorEncoder):
    """Computes Fisher vectors under the mixture `gmm` on `device`, with float64 posteriors if `use_float64`."""

    def __init__(self, settings: Fisher, gmm: Gmm, device: Device, use_float64: bool) -> None:
        self.settings = settings
        self.xp = device.xp
        self.shape = settings.get_vector_shape(*gmm.means.shape)
        self.scorer = Scorer(gmm.to_linear_scores(device, use_float64, keep_small_posteriors=True), device)
        self.origin = gmm.origin
        self.weights = device.to_device(gmm.weights)
        self.centered_means = device.to_device(gmm.means - gmm.origin)
        self.variances = device.to_device(gmm.variances)
        self.mean_scale = device.to_device(1 / np.sqrt(gmm.weights[:, None] * gmm.variances))
        self.sigma_scale = device.to_device(1 / (np.sqrt(2 * gmm.weights[:, None]) * gmm.variances))

    def compute_vector(self, statistics: PosteriorStatistics) -> Array:
        """Return the unnormalized Fisher vector for the accumulated `statistics`: 2·K·D values and any weight terms."""
        statistics.check_finite()
        xp = self.xp
        descriptor_dim = self.centered_means.shape[1]
        mass = statistics.mass[:, None]
        first_order_sums = statistics.sums[:, :descriptor_dim]
        second_order_sums = statistics.sums[:, descriptor_dim:]
        deviations = first_order_sums - mass * self.centered_means  # Σ γ·(x − μ)
        squared_deviations = second_order_sums - self.centered_means * (first_order_sums + deviations)  # Σ γ·(x − μ)²
        gradients = [deviations * self.mean_scale, (squared_deviations - mass * self.variances) * self.sigma_scale]
        if self.settings.weights:
            mass_ratios = statistics.mass / self.weights
            weight_information = 1 / self.weights + 1 / self.weights[0]
            gradients.append((mass_ratios - mass_ratios[0])[1:] / xp.sqrt(weight_information)[1:])
        return xp.concat([xp.reshape(gradient, (-1,)) for gradient in gradients]) / statistics.row_count

    def apply_adjoint(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Apply the adjoint of `compute_vector` to the (K, 2·D) `weights`. Return (K, 2·D) slopes and (K,) offsets.

        With u and v the scaled weights of the mean and the sigma block:
        u·(x − μ) + v·((x − μ)² − σ²) = (u − 2·v·μ)·x + v·x² − u·μ + v·(μ² − σ²).
        """
        mean_weights, sigma_weights = np.hsplit(weights, 2)
        u = mean_weights * self.mean_scale
        v = sigma_weights * self.sigma_scale
        slopes = np.hstack([u - 2 * v * self.centered_means, v])
        offsets = (v * (self.centered_means**2 - self.variances) - u * self.centered_means).sum(axis=1)
        return slopes, offsets

    @cached_property
    def stacked_parameters(self) -> np.ndarray:
        """(K, 4, D) float32 array of μ, σ², and the scale factors of x − μ and of (x − μ)² − σ². CPU only."""
        parameters = [self.centered_means + self.origin, self.variances, self.mean_scale, self.sigma_scale]
        return np.stack(parameters, axis=1, dtype=np.float32)
