"""Feature maps: the functions of a row in which a model's scores are linear.

The logarithm is implemented here because NumPy's takes longer than the matrix product that follows it.
"""

import numpy as np

from voc_fv.backend.cpu_kernels.jit import kernel

SQRT_HALF_BITS = np.float32(0.5**0.5).view(np.int32)
MANTISSA_BITS = 23
LOG_COEFFICIENTS = tuple(np.float32(2 / power) for power in (9, 7, 5, 3, 1))  # highest power first


def center_and_append_squares(vectors: np.ndarray, origin: np.ndarray) -> np.ndarray:
    """Return [x − origin, (x − origin)²] for each row x of the (T, D) `vectors`: (T, 2·D), in the dtype of `origin`."""
    features = np.empty((len(vectors), 2, len(origin)), origin.dtype)
    _write_quadratic_features(vectors, origin, features)
    return features.reshape(len(vectors), 2 * len(origin))


@kernel
def _write_quadratic_features(vectors: np.ndarray, origin: np.ndarray, features: np.ndarray) -> None:
    """Write vectors − origin to features[:, 0], and its squares to features[:, 1]. `features` is (T, 2, D)."""
    for row in range(len(vectors)):
        for d in range(len(origin)):
            centered = vectors[row, d] - origin[d]
            features[row, 0, d] = centered
            features[row, 1, d] = centered * centered


def compute_centered_logs(values: np.ndarray, min_value: float, origin: np.ndarray) -> np.ndarray:
    """Return log(max(values, min_value)) − origin, for (T, D) `values` and a (D,) `origin` of the same dtype."""
    if origin.dtype == np.float32:
        logs = np.empty(values.shape, np.float32)
        _write_float32_logs(values, np.float32(min_value), origin, logs)
        return logs
    return np.log(np.maximum(values, min_value)) - origin


@kernel
def _write_float32_logs(values: np.ndarray, min_value: np.float32, origin: np.ndarray, logs: np.ndarray) -> None:
    """Write log(max(values, min_value)) − origin to `logs`. NaN and +infinity are propagated.

    For x = 2ᵉ·m with m between √½ and √2: log x = e·log 2 + 2·(s + s³/3 + s⁵/5 + …), where s = (m − 1)/(m + 1).
    """
    one = np.float32(1)
    for row in range(values.shape[0]):
        for column in range(values.shape[1]):
            x = values[row, column]
            bits = np.float32(min_value if x < min_value else x).view(np.int32)
            exponent = np.int32(np.int32(bits - SQRT_HALF_BITS) >> MANTISSA_BITS)
            mantissa = np.int32(bits - (exponent << MANTISSA_BITS)).view(np.float32)
            s = (mantissa - one) / (mantissa + one)
            series = np.float32(0)
            for coefficient in LOG_COEFFICIENTS:
                series = series * (s * s) + coefficient
            log = np.float32(exponent) * np.float32(np.log(2)) + s * series
            logs[row, column] = (log if x < np.float32(np.inf) else x) - origin[column]
