"""The tables of `vocfv table`: the papers' tables, filled with the results of finished runs."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from voc_fv.config import load_config
from voc_fv.evaluation.formatting import INTERVAL_TITLE, format_interval, format_metric
from voc_fv.evaluation.published import (
    TABLE_1,
    TABLE_2,
    TABLE_2_CONFIGS,
    VOC_TEST_IMAGE_COUNT,
    VOC_TRAINING_IMAGE_COUNT,
)
from voc_fv.evaluation.results import read_results
from voc_fv.evaluation.table_styles import TABLE_FORMATTERS, TableRows
from voc_fv.support.settings import flatten_settings

log = logging.getLogger(__name__)

NOT_RUN = "not run"
# The 15 Scenes protocol trains on 100 images of each class, and tests on the rest.
SCENES_CLASS_COUNT = 15
SCENES_TRAINING_IMAGE_COUNT = 1500
SCENES_TEST_IMAGE_COUNT = 2985
SCENES_METHOD_TITLES = {  # by config name
    "resnet-probe": "Linear probe",
    "mean-logits": "Mean of the logits",
    "probability-fv": "Gaussian FV on probabilities",
    "dmm-fv": "Dirichlet FV",
    "semantic-fv": "Semantic FV",
}

RunResults = dict[str, Any]  # the contents of results.json, plus a "footnote_marker" that is "*" or ""


def format_paper_table(table_name: str, runs_directory: Path, style: str) -> str:
    """Format the table `table_name` ("1", "2" or "scenes") in `style`, a key of `TABLE_FORMATTERS`.

    The results of each config are read from the subdirectory of `runs_directory` that has the config's name. A run that
    deviates from the bundled config or from the full data set gets an asterisk and a footnote.
    """
    config_names, build_rows, list_dataset_deviations = {
        "1": (TABLE_1, _build_table_1_rows, _list_voc_deviations),
        "2": (TABLE_2_CONFIGS, _build_table_2_rows, _list_voc_deviations),
        "scenes": (SCENES_METHOD_TITLES, _build_scenes_rows, _list_scenes_deviations),
    }[table_name]
    results_by_config = {}
    notes = []
    for config_name in config_names:
        if not (runs_directory / config_name / "results.json").exists():
            continue
        results = read_results(runs_directory / config_name)
        deviations = _list_changed_settings(config_name, results) + list_dataset_deviations(results)
        results["footnote_marker"] = "*" if deviations and style != "csv" else ""
        results_by_config[config_name] = results
        if deviations:
            notes.append(f"* {config_name}: {'; '.join(deviations)}")
    if not results_by_config:
        make_target = f"table{table_name}" if table_name.isdigit() else table_name
        log.warning("%s contains no finished run. `make %s` runs the table's configs.", runs_directory, make_target)
    return TABLE_FORMATTERS[style](build_rows(results_by_config), notes)


def _list_changed_settings(config_name: str, results: RunResults) -> list[str]:
    """Return "key = value" for each setting in `results`, outside `data`, that differs from the bundled config."""
    bundled_settings = dict(flatten_settings(load_config(config_name).model_dump(mode="json") | {"data": {}}))
    run_settings = dict(flatten_settings(results["settings"] | {"data": {}}))
    return [
        f"{key} = {json.dumps(value)}"
        for key, value in run_settings.items()
        if key not in bundled_settings or bundled_settings[key] != value
    ]


def _list_voc_deviations(results: RunResults) -> list[str]:
    """Describe how the data set of `results` differs from the full VOC 2007 in its image counts and classes."""
    deviations = []
    if (results["training_images"], results["images"]) != (VOC_TRAINING_IMAGE_COUNT, VOC_TEST_IMAGE_COUNT):
        deviations.append(_format_image_counts(results))
    if results["ap"].keys() != TABLE_2.keys():
        deviations.append("not the 20 VOC classes")
    return deviations


def _list_scenes_deviations(results: RunResults) -> list[str]:
    """Describe the class and image counts of `results` if they differ from the 15 Scenes protocol."""
    class_count = len(results["ap"])
    actual_counts = (class_count, results["training_images"], results["images"])
    if actual_counts == (SCENES_CLASS_COUNT, SCENES_TRAINING_IMAGE_COUNT, SCENES_TEST_IMAGE_COUNT):
        return []
    return [f"{class_count} classes, {_format_image_counts(results)}"]


def _format_image_counts(results: RunResults) -> str:
    return f"{results['training_images']} training and {results['images']} {results['split']} images"


def _format_measured_value(value: float | None, results: RunResults) -> str:
    """Format the metric `value`, followed by the footnote marker of the run's `results`."""
    return format_metric(value) + results["footnote_marker"]


def _format_fine_sampling(results: RunResults) -> str:
    """Return the "Fine sampling" cell of Table 1, which depends on the run's `descriptor.step`."""
    step = results["settings"]["descriptor"].get("step")
    if step is None:
        return "-"
    if step < 3:
        return "very"
    return "yes" if step == 3 else "no"


def _format_spatial_pooling(results: RunResults) -> str:
    return "no" if results["settings"]["pooling"]["grids"] == [[1, 1]] else "yes"


def _build_scenes_rows(results_by_config: dict[str, RunResults]) -> TableRows:
    """Return the rows of the 15 Scenes table: a header, and one row per method."""
    rows = [["method", "config", "dimension", "mean class accuracy", INTERVAL_TITLE]]
    for config_name, title in SCENES_METHOD_TITLES.items():
        results = results_by_config.get(config_name)
        if results is None:
            rows.append([title, config_name, "-", NOT_RUN, "-"])
            continue
        accuracy_cell = _format_measured_value(results.get("mean_class_accuracy"), results)
        interval_cell = format_interval(results.get("mean_class_accuracy_interval"))
        rows.append([title, config_name, f"{results['dimension']:,}", accuracy_cell, interval_cell])
    return rows


def _build_table_1_rows(results_by_config: dict[str, RunResults]) -> TableRows:
    """Return the rows of Table 1, which has a column per config: its settings, and its published and measured mAP."""

    def build_row(title: str, format_cell: Callable[[RunResults], str], placeholder: str = "-") -> list[str]:
        cells = [format_cell(results_by_config[name]) if name in results_by_config else placeholder for name in TABLE_1]
        return [title, *cells]

    return [
        ["", *(column.title for column in TABLE_1.values())],
        ["Config", *TABLE_1],
        build_row("Fine sampling", _format_fine_sampling),
        build_row("Descriptor", lambda results: results["settings"]["descriptor"]["kind"].upper()),
        build_row("Codebook size", lambda results: str(results["vocabulary_size"])),
        build_row("Spatial pooling", _format_spatial_pooling),
        build_row("Dimension", lambda results: f"{results['dimension'] / 1000:.0f}k"),
        ["mAP, published", *(format_metric(column.map) for column in TABLE_1.values())],
        build_row("mAP, measured", lambda results: _format_measured_value(results["map"], results), NOT_RUN),
        build_row(INTERVAL_TITLE, lambda results: format_interval(results.get("map_interval"))),
    ]


def _build_table_2_rows(results_by_config: dict[str, RunResults]) -> TableRows:
    """Return the rows of Table 2: the published and the measured AP of each class and config, then the mAP."""
    header = ["class"]
    interval_row = [INTERVAL_TITLE]
    for config_name in TABLE_2_CONFIGS:
        title = TABLE_1[config_name].title
        header += [f"{title} published", f"{title} measured"]
        interval_row += ["-", format_interval(results_by_config.get(config_name, {}).get("map_interval"))]

    ap_rows = []
    published_maps = tuple(TABLE_1[config_name].map for config_name in TABLE_2_CONFIGS)
    for row_title, published_values in (TABLE_2 | {"mAP": published_maps}).items():
        row = [row_title]
        for config_name, published_value in zip(TABLE_2_CONFIGS, published_values, strict=True):
            row.append(format_metric(published_value))
            results = results_by_config.get(config_name)
            if results is None:
                row.append(NOT_RUN)
            else:
                measured_value = results["map"] if row_title == "mAP" else results["ap"].get(row_title)
                row.append(_format_measured_value(measured_value, results))
        ap_rows.append(row)
    return [header, *ap_rows, interval_row]
