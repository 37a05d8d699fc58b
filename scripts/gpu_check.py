"""make gpu-check: compare the GPU with the CPU on real images, time it, try other tile sizes, and run the `gpu` tests.

It needs no network, no LibSVM and no PyTorch. `--rehearse` runs the same steps on tiny inputs in Triton's interpreter:
that tests this script, and gives no timings.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import ResultTable, draw_descriptor_sample, format_duration, list_image_paths, measure_time, read_image
from helpers.references import compute_relative_error
from PIL import Image

from voc_fv.backend import Device, create_cpu_device, cuda, select_device
from voc_fv.backend.accelerator import Accelerator
from voc_fv.config import Config, load_config
from voc_fv.descriptors import Sift
from voc_fv.errors import VocfvError
from voc_fv.images.views import Views
from voc_fv.model.embedder import Embedder, FittedChannel
from voc_fv.vocabularies import em
from voc_fv.vocabularies.gmm import Gmm, GmmTrainer
from voc_fv.vocabularies.pca import fit_pca
from voc_fv.vocabularies.sample import DescriptorSample

START_TIME = time.monotonic()
TILE_DEADLINE_SECONDS = 240  # from START_TIME
TEST_DEADLINE_SECONDS = 460
CPU_TOLERANCE = 1e-3
FLOAT64_TOLERANCE = 1e-4
MAX_EM_ITERATION_SECONDS = 0.015
MIN_IMAGES_PER_SECOND = 200
MIN_SPEEDUP_OVER_PYTORCH = 2
GPUS_WITH_SPEED_TARGETS = ("H100", "H200")  # other GPUs are timed without a target
PYTORCH_BLOCK_ROWS = 2**18
# (rows, components, warps, stages) for each field of `TileConfig` that is a tile.
ALTERNATIVE_TILES = {
    "normalizer_tile": [(128, 32, 8, 3), (64, 64, 4, 2), (128, 64, 4, 2)],
    "sum_tile": [(32, 128, 8, 3), (64, 64, 4, 2), (32, 64, 8, 2), (64, 128, 8, 1)],
}


class Workload(NamedTuple):
    """The problem sizes of the check."""

    config_overrides: list[str]
    em_row_count: int
    compared_image_count: int
    timed_image_count: int
    em_iteration_count: int  # for the fit from scratch
    alternative_tile_count: int


FULL_WORKLOAD = Workload(
    ["vocabulary.samples=200000"],
    em_row_count=3_000_000,
    compared_image_count=8,
    timed_image_count=280,
    em_iteration_count=5,
    alternative_tile_count=4,
)
INTERPRETER_WORKLOAD = Workload(
    ["vocabulary.samples=64", "vocabulary.size=2", "descriptor.step=8", "descriptor.cell_sizes=[8]", "pca.dim=8"],
    em_row_count=128,
    compared_image_count=1,
    timed_image_count=1,
    em_iteration_count=1,
    alternative_tile_count=1,
)


def write_skimage_photographs(directory: Path, image_size: tuple[int, int]) -> list[Path]:
    """Write scikit-image's photographs to `directory` as JPEGs of `image_size` (width, height); return their paths."""
    from skimage import data

    for name in ("astronaut", "brick", "camera", "cat", "coffee", "coins", "grass", "gravel"):
        Image.fromarray(getattr(data, name)()).resize(image_size).save(directory / f"{name}.jpg")
    return sorted(directory.glob("*.jpg"))


def report_kernels(table: ResultTable, gpu: Accelerator) -> None:
    """Add a row to `table` with the kernels of `gpu`. Missing fused kernels are a failure only if it supports them."""
    has_fused_kernels = gpu.fused_kernels is not None
    reason = None if has_fused_kernels else cuda.get_fused_kernels_unsupported_reason()
    if reason:
        table.add_row("device", f"{gpu.description}; array kernels only: {reason}")
    else:
        table.add_row("device", gpu.description, "fused kernels", has_fused_kernels)


def create_gmm_trainer(device: Device, rows: np.ndarray, config: Config) -> GmmTrainer:
    """Return an EM trainer for `rows` (N, D) on `device`, with the vocabulary settings of `config`."""
    return GmmTrainer(
        DescriptorSample(device.split_into_blocks(rows, config.vocabulary.size), device),
        config.vocabulary.variance_floor,
    )


def encode_image_files(device: Device, channel: FittedChannel, paths: list[Path]) -> list[np.ndarray]:
    """Return the unnormalized vector of `channel` for each image in `paths`, computed on `device`."""
    return list(
        device.load_and_map(
            read_image, channel.create_image_encoder(channel.settings.descriptor, Views(), device), paths
        )
    )


def compare_stages(
    table: ResultTable, gpu: Accelerator, config: Config, paths: list[Path], workload: Workload
) -> tuple[FittedChannel, np.ndarray]:
    """Add a row to `table` for the error of each stage of `config` on `gpu`, for the images at `paths`.

    Each stage starts from the CPU's result of the previous stage. Returns the fitted channel and its projected sample.
    """
    cpu_device = replace(create_cpu_device(), uses_lattices=False)  # no anchor pruning, as on a GPU
    pca_dim = config.pca.dim

    def compare_with_cpu(label, compute):
        error = compute_relative_error(compute(gpu), compute(cpu_device))
        table.check_at_most(f"{label}: relative error", error, CPU_TOLERANCE)

    def compute_descriptors(descriptor, device):
        return descriptor.extract_patches(read_image(paths[0]), device).vectors

    hog = config.descriptor
    for descriptor in (hog, Sift(cell_sizes=hog.cell_sizes, step=hog.step)):
        # Keep every patch, because rounding could move one across the `min_gradient` threshold.
        unfiltered_descriptor = descriptor.model_copy(update={"min_gradient": 0})
        compare_with_cpu(descriptor.kind, partial(compute_descriptors, unfiltered_descriptor))

    sample = draw_descriptor_sample(hog, paths, config.vocabulary.samples)
    compare_with_cpu(
        "PCA", lambda device: fit_pca(device.split_into_blocks(sample, 512), pca_dim, device).explained_variance
    )
    pca = fit_pca(cpu_device.split_into_blocks(sample, 512), pca_dim, cpu_device)
    rows = pca.create_projector(cpu_device)(sample)

    def fit_from_scratch(device):
        trainer = create_gmm_trainer(device, rows, config)
        initial_gmm = trainer.initialize_model(config.vocabulary.size, np.random.default_rng(0))
        return em.fit_model(trainer, initial_gmm, workload.em_iteration_count, 0)

    cpu_fit = fit_from_scratch(cpu_device)
    gmm = cpu_fit.model
    # The two fits can diverge at a tie, so compare their log-likelihoods instead of their parameters.
    log_likelihood_loss = cpu_fit.log_likelihoods[-1] - fit_from_scratch(gpu).log_likelihoods[-1]
    table.check_at_most("k-means and EM from scratch: log-likelihood lost", log_likelihood_loss, 0.3)
    float32_gmm = create_gmm_trainer(gpu, rows, config).run_iteration(gmm)[0]
    float64_gmm = create_gmm_trainer(gpu, rows.astype(np.float64), config).run_iteration(gmm)[0]
    for name, error in (
        ("means", compute_relative_error(float32_gmm.means, float64_gmm.means)),
        ("variances", compute_relative_error(float32_gmm.variances, float64_gmm.variances)),
    ):
        table.check_at_most(f"EM {name}: relative error against float64", error, FLOAT64_TOLERANCE)
    compare_with_cpu("EM means", lambda device: create_gmm_trainer(device, rows, config).run_iteration(gmm)[0].means)

    channel = FittedChannel(config.all_channels[""], pca, gmm)

    def normalize_vectors(vectors, device):
        return Embedder({"": channel}, device).create_image_vectors([vectors])

    compared_paths = paths[: workload.compared_image_count]
    actual = np.array(encode_image_files(gpu, channel, compared_paths))
    expected = np.array(encode_image_files(cpu_device, channel, compared_paths))
    max_error = max(map(compute_relative_error, actual, expected))
    table.check_at_most("Fisher vectors: worst relative error", max_error, CPU_TOLERANCE)
    normalized_actual = normalize_vectors(actual, cpu_device).read_rows(slice(None))
    normalized_expected = normalize_vectors(expected, cpu_device).read_rows(slice(None))
    cosines = np.einsum("nd,nd->n", normalized_actual, normalized_expected)
    table.check_at_least("  worst cosine after alpha 0.125", cosines.min(), 0.9999, decimals=6)
    compare_with_cpu("kernel matrix", lambda device: normalize_vectors(expected, device).compute_kernel_matrix())
    return channel, rows


def create_pytorch_em_iteration(rows: np.ndarray, gmm: Gmm, device_name: str):
    """Return a function that runs one dense EM iteration of `gmm` on `rows` in PyTorch: product, softmax, product.

    Returns None if PyTorch is not installed or does not support `device_name`.
    """
    try:
        import torch
    except ImportError:
        return None
    if device_name == "cuda" and not torch.cuda.is_available():
        return None
    model = gmm.to_linear_scores(create_cpu_device())
    weights = torch.tensor(np.vstack([model.slopes.T, model.offsets]), dtype=torch.float32, device=device_name)
    centered_rows = torch.tensor(rows - gmm.origin.astype(np.float32), device=device_name)
    blocks = torch.split(centered_rows, PYTORCH_BLOCK_ROWS)

    def run_iteration():
        sums = 0
        for block in blocks:
            features = torch.cat([block, block * block, torch.ones_like(block[:, :1])], dim=1)
            sums = sums + torch.softmax(features @ weights, dim=1).T @ features
        return (sums / sums[:, -1:]).cpu()

    return run_iteration


def time_stages(
    table: ResultTable, gpu: Accelerator, config: Config, channel: FittedChannel, rows, paths, timer
) -> list[list[str]]:
    """Time an EM iteration on `rows` and the encoding of `paths` by `channel`, and add the results to `table`.

    `timer` takes a function and returns its time in seconds. Each timed call ends with a copy to the host, which
    synchronizes `gpu`. Returns the cells of a Markdown table for docs/gpu.md.
    """
    has_speed_targets = any(name in gpu.description for name in GPUS_WITH_SPEED_TARGETS)

    def add_speed_row(label, value, target, is_met):
        if has_speed_targets:
            table.add_row(label, value, target, is_met)
        else:
            table.add_row(label, value)

    devices = {"array kernels": replace(gpu, fused_kernels=None)}
    if gpu.fused_kernels:
        devices = {"fused kernels": gpu} | devices
    selected_name = next(iter(devices))

    gmm = channel.vocabulary
    em_label = f"An EM iteration, {len(rows):,} x {rows.shape[1]}, {len(gmm)} Gaussians"
    em_seconds = {
        name: timer(partial(create_gmm_trainer(device, rows, config).run_iteration, gmm))
        for name, device in devices.items()
    }
    seconds = em_seconds[selected_name]
    target = f"at most {format_duration(MAX_EM_ITERATION_SECONDS)}"
    add_speed_row(em_label, format_duration(seconds), target, seconds <= MAX_EM_ITERATION_SECONDS)
    if run_pytorch_iteration := create_pytorch_em_iteration(rows, gmm, gpu.name):
        pytorch_seconds = timer(run_pytorch_iteration)
        em_seconds["plain PyTorch"] = pytorch_seconds
        speedup = pytorch_seconds / seconds
        value = f"PyTorch {format_duration(pytorch_seconds)}: {speedup:.3g}x as fast"
        target = f"at least {MIN_SPEEDUP_OVER_PYTORCH}x"
        add_speed_row("  against a dense EM", value, target, speedup >= MIN_SPEEDUP_OVER_PYTORCH)
    else:
        table.add_row("  against a dense EM", "not timed: no PyTorch for this GPU")

    encoding_label = "Exp 2, JPEG to vector, images per second"
    image_rates = {
        name: len(paths) / timer(partial(encode_image_files, device, channel, paths))
        for name, device in devices.items()
    }
    rate = image_rates[selected_name]
    add_speed_row(encoding_label, f"{rate:.0f}", f"at least {MIN_IMAGES_PER_SECOND}", rate >= MIN_IMAGES_PER_SECOND)
    decoding_seconds = timer(lambda: list(gpu.load_and_map(read_image, len, paths)))
    table.add_row(f"  decoding only, on {gpu.workers} threads", f"{len(paths) / decoding_seconds:.0f}")
    return [
        [gpu.description, *em_seconds],
        ["---", *("--:" for _ in em_seconds)],
        [em_label, *map(format_duration, em_seconds.values())],
        [encoding_label, *(f"{image_rates[name]:.0f}" if name in image_rates else "" for name in em_seconds)],
    ]


def time_tiles(table: ResultTable, gpu: Accelerator, config: Config, gmm: Gmm, rows, timer, alternative_count) -> None:
    """Time an EM iteration of `gmm` on `rows` with each kernel's default tile and `alternative_count` other tiles.

    `timer` is as in `time_stages`. A faster tile in `table` should replace the default in `gpu_kernels/tiles.py`.
    """
    from voc_fv.backend.gpu_kernels import FusedKernels
    from voc_fv.backend.gpu_kernels.tiles import Tile

    trainer = create_gmm_trainer(gpu, rows, config)
    default_tile_config = gpu.fused_kernels.tile_config
    expected = trainer.run_iteration(gmm)[0].means
    for field_name, alternatives in ALTERNATIVE_TILES.items():
        default_tile = getattr(default_tile_config, field_name)
        for tile in dict.fromkeys([default_tile, *map(Tile._make, alternatives[:alternative_count])]):
            label = f"EM, {field_name} {tuple(tile)}"
            if tile == default_tile:
                label += " (in use)"
            if time.monotonic() - START_TIME > TILE_DEADLINE_SECONDS:
                table.add_row(label, f"skipped: the deadline of {TILE_DEADLINE_SECONDS} s has passed")
                continue
            kernels = FusedKernels(gpu.fused_kernels.launcher, default_tile_config._replace(**{field_name: tile}))
            trainer.sample.device = replace(gpu, fused_kernels=kernels)
            error = compute_relative_error(trainer.run_iteration(gmm)[0].means, expected)
            if kernels.unsupported_feature_counts:
                table.add_row(label, "exceeds the resources of this GPU")
            else:
                value = f"{format_duration(timer(partial(trainer.run_iteration, gmm)))}; differs by {error:.0e}"
                table.add_row(label, value, f"within {FLOAT64_TOLERANCE:g}", error <= FLOAT64_TOLERANCE)


def run_gpu_tests(table: ResultTable, gpu: Accelerator, test_directories: list[str]) -> None:
    """Run the tests marked `gpu` in `test_directories` in a subprocess, and add its exit status to `table`.

    Without a GPU the tests are skipped, which pytest counts as success, so the subprocess selects `gpu.name` first.
    """
    code = f"""
import pytest
from voc_fv.backend import select_device
select_device({gpu.name!r})
raise SystemExit(pytest.main())"""
    command = [sys.executable, "-c", code, "--quiet", "--continue-on-collection-errors", "-m", "gpu", *test_directories]
    timeout_seconds = max(START_TIME + TEST_DEADLINE_SECONDS - time.monotonic(), 1)
    try:
        status = subprocess.run(command, timeout=timeout_seconds).returncode
    except subprocess.TimeoutExpired:
        status = "timeout; a second run reuses the compiled kernels"
    table.add_row("tests marked gpu", f"exit status: {status}", "they pass", status == 0)


def measure_time_after_warmup(function) -> float:
    """Call `function` once to compile its kernels, and return the minimum time of further calls, in seconds."""
    function()
    return measure_time(function)


def run_without_timing(function) -> float:
    """Call `function` once and return NaN. This is the timer for `--rehearse`."""
    function()
    return float("nan")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="a data set [default: scikit-image's photographs]")
    parser.add_argument("--tests", nargs="+", metavar="DIRECTORY", help="directories to search for tests marked gpu")
    parser.add_argument("--rehearse", action="store_true", help="use Triton's interpreter instead of a GPU")
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("voc_fv.backend").setLevel(logging.INFO)
    if arguments.rehearse:
        from helpers.simulated_gpu import create_simulated_gpu

        gpu = create_simulated_gpu()
        workload = INTERPRETER_WORKLOAD
        image_size = (56, 40)
        timer = run_without_timing
    else:
        gpu = select_device("cuda")
        workload = FULL_WORKLOAD
        image_size = (500, 375)
        timer = measure_time_after_warmup
    config = load_config("exp2", workload.config_overrides)
    table = ResultTable()
    report_kernels(table, gpu)
    with tempfile.TemporaryDirectory() as image_directory:
        if arguments.data:
            paths = list_image_paths(arguments.data)
        else:
            paths = write_skimage_photographs(Path(image_directory), image_size)
        channel, sample = compare_stages(table, gpu, config, paths, workload)
        rows = np.resize(sample, (workload.em_row_count, sample.shape[1]))
        timed_paths = list(islice(cycle(paths), workload.timed_image_count))
        markdown_rows = time_stages(table, gpu, config, channel, rows, timed_paths, timer)
    markdown_table = "\n".join(f"| {' | '.join(cells)} |" for cells in markdown_rows)
    print(f"\n{markdown_table}\n", flush=True)
    if gpu.fused_kernels:
        time_tiles(table, gpu, config, channel.vocabulary, rows, timer, workload.alternative_tile_count)
    if arguments.tests:
        run_gpu_tests(table, gpu, arguments.tests)
    table.exit_with_status()


if __name__ == "__main__":
    try:
        main()
    except VocfvError as error:
        raise SystemExit(f"Error: {error}") from None
