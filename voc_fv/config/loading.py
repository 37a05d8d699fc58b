"""Loads a YAML 1.2 config, applies `--set` overrides, and formats validation errors."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from voc_fv.config.overrides import apply_override, check_shadowed_overrides
from voc_fv.config.schema import Channel, Config
from voc_fv.config.yaml_values import convert_to_builtin
from voc_fv.datasets.filesystem import read_text
from voc_fv.errors import ConfigError, format_suggestion
from voc_fv.support.settings import Settings
from voc_fv.support.yaml_text import parse_yaml

# By pydantic error type: the phrase that follows "should be".
EXPECTED_VALUE_DESCRIPTIONS = {
    "tuple_type": "a list such as [4, 8]",
    "too_short": "a non-empty list",
    "model_type": "a section of 'key: value' pairs",
    "model_attributes_type": "a section of 'key: value' pairs",
    "dict_type": "a section of 'name: settings' pairs",
    "int_type": "an integer, written with digits only",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "a string (put it in quotes)",
    "missing": "a pair such as [2, 2]",
    "too_long": "a pair such as [2, 2]",
}


def list_bundled_configs() -> dict[str, Path]:
    """Return the path of each bundled config, by name. They are inside the package in a wheel, and beside it in git."""
    package_directory = Path(__file__).parent.parent
    config_directory = package_directory / "configs"
    if not config_directory.is_dir():
        config_directory = package_directory.parent / "configs"
    return {path.stem: path for path in sorted(config_directory.glob("*.yaml"))}


def load_config(config: str, overrides: Iterable[str] = ()) -> Config:
    """Load `config`, which is a file path or the name of a bundled config, and apply `overrides`.

    Each override is KEY=VALUE, with a dotted key and a YAML value. Raises `ConfigError` if a setting is invalid.
    """
    bundled_paths = list_bundled_configs()
    path = Path(config) if Path(config).is_file() else bundled_paths.get(config)
    if not path:
        hint = format_suggestion(Path(config).stem, bundled_paths)
        raise ConfigError(f"{config}: no such file or bundled config ({', '.join(bundled_paths)}).{hint}")
    values = parse_yaml(read_text(path), str(path))
    if values is None:
        values = {}
    if not isinstance(values, dict):
        raise ConfigError(f"{path}: expected sections such as 'pca: {{dim: 96}}'.")
    applied_overrides = dict(apply_override(override, values) for override in overrides)
    parsed_config = parse_settings(Config, values, f"{path} with --set" if applied_overrides else str(path))
    check_shadowed_overrides(applied_overrides, parsed_config)
    return parsed_config


def parse_settings[Section: Settings](settings_class: type[Section], values: dict[str, Any], source: str) -> Section:
    """Validate `values` as a `settings_class`. Raises a `ConfigError` whose lines are prefixed with `source`."""
    try:
        return settings_class.model_validate({key: convert_to_builtin(value) for key, value in values.items()})
    except ValidationError as error:
        messages = _format_validation_error(error, settings_class, values)
        raise ConfigError("\n".join(f"{source}: {message}" for message in messages)) from None


def _format_validation_error(
    error: ValidationError, settings_class: type[Settings], values: dict[str, Any]
) -> Iterator[str]:
    """Yield one message per invalid key in `error`, which was raised by validating `values` as a `settings_class`.

    A key with a union type fails once per member, and these failures are merged.
    """
    # An error in a shared section is repeated in each channel that inherits it, so report shared errors alone.
    failures = [failure for failure in error.errors() if failure["loc"][:1] != ("channels",)]
    if not failures:
        failures = error.errors()
    expected_descriptions = defaultdict(list)
    for failure in failures:
        key = _format_dotted_key(failure["loc"], values)
        if failure["type"] in ("extra_forbidden", "invalid_key"):
            valid_keys = _list_sibling_keys(settings_class, failure["loc"])
            hint = format_suggestion(str(failure["loc"][-1]), valid_keys)
            yield f"{key}: unknown key.{hint} Valid keys: {', '.join(valid_keys)}."
        elif failure["type"] == "value_error":
            yield f"{failure['ctx']['error']}."
        elif failure["type"] == "union_tag_invalid":
            yield f"{key}.kind: should be one of {failure['ctx']['expected_tags']}, not '{failure['ctx']['tag']}'."
        elif failure["type"] == "too_short" and failure["input"]:
            continue  # the list is too short only because its items are invalid, and those are reported
        else:
            expected_descriptions[key, repr(failure["input"])].append(_describe_expected_value(failure))
    for (key, actual), descriptions in expected_descriptions.items():
        yield f"{key}: should be {' or '.join(descriptions)}, not {actual}."


def _describe_expected_value(failure: Mapping[str, Any]) -> str:
    """Return the phrase that follows "should be" for `failure`, an item of `ValidationError.errors()`."""
    if failure["type"] == "tuple_type" and failure["loc"][-1] == "append":
        return "a list such as [position]"
    return EXPECTED_VALUE_DESCRIPTIONS.get(failure["type"], failure["msg"].removeprefix("Input should be "))


def _format_dotted_key(location: tuple[int | str, ...], values: object) -> str:
    """Join the parts of the pydantic error `location` that are keys in `values`, omitting indices and union tags."""
    parts = []
    for part in location:
        if isinstance(values, dict) and part in values:
            parts.append(str(part))
            values = values[part]
    return ".".join(parts)


def _list_sibling_keys(settings_class: type[Settings], location: tuple[int | str, ...]) -> list[str]:
    """Return the valid keys of the section of `settings_class` that contains the pydantic error `location`."""
    candidate_classes = [settings_class]
    for previous_part, part in pairwise(("", *location[:-1])):
        if previous_part == "channels" and candidate_classes == [Channel]:
            continue  # `part` is a channel's name
        if part in candidate_classes[0].model_fields:
            annotation = candidate_classes[0].model_fields[str(part)].annotation
            candidate_classes = list(_iter_settings_classes(annotation))
        else:  # `part` is a union tag
            candidate_classes = [
                candidate for candidate in candidate_classes if candidate.model_fields["kind"].default == part
            ]
    return list(candidate_classes[0].model_fields)


def _iter_settings_classes(annotation: object) -> Iterator[type[Settings]]:
    """Yield the `Settings` subclasses in the type `annotation`, searching its type arguments recursively."""
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        yield annotation
    for argument in get_args(annotation):
        yield from _iter_settings_classes(argument)
