"""Encoding of the gallery images as data URLs: a thumbnail, an enlarged copy, and evidence overlays."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from voc_fv.backend.threads import map_in_order
from voc_fv.datasets.types import DIFFICULT, PRESENT
from voc_fv.evaluation.evaluation_output import EvidenceFunction
from voc_fv.evaluation.evidence_overlay import overlay_evidence
from voc_fv.evaluation.report.confusion_masks import ConfusionMasks
from voc_fv.evaluation.report.galleries import Gallery
from voc_fv.images import ImageSize
from voc_fv.images.value_range import ValueRange
from voc_fv.sources import select_source
from voc_fv.support.progress import create_progress_bar

THUMBNAIL_SIZE = ImageSize(max_side=144)
MAX_ENLARGED_SIDE = 480
# Divided among the enlarged copies, each counted as a square, so that more images do not make the file larger.
ENLARGED_PIXEL_BUDGET = 40_000_000
EVIDENCE_SCALE = 0.5  # relative to the enlarged copy; an evidence map has no finer detail
JPEG_QUALITY = 60
RUNNER_UP_COUNT = 3
MAX_LISTED_PREDICTIONS = 20

ImageKey = tuple[ConfusionMasks, int]  # the masks of a split, and the image's row in that split


class EmbeddedImage(NamedTuple):
    """One image of the report. Its lists hold class indices, in descending order of confidence."""

    element_id: str  # the HTML id of its enlarged view
    image_id: str
    path: Path
    thumbnail_url: str  # empty if the item has no preview
    enlarged_url: str  # empty if the item has no preview
    evidence_urls: dict[int, str]  # by the index of each class that it is shown for; empty without evidence maps
    true_classes: list[int] | None  # None if the split is unlabeled
    predicted_classes: list[int]
    listed_classes: list[int]  # the true, difficult and predicted classes, and the runners-up


def embed_gallery_images(
    galleries: Iterable[Gallery], compute_evidence: EvidenceFunction | None, value_range: ValueRange, worker_count: int
) -> dict[ImageKey, EmbeddedImage]:
    """Load and encode the images of `galleries`. An image that appears in several galleries is encoded once.

    Parameters
    ----------
    galleries : the galleries of the report
    compute_evidence : computes the evidence maps of an image, or None to embed no evidence
    value_range : the `image.value_range` setting, with which the images are loaded
    worker_count : the number of threads
    """
    classes_by_image: dict[ImageKey, set[int]] = defaultdict(set)
    for gallery in galleries:
        for row, class_index in gallery.entries:
            classes_by_image[gallery.masks, row].add(class_index)
    image_keys = list(classes_by_image)
    max_side = min(MAX_ENLARGED_SIDE, int((ENLARGED_PIXEL_BUDGET / max(len(image_keys), 1)) ** 0.5))
    enlarged_size = ImageSize(max_side=max_side, value_range=value_range)

    def embed_image_at(index: int) -> EmbeddedImage:
        masks, row = image_keys[index]
        class_indices = sorted(classes_by_image[masks, row])
        return _embed_image(f"picture-{index}", masks, row, class_indices, enlarged_size, compute_evidence)

    images = map_in_order(embed_image_at, range(len(image_keys)), worker_count)
    return dict(zip(image_keys, create_progress_bar(images, "report", "images", len(image_keys)), strict=True))


def _embed_image(
    element_id: str,
    masks: ConfusionMasks,
    row: int,
    class_indices: list[int],
    enlarged_size: ImageSize,
    compute_evidence: EvidenceFunction | None,
) -> EmbeddedImage:
    """Encode the image at `row` of the split of `masks`, with an evidence overlay for each of `class_indices`."""
    is_labeled = masks.split.labels is not None
    ranked_classes = np.argsort(-masks.confidences[row], kind="stable")
    true_labels = masks.true_labels[row, ranked_classes]
    is_predicted = masks.predicted_labels[row, ranked_classes]
    is_listed = true_labels == PRESENT
    if is_labeled:
        is_listed |= true_labels == DIFFICULT
    is_listed[np.flatnonzero(is_predicted)[:MAX_LISTED_PREDICTIONS]] = True
    is_listed[np.flatnonzero(~is_predicted)[:RUNNER_UP_COUNT]] = True

    path = masks.split.paths[row]
    pixels = select_source(path.name).load_preview(path, enlarged_size)
    evidence_urls = {}
    if compute_evidence is not None and pixels is not None:
        evidence_urls = _encode_evidence_overlays(compute_evidence, path, class_indices, pixels)
    return EmbeddedImage(
        element_id=element_id,
        image_id=masks.split.ids[row],
        path=path.absolute(),
        thumbnail_url="" if pixels is None else _encode_data_url(THUMBNAIL_SIZE.resize(pixels)),
        enlarged_url="" if pixels is None else _encode_data_url(pixels),
        evidence_urls=evidence_urls,
        true_classes=ranked_classes[true_labels == PRESENT].tolist() if is_labeled else None,
        predicted_classes=ranked_classes[is_predicted].tolist(),
        listed_classes=ranked_classes[is_listed].tolist(),
    )


def _encode_evidence_overlays(
    compute_evidence: EvidenceFunction, path: Path, class_indices: list[int], pixels: np.ndarray
) -> dict[int, str]:
    """Return a data URL for each of `class_indices`: its evidence in the image at `path`, over downscaled `pixels`."""
    max_side = max(round(EVIDENCE_SCALE * max(pixels.shape)), 1)
    background = ImageSize(max_side=max_side).resize(pixels)
    height, width = background.shape[:2]
    evidence_maps = compute_evidence(path, class_indices, (height, width))
    return {
        class_index: _encode_data_url(overlay_evidence(background, evidence_map))
        for class_index, evidence_map in zip(class_indices, evidence_maps, strict=True)
    }


def _encode_data_url(pixels: np.ndarray) -> str:
    """Encode the uint8 `pixels` as a base64 JPEG data URL."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=JPEG_QUALITY, optimize=True)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
