"""One config, applied to one data set in one work directory."""

import logging
from dataclasses import replace
from functools import cache
from pathlib import Path

from voc_fv import store
from voc_fv.backend import create_cpu_device
from voc_fv.config import Config
from voc_fv.datasets import Dataset, Split
from voc_fv.datasets.file_scanner import ScanResult
from voc_fv.model.executor import ItemBatch
from voc_fv.model.trained_model import read_model, resolve_model_path
from voc_fv.workflow.experiment_data import ExperimentData
from voc_fv.workflow.graph import create_graph
from voc_fv.workflow.manifest import Manifest
from voc_fv.workflow.outputs import OUTPUTS_VERSION, select_metric
from voc_fv.workflow.run_context import RunContext
from voc_fv.workflow.targets import HeaderReader, Target, read_header

log = logging.getLogger(__name__)


class Experiment:
    """Everything that the stages of one run need.

    Parameters
    ----------
    name : the name of the config, for the results
    config : the requested config; the attribute `config` has the settings that depend on the data resolved
    context : the directories and the executor
    dataset : the grouped data set; the attribute `dataset` excludes the unreadable files
    scan_result : the metadata of the files of `dataset`
    """

    def __init__(
        self, name: str, config: Config, context: RunContext, dataset: Dataset, scan_result: ScanResult
    ) -> None:
        self.name = name
        self.context = context
        self.work_directory = context.work_directory
        self.executor = context.executor
        self.device = context.executor.device

        adapted_config = config.resolve_descriptor_width(scan_result.iter_shapes(config.source))
        self.config = _resolve_value_range(adapted_config, dataset.train, scan_result, context.vocabulary_path)
        self.source = self.config.source
        scan_result = scan_result.filter_for_source(self.source)
        self.executor.register_files(scan_result.images)

        warnings = [
            *dataset.warnings,
            *dataset.grouping.warnings,
            *_find_pca_warnings(config, self.config),
            *self.source.find_value_range_warnings(scan_result.images),
        ]
        self.dataset = replace(
            dataset,
            train=dataset.train.exclude_paths(scan_result.errors),
            test=dataset.test.exclude_paths(scan_result.errors),
            warnings=warnings,
        )
        self.data = ExperimentData(self.dataset, scan_result, self.source, self.config.seed, context.vocabulary_path)
        self.metric = select_metric(self.config, self.dataset)
        self.manifest = Manifest(self.work_directory)
        self.network_outputs = store.DiskOutputCache(context.network_output_directory.absolute())
        self.graph = create_graph(self.config, self.data, context, self.network_outputs)
        self._logged_warnings: set[str] = set()

    def create_batch(self, paths: list[Path]) -> ItemBatch:
        """Return a batch of the images at `paths`, which this experiment's executor processes."""
        return ItemBatch(paths, self.source, self.executor)

    def log_warnings(self, warnings: list[str]) -> None:
        """Log those of `warnings` that no earlier call has logged."""
        for warning in warnings:
            if warning not in self._logged_warnings:
                log.warning("%s", warning)
        self._logged_warnings.update(warnings)

    def compute_outputs_key(self) -> str:
        """Return the cache key of results.json and the report, which also show settings, paths and warnings."""
        header = read_header(self.graph.scores.path)
        scores_origin = (header.cache_key, header.lineage) if header else None
        settings = self.config.model_dump(mode="json", exclude={"data": {"root"}})
        absolute_paths = [str(path.absolute()) for path in (self.dataset.root, *self.data.all_paths)]
        groups = self.dataset.grouping.get_group_indices(self.data.all_paths)
        warnings = self.data.warnings
        return store.compute_digest(
            OUTPUTS_VERSION, scores_origin, self.name, settings, absolute_paths, warnings, groups
        )

    def get_stale_reason(self, target: Target, header_reader: HeaderReader = read_header) -> str:
        """Return why the file of `target` or one of its text outputs must be rebuilt, or "" if all are up to date."""
        reason = target.get_stale_reason(header_reader)
        if reason or not target.outputs:
            return reason
        return self.manifest.get_outputs_stale_reason(target.outputs, self.compute_outputs_key())

    def find_stale_targets(self, goals: list[Target]) -> list[Target]:
        """Return the stale targets among `goals` and, recursively, their required inputs, in dependency order."""
        header_reader = cache(read_header)  # many targets read the same headers
        required_targets = set(goals)
        stale_targets = []
        for target in reversed(self.graph.targets):
            if target in required_targets and self.get_stale_reason(target, header_reader):
                stale_targets.append(target)
                required_targets.update(target.get_required_inputs(header_reader))
        return stale_targets[::-1]


def _resolve_value_range(config: Config, train: Split, scan_result: ScanResult, vocabulary_path: Path | None) -> Config:
    """Replace `image.value_range: auto` by the range of the model at `vocabulary_path`, or else that of `train`."""
    if vocabulary_path and config.image.value_range == "auto":
        value_range = read_model(resolve_model_path(vocabulary_path), create_cpu_device()).config.image.value_range
        if value_range not in ("auto", "per-image-maximum"):
            return config.model_copy(update={"image": config.image.with_value_range(value_range)})
    source = config.source
    training_metadata = (scan_result.images.get(path) for path in train.paths)
    return config.resolve_value_range(
        source.get_value_bounds(metadata)
        for metadata in training_metadata
        if isinstance(metadata, source.metadata_type)
    )


def _find_pca_warnings(requested_config: Config, resolved_config: Config) -> list[str]:
    """Return a warning for each channel whose `pca.dim` was reduced from `requested_config` to `resolved_config`."""
    channel_pairs = zip(requested_config.all_channels.values(), resolved_config.all_channels.values(), strict=True)
    return [
        f"pca.dim is {requested.pca.dim}, but a descriptor has only {resolved.descriptor.dim} values, so all are kept."
        for requested, resolved in channel_pairs
        if requested.pca and requested.pca != resolved.pca
    ]
