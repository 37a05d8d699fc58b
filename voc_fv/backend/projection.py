"""A PCA projection in the form that a kernel applies to a descriptor before storing it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Projection:
    """The affine map x -> (x − mean)·axes. `mean` and `axes` are float32 arrays on the device."""

    mean: Any  # (D,)
    axes: Any  # (D, output dimension), C-contiguous
    allow_int16: bool = False  # allow an int16 product, whose error is about 1e-5 times the norm of the axis
