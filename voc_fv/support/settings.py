"""The base class and the shared field types of config sections."""

from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

Item = TypeVar("Item")
PositiveInt = Annotated[int, Field(gt=0)]
# Not strict, because YAML yields lists. Settings store them as tuples, which are immutable.
NonEmptyTuple = Annotated[tuple[Item, ...], Field(min_length=1, strict=False)]


class Settings(BaseModel):
    """An immutable model that rejects unknown keys and does not coerce types."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


def flatten_settings(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (`prefix` + dotted key, value) for each leaf of the nested `settings`. `--set` accepts these keys."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def create_default_kind_validator(kind: str) -> BeforeValidator:
    """Return a validator for a discriminated union that sets its "kind" key to `kind` if that key is missing."""
    return BeforeValidator(lambda values: {"kind": kind} | values if isinstance(values, dict) else values)
