"""Progress bars on standard error, with the estimated remaining time."""

import logging
import sys
from collections.abc import Iterable

from tqdm import tqdm

log = logging.getLogger("voc_fv")

REDIRECTED_UPDATE_INTERVAL_SECONDS = 15.0  # applies when standard error is not a terminal


def create_progress_bar(
    items: Iterable[object] | None,
    label: str,
    unit: str,
    total: int | None = None,
    initial: int = 0,
    unit_scale: bool = False,
) -> tqdm:
    """Return a progress bar titled `label` that iterates over `items`, or is updated manually if `items` is None.

    It counts in `unit` from `initial` to `total`, with SI prefixes if `unit_scale`. It is displayed only if INFO
    logging is enabled, which the command line always does.
    """
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    return tqdm(
        items,
        desc=label,
        total=total,
        unit=f" {unit}",
        unit_scale=unit_scale,
        initial=initial,
        disable=not log.isEnabledFor(logging.INFO),
        leave=not is_terminal,
        delay=0.5,
        mininterval=0.1 if is_terminal else REDIRECTED_UPDATE_INTERVAL_SECONDS,
        maxinterval=2 * REDIRECTED_UPDATE_INTERVAL_SECONDS,
        smoothing=0.05,
    )
