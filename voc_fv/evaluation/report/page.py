"""Computes the contents of the report, and renders its Jinja templates."""

from functools import cache
from itertools import chain
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from voc_fv.evaluation.evaluation_output import EvaluationOutput
from voc_fv.evaluation.formatting import AP_TITLES, format_interval, format_metric
from voc_fv.evaluation.published import TABLE_2, get_published_aps
from voc_fv.evaluation.report import charts, galleries
from voc_fv.evaluation.report.confusion_masks import ConfusionMasks
from voc_fv.evaluation.report.embedded_images import embed_gallery_images
from voc_fv.evaluation.report.settings import format_effective_settings

MAX_CLASS_SECTIONS = 100  # with more classes than this, only the lowest-scoring ones get a section
MAX_CONFUSION_MATRIX_CLASSES = 40
MAX_CONFUSED_PAIRS = 12


def render_report(evaluation: EvaluationOutput, worker_count: int) -> str:
    """Return the HTML of report.html for `evaluation`. Its images are processed by `worker_count` threads."""
    results = evaluation.results
    dataset = evaluation.dataset
    classes = dataset.classes
    test_masks = ConfusionMasks(dataset.test, evaluation.test_decisions)
    if dataset.cross_validated:
        held_out_masks = test_masks
    else:
        held_out_masks = ConfusionMasks(evaluation.held_out_split, evaluation.held_out_decisions)
    sorted_class_indices = sorted(range(len(classes)), key=lambda index: _get_class_sort_key(results, classes[index]))

    class_galleries = galleries.build_class_galleries(test_masks, sorted_class_indices[:MAX_CLASS_SECTIONS])
    confused_pairs = test_masks.find_confused_pairs(MAX_CONFUSED_PAIRS)
    pair_galleries = {pair: galleries.build_pair_gallery(test_masks, pair) for pair in confused_pairs}
    label_error_galleries = galleries.build_label_error_galleries(held_out_masks, evaluation.single_label)
    no_prediction_gallery = galleries.build_no_prediction_gallery(test_masks)
    embedded_images = embed_gallery_images(
        chain(pair_galleries.values(), [no_prediction_gallery], label_error_galleries, *class_galleries.values()),
        evaluation.compute_evidence,
        results["settings"]["image"]["value_range"],
        worker_count,
    )

    confusion_matrix = None
    if "confusion" in results and len(classes) <= MAX_CONFUSION_MATRIX_CLASSES:
        confusion_matrix = test_masks.compute_confusion_matrix().tolist()
    precision_recall_curves = {
        class_index: charts.compute_precision_recall_curve(test_masks, class_index, dataset.ties_keep_order)
        for class_index in class_galleries
    }
    has_voc_classes = classes == list(TABLE_2)
    published_title, published_aps = get_published_aps(results["config"]) if has_voc_classes else ("", {})

    template = _get_jinja_environment().get_template("page.html")
    return template.render(
        results=results,
        dataset=dataset,
        classes=classes,
        single_label=evaluation.single_label,
        ap_title=AP_TITLES[results["metric"]],
        test_masks=test_masks,
        held_out_masks=held_out_masks,
        class_counts=test_masks.count_by_class(),
        sorted_class_indices=sorted_class_indices,
        published_title=published_title,
        published_aps=published_aps,
        confusion_matrix=confusion_matrix,
        pair_galleries=pair_galleries,
        no_prediction_gallery=no_prediction_gallery,
        label_error_galleries=label_error_galleries,
        class_galleries=class_galleries,
        embedded_images=embedded_images,
        precision_recall_curves=precision_recall_curves,
        reliability_bins=charts.compute_reliability_bins(test_masks, evaluation.single_label),
        log_likelihood=evaluation.log_likelihood.tolist(),
        convergence_curve=charts.compute_convergence_curve(evaluation.log_likelihood),
        settings=format_effective_settings(results, dataset),
    )


def _get_class_sort_key(results: dict[str, Any], class_name: str) -> tuple[float, float]:
    """Return (F1, AP) of `class_name` from `results`. A class without an AP gets infinities, so that it sorts last."""
    ap = results["ap"].get(class_name)
    if ap is None:
        return np.inf, np.inf
    return results["by_class"][class_name]["f1"], ap


@cache
def _get_jinja_environment() -> Environment:
    """Return the shared environment that loads the report's templates, with their formatting filters."""
    environment = Environment(
        loader=PackageLoader("voc_fv.evaluation.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {
        "format_metric": format_metric,
        "format_interval": format_interval,
        "format_count": "{:,}".format,
    }
    return environment
