"""Scalability benchmarks: a Dask cluster, many classes, and more images than a kernel matrix can hold."""

import re
import shutil
from pathlib import Path

import numpy as np
from harness import format_duration
from helpers.local_dask import LocalDask
from PIL import Image

from benchmarks.inputs import THREAD_COUNT, BenchmarkContext
from benchmarks.launcher import CPU_OPTIONS, build_config_arguments, measure_vocfv, write_labels_csv
from voc_fv.evaluation.results import read_results

DISTRIBUTED_STAGES = ("extract", "fit-gmm", "encode")
STRIPE_CLASS_COUNT = 4
STRIPE_IMAGE_SIDE = 48


def run_cluster_benchmarks(context: BenchmarkContext):
    """Compare Dask workers with threads. The scheduler and the client share the two cores with the workers."""
    scratch_directory = context.scratch_directory
    labels_path = write_labels_csv(scratch_directory / "photographs", context.train_paths, context.test_paths)

    def measure_stages(run_name, *options):
        """Run `exp1` with the command-line `options`, and return the seconds of each of `DISTRIBUTED_STAGES`."""
        work_directory = scratch_directory / run_name
        overrides = ("vocabulary.samples=1000000", "vocabulary.max_iter=10")
        measure_vocfv("run", *build_config_arguments("exp1", labels_path, work_directory, *overrides), *options)
        timings = read_results(work_directory)["timings"]
        stage_seconds = []
        for stage in DISTRIBUTED_STAGES:
            stage_seconds.append(sum(seconds for step, seconds in timings.items() if step.startswith(stage)))
        return stage_seconds

    with LocalDask(scratch_directory) as dask:
        dask.ensure_workers(THREAD_COUNT)
        # Workers are long-lived, so a warm-up run excludes their import time.
        overrides = ("descriptor.step=20", "vocabulary.samples=20000", "vocabulary.size=64", "vocabulary.max_iter=2")
        warmup_arguments = build_config_arguments("exp1", labels_path, scratch_directory / "warmup", *overrides)
        measure_vocfv("run", *warmup_arguments, "--scheduler", dask.address)
        cluster_seconds = measure_stages("distributed", "--scheduler", dask.address)
    local_seconds = measure_stages("local")
    label = f"{THREAD_COUNT} Dask workers: extract, fit-gmm and encode"
    peer_name = f"{THREAD_COUNT} threads"
    context.table.check_speedup(label, sum(cluster_seconds), peer_name, sum(local_seconds), 0.75)
    for stage, seconds, peer_seconds in zip(DISTRIBUTED_STAGES, cluster_seconds, local_seconds, strict=True):
        context.table.check_speedup(f"  {stage}", seconds, peer_name, peer_seconds, min_speedup=None)


def run_image_count_benchmarks(context: BenchmarkContext):
    """Measure the time and memory of the config `quick` on 10,000 and 100,000 synthetic images."""
    table = context.table
    data_directory = context.scratch_directory / "stripes"
    work_directory = context.scratch_directory / "many-images"
    measurements = []
    for existing_count, image_count in ((0, 10_000), (10_000, 100_000)):
        for image_index in range(existing_count, image_count):
            _write_stripe_image(data_directory, image_index)
        measurement = measure_vocfv("run", "quick", "--data", data_directory, "--work", work_directory, *CPU_OPTIONS)
        measurements.append(measurement)
        results = read_results(work_directory)
        summary = (
            f"{format_duration(measurement.seconds)}, {measurement.peak_gigabytes:.2f} GB, mAP {results['map']:.3f}"
        )
        table.add_row(f"vocfv run quick, {image_count:,} images of {STRIPE_IMAGE_SIDE} x {STRIPE_IMAGE_SIDE}", summary)
        table.add_row(
            "  by stage", ", ".join(f"{step} {seconds:.0f} s" for step, seconds in results["timings"].items())
        )
        shutil.rmtree(work_directory)
    small_run, large_run = measurements
    table.check_at_most("  peak memory", large_run.peak_gigabytes, 8, " GB")
    table.check_at_most("  time, against 10,000 images", large_run.seconds / small_run.seconds, 12, "x")


def run_class_count_benchmarks(context: BenchmarkContext):
    """Time a run with `svm.c=auto` on the same images with 100 and 1,000 classes, and check the estimated time."""
    table = context.table
    data_directory = context.scratch_directory / "many-classes"
    labels_path = data_directory / "labels.csv"
    for image_index in range(4000):
        _write_stripe_image(data_directory, image_index)
    seconds_by_class_count = {}
    for class_count in (100, 1000):
        lines = [f"{index % STRIPE_CLASS_COUNT}/{index}.jpg,{index % class_count:04}" for index in range(4000)]
        labels_path.write_text("\n".join(["path,label", *lines]))
        work_directory = context.scratch_directory / f"classes-{class_count}"
        arguments = build_config_arguments("demo", labels_path, work_directory, "svm.c=auto")
        estimate_match = re.search(r"time +about (\d+) (s|min)", measure_vocfv("check", *arguments).stdout)
        seconds = measure_vocfv("run", *arguments).seconds
        seconds_by_class_count[class_count] = seconds
        table.add_row(f"vocfv run, 4,000 images of {class_count:,} classes", format_duration(seconds))
        estimated_seconds = int(estimate_match[1]) * (60 if estimate_match[2] == "min" else 1)
        ratio = estimated_seconds / seconds
        table.add_row("  estimate of vocfv check", f"{ratio:.2f}x the measured time", "within 2x", 0.5 <= ratio <= 2)
    time_ratio = seconds_by_class_count[1000] / seconds_by_class_count[100]
    table.check_at_most("  time, against 100 classes", time_ratio, 10, "x")


def _write_stripe_image(data_directory: Path, image_index: int):
    """Write a JPEG of low-contrast stripes in noise, seeded by `image_index`, to its class in `data_directory`.

    The class determines the mean stripe angle. The angle distributions of adjacent classes overlap.
    """
    rng = np.random.default_rng(image_index)
    class_index = image_index % STRIPE_CLASS_COUNT
    y, x = np.indices((STRIPE_IMAGE_SIDE, STRIPE_IMAGE_SIDE))
    angle = np.pi * rng.normal(class_index, 0.3) / STRIPE_CLASS_COUNT
    frequency = rng.uniform(0.4, 1)
    pixels = 128 + 20 * np.sin((x * np.cos(angle) + y * np.sin(angle)) * frequency) + rng.normal(0, 25, x.shape)
    class_directory = data_directory / str(class_index)
    class_directory.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(class_directory / f"{image_index}.jpg")
