"""95% confidence intervals from the bootstrap distribution of a metric.

Plain percentile intervals have far too low a coverage on small test sets, so three corrections are applied.

- Unobserved errors. With 30 correct predictions out of 30, every draw is 1. Each draw therefore gets one
  pseudo-observation: an image with the best possible value in half of the draws, and the worst in the others. For
  accuracy, this gives the mid-p binomial interval: the equal mixture of Beta(k + 1, n − k) and Beta(k, n − k + 1).
- Few positives. The draws of a class have (n − 1) / (n + 1) of the variance of a mean of n images, and a mean over many
  classes keeps that deficit. The draws are rescaled to compensate.
- Bias. AP is biased upward with few positives. The draws are centered on the observed value, and the interval is then
  extended on one side, toward the value that a very large test set would give.

`scripts/interval_coverage.py` measures the coverage. Run it after any change to this module.
"""

import numpy as np

from voc_fv.evaluation.bootstrap import DRAW_COUNT, BootstrapDistribution

INTERVAL_QUANTILES = (0.025, 0.975)
BIAS_SAFETY_FACTOR = 1.5  # multiplies the estimated bias, which is imprecise


def compute_confidence_interval(
    distribution: BootstrapDistribution, extra_errors: np.ndarray | float = 0.0
) -> list[float]:
    """Return the 95% confidence interval [low, high] of the mean over classes of the metric in `distribution`.

    `extra_errors` has shape (DRAW_COUNT,), and is added to the draws: errors from sources other than the test images.
    """
    rng = np.random.default_rng(1)
    class_count = len(distribution.observed)
    observed = distribution.observed[:, None]
    sample_sizes = distribution.effective_sample_sizes

    # The pseudo-observation compensates for the variance deficit of one class. Rescale for the other classes.
    variance_factors = 1 + (1 - 1 / class_count) * 2 / np.maximum(sample_sizes[:, None] - 1, 1)
    errors = _center_draws(distribution) * np.sqrt(variance_factors)
    # A class with a single positive has no sample variance. Use its deviation from the mean over classes instead.
    has_single_positive = sample_sizes < 1.5
    deviations = observed[has_single_positive] - observed.mean()
    errors[has_single_positive] += deviations * rng.standard_normal((has_single_positive.sum(), DRAW_COUNT))

    # In each draw, one random class receives the pseudo-observation.
    draws = observed + errors
    class_indices = rng.integers(class_count, size=DRAW_COUNT)
    selection = (class_indices, np.arange(DRAW_COUNT))
    draws[selection] = _add_pseudo_observation(draws[selection], sample_sizes[class_indices], distribution)
    mean_draws = draws.mean(axis=0) + extra_errors
    return _compute_endpoints(mean_draws, observed.mean(), distribution.bias.mean(), distribution.min_value).tolist()


def compute_class_intervals(distribution: BootstrapDistribution) -> list[list[float]]:
    """Return the 95% confidence interval [low, high] of the metric for each class in `distribution`."""
    draws = distribution.observed[:, None] + _center_draws(distribution)
    draws = _add_pseudo_observation(draws, distribution.effective_sample_sizes[:, None], distribution)
    return _compute_endpoints(draws, distribution.observed, distribution.bias, distribution.min_value).T.tolist()


def _center_draws(distribution: BootstrapDistribution) -> np.ndarray:
    """Return the (C, DRAW_COUNT) draws of `distribution`, minus the mean draw of each class."""
    return distribution.draws - distribution.draws.mean(axis=1, keepdims=True)


def _add_pseudo_observation(
    draws: np.ndarray, sample_sizes: np.ndarray, distribution: BootstrapDistribution
) -> np.ndarray:
    """Return the (..., DRAW_COUNT) `draws`, each mixed with one image that has the metric's minimum or maximum value.

    Among n = `sample_sizes` other images, its fraction of the weight is Beta(1, n), which is 1 − U^(1/n) for uniform U.
    The values of U are evenly spaced, and the minimum and maximum of `distribution` alternate.
    """
    uniform_values = (np.arange(DRAW_COUNT) + 0.5) / DRAW_COUNT
    extreme_values = np.resize([distribution.min_value, 1.0], DRAW_COUNT)
    # Two runs may predict different labels for an image, but rarely rank it at opposite extremes.
    weight_scale = 0.5 if distribution.is_difference and distribution.is_rank_based else 1
    return draws + weight_scale * (1 - uniform_values ** (1 / sample_sizes)) * (extreme_values - draws)


def _compute_endpoints(draws: np.ndarray, observed: np.ndarray, bias: np.ndarray, min_value: float) -> np.ndarray:
    """Return the (2, ...) percentile interval of the (..., DRAW_COUNT) `draws`, extended to correct for `bias`.

    The endpoints are rounded outward to 6 decimals, so that they contain `observed` despite floating-point error, and
    are clipped to [`min_value`, 1].
    """
    bias_corrections = BIAS_SAFETY_FACTOR * np.array([np.maximum(bias, 0), np.minimum(bias, 0)])
    low, high = np.quantile(draws, INTERVAL_QUANTILES, axis=-1) - bias_corrections
    low = np.floor(np.minimum(low, observed) * 1e6) / 1e6
    high = np.ceil(np.maximum(high, observed) * 1e6) / 1e6
    return np.clip(np.array([low, high]), min_value, 1) + 0.0  # adding 0.0 converts −0.0 to 0.0
