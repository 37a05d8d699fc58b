"""Explicit names for the dataclass fields that are written to files, so that renaming a field changes no file."""

from dataclasses import field, fields
from typing import Any


def stored_as(key: str, **options: Any) -> Any:
    """Declare a dataclass field that is stored under `key`. `options` are those of `dataclasses.field`."""
    return field(metadata={"stored_key": key}, **options)


def get_stored_keys(record: Any) -> dict[str, str]:
    """Return the stored key of each field of `record`, a dataclass or an instance of one, by field name."""
    return {item.name: item.metadata["stored_key"] for item in fields(record)}
