"""Selection of the images that the report shows. Their number is bounded, regardless of the size of the data set."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from voc_fv.evaluation.report.confusion_masks import ConfusedPair, ConfusionMasks

CLASS_IMAGE_BUDGET = 360  # divided among the galleries of all classes, subject to the two limits below
MIN_CLASS_GALLERY_SIZE = 2
MAX_CLASS_GALLERY_SIZE = 6
GALLERIES_PER_CLASS = 3
PAIR_GALLERY_SIZE = 3
FULL_WIDTH_GALLERY_SIZE = 18


class Gallery(NamedTuple):
    """A titled selection of images from the split of `masks`."""

    title: str
    masks: ConfusionMasks
    entries: list[tuple[int, int]]  # (the image's row in the split, the index of the class that it is shown for)
    candidate_count: int  # the number of images that qualify, including those not shown


def build_class_galleries(masks: ConfusionMasks, class_indices: Sequence[int]) -> dict[int, list[Gallery]]:
    """Return the galleries of each of `class_indices`: its true positives, false positives and false negatives.

    If the split of `masks` is unlabeled, they show its most and its least confident predictions instead.
    """
    budget_per_gallery = CLASS_IMAGE_BUDGET // (GALLERIES_PER_CLASS * len(class_indices))
    max_size = int(np.clip(budget_per_gallery, MIN_CLASS_GALLERY_SIZE, MAX_CLASS_GALLERY_SIZE))

    def build_galleries(class_index: int) -> list[Gallery]:
        def build_from_mask(title: str, mask: np.ndarray, *, descending: bool) -> Gallery:
            rows = np.flatnonzero(mask[:, class_index])
            return _build_gallery(title, masks, rows, class_index, max_size, descending=descending)

        if masks.split.labels is None:
            return [
                build_from_mask("Given most surely", masks.predicted_labels, descending=True),
                build_from_mask("Given least surely", masks.predicted_labels, descending=False),
            ]
        return [
            build_from_mask("Top hits", masks.true_positives, descending=True),
            build_from_mask("Worst false alarms", masks.false_positives, descending=True),
            build_from_mask("Worst misses", masks.false_negatives, descending=False),
        ]

    return {class_index: build_galleries(class_index) for class_index in class_indices}


def build_pair_gallery(masks: ConfusionMasks, pair: ConfusedPair) -> Gallery:
    """Return the images in which the true class of `pair` was most confidently mistaken for its predicted class."""
    rows = np.flatnonzero(masks.false_negatives[:, pair.true_class] & masks.false_positives[:, pair.predicted_class])
    return _build_gallery("", masks, rows, pair.predicted_class, PAIR_GALLERY_SIZE, descending=True)


def build_no_prediction_gallery(masks: ConfusionMasks) -> Gallery:
    """Return the images of `masks` with no predicted label, each shown for its top class, least confident first."""
    rows = np.flatnonzero(masks.has_no_prediction)
    top_classes = masks.decisions.scores[rows].argmax(axis=1)
    return _build_gallery("Images given no label", masks, rows, top_classes, FULL_WIDTH_GALLERY_SIZE, descending=False)


def build_label_error_galleries(held_out_masks: ConfusionMasks, single_label: bool) -> list[Gallery]:
    """Return the training images whose labels disagree most with their held-out predictions in `held_out_masks`.

    There is one gallery if `single_label` is true, two otherwise, and none if no image was held out.
    """
    if not held_out_masks.split:
        return []

    def build_from_mask(title: str, mask: np.ndarray, *, descending: bool) -> Gallery:
        rows, columns = np.nonzero(mask)
        return _build_gallery(title, held_out_masks, rows, columns, FULL_WIDTH_GALLERY_SIZE, descending=descending)

    false_negatives = held_out_masks.false_negatives
    if single_label:
        return [build_from_mask("Least like the class that they are labelled with", false_negatives, descending=False)]
    # The two kinds of error are ranked separately: the false negatives of a rare class have such low probabilities that
    # they would displace every missing label from a joint ranking.
    false_positives = held_out_masks.false_positives
    return [
        build_from_mask("Seem to show a class that they are not labelled with", false_positives, descending=True),
        build_from_mask("Seem to lack a class that they are labelled with", false_negatives, descending=False),
    ]


def _build_gallery(
    title: str, masks: ConfusionMasks, rows: np.ndarray, columns: np.ndarray | int, max_size: int, *, descending: bool
) -> Gallery:
    """Return a gallery of up to `max_size` of the (image, class) candidates (rows[i], columns[i]).

    The candidates are sorted by their confidence in `masks`, highest first if `descending`. Each image appears once.
    """
    columns = np.broadcast_to(columns, rows.shape)
    confidences = masks.confidences[rows, columns]
    order = np.argsort(-confidences if descending else confidences, kind="stable")
    first_occurrences = np.unique(rows[order], return_index=True)[1]
    candidates = order[np.sort(first_occurrences)]
    selected = candidates[:max_size]
    entries = list(zip(rows[selected].tolist(), columns[selected].tolist(), strict=True))
    return Gallery(title, masks, entries, len(candidates))
