"""Utilities for the benchmarks and the GPU check: timing, input images, and a table of results with targets."""

import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from voc_fv.backend import create_cpu_device
from voc_fv.datasets import DataSettings, load_dataset
from voc_fv.descriptors.base import Descriptor
from voc_fv.images import ImageSize, load_image

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for `helpers`, which the scripts import after this

MIN_CHECKED_SECONDS = 0.05  # shorter calls have no target: their time is negligible and noisy
COOLDOWN_SECONDS = 0.2  # BLAS threads busy-wait after a matrix product, which would disturb the next measurement


def measure_time_and_result[Result](function: Callable[[], Result]) -> tuple[float, Result]:
    """Call `function` repeatedly, and return its minimum time in seconds and its last result.

    The calls continue until they total 1 s. There are at least two, unless the first takes 3 s or more.
    """
    time.sleep(COOLDOWN_SECONDS)
    durations = []
    while sum(durations) < (3 if len(durations) < 2 else 1):
        result = None  # free the previous result before the timer starts
        start_time = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start_time)
    return min(durations), result


def measure_time(function: Callable[[], object]) -> float:
    """Return the minimum time of repeated calls to `function`, in seconds."""
    return measure_time_and_result(function)[0]


def list_image_paths(dataset_root: Path, max_count: int = 280) -> list[Path]:
    """Return up to `max_count` image paths of the data set at `dataset_root`: 4/7 for training, then test images."""
    dataset = load_dataset(DataSettings(root=str(dataset_root)))
    return (dataset.train.paths[: max_count * 4 // 7] + dataset.test.paths)[:max_count]


def read_image(path: Path) -> np.ndarray:
    """Decode the image at `path` with the default size limits."""
    return load_image(path, ImageSize())


def draw_descriptor_sample(descriptor: Descriptor, paths: list[Path], sample_size: int, seed: int = 0) -> np.ndarray:
    """Return up to `sample_size` shuffled vectors of `descriptor` from the images at `paths`, drawn with `seed`."""
    device = create_cpu_device()
    rows_per_image = 2 * sample_size // len(paths) + 1

    def sample_image(index: int) -> np.ndarray:
        rng = np.random.default_rng([seed, index])
        return descriptor.sample_patches(read_image(paths[index]), device, rows_per_image, rng).vectors

    rows = np.concatenate(list(device.map(sample_image, range(len(paths)))))
    return np.random.default_rng(seed).permutation(rows)[:sample_size]


def format_duration(seconds: float) -> str:
    """Format `seconds` in s, or in ms if it is under 1."""
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


class ResultTable:
    """Prints each result as it is measured, and records the labels of missed targets."""

    def __init__(self):
        self.missed_labels = []

    def add_row(self, label, value, target="", is_met=True):
        """Print `label`, `value` and, if there is one, the description `target` and whether it `is_met`."""
        status = "ok" if is_met else "MISSED"
        target_column = f"{status}: {target}" if target else ""
        print(f"{label:<58} {value:<62} {target_column}".rstrip(), flush=True)
        if not is_met:
            self.missed_labels.append(label)

    def check_at_most(self, label, value, max_value, unit=""):
        """Add the row `label` with the target `value` <= `max_value`. `unit` is appended to both numbers."""
        self.add_row(label, f"{value:.3g}{unit}", f"at most {max_value:g}{unit}", value <= max_value)

    def check_at_least(self, label, value, min_value, decimals=3):
        """Add the row `label` with the target `value` >= `min_value`, printing `decimals` decimal digits."""
        self.add_row(label, f"{value:.{decimals}f}", f"at least {min_value:g}", value >= min_value)

    def check_speedup(self, label, seconds, peer_name, peer_seconds, min_speedup=1, check_short_calls=False):
        """Add the row `label` that compares `seconds` with `peer_seconds`, the time of `peer_name` for the same task.

        There is no target if `min_speedup` is 0 or None. Times under `MIN_CHECKED_SECONDS` have one only with
        `check_short_calls`, which is for calls that are repeated many times.
        """
        speedup = peer_seconds / seconds
        value = f"{format_duration(seconds)}; {peer_name} {format_duration(peer_seconds)}: {speedup:.3g}x as fast"
        is_checked = check_short_calls or max(seconds, peer_seconds) >= MIN_CHECKED_SECONDS
        if min_speedup and is_checked:
            self.add_row(label, value, f"at least {min_speedup:g}x", speedup >= min_speedup)
        else:
            self.add_row(label, value, is_met=speedup >= 0)

    def check_overhead(self, label, seconds, baseline_name, baseline_seconds, max_ratio=None):
        """Add the row `label` that compares `seconds` with `baseline_seconds`, with an optional `max_ratio`.

        The baseline `baseline_name` is a part of the task that any straightforward implementation would include.
        """
        ratio = seconds / baseline_seconds
        baseline = f"{baseline_name} {format_duration(baseline_seconds)}"
        value = f"{format_duration(seconds)}; {baseline}: {ratio:.3g}x as long"
        if max_ratio:
            self.add_row(label, value, f"at most {max_ratio:g}x", ratio <= max_ratio)
        else:
            self.add_row(label, value)

    def exit_with_status(self):
        """Exit with status 0 if every target was met, otherwise with status 1 and a list of the missed ones."""
        raise SystemExit(f"Missed: {'; '.join(self.missed_labels)}" if self.missed_labels else 0)
