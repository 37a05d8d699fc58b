"""The `eval MODEL` command: evaluates a saved model on another labeled data set."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from voc_fv import store
from voc_fv.config import Config
from voc_fv.datasets import Dataset, DataSettings, load_for_scoring
from voc_fv.datasets.file_scanner import FileScanner, ScanResult
from voc_fv.datasets.groups import Grouper
from voc_fv.errors import DataError, StageError, raise_if_problems, summarize_cases
from voc_fv.images.packed_hashes import match_packed_hashes
from voc_fv.model.trained_model import UNCALIBRATED_MESSAGE, Model, load_model
from voc_fv.model.training_record import TrainingRecord
from voc_fv.support.files import lock_directory
from voc_fv.workflow.inference import embed_with_progress
from voc_fv.workflow.manifest import Manifest
from voc_fv.workflow.outputs import ModelEvaluation, get_output_paths, select_metric
from voc_fv.workflow.runner import SKIP_BAD_IMAGES_HINT, log_dataset_summary

log = logging.getLogger(__name__)


def evaluate_saved_model(
    model_path: Path, config: Config, device_name: str, workers: int | None, work_directory: Path | None
) -> dict[str, Any]:
    """Return the results of the model at `model_path`. Only the sections `data` and `eval` of `config` are used.

    If `work_directory` is not None, the scores, the results and the report are written there.
    """
    model = load_model(model_path, device_name, workers)
    dataset, scan_result = _load_test_data(model, config.data)
    warnings = _list_warnings(model, dataset, scan_result, config.data)
    for warning in warnings:
        log.warning("%s", warning)
    written_paths = []
    if work_directory:
        written_paths = [work_directory / "scores.h5", *get_output_paths(work_directory, dataset, model.config)]
        _check_work_directory(work_directory, written_paths)

    log_dataset_summary(dataset)
    decisions = model.classify(embed_with_progress(model, dataset.test.paths))
    decisions = decisions._replace(scores=decisions.scores.astype(np.float32))
    evaluation = ModelEvaluation(model, dataset, scan_result, decisions, select_metric(config, dataset))
    results = evaluation.compute_results() | {
        "config": str(model_path),
        "training_images": len(model.training_record.digests) or None,
        "warnings": warnings,
        "settings": model.get_settings() | config.model_dump(mode="json", include={"data", "eval"}),
        "timings": {},
        "device": model.device.description,
    }
    if work_directory:
        with lock_directory(work_directory):
            manifest = Manifest(work_directory)
            manifest.prepare_to_write(written_paths)
            evaluation.save_scores(work_directory / "scores.h5", store.Header("eval"), extra_arrays={})
            evaluation.write_outputs(
                manifest,
                outputs_key="",
                results=results,
                held_out_split=dataset.train,  # empty
                held_out_decisions=model.classify([]),
            )
        log.info("Report: %s", work_directory / "report.html")
    return results


def _load_test_data(model: Model, data_settings: DataSettings) -> tuple[Dataset, ScanResult]:
    """Return the grouped data set of `data_settings` with the classes of `model`, and the metadata of its files."""
    source = model.config.source
    dataset = load_for_scoring(data_settings, source)
    raise_if_problems(dataset.problems)
    scan_result = FileScanner(model.device.workers).scan_dataset(dataset).filter_for_source(source)
    if not data_settings.skip_bad_images:
        raise_if_problems(list(scan_result.errors.values()), SKIP_BAD_IMAGES_HINT)
    dataset = replace(dataset, test=dataset.test.exclude_paths(scan_result.errors))
    dataset = _convert_to_model_classes(dataset, model)
    return Grouper(model.device.workers).group_dataset(dataset, scan_result, data_settings), scan_result


def _list_warnings(model: Model, dataset: Dataset, scan_result: ScanResult, data_settings: DataSettings) -> list[str]:
    """Return the warnings about evaluating `model` on `dataset`."""
    warnings = dataset.warnings + dataset.grouping.warnings
    if not model.calibration:
        warnings.append(UNCALIBRATED_MESSAGE)
    if leaked_paths := _find_training_images(dataset.test.paths, scan_result, model.training_record, data_settings):
        description = "The model was trained on some of these images, so the metrics are optimistic"
        warnings.append(summarize_cases(description, leaked_paths))
    return warnings + model.config.source.find_value_range_warnings(scan_result.images)


def _find_training_images(
    paths: list[Path], scan_result: ScanResult, record: TrainingRecord, data_settings: DataSettings
) -> list[str]:
    """Return those of `paths` that duplicate a training image in `record`, as defined by `data.duplicates`."""
    if data_settings.duplicates == "off":
        return []
    digests = np.array([scan_result.images[path].digest for path in paths], "S")
    is_duplicate = np.isin(digests, record.digests.astype("S"))
    if data_settings.duplicates == "auto" and len(record.perceptual_hashes):
        fingerprints = [scan_result.images[path].fingerprint for path in paths]
        is_duplicate |= match_packed_hashes(fingerprints, record.perceptual_hashes, record.groups)
    return [str(paths[index]) for index in np.flatnonzero(is_duplicate)]


def _convert_to_model_classes(dataset: Dataset, model: Model) -> Dataset:
    """Return `dataset` with one label column per class of `model`. Raises `DataError` if they share no class."""
    labels = dataset.test.labels
    if labels is None or not len(labels):
        raise DataError(f"{dataset.root}: the {dataset.test.name} split has no labelled images. Use `vocfv predict`.")
    unknown_classes = sorted(set(dataset.classes) - set(model.classes))
    if len(unknown_classes) == len(dataset.classes):
        raise DataError(f"{dataset.root}: none of its classes is among the model's: {', '.join(model.classes[:20])}.")
    warnings = list(dataset.warnings)
    if unknown_classes:
        description = "The model lacks these classes, so they have no metrics, and their images count as negatives"
        warnings.append(summarize_cases(description, unknown_classes))
    test = dataset.test.reindex_classes(dataset.classes, model.classes)
    return replace(dataset, classes=model.classes, test=test, warnings=warnings)


def _check_work_directory(directory: Path, written_paths: list[Path]) -> None:
    """Raise `StageError` if `directory` contains a model, or if one of `written_paths` is a user's file."""
    if (directory / "model.h5").exists():
        raise StageError(f"{directory}: holds a model, whose results would be replaced. Use another --work directory.")
    Manifest(directory).check_replaceable(written_paths)
