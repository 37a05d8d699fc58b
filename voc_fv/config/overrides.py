"""Overrides of the form KEY=VALUE, with a dotted key and a YAML value. `--set`, `sweep` and the estimators use them."""

import logging
from collections.abc import Iterable
from itertools import product
from typing import Any

from voc_fv.config.schema import Config, EmbeddingSettings
from voc_fv.config.yaml_values import format_yaml
from voc_fv.errors import ConfigError, format_suggestion
from voc_fv.support.settings import flatten_settings
from voc_fv.support.yaml_text import parse_yaml

log = logging.getLogger(__name__)


def apply_override(override: str, values: dict[str, Any]) -> tuple[str, Any]:
    """Apply the KEY=VALUE `override` to the nested `values` in place, and return the key and the parsed value.

    `channels.NAME=null` removes a channel.
    """
    key, separator, value_text = (part.strip() for part in override.partition("="))
    if not separator:
        raise ConfigError(f"--set {override}: expected KEY=VALUE, such as svm.c=10.")
    value = parse_yaml(value_text, f"--set {override}")
    key_parts = key.split(".")
    *section_names, leaf_name = key_parts
    removes_channel = section_names == ["channels"] and value is None
    if removes_channel or (key_parts[0] == "channels" and len(key_parts) > 2):
        _require_channel(key_parts[1], values.get("channels"), override)
    section = values
    for section_name in section_names:
        if section.get(section_name) is None:
            section[section_name] = {}
        section = section[section_name]
        if not isinstance(section, dict):
            raise ConfigError(f"--set {override}: '{section_name}' is a value, not a section, so it has no keys.")
    section[leaf_name] = value
    if removes_channel:
        del section[leaf_name]
        if not section:
            raise ConfigError(f"--set {override}: cannot remove the last channel.")
    return key, value


def check_shadowed_overrides(overrides: dict[str, Any], config: Config) -> None:
    """Report the `overrides`, by dotted key, of shared settings that a channel of `config` also sets.

    A channel's value takes precedence. Raises `ConfigError` if an override affects no channel, and logs a warning if
    it affects only some.
    """
    shared_values = dict(flatten_settings(config.model_dump(include=set(EmbeddingSettings.model_fields))))
    values_by_channel = {
        name: dict(flatten_settings(channel.model_dump())) for name, channel in config.channels.items()
    }
    for key, _ in flatten_settings(overrides):
        if key not in shared_values:
            continue
        unaffected_channels = []
        for name, values in values_by_channel.items():
            is_shadowed = key not in values or values[key] != shared_values[key]
            if is_shadowed and not _is_overridden(f"channels.{name}.{key}", overrides):
                unaffected_channels.append(name)
        if unaffected_channels:
            name = unaffected_channels[0]
            message = (
                f"{key}: channel {name} has its own value, which takes precedence over this override. "
                f"Set the key for each channel to change, as in channels.{name}.{key}."
            )
            if len(unaffected_channels) == len(values_by_channel):
                raise ConfigError(message)
            log.warning("%s", message)


def _is_overridden(key: str, overrides: dict[str, Any]) -> bool:
    """Return whether `overrides` has the dotted `key`, an ancestor of it or a descendant of it."""
    return any(f"{key}.".startswith(f"{other_key}.") or other_key.startswith(f"{key}.") for other_key in overrides)


def _require_channel(name: str, channels: object, override: str) -> None:
    """Raise a `ConfigError` for `override` unless the unvalidated `channels` section has the channel `name`."""
    channel_names = list(map(str, channels)) if isinstance(channels, dict) else []
    if name not in channel_names:
        raise ConfigError(
            f"--set {override}: there is no channel '{name}'.{format_suggestion(name, channel_names)} "
            f"To add a channel, set its entire section: channels.{name}={{…}}"
        )


def format_overrides(settings: dict[str, Any]) -> list[str]:
    """Format `settings`, which maps dotted keys to Python values, as KEY=VALUE overrides."""
    return [f"{key}={format_yaml(value)}" for key, value in settings.items()]


def expand_sweep_grid(axes: Iterable[str]) -> list[tuple[tuple[str, str], ...]]:
    """Return the Cartesian product of `axes`, each of the form KEY=A,B,…, without duplicates.

    Each combination has one (key, YAML value) pair per axis.
    """
    pairs_by_key: dict[str, list[tuple[str, str]]] = {}
    for axis in axes:
        key, _, values_text = (part.strip() for part in axis.partition("="))
        values = parse_yaml(f"[{values_text}]", axis)
        if not values or key in pairs_by_key:
            raise ConfigError(f"{axis}: expected KEY=A,B,… once for each key, such as svm.c=1,10.")
        if key.partition(".")[0] in ("data", "eval"):
            raise ConfigError(
                f"{axis}: data and eval keys cannot be swept, because trials are compared on the same data by the "
                "same metric. Use --set for this key."
            )
        pairs_by_key[key] = [(key, format_yaml(value)) for value in values]
    return list(dict.fromkeys(product(*pairs_by_key.values())))
