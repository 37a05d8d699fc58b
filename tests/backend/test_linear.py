"""Tests of the int16 linear layer."""

import numpy as np
import pytest

from voc_fv.backend.cpu_kernels.linear import IntegerLinear


@pytest.mark.parametrize(
    ("row_count", "input_dim", "output_dim"), [(1, 32, 1), (7, 64, 33), (131, 768, 50), (37, 3072, 16)]
)
def test_output_is_within_quantization_error_of_the_float64_product(row_count, input_dim, output_dim, rng):
    inputs = rng.standard_normal((row_count, input_dim), np.float32)
    inputs *= 10 ** rng.uniform(-6, 6, (row_count, 1)).astype(np.float32)
    inputs[-1, 0] *= 1000  # transformers have outlier activations
    weights = rng.standard_normal((output_dim, input_dim), np.float32)
    actual = IntegerLinear(weights, np.zeros(output_dim, np.float32))(inputs, thread_count=1)
    expected = inputs.astype(np.float64) @ weights.T
    norm_products = np.outer(np.linalg.norm(inputs, axis=1), np.linalg.norm(weights, axis=1))
    assert (np.abs(actual - expected) < 7e-5 * norm_products).all()


def test_row_parallel_to_the_weights_does_not_overflow_and_zero_row_returns_the_bias():
    weights = np.ones((2, 3072), np.float32) * [[1], [-1]]
    bias = np.float32([5, 7])
    inputs = np.float32([[1], [0]]) * np.ones(3072, np.float32)
    actual = IntegerLinear(weights, bias)(inputs, thread_count=1)
    np.testing.assert_allclose(actual, [[3077, -3065], [5, 7]], rtol=1e-3)


@pytest.mark.parametrize("row_count", [2, 100])
def test_output_is_independent_of_thread_count_and_memory_layout(row_count, rng):
    layer = IntegerLinear(rng.standard_normal((20, 64), np.float32), rng.standard_normal(20, np.float32))
    inputs = rng.standard_normal((64, row_count, 1), np.float32).T
    np.testing.assert_array_equal(layer(inputs, thread_count=3), layer(inputs.copy(), thread_count=1))
