"""Probabilities for images that have exactly one class: softmax(slope · (scores + offsets)).

This is temperature scaling (Guo et al. 2017) with an offset for each class. A one-vs-rest classifier of a rare class
scores even its positives low, so without the offsets it would never be the top class. Each class has the same total
weight in the fit, so the top class aims at the mean class accuracy, however imbalanced the training set is.

The offsets are a trend in log(class size) plus a residual for each class, both under normal priors. The trend also
covers a class that is too small to be held out, provided that two other classes can be.
"""

import numpy as np

# Prior standard deviations, in units of the standard deviation of the scores.
TREND_PRIOR_SD = 2.0
RESIDUAL_PRIOR_SD = 1.0
# The slope is log-normal a priori, in the inverse of those units.
SLOPE_PRIOR_MEDIAN = 2.0
LOG_SLOPE_PRIOR_SD = 1.0
LOG_SLOPE_BOUNDS = (-5.0, 7.0)


def fit_softmax(scores: np.ndarray, true_classes: np.ndarray, class_sizes: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the slope and the (C,) offsets with the highest posterior density.

    Parameters
    ----------
    scores : (N, C) held-out scores
    true_classes : (N,) the column of each row's class. A class with no row gets its offset from the trend alone.
    class_sizes : (C,) the number of training images of each class
    """
    from scipy.optimize import minimize
    from scipy.special import log_softmax

    columns, true_indices, counts = np.unique(true_classes, return_inverse=True, return_counts=True)
    offsets = np.zeros(len(class_sizes))
    if len(columns) < 2:
        return SLOPE_PRIOR_MEDIAN, offsets
    row_count, class_count = len(true_classes), len(columns)
    scale = scores[:, columns].std() or 1.0
    scaled = (scores[:, columns] - scores[:, columns].mean()) / scale
    log_sizes = np.log(np.maximum(class_sizes, 1))
    log_sizes -= log_sizes[columns].mean()

    # Label smoothing keeps the slope finite where the scores separate the classes (Platt 1999).
    smoothing = 1 / (row_count + 2)
    row_weights = (row_count / class_count / counts)[true_indices, None]
    weighted_targets = np.full(scaled.shape, smoothing / class_count)
    weighted_targets[np.arange(row_count), true_indices] += 1 - smoothing
    weighted_targets *= row_weights

    # The parameters are log(slope), the trend, and the residuals.
    prior_means = np.r_[np.log(SLOPE_PRIOR_MEDIAN), np.zeros(1 + class_count)]
    prior_precisions = np.r_[LOG_SLOPE_PRIOR_SD, TREND_PRIOR_SD, np.full(class_count, RESIDUAL_PRIOR_SD)] ** -2.0

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slope, trend, residuals = np.exp(parameters[0]), parameters[1], parameters[2:]
        logits = slope * (scaled + trend * log_sizes[columns] + residuals)
        log_probabilities = log_softmax(logits, axis=1)
        errors = row_weights * np.exp(log_probabilities) - weighted_targets
        offset_gradient = slope * errors.sum(axis=0)
        gradient = np.r_[np.vdot(errors, logits), offset_gradient @ log_sizes[columns], offset_gradient]
        prior_gradient = prior_precisions * (parameters - prior_means)
        loss = -np.vdot(weighted_targets, log_probabilities) + prior_gradient @ (parameters - prior_means) / 2
        return loss / row_count, (gradient + prior_gradient) / row_count

    bounds = [LOG_SLOPE_BOUNDS] + [(None, None)] * (1 + class_count)
    parameters = minimize(compute_loss_and_gradient, prior_means, jac=True, method="L-BFGS-B", bounds=bounds).x
    offsets = parameters[1] * log_sizes
    offsets[columns] += parameters[2:]
    return float(np.exp(parameters[0]) / scale), scale * offsets
