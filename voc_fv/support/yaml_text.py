"""Parses YAML 1.2 with limits on size and depth, because a few lines of aliases can expand to billions of values."""

import re
from typing import Any

from ruamel.yaml import YAML, YAMLError, events
from ruamel.yaml.constructor import DuplicateKeyError

from voc_fv.errors import ConfigError

MAX_DEPTH = 32
MAX_VALUE_COUNT = 100_000
# A double-quoted scalar that starts with a drive, "." or "..", followed by a single backslash.
QUOTED_WINDOWS_PATH = re.compile(r'"([A-Za-z]:|\.\.?)\\[^\\]')
BACKSLASH_REMEDY = (
    "Inside double quotes, a backslash starts an escape sequence. "
    "Write a Windows path in single quotes, as in 'C:\\data', or with forward slashes."
)


def parse_yaml(text: str, source: str) -> Any:
    """Return the Python value of the YAML `text`. If it is invalid, raise a `ConfigError` that names `source`."""
    try:
        _check_size_limits(text, source)
        _check_quoted_windows_paths(text, source)
        return YAML(typ="safe", pure=True).load(text)
    except ConfigError:
        raise
    except (YAMLError, ValueError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or str(error)
        location = f"{source}, line {mark.line + 1}" if mark else source
        if isinstance(error, DuplicateKeyError):
            raise ConfigError(f"{location}: {problem.partition(' with value')[0]}. Keep one of the two.") from None
        remedy = f" {BACKSLASH_REMEDY}" if "escape" in problem else ""
        raise ConfigError(f"{location}: not valid YAML: {problem}.{remedy}") from None


def _check_quoted_windows_paths(text: str, source: str) -> None:
    r"""Reject a path in `text` whose backslashes all form valid escape sequences, such as "C:\temp\new"."""
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.ScalarEvent) and QUOTED_WINDOWS_PATH.match(text, event.start_mark.index):
            location = f"{source}, line {event.start_mark.line + 1}"
            raise ConfigError(f"{location}: the path is parsed as {event.value!r}. {BACKSLASH_REMEDY}")


def _check_size_limits(text: str, source: str) -> None:
    """Raise a `ConfigError` that names `source` if `text` expands beyond `MAX_VALUE_COUNT` or `MAX_DEPTH`.

    The values and levels are counted from the parser's events, without constructing them.
    """
    value_count = 0
    size_by_anchor: dict[str, tuple[int, int]] = {}  # the value count and the depth that each anchor expands to
    open_collections: list[tuple[str, int]] = []  # the anchor of each, and the value count before it
    max_depths = [0]  # the maximum depth reached in the document, and in each open collection
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.CollectionStartEvent):
            size_by_anchor[event.anchor] = (1, MAX_DEPTH + 1)  # an alias to an open collection recurses infinitely
            open_collections.append((event.anchor, value_count))
            max_depths.append(len(open_collections))
            value_count += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            depth = max_depths.pop()
            size_by_anchor[anchor] = (value_count - start_count, depth - len(open_collections))
            max_depths[-1] = max(max_depths[-1], depth)
        elif isinstance(event, events.NodeEvent):
            node_count, node_depth = 1, 0  # a scalar
            if isinstance(event, events.AliasEvent) and event.anchor in size_by_anchor:
                node_count, node_depth = size_by_anchor[event.anchor]
            value_count += node_count
            max_depths[-1] = max(max_depths[-1], len(open_collections) + node_depth)
        location = f"{source}, line {event.start_mark.line + 1}"
        if value_count > MAX_VALUE_COUNT:
            raise ConfigError(f"{location}: the YAML expands to over {MAX_VALUE_COUNT:,} values.")
        if max_depths[-1] > MAX_DEPTH:
            raise ConfigError(f"{location}: the YAML nests over {MAX_DEPTH} deep.")
