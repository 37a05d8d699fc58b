"""Benchmarks each command, including start-up, on 12, 280 and 2,800 images. The largest set repeats the photographs.

A command's floor is a lower bound for any Python implementation: importing NumPy, h5py and Pillow, decoding each image
that the command reads, and its largest matrix product at the throughput of P.
"""

import shutil
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from harness import measure_time, read_image
from PIL import Image

from benchmarks.inputs import REFERENCE_MATMUL_SHAPE, BenchmarkContext
from benchmarks.launcher import CPU_OPTIONS, build_config_arguments, measure_python, measure_vocfv, write_labels_csv

EM_ITERATION_COUNT = 10
CLASS_COUNT = 2
# The HOG variant that scikit-image supports: one cell size, and a step of one cell.
TEXTBOOK_HOG_OVERRIDE = (
    "descriptor={cell_sizes: [8], step: 8, signed: false, interpolate: false, root: false, min_gradient: 0}"
)
PEER_SCRIPT_PATH = Path(__file__).with_name("peer_pipeline.py")


class Workload(NamedTuple):
    """The problem size for one set of command benchmarks."""

    images_per_split: int
    sample_size: int
    component_count: int
    new_image_count: int  # for `predict` and `embed`


SMALL_WORKLOAD = Workload(6, 500, 16, 1)
TYPICAL_WORKLOAD = Workload(140, 200_000, 512, 30)
LARGE_WORKLOAD = Workload(1400, 2_000_000, 512, 300)


def run_command_benchmarks(context: BenchmarkContext):
    """Time every command on the small and typical workloads, and compare `vocfv run` with the peer script."""
    measure_vocfv("demo", "--work", context.scratch_directory / "demo", *CPU_OPTIONS)  # fills the kernel cache
    help_seconds = min(measure_vocfv("--help").seconds for _ in range(5))
    context.table.check_at_most("vocfv --help", help_seconds, 0.3, " s")
    for workload in (SMALL_WORKLOAD, TYPICAL_WORKLOAD):
        _compare_with_peer_script(context, workload)
        _time_commands(context, workload)


def run_large_command_benchmarks(context: BenchmarkContext):
    """Time every command on the large workload."""
    _time_commands(context, LARGE_WORKLOAD)


def _repeat_to_length(paths, length):
    """Return the first `length` elements of `paths`, repeating them if there are too few."""
    return list(islice(cycle(paths), length))


def _write_dataset(context: BenchmarkContext, workload: Workload):
    """Write a data set with the image count of `workload`, and return the path of its labels file."""
    image_count = workload.images_per_split
    return write_labels_csv(
        context.scratch_directory / f"images-{image_count}",
        _repeat_to_length(context.train_paths, image_count),
        _repeat_to_length(context.test_paths, image_count),
    )


def _format_vocabulary_override(sample_size, component_count):
    """Return a `--set` value that fits `component_count` Gaussians to `sample_size` rows, without early stopping."""
    return f"vocabulary={{samples: {sample_size}, size: {component_count}, max_iter: {EM_ITERATION_COUNT}, tol: 0}}"


def _compare_with_peer_script(context: BenchmarkContext, workload: Workload):
    """Compare the time of `vocfv run` on `workload` with that of `peer_pipeline.py`."""
    labels_path = _write_dataset(context, workload)
    component_count = min(workload.component_count, 128)
    work_directory = context.scratch_directory / f"textbook-{workload.images_per_split}"
    overrides = (TEXTBOOK_HOG_OVERRIDE, _format_vocabulary_override(workload.sample_size, component_count))
    measurement = measure_vocfv("run", *build_config_arguments("exp1", labels_path, work_directory, *overrides))
    peer = measure_python(PEER_SCRIPT_PATH, labels_path, workload.sample_size, component_count, EM_ITERATION_COUNT)
    label = f"vocfv run, {2 * workload.images_per_split} images, {component_count} Gaussians"
    context.table.check_speedup(label, measurement.seconds, "a scikit-image script", peer.seconds)


def _time_commands(context: BenchmarkContext, workload: Workload):
    """Run the commands in pipeline order on `workload`, and compare the time of each with its floor."""
    table = context.table
    images_per_split, sample_size, component_count, new_image_count = workload
    image_count = 2 * images_per_split
    labels_path = _write_dataset(context, workload)
    work_directory = context.scratch_directory / "runs" / "exp1"
    override = _format_vocabulary_override(sample_size, component_count)
    arguments = build_config_arguments("exp1", labels_path, work_directory, override)
    new_paths = _repeat_to_length(context.test_paths, new_image_count)

    estimate_seconds = context.estimate_matmul_seconds
    import_seconds = min(measure_python("-c", "import numpy, h5py, PIL.Image").seconds for _ in range(3))
    total_decoding_seconds = measure_time(lambda: list(context.device.map(read_image, context.test_paths)))
    decoding_seconds = total_decoding_seconds / len(context.test_paths)
    encoding_seconds = decoding_seconds + estimate_seconds(*REFERENCE_MATMUL_SHAPE[:2], component_count)
    vector_dim = 193 * component_count
    em_seconds = estimate_seconds(EM_ITERATION_COUNT, sample_size, vector_dim)

    def time_command(command, *command_arguments, min_seconds=0.0, label_suffix=""):
        """Run `command` and add its row. Its floor is `min_seconds` plus the import time."""
        measurement = measure_vocfv(command, *command_arguments)
        floor_seconds = import_seconds + min_seconds
        table.check_overhead(f"  {command}{label_suffix}", measurement.seconds, "its floor", floor_seconds)
        return measurement

    table.add_row(f"{image_count:,} images, {sample_size:,} samples, {component_count} Gaussians", "")
    time_command("check", *arguments, min_seconds=image_count * decoding_seconds)
    time_command("extract", *arguments, min_seconds=images_per_split * decoding_seconds)
    time_command("fit-pca", *arguments, min_seconds=estimate_seconds(sample_size, 144, 144 / 2))
    time_command("fit-gmm", *arguments, min_seconds=em_seconds)
    encode_measurement = time_command("encode", *arguments, min_seconds=image_count * encoding_seconds)
    if workload != SMALL_WORKLOAD:
        seconds_per_image = encode_measurement.seconds / image_count
        table.check_overhead("    per image", seconds_per_image, "P", context.reference_seconds, 1.5)
    time_command("train", *arguments, min_seconds=estimate_seconds(images_per_split, images_per_split / 2, vector_dim))
    time_command("eval", *arguments, min_seconds=estimate_seconds(images_per_split, CLASS_COUNT, vector_dim))
    table.check_at_most("    all stages up to date", time_command("run", *arguments).seconds, 2, " s")
    time_command("score", work_directory / "results", "--data", labels_path)
    time_command("table", 1, "--work", work_directory.parent)
    time_command("info", work_directory / "model.h5")

    time_inference = partial(
        time_command,
        min_seconds=new_image_count * encoding_seconds,
        label_suffix=f", {new_image_count} images" if new_image_count > 1 else ", 1 image",
    )
    time_inference("embed", work_directory, *new_paths, "-o", work_directory / "new.h5", *CPU_OPTIONS)
    predict_measurement = time_inference("predict", work_directory, *new_paths, *CPU_OPTIONS)
    table.check_at_most("    peak memory", predict_measurement.peak_gigabytes, 1, " GB")
    if workload == TYPICAL_WORKLOAD:
        large_image_path = context.scratch_directory / "large.jpg"
        Image.fromarray(read_image(new_paths[0])).resize((6000, 4000)).save(large_image_path)
        large_image_measurement = measure_vocfv("predict", work_directory, large_image_path, *CPU_OPTIONS)
        table.check_at_most("    peak memory for 24 megapixels", large_image_measurement.peak_gigabytes, 1, " GB")
    # A third of the training images is held out. The three trials share every stage but the last.
    sweep_seconds = em_seconds + images_per_split * encoding_seconds
    time_command("sweep", *arguments, "svm.c=1,3,10", min_seconds=sweep_seconds, label_suffix=", three values of C")
    time_command("clean", *arguments)
    shutil.rmtree(work_directory)
