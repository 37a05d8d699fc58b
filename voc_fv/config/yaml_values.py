"""Serializes Python and NumPy values as YAML 1.2."""

import json
from typing import Any

import numpy as np

ARRAY_LIKE_TYPES = (np.ndarray, np.generic, range)


def format_yaml(value: object) -> str:
    """Return `value` as JSON, which is a subset of YAML 1.2. Unsupported types, such as `Path`, become strings."""
    return json.dumps(value, ensure_ascii=False, default=_convert_unsupported_value)


def _convert_unsupported_value(value: object) -> object:
    """Return a JSON-serializable form of `value`: a list or a number if it is array-like, or else a string."""
    return convert_to_builtin(value) if isinstance(value, ARRAY_LIKE_TYPES) else str(value)


def convert_to_builtin(value: Any) -> Any:
    """Convert `value` to a Python list or scalar if it is a NumPy value or a range, as in a parameter grid."""
    return np.asarray(value).tolist() if isinstance(value, ARRAY_LIKE_TYPES) else value
