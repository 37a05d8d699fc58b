"""scores.h5, results.json, the devkit's result files and the report, for the `eval` stage and for a saved model."""

import json
from collections.abc import Mapping
from datetime import date
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from voc_fv import store
from voc_fv.classifiers.calibration import Decisions
from voc_fv.classifiers.ranking import Metric
from voc_fv.config import Config
from voc_fv.datasets import Dataset, Split
from voc_fv.datasets.file_scanner import ScanResult
from voc_fv.datasets.result_files import format_scores, get_result_file_name
from voc_fv.descriptors import OutputCache
from voc_fv.evaluation.evaluation_output import EvaluationOutput, EvidenceFunction
from voc_fv.evaluation.scored_split import ScoredSplit
from voc_fv.model.evidence import get_unexplainable_reason
from voc_fv.model.trained_model import Model
from voc_fv.support.files import FileContent, write_files_atomically
from voc_fv.workflow.manifest import Manifest

OUTPUTS_VERSION = 4  # increment it to regenerate the text outputs from a work directory's stored scores


def get_output_paths(directory: Path, dataset: Dataset, config: Config) -> tuple[Path, ...]:
    """Return the paths in `directory` of results.json, report.html and the result file of each class, in that order."""
    class_result_paths = [
        directory / "results" / get_result_file_name(dataset.test.name, class_name, config.uses_outside_data)
        for class_name in dataset.classes
    ]
    return directory / "results.json", directory / "report.html", *class_result_paths


def select_metric(config: Config, dataset: Dataset) -> Metric:
    """Return the `eval.metric` of `config`, or the default metric of `dataset` if that is "auto"."""
    return dataset.metric if config.eval.metric == "auto" else config.eval.metric


def get_test_groups(dataset: Dataset, scan_result: ScanResult) -> np.ndarray:
    """Return the (N,) group of each test image, numbered by content so that file order affects no interval."""
    groups = dataset.grouping.get_group_indices(dataset.test.paths)
    digest_order = np.argsort(get_digest_array(dataset.test, scan_result))
    _, first_positions = np.unique(groups[digest_order], return_index=True)
    group_ranks = first_positions.argsort().argsort()
    return group_ranks[groups]


def get_digest_array(split: Split, scan_result: ScanResult) -> np.ndarray:
    """Return the (N,) content digests of the images of `split`, as bytes."""
    return np.array([scan_result.images[path].digest for path in split.paths], "S")


class ModelEvaluation:
    """The `decisions` of `model` on the test split of `dataset`, evaluated with `metric`.

    `scan_result` holds the metadata of the data set's files.
    """

    def __init__(
        self, model: Model, dataset: Dataset, scan_result: ScanResult, decisions: Decisions, metric: Metric
    ) -> None:
        self._model = model
        self._dataset = dataset
        self._scan_result = scan_result
        self._decisions = decisions
        self._test_scores = ScoredSplit(
            dataset.classes,
            dataset.test.labels,
            decisions.scores,
            get_test_groups(dataset, scan_result),
            metric,
            dataset.ties_keep_order,
            decisions.labels,
            dataset.cross_validated,
        )

    def compute_results(self) -> dict[str, Any]:
        """Return the entries of results.json that depend only on the model and its test scores."""
        model = self._model
        return {
            **self._test_scores.compute_results(),
            "split": self._dataset.test.name,
            "skipped": len(self._scan_result.errors),
            "skipped_images": sorted(self._scan_result.errors.values()),
            "vocabulary_size": sum(len(channel.vocabulary) for channel in model.embedder.channels.values()),
            "dimension": model.weights.shape[1],
            "c": float(model.training_record.c),
            "version": version("vocfv"),
            "date": date.today().isoformat(),
        }

    def save_scores(self, path: Path, header: store.Header, extra_arrays: Mapping[str, np.ndarray]) -> None:
        """Write scores.h5 to `path`, with `header` and `extra_arrays`. It suffices to compare runs without the data."""
        test = self._dataset.test
        arrays = {"ids": test.ids, "digests": get_digest_array(test, self._scan_result)}
        store.save_stage_file(path, header, {**arrays, **store.get_stored_values(self._test_scores), **extra_arrays})

    def write_outputs(
        self,
        manifest: Manifest,
        outputs_key: str,
        results: dict[str, Any],
        held_out_split: Split,
        held_out_decisions: Decisions,
        output_cache: OutputCache | None = None,
    ) -> None:
        """Write results.json, the report and the devkit's result files.

        Parameters
        ----------
        manifest : the manifest of the output directory, in which the files are registered
        outputs_key : the cache key of the files
        results : the contents of results.json
        held_out_split : the training images that have held-out scores, possibly none
        held_out_decisions : the decisions for `held_out_split`
        output_cache : cached network outputs, for the report's attribution maps
        """
        from voc_fv.evaluation.report.page import render_report  # its template engine is slow to import

        model = self._model
        outcome = EvaluationOutput(
            results,
            self._dataset,
            self._decisions,
            held_out_split,
            held_out_decisions,
            model.single_label,
            model.training_record.log_likelihood,
            create_file_explainer(model, output_cache),
        )
        results_path, report_path, *class_paths = get_output_paths(manifest.directory, self._dataset, model.config)
        content_by_path: dict[Path, FileContent] = {
            path: partial(format_scores, self._dataset.test.ids, class_scores)
            for path, class_scores in zip(class_paths, self._decisions.scores.T, strict=True)
        }
        content_by_path[results_path] = json.dumps(results, indent=2) + "\n"
        content_by_path[report_path] = render_report(outcome, model.device.workers)
        class_paths[0].parent.mkdir(exist_ok=True)
        manifest.register_outputs(write_files_atomically(content_by_path), outputs_key)


def create_file_explainer(model: Model, output_cache: OutputCache | None) -> EvidenceFunction | None:
    """Return a function that computes an image file's attribution maps, or None if `model` does not support them."""
    if get_unexplainable_reason(model.config):
        return None

    def compute_maps(path: Path, class_indices: list[int], shape: tuple[int, int]) -> list[np.ndarray]:
        attributions = model.explainer(model.config.source.load_file(path), output_cache)
        return [attributions.compute_heatmap(class_index, *shape) for class_index in class_indices]

    return compute_maps
