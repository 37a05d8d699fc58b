"""Formats the settings that messages suggest, so that they work when pasted into a shell."""

import json
import re
import shlex

PLAIN_YAML_STRING = re.compile(r"(?!(true|false|null)$)[a-z_][\w.-]*( [\w.-]+)*", re.IGNORECASE)


def format_setting(key: str, value: str | list[str]) -> str:
    """Return the `--set` option that gives `data.<key>` the `value`, quoted for YAML and for a POSIX shell."""
    is_plain = isinstance(value, str) and PLAIN_YAML_STRING.fullmatch(value)
    text = value if is_plain else json.dumps(value, ensure_ascii=False)
    return f"--set {shlex.quote(f'data.{key}={text}')}"
