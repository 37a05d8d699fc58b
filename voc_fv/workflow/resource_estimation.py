"""Estimates the disk space, memory and time of a run. The time is extrapolated from a benchmark on a few images."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import numpy as np

from voc_fv.backend import Device
from voc_fv.classifiers.folds import C_CANDIDATES, DEFAULT_FOLD_COUNT, MAX_C_SEARCH_CLASSES, get_fold_count
from voc_fv.classifiers.image_vectors import ChannelColumns, ImageVectors
from voc_fv.classifiers.streaming import get_epoch_count
from voc_fv.classifiers.training import (
    KERNEL_ENTRY_BYTES,
    MAX_C_SEARCH_IMAGES,
    Svm,
    count_held_out_folds,
    uses_streaming_solver,
)
from voc_fv.config import Channel
from voc_fv.descriptors import Network, Patches
from voc_fv.encoders.normalize import Normalize, Normalizer, VectorShape
from voc_fv.images.views import Views
from voc_fv.model.channel import FittedChannel
from voc_fv.model.encoding import sample_descriptors
from voc_fv.model.executor import Executor, ItemBatch
from voc_fv.model.fitting import fit_channel, iterate_sample
from voc_fv.model.window_encoder import WindowEncoder, create_best_window_scorer
from voc_fv.store import InMemoryOutputCache
from voc_fv.workflow.experiment import Experiment
from voc_fv.workflow.graph import ChannelTargets
from voc_fv.workflow.stages.extract import count_sample_rows
from voc_fv.workflow.stages.registry import STAGE_MODULES
from voc_fv.workflow.targets import Target

MIN_BENCHMARK_IMAGES = 8
EXTRA_BENCHMARK_SAMPLE_ROWS = 4000
BENCHMARK_MATRIX_SHAPE = (2048, 2048)  # of the vectors whose kernel matrix is timed
BENCHMARK_OVERHEAD_FACTOR = 4  # fixed costs make that small kernel matrix this much slower per multiplication

BASE_BYTES = 600e6  # the libraries, and one block of vectors
NETWORK_BYTES = 900e6  # PyTorch and a model like DINOv2-base
BYTES_PER_WORKER = 60e6
BYTES_PER_STREAMING_WEIGHT = 16
BYTES_PER_SCORE = 16

# Costs, in units of one multiplication in a matrix product.
STREAMING_STEP_COST = 300  # one pass of the streaming solver, per class and vector entry
LIBSVM_COST = 250  # per class and kernel matrix entry
CHOLESKY_COST = 2  # per N³, for an (N, N) kernel matrix
NORMALIZATION_COST = 1000  # all reading and normalizing of one vector entry

STREAMING_READ_STEPS = 3  # reading a vector entry costs as much as this many streaming steps
WINDOW_TRAINING_COST_RATIO = 1.75  # training on an image's windows, relative to only scoring them
ATTRIBUTION_COST_RATIO = 2  # an attribution map, relative to encoding the image
MAX_REPORT_IMAGES = 300
REPORT_SECONDS = 2


def estimate_stage_file_bytes(experiment: Experiment, targets: Iterable[Target]) -> int:
    """Return the total size of the files of `targets`."""
    return sum(STAGE_MODULES[target.stage].estimate_file_bytes(experiment, target) for target in targets)


def estimate_network_output_bytes(experiment: Experiment) -> int:
    """Return the size of all float16 network outputs that `experiment` caches."""
    return sum(2 * int(cell_count) * network.dim for network, cell_count in _count_network_cells(experiment).items())


def estimate_uncached_output_bytes(experiment: Experiment) -> int:
    """Return a lower bound on the network outputs still to cache. It assumes that `experiment` uses all cached ones."""
    if not experiment.config.uses_outside_data:
        return 0
    cached_bytes = sum(path.stat().st_size for path in experiment.network_outputs.list_files())
    return max(estimate_network_output_bytes(experiment) - cached_bytes, 0)


def estimate_memory_bytes(experiment: Experiment) -> float:
    """Return the peak memory: fixed costs, plus the largest of a sample, the weights, the scores and the kernel."""
    config = experiment.config
    channels = experiment.graph.channels.values()
    class_count = len(experiment.dataset.classes)
    sample_bytes = [4 * count_sample_rows(experiment, channel) * channel.settings.projected_dim for channel in channels]
    weight_bytes = BYTES_PER_STREAMING_WEIGHT * class_count * (config.vector_dim + config.window_dim)
    score_bytes = BYTES_PER_SCORE * class_count * len(experiment.dataset.test)
    kernel_bytes = KERNEL_ENTRY_BYTES * _count_kernel_rows(experiment) ** 2
    uses_network = any(channel.settings.descriptor.is_pretrained for channel in channels)
    network_bytes = NETWORK_BYTES if uses_network else 0
    peak_bytes = max(*sample_bytes, weight_bytes, score_bytes, kernel_bytes)
    return BASE_BYTES + network_bytes + BYTES_PER_WORKER * experiment.device.workers + peak_bytes


def estimate_run_seconds(experiment: Experiment) -> float:
    """Return the duration of a full run on this machine, extrapolated from encoding a few images."""
    rng = np.random.default_rng(0)
    paths = experiment.data.all_paths
    image_count = max(MIN_BENCHMARK_IMAGES, 2 * experiment.device.workers)
    benchmark = _Benchmark(experiment, [paths[row] for row in rng.choice(len(paths), image_count)])
    seconds = _measure_multiplication_seconds(experiment.device, rng) * _estimate_classifier_cost(experiment)
    for network, cell_count in _count_network_cells(experiment).items():
        seconds += cell_count * benchmark.measure_cell_seconds(network)
    channels = experiment.graph.channels
    fitted_channels = {name: benchmark.fit_trial_channel(channel.settings, rng) for name, channel in channels.items()}
    for name, channel in channels.items():
        seconds += benchmark.estimate_channel_seconds(channel, fitted_channels[name])
    return seconds + benchmark.estimate_window_seconds(fitted_channels) + REPORT_SECONDS


class _Benchmark:
    """Times the steps of `experiment` on the images at `paths`, on the local device."""

    def __init__(self, experiment: Experiment, paths: list[Path]) -> None:
        self._experiment = experiment
        self._device = experiment.device
        self._paths = paths
        self._batch = ItemBatch(paths, experiment.source, Executor(experiment.device))
        self._output_cache = InMemoryOutputCache()

    def measure_cell_seconds(self, network: Network) -> float:
        """Return the time of `network` per output cell. It caches the outputs, so that later timings exclude it."""
        self._map_images(partial(network.with_output_cache(self._output_cache).extract_patches, device=self._device))
        start_time = time.perf_counter()
        image_patches = self._map_images(partial(network.extract_patches, device=self._device))
        return (time.perf_counter() - start_time) / sum(len(patches.frames) for patches in image_patches)

    def fit_trial_channel(self, settings: Channel, rng: np.random.Generator) -> FittedChannel:
        """Fit the channel of `settings` for one iteration to a small sample, padded with random rows from `rng`.

        That makes the posteriors about as sparse as in a real run, and therefore encoding about as fast.
        """
        sample_size = 2 * settings.min_sample_count + EXTRA_BENCHMARK_SAMPLE_ROWS
        extractor = settings.descriptor.with_output_cache(self._output_cache)
        sample_parts = list(iterate_sample(self._batch, extractor, sample_size, 0))
        missing_count = sample_size - sum(len(part.frames) for part in sample_parts)
        random_rows = rng.dirichlet(np.ones(settings.descriptor.dim), missing_count).astype(np.float32)
        sample_parts.append(Patches.from_vectors(random_rows))
        vocabulary_settings = settings.vocabulary.model_copy(update={"max_iter": 1})
        trial_settings = settings.model_copy(update={"vocabulary": vocabulary_settings})
        fitted, _ = fit_channel(trial_settings, Patches.concatenate(sample_parts), rng, self._device)
        return fitted

    def estimate_channel_seconds(self, channel: ChannelTargets, fitted: FittedChannel) -> float:
        """Return the time to fit `channel`, encode all images and explain those in the report, by timing `fitted`."""
        experiment = self._experiment
        data = experiment.data
        settings = channel.settings
        extractor = settings.descriptor.with_output_cache(self._output_cache)
        benchmark_patch_count = max(data.count_patches(settings, self._paths).sum(), 1)

        def sample_one_descriptor(image: np.ndarray) -> Patches:
            return sample_descriptors(extractor, 0, self._device, image, sample_size=1, item_index=0)

        # These three durations are per patch.
        extraction_seconds = self._time_images(sample_one_descriptor) / benchmark_patch_count
        encoding_seconds = (
            self._time_images(fitted.create_image_encoder(extractor, Views(), self._device)) / benchmark_patch_count
        )
        posterior_seconds = max(encoding_seconds - extraction_seconds, 0)

        training_patch_count = data.count_patches(settings, experiment.dataset.train.paths).sum()
        em_patch_count = count_sample_rows(experiment, channel) * settings.vocabulary.max_iter
        fit_seconds = extraction_seconds * training_patch_count + posterior_seconds * em_patch_count
        refit_count = len(data.refitted_folds)
        encoded_patch_count = _count_encoded_patches(experiment, settings)
        encoded_patch_count += refit_count * settings.augment.train.count * training_patch_count
        report_image_count = min(MAX_REPORT_IMAGES, len(data.all_paths))
        report_patch_count = report_image_count * data.count_patches(settings, data.all_paths).mean()
        total_patch_count = encoded_patch_count + ATTRIBUTION_COST_RATIO * report_patch_count
        return (1 + refit_count) * fit_seconds + encoding_seconds * total_patch_count

    def estimate_window_seconds(self, fitted_channels: dict[str, FittedChannel]) -> float:
        """Return the time of the `windows` stage with `fitted_channels`, or 0 if the config has no windows."""
        settings = self._experiment.config.windows
        if not settings:
            return 0
        dataset = self._experiment.dataset
        encoder = WindowEncoder(settings, fitted_channels, self._output_cache)
        weights = np.ones((len(dataset.classes), encoder.dim), np.float32)
        score_windows = create_best_window_scorer(lambda: encoder, weights, self._device)
        scoring_count = (WINDOW_TRAINING_COST_RATIO * settings.passes + 1) * len(dataset.train) + len(dataset.test)
        return scoring_count * self._time_images(score_windows) / len(self._paths)

    def _map_images[Result](self, function: Callable[[np.ndarray], Result]) -> list[Result]:
        """Load each benchmark image, and return the results of `function` on them."""
        return list(self._batch.map(lambda device: function))

    def _time_images(self, function: Callable[[np.ndarray], object]) -> float:
        """Return the seconds that it takes to load all benchmark images and apply `function` to them."""
        return _measure_seconds(partial(self._map_images, function))


def _count_network_cells(experiment: Experiment) -> dict[Network, float]:
    """Return the number of output cells of each distinct forward pass. Several channels may share one."""
    cell_counts: dict[Network, float] = {}
    for channel in experiment.graph.channels.values():
        if isinstance(channel.settings.descriptor, Network):
            network = channel.settings.descriptor.forward_pass_settings
            settings = channel.settings.model_copy(update={"descriptor": network})
            cell_counts[network] = max(cell_counts.get(network, 0), _count_encoded_patches(experiment, settings))
    return cell_counts


def _count_encoded_patches(experiment: Experiment, channel: Channel) -> float:
    """Return the number of patches of `channel` in all views of all images. A crop counts as a whole image."""
    data = experiment.data
    dataset = experiment.dataset
    patch_count = channel.augment.train.count * data.count_patches(channel, dataset.train.paths).sum()
    if not dataset.cross_validated:
        patch_count += channel.augment.test.count * data.count_patches(channel, dataset.test.paths).sum()
    return patch_count


def _count_kernel_rows(experiment: Experiment) -> int:
    """Return the side of the largest kernel matrix. The streaming solver needs one only to select `svm.c`."""
    svm = experiment.config.svm
    image_count = len(experiment.dataset.train)
    if not uses_streaming_solver(svm, image_count):
        return image_count
    return min(image_count, MAX_C_SEARCH_IMAGES) if svm.c == "auto" else 0


def _estimate_classifier_cost(experiment: Experiment) -> float:
    """Return the cost of the stages `train` and `eval`, in multiplications of a matrix product."""
    svm = experiment.config.svm
    dimension = experiment.config.vector_dim
    dataset = experiment.dataset
    image_count = len(dataset.train)
    class_count = len(dataset.classes)
    kernel_row_count = _count_kernel_rows(experiment)

    cost: float = kernel_row_count**2 * dimension
    cost += (image_count + len(dataset.test)) * dimension * (2 * class_count + NORMALIZATION_COST)
    if svm.c == "auto":
        search_class_count = min(class_count, MAX_C_SEARCH_CLASSES)
        search_fit_cost = _estimate_solver_cost(
            svm, kernel_row_count * (1 - 1 / DEFAULT_FOLD_COUNT), search_class_count
        )
        cost += len(C_CANDIDATES) * DEFAULT_FOLD_COUNT * search_fit_cost

    fold_fit_count = count_held_out_folds(image_count, experiment.data.fold_plan.hold_out)
    training_fraction = 1 - 1 / get_fold_count(image_count)
    if uses_streaming_solver(svm, image_count):
        steps_per_fit = get_epoch_count(image_count) * image_count * (class_count + STREAMING_READ_STEPS)
        step_count = steps_per_fit * (1 + fold_fit_count * training_fraction)
        return cost + STREAMING_STEP_COST * step_count * dimension
    fold_fit_cost = _estimate_solver_cost(svm, training_fraction * image_count, class_count)
    return cost + _estimate_solver_cost(svm, image_count, class_count) + fold_fit_count * fold_fit_cost


def _estimate_solver_cost(svm: Svm, image_count: float, class_count: int) -> float:
    """Return the multiplications to fit `class_count` classifiers to the kernel matrix of `image_count` images."""
    if svm.loss == "squared":  # N³ / 3 operations to factorize, and 2·N² for each class
        return CHOLESKY_COST * image_count**2 * (image_count + 6 * class_count)
    return LIBSVM_COST * image_count**2 * class_count


def _measure_multiplication_seconds(device: Device, rng: np.random.Generator) -> float:
    """Return the time of one multiplication on `device`, from the kernel matrix of random vectors from `rng`."""
    row_count, dimension = BENCHMARK_MATRIX_SHAPE
    normalizer = Normalizer(Normalize(), VectorShape(1, dimension), 1, device)
    vectors = ImageVectors([ChannelColumns(rng.random(BENCHMARK_MATRIX_SHAPE, np.float32), normalizer)], device)
    return _measure_seconds(vectors.compute_kernel_matrix) / (row_count**2 * dimension) / BENCHMARK_OVERHEAD_FACTOR


def _measure_seconds(function: Callable[[], object]) -> float:
    """Return the duration of the second call of `function`. The first call loads or compiles the kernels."""
    function()
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time
