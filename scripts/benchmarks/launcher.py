"""Runs `vocfv` in a subprocess, and measures its time and memory."""

import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks.inputs import THREAD_COUNT

# This small intermediate process excludes the benchmark's own memory from the peak resident set size that it prints.
MEASURE_MEMORY_CODE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
BYTES_PER_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
CPU_OPTIONS = ("--device=cpu", f"--workers={THREAD_COUNT}")


class ProcessMeasurement(NamedTuple):
    """The wall time, peak memory and standard output of a subprocess."""

    seconds: float
    peak_gigabytes: float
    stdout: str


def measure_python(*arguments) -> ProcessMeasurement:
    """Run Python with the command-line `arguments`. If it fails, exit with its standard error."""
    start_time = time.perf_counter()
    command = [sys.executable, "-S", "-c", MEASURE_MEMORY_CODE, sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stderr)
    stdout, _, max_rss = process.stdout.rstrip().rpartition("\n")
    return ProcessMeasurement(time.perf_counter() - start_time, int(max_rss) * BYTES_PER_MAXRSS_UNIT / 1e9, stdout)


def measure_vocfv(*arguments) -> ProcessMeasurement:
    """Run `vocfv` with the command-line `arguments`."""
    return measure_python("-m", "voc_fv", *arguments)


def write_labels_csv(directory: Path, train_paths: list[Path], test_paths: list[Path]) -> Path:
    """Write `directory`/labels.csv with two alternating labels for `train_paths` and `test_paths`; return its path.

    Paths may repeat, because each row gets its own symbolic link in `directory`.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lines = ["path,label,split"]
    for index, path in enumerate([*train_paths, *test_paths]):
        link_path = directory / f"{index}{path.suffix}"
        link_path.unlink(missing_ok=True)
        link_path.symlink_to(path.absolute())
        label = "b" if index % 2 else "a"
        split_name = "train" if index < len(train_paths) else "test"
        lines.append(f"{link_path},{label},{split_name}")
    csv_path = directory / "labels.csv"
    csv_path.write_text("\n".join(lines), encoding="utf-8")
    return csv_path


def build_config_arguments(config_name: str, data_path: Path, work_directory: Path, *overrides: str) -> tuple:
    """Return the `vocfv` arguments for `config_name`, `data_path` and `work_directory`, with `--set` `overrides`."""
    set_options = [f"--set={override}" for override in overrides]
    return config_name, "--data", data_path, "--work", work_directory, *CPU_OPTIONS, *set_options
