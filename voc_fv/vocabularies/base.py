"""The `Vocabulary` protocol and the `vocabulary` section of a config."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Protocol

import numpy as np
from pydantic import Field

from voc_fv.backend import Device
from voc_fv.backend.linear_scores import LinearScores
from voc_fv.support.settings import PositiveInt, Settings
from voc_fv.vocabularies.em import Trainer

if TYPE_CHECKING:
    from voc_fv.vocabularies.sample import DescriptorSample


class VocabularySettings(Settings):
    """The `vocabulary` section of a config."""

    size: PositiveInt = 512
    samples: Annotated[int, Field(gt=0, le=10**10)] = 3_000_000
    max_iter: PositiveInt = 30
    tol: Annotated[float, Field(ge=0)] = 1e-4
    variance_floor: Annotated[float, Field(gt=0, le=1)] = 0.01


class Vocabulary(Protocol):
    """A fitted mixture or codebook: a frozen dataclass of arrays, whose fields are written to its stage file."""

    file_stem: ClassVar[str]  # the name of the stage file, without its extension

    @classmethod
    def create_trainer(cls, sample: "DescriptorSample", variance_floor: float) -> Trainer[Any]:
        """Create a trainer that fits this type of vocabulary to `sample`.

        `variance_floor` is the minimum variance of a component, as a fraction of the variance of `sample`.
        """

    def __len__(self) -> int:
        """Return the number of components, K."""

    @property
    def origin(self) -> np.ndarray:
        """(D,) mean of the components. It is subtracted from descriptors to avoid catastrophic cancellation."""

    def to_linear_scores(self, device: Device, use_float64: bool = False) -> LinearScores:
        """Return the component scores as a linear model for `device`. If `use_float64`, it is evaluated in float64."""
