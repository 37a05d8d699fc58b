"""The `explain` command: draws a model's attribution map over each image."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from voc_fv.backend import create_cpu_device
from voc_fv.errors import StageError
from voc_fv.evaluation.evidence_overlay import overlay_evidence
from voc_fv.images import ImageSize, load_image
from voc_fv.images.evidence_files import encode_evidence_png, format_evidence_filename, is_evidence_file
from voc_fv.images.input_conversion import FULL_SIZE
from voc_fv.model.trained_model import load_model
from voc_fv.support.files import write_atomically
from voc_fv.support.progress import create_progress_bar
from voc_fv.workflow.inference import find_readable_images

OVERLAY_SIZE = ImageSize(min_side=320, max_side=640)
MAX_STEM_LENGTH = 50  # characters, of up to four bytes each


class ExplainedImage(NamedTuple):
    """One row of the output of `vocfv explain`."""

    image_path: Path
    class_name: str
    score: float
    overlay_path: Path


def explain_images(
    model_path: Path,
    input_paths: Sequence[Path],
    output_directory: Path,
    class_name: str | None,
    skip_bad_images: bool,
    workers: int | None,
) -> Iterator[ExplainedImage]:
    """Write a PNG overlay to `output_directory` for each image in `input_paths`, as the result is iterated.

    It shows the attributions of the model at `model_path` for `class_name`, or for the image's top class if None.
    """
    model = load_model(model_path, "cpu", workers)
    explainer = model.explainer
    requested_index = None if class_name is None else model.get_class_index(class_name)
    image_paths = find_readable_images(model, input_paths, skip_bad_images)
    overlay_paths = _assign_overlay_paths(image_paths, output_directory)
    output_directory.mkdir(parents=True, exist_ok=True)

    def write_overlay(path_pair: tuple[Path, Path]) -> ExplainedImage:
        image_path, overlay_path = path_pair
        pixels = load_image(image_path, FULL_SIZE.with_value_range(model.config.image.value_range))
        attributions = explainer(model.config.image.resize(pixels))
        background = OVERLAY_SIZE.resize(pixels)
        class_index = int(attributions.scores.argmax()) if requested_index is None else requested_index
        attribution_map = attributions.compute_heatmap(class_index, *background.shape[:2])
        write_atomically(overlay_path, encode_evidence_png(overlay_evidence(background, attribution_map)))
        score = float(attributions.scores[class_index])
        return ExplainedImage(image_path, model.classes[class_index], score, overlay_path)

    results = create_cpu_device(workers).map(write_overlay, zip(image_paths, overlay_paths, strict=True))
    return iter(create_progress_bar(results, "explain", "images", len(image_paths)))


def _assign_overlay_paths(image_paths: list[Path], output_directory: Path) -> list[Path]:
    """Return a path in `output_directory` for each of `image_paths`. Raises `StageError` if it is a user's file.

    Images with the same stem are numbered. Case is ignored, as it is by some file systems.
    """
    stem_counts: Counter[str] = Counter()
    overlay_paths = []
    for image_path in image_paths:
        stem = image_path.stem[:MAX_STEM_LENGTH]
        stem_counts[stem.casefold()] += 1
        path = output_directory / format_evidence_filename(stem, stem_counts[stem.casefold()])
        if path.exists() and not is_evidence_file(output_directory, path.name):
            raise StageError(f"{path}: exists, and `vocfv explain` did not write it. Choose another directory.")
        overlay_paths.append(path)
    return overlay_paths
