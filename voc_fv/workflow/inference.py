"""The `predict` and `embed` commands: apply a trained model to image files."""

import io
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np

from voc_fv import store
from voc_fv.classifiers.calibration import Decisions
from voc_fv.datasets.file_scanner import FileScanner
from voc_fv.datasets.filesystem import list_visible_files
from voc_fv.errors import DataError, StageError, raise_if_problems, summarize_cases
from voc_fv.model.trained_model import UNCALIBRATED_MESSAGE, ItemEmbedding, Model, load_model
from voc_fv.sources import Source, select_item_files
from voc_fv.support.files import write_atomically
from voc_fv.support.progress import create_progress_bar

log = logging.getLogger(__name__)

NPZ_SIGNATURE = b"vocfv embed"  # the ZIP comment of an archive that `embed` wrote


class ClassifiedImages(NamedTuple):
    """The result of `vocfv predict`."""

    image_names: list[str]
    classes: list[str]
    decisions: Decisions


def classify_images(
    model_path: Path, input_paths: Sequence[Path], skip_bad_images: bool, device_name: str, workers: int | None
) -> ClassifiedImages:
    """Classify the images in `input_paths` (files or directories) with the model at `model_path`."""
    model = load_model(model_path, device_name, workers)
    paths = find_readable_images(model, input_paths, skip_bad_images)
    if not model.calibration:
        log.warning("%s", UNCALIBRATED_MESSAGE)
    decisions = model.classify(embed_with_progress(model, paths))
    return ClassifiedImages([format_path(path) for path in paths], model.classes, decisions)


def embed_images(
    model_path: Path,
    input_paths: Sequence[Path],
    output_path: Path,
    skip_bad_images: bool,
    device_name: str,
    workers: int | None,
) -> None:
    """Write the normalized vectors of the images in `input_paths` to `output_path`, an .h5 or .npz file."""
    _check_output_path(output_path)
    model = load_model(model_path, device_name, workers)
    paths = find_readable_images(model, input_paths, skip_bad_images)
    image_names = [format_path(path) for path in paths]
    vectors = (embedding.vector for embedding in embed_with_progress(model, paths, score_windows=False))
    dimension = model.weights.shape[1]
    output_path.parent.mkdir(parents=True, exist_ok=True)
    if output_path.suffix == ".npz":
        _write_npz(output_path, image_names, vectors)
    else:
        with store.AppendableFile(output_path, 4 * len(paths) * dimension) as file:
            for vector in vectors:
                file.append("vectors", vector[None])
            file.finish(store.Header("embed", settings=model.get_settings()), {"ids": image_names})
    log.info("Wrote %d vectors of %d values to %s", len(paths), dimension, output_path)


def embed_with_progress(model: Model, paths: list[Path], score_windows: bool = True) -> Iterator[ItemEmbedding]:
    """Iterate over the embeddings of the images at `paths` under `model`, with a progress bar."""
    return iter(create_progress_bar(model.iter_embeddings(paths, score_windows), "encode", "images", len(paths)))


def format_path(path: Path) -> str:
    """Return `path` as printable text, with undecodable bytes escaped."""
    return str(path).encode(errors="backslashreplace").decode()


def find_readable_images(model: Model, input_paths: Sequence[Path], skip_bad_images: bool) -> list[Path]:
    """Return the files in `input_paths` (files or directories) that `model` can read, and log warnings about them.

    An unreadable file raises `DataError`, unless `skip_bad_images` is true and at least one other file is readable.
    """
    source = model.config.source
    paths = _expand_directories(input_paths, source)
    scan_result = FileScanner(model.device.workers).scan_files(paths).filter_for_source(source)
    problem_by_path = scan_result.errors
    problems = list(problem_by_path.values())
    if not skip_bad_images:
        raise_if_problems(problems, "To skip such images, add --skip-bad-images")
    elif problem_by_path.keys() >= set(paths):
        raise_if_problems(problems)
    for problem in problems:
        log.warning("Skipping %s", problem)
    if problems:
        log.warning("Bad images skipped: %d.", len(problems))
    cases_by_category = defaultdict(list)
    for path, metadata in scan_result.images.items():
        if diagnostic := metadata.diagnostic:
            category, detail = diagnostic
            cases_by_category[category].append(f"{format_path(path)}: {detail}")
    for category, cases in cases_by_category.items():
        log.warning("%s", summarize_cases(category, cases))
    for warning in source.find_value_range_warnings(scan_result.images):
        log.warning("%s", warning)
    return [path for path in paths if path not in problem_by_path]


def _expand_directories(input_paths: Sequence[Path], source: Source) -> list[Path]:
    """Return `input_paths` with each directory replaced by the files in it that `source` loads."""
    paths = []
    for input_path in input_paths:
        if not input_path.is_dir():
            paths.append(input_path)
            continue
        item_paths = list(select_item_files(list_visible_files(input_path), source).values())
        if not item_paths:
            raise DataError(f"{input_path}: there are no images in this directory.")
        paths += item_paths
    return paths


def _write_npz(path: Path, image_names: list[str], vectors: Iterable[np.ndarray]) -> None:
    """Atomically write `image_names` and `vectors` to the NumPy archive `path`, with `NPZ_SIGNATURE` as its comment."""
    buffer = io.BytesIO()
    np.savez(buffer, ids=np.array(image_names), vectors=np.array(list(vectors)))
    with ZipFile(buffer, "a") as archive:
        archive.comment = NPZ_SIGNATURE
    write_atomically(path, buffer.getbuffer())


def _check_output_path(path: Path) -> None:
    """Raise `StageError` if `path` has an unsupported suffix, or would overwrite a file such as a model or an image."""
    if path.suffix not in (".h5", ".hdf5", ".npz"):
        raise StageError(f"{path}: --output must end in .h5 or .npz; got '{path.suffix}'.")
    if path.exists() and path.stat().st_size and not _is_embed_output(path):
        raise StageError(f"{path}: exists, and `vocfv embed` did not write it. Choose another name.")


def _is_embed_output(path: Path) -> bool:
    """Return whether `vocfv embed` wrote the file at `path`."""
    with suppress(StageError, BadZipFile):
        if path.suffix == ".npz":
            with ZipFile(path) as archive:
                return archive.comment == NPZ_SIGNATURE
        with store.open_stage_file(path, verify_checksum=False) as file:
            return file.header.stage == "embed"
    return False
