"""Errors that the user can fix, and message formatting. The command line prints these errors without a traceback."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

MAX_LISTED_PROBLEMS = 10


class VocfvError(Exception):
    """The base class of vocfv's errors. The message names the cause and, if applicable, the file and the fix."""


class ConfigError(VocfvError, ValueError):
    """A setting is unknown, duplicated, of the wrong type or out of range."""


class DataError(VocfvError, ValueError):
    """An image, a label or an array is invalid."""


class DeviceError(VocfvError, RuntimeError):
    """The requested device is unavailable or does not work."""


class ClusterError(VocfvError, RuntimeError):
    """The scheduler is unreachable, or a worker cannot run its task."""


class StageError(VocfvError):
    """A stage file is missing, stale or corrupt, or cannot be written."""


def create_missing_extra_error(feature: str, extra: str) -> ConfigError:
    """Return an error that says how to install the optional dependency group `extra`, which `feature` requires."""
    return ConfigError(f'{feature} needs the extra "{extra}". In the vocfv checkout, run: pip install ".[{extra}]"')


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the closest match to `name` in `choices`, or "" if none is similar."""
    matches = get_close_matches(name, list(choices), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def raise_if_problems(problems: Sequence[str], advice: str = "") -> None:
    """Raise one `DataError` that lists the first `problems`, followed by `advice`. Does nothing if there are none."""
    if not problems:
        return
    lines = list(problems[:MAX_LISTED_PROBLEMS])
    if len(problems) > MAX_LISTED_PROBLEMS:
        lines.append(f"… and {len(problems) - MAX_LISTED_PROBLEMS} more; `vocfv check` lists them all.")
    lines.append(advice)
    raise DataError("\n".join(lines).strip())


def summarize_cases(description: str, cases: Sequence[str], max_count: int = 3) -> str:
    """Return one line with `description`, the first `max_count` of `cases`, and their total if there are more."""
    summary = f"{description}: {'; '.join(cases[:max_count])}"
    if len(cases) > max_count:
        summary += f" … ({len(cases)} in all)"
    return summary


def format_name_list(names: Iterable[str], max_count: int = 3) -> str:
    """Return the first `max_count` of `names` for a message, as in "'a', 'b', 'c' and 7 more"."""
    names = list(names)
    text = ", ".join(map(repr, names[:max_count]))
    if len(names) > max_count:
        text += f" and {len(names) - max_count} more"
    return text
