"""Comparisons with release 0.3.0: Exp 1 and Exp 2 from JPEG to stored vector, and the first kernel compilation."""

import io
import os
import subprocess
import tarfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
from harness import read_image

import voc_fv
from benchmarks.inputs import BenchmarkContext
from benchmarks.launcher import (
    CPU_OPTIONS,
    ProcessMeasurement,
    build_config_arguments,
    measure_python,
    write_labels_csv,
)
from voc_fv.backend.cpu_kernels.product import is_int16_fast
from voc_fv.evaluation.results import read_results
from voc_fv.model.embedder import Embedder
from voc_fv.model.trained_model import Model

RELEASE_VERSION = "0.3.0"
RELEASE_COMMIT = "f103532"
REPOSITORY_ROOT = Path(__file__).parents[2]
IMAGES_PER_SPLIT = 50
MIN_SPEEDUP_BY_CONFIG = {"exp1": 1.35, "exp2": 1.8}
# The module and the function that enable the int16 product, in the release and in this checkout.
RELEASE_INT16_SWITCH = ("voc_fv.backend.cpu_kernels.product", "integers_are_fast")
CURRENT_INT16_SWITCH = (is_int16_fast.__module__, is_int16_fast.__name__)
CLI_CODE_TEMPLATE = """import runpy, sys
sys.path.insert(0, {source_directory!r})
import {module_name} as module
module.{function_name} = lambda: {use_int16}
runpy.run_module("voc_fv", run_name="__main__")"""


def run_anchor_benchmarks(context: BenchmarkContext):
    """Compare the encoding time with that of the release, and measure the error of anchor pruning."""
    table = context.table
    release_directory = _extract_release(context.scratch_directory)
    train_paths = context.train_paths[:IMAGES_PER_SPLIT]
    test_paths = context.test_paths[:IMAGES_PER_SPLIT]
    labels_path = write_labels_csv(context.scratch_directory / "anchors", train_paths, test_paths)

    def measure_encoding(source_directory, config_name, use_int16):
        """Run `config_name`, and return the encoding seconds per test image and the work directory."""
        work_directory = context.scratch_directory / f"{config_name}-{source_directory.name}-{use_int16}"
        override = "vocabulary={samples: 400000, max_iter: 15}"
        arguments = build_config_arguments(config_name, labels_path, work_directory, override)
        _measure_cli(source_directory, use_int16, "run", *arguments)
        # The test split is encoded last, so its time excludes loading the kernels.
        return read_results(work_directory)["timings"]["encode test"] / IMAGES_PER_SPLIT, work_directory

    int16_options = (True, False) if is_int16_fast() else (False,)
    for config_name, min_speedup in MIN_SPEEDUP_BY_CONFIG.items():
        for use_int16 in int16_options:
            label = f"{config_name}, per image, in {'int16' if use_int16 else 'float32'}"
            seconds, work_directory = measure_encoding(REPOSITORY_ROOT, config_name, use_int16)
            if release_directory:
                release_seconds, _ = measure_encoding(release_directory, config_name, use_int16)
                table.check_speedup(
                    label, seconds, RELEASE_VERSION, release_seconds, min_speedup, check_short_calls=True
                )
            table.check_overhead("  against P", seconds, "P", context.reference_seconds)
        cosines = _compute_cosines_with_exact_vectors(voc_fv.load_model(work_directory, "cpu"), test_paths)
        table.check_at_least(f"  worst cosine with the exact vector, of {IMAGES_PER_SPLIT}", min(cosines), 0.999, 5)


def run_compilation_benchmark(context: BenchmarkContext):
    """Compare the kernel compilation time with that of the release."""

    def measure_compilation(source_directory):
        """Return the time of `vocfv demo` with an empty kernel cache, minus the time of a second run."""
        cache_directory = context.scratch_directory / f"kernels-{source_directory.name}"
        durations = []
        with patch.dict(os.environ, {"NUMBA_CACHE_DIR": str(cache_directory)}):
            for run_index in range(2):
                work_directory = context.scratch_directory / f"demo-{source_directory.name}-{run_index}"
                arguments = ("demo", "--work", work_directory, *CPU_OPTIONS)
                durations.append(_measure_cli(source_directory, is_int16_fast(), *arguments).seconds)
        return durations[0] - durations[1]

    if release_directory := _extract_release(context.scratch_directory):
        seconds = measure_compilation(REPOSITORY_ROOT)
        release_seconds = measure_compilation(release_directory)
        context.table.check_speedup("Compiling, in the first command", seconds, RELEASE_VERSION, release_seconds, 1.5)


def _measure_cli(source_directory: Path, use_int16: bool, *arguments) -> ProcessMeasurement:
    """Run the CLI of the code in `source_directory` with `arguments`, with the int16 product only if `use_int16`."""
    module_name, function_name = CURRENT_INT16_SWITCH if source_directory == REPOSITORY_ROOT else RELEASE_INT16_SWITCH
    code = CLI_CODE_TEMPLATE.format(
        source_directory=str(source_directory),
        module_name=module_name,
        function_name=function_name,
        use_int16=use_int16,
    )
    return measure_python("-c", code, *arguments)


@cache
def _extract_release(scratch_directory: Path) -> Path | None:
    """Extract the release's source under `scratch_directory` and return its path, or None if Git lacks the commit."""
    process = subprocess.run(["git", "-C", REPOSITORY_ROOT, "archive", RELEASE_COMMIT], capture_output=True)
    if process.returncode:
        print(f"This checkout lacks commit {RELEASE_COMMIT} (release {RELEASE_VERSION}), so its rows are skipped.")
        return None
    release_directory = scratch_directory / "release"
    with tarfile.open(fileobj=io.BytesIO(process.stdout)) as archive:
        archive.extractall(release_directory, filter="data")
    return release_directory


def _compute_cosines_with_exact_vectors(model: Model, paths: list[Path]) -> np.ndarray:
    """Return, for each image in `paths`, the cosine between the vectors of `model` with and without anchor pruning."""
    channels = {name: replace(channel, without_anchors=True) for name, channel in model.embedder.channels.items()}
    exact_model = replace(model, embedder=Embedder(channels, model.device))
    images = [read_image(path) for path in paths]
    return np.vecdot(model.embed(images).astype(float), exact_model.embed(images))
