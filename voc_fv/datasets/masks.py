"""Finds the segmentation masks among image files. Candidates are selected by path, and confirmed by their pixels.

A `name` is a POSIX path relative to the data set's root, and `files` maps names to paths.
"""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from voc_fv.datasets.filesystem import list_visible_files
from voc_fv.datasets.path_names import STOP_WORDS, get_directory, get_file_name, strip_extension
from voc_fv.datasets.types import SPLIT_ALIASES
from voc_fv.errors import DataError, format_name_list
from voc_fv.images import ImageSize, has_image_suffix, load_image

MASK_WORD = re.compile(
    r"(?<![a-z])(?:masks?|gts?|ground[ _-]?truths?|seg(?:s|mentations?)?(?:[ _-]?(?:class|object|mask|map)s?)?"
    r"|trimaps?|labels?|ann(?:o|ots?|otations?)?)(?![a-z])"
)
JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
SAMPLE_SIZE = 5  # files decoded for each naming pattern of each directory
MAX_LEVEL_COUNT = 8  # an image with this few gray levels is a mask regardless of its edge fraction
MAX_EDGE_FRACTION = 0.3  # allows for antialiasing and JPEG ringing around the regions
MIN_COPY_CORRELATION = 0.99
MAX_ASPECT_RATIO_ERROR = 0.02  # relative; a resized mask has rounded sides
MAX_NAMES_PER_PREFIX = 8  # more files with one prefix are a series, not an image and its masks
ORIGINAL_SIZE = ImageSize(max_side=100_000)


class ParsedName(NamedTuple):
    """A file name without the words that only indicate whether it is an image or a mask."""

    directories: tuple[str, ...]
    stem: str
    mask_word_count: int


class Candidate(NamedTuple):
    """A file that may be a mask."""

    name: str
    images: list[str]  # the images that it may belong to
    is_explicit: bool  # it has a mask word, and is next to the image or in an exactly parallel directory
    qualifier: str = ""  # the end of its stem, if only the prefix before it matches an image


def find_masks(files: dict[str, Path]) -> dict[str, str]:
    """Map the name of each mask among `files` to the name of its image, or to "" if that is missing or ambiguous."""
    names = list(filter(has_image_suffix, files))
    masks: dict[str, str] = {}
    for propose_candidates in (_pair_by_suffix, _pair_by_mask_words, _pair_by_stem_prefix):
        masks |= _confirm_candidates(propose_candidates([name for name in names if name not in masks]), files)
    if masks:
        images = set(masks.values())
        unpaired = {name: _get_naming_pattern(name) for name in names if name not in masks and name not in images}
        # A naming pattern identifies masks only if most of its files are confirmed masks.
        patterns = Counter(map(_get_naming_pattern, masks)) - Counter(unpaired.values())
        orphans = [name for name, pattern in unpaired.items() if pattern in patterns]
        masks |= {name: "" for name in orphans if _is_piecewise_constant(_load_gray(files[name]))}
    return masks


def group_by_image(masks: dict[str, str], files: dict[str, Path]) -> dict[str, tuple[Path, ...]]:
    """Invert `masks`, the result of `find_masks(files)`: map each image name to the paths of its masks."""
    paths = defaultdict(list)
    for mask, image in sorted(masks.items()):
        paths[image].append(files[mask])
    return {image: tuple(mask_paths) for image, mask_paths in paths.items() if image}


def format_mask_warning(root: Path, masks: dict[str, str]) -> str:
    """Return the warning that lists `masks`, the result of `find_masks` for the files under `root`."""
    message = (
        f"{root}: {len(masks)} files are segmentation masks, and are not used as images: "
        f"{format_name_list(sorted(masks))}."
    )
    orphans = sorted(name for name, image in masks.items() if not image)
    return f"{message} No single image matches {format_name_list(orphans)}." if orphans else message


def list_nearby_files(root: Path, images: Iterable[Path]) -> dict[str, Path]:
    """List the files next to `images`, and in mask directories between them and `root`, without walking `root`.

    The keys are the results of `get_relative_name`.
    """
    directories = {image.parent for image in images}
    ancestors = {parent for path in directories for parent in path.parents if parent.is_relative_to(root)}
    paths: list[Path] = []
    for directory in directories | ancestors:
        _, subdirectories, file_names = next(os.walk(directory), ("", [], []))
        if directory in directories:
            paths += [directory / name for name in file_names if not name.startswith(".")]
        for name in subdirectories:
            if _parse_component(name)[1]:
                paths += list_visible_files(directory / name).values()
    return {get_relative_name(root, path): path for path in sorted(paths)}


def get_relative_name(root: Path, path: Path) -> str:
    """Return `path` with forward slashes, relative to `root` if it starts with `root`."""
    return path.as_posix().removeprefix(f"{root.as_posix()}/")


def _pair_by_suffix(names: list[str]) -> list[Candidate]:
    """Propose each file of `names` that differs from another only in its suffix, as 1.png does from 1.jpg."""
    by_stem = defaultdict(list)
    for name in names:
        by_stem[strip_extension(name)].append(name)
    return [
        Candidate(name, [other for other in group if other != name], is_explicit=False)
        for group in by_stem.values()
        for name in group
        if len(group) > 1 and not name.lower().endswith(JPEG_SUFFIXES)
    ]


def _pair_by_mask_words(names: list[str]) -> list[Candidate]:
    """Propose each file of `names` that has more mask words than one with its stem, in the most similar directory."""
    if not any(MASK_WORD.search(_separate_words(name)) for name in names):
        return []
    parsed = {name: _parse_name(name) for name in names}
    directory_keys: list[Callable[[tuple[str, ...]], tuple[str, ...]]] = [
        lambda directories: directories,
        lambda directories: tuple(name for name in directories if name not in SPLIT_ALIASES),
        lambda directories: directories[-1:],
        lambda directories: (),
    ]
    candidates: dict[str, Candidate] = {}
    for level, get_key in enumerate(directory_keys):
        buckets = defaultdict(list)
        for name, parts in parsed.items():
            if name not in candidates:
                buckets[get_key(parts.directories), parts.stem].append(name)
        for bucket in buckets.values():
            min_count = min(parsed[name].mask_word_count for name in bucket)
            images = [name for name in bucket if parsed[name].mask_word_count == min_count]
            for name in bucket:
                if parsed[name].mask_word_count > min_count:
                    candidates[name] = Candidate(name, images, is_explicit=level == 0)
    return list(candidates.values())


def _pair_by_stem_prefix(names: list[str]) -> list[Candidate]:
    """Propose each file of `names` that shares a stem prefix with an image in the same or a parallel directory.

    The remainder must have a mask word (7_sat.jpg, 7_road_mask.png), or follow the whole stem (7.jpg, 7_lesion.png).
    """
    directory_keys = {path: _parse_name(f"{path}/").directories for path in set(map(get_directory, names))}
    qualifiers_by_prefix: dict[tuple[tuple[str, ...], str], dict[str, str]] = defaultdict(dict)
    for name in names:
        stem = strip_extension(get_file_name(name))
        for separator in re.finditer(r"[_. -](?=[^\W\d_])|$", stem):
            key = directory_keys[get_directory(name)], stem[: separator.start()]
            qualifiers_by_prefix[key][name] = stem[separator.start() :]
    candidates = {}
    for _, qualifiers in sorted(qualifiers_by_prefix.items()):  # a longer prefix overrides a shorter one
        if not 1 < len(qualifiers) <= MAX_NAMES_PER_PREFIX:
            continue
        without_mask_word = [name for name, qualifier in qualifiers.items() if not _parse_component(qualifier)[1]]
        without_qualifier = [name for name, qualifier in qualifiers.items() if not qualifier]
        for name, qualifier in qualifiers.items():
            if name not in without_mask_word:
                images = without_qualifier or without_mask_word
            elif qualifier and not re.search(r"\d", qualifier) and not name.lower().endswith(JPEG_SUFFIXES):
                images = without_qualifier
            else:
                continue
            if images:
                candidates[name] = Candidate(name, images, is_explicit=False, qualifier=qualifier)
    return list(candidates.values())


def _parse_name(name: str) -> ParsedName:
    """Parse the relative path `name` into a key that an image and its masks share, and a count of mask words."""
    directories = list(map(_parse_component, get_directory(name).split("/")))
    stem = _separate_words(strip_extension(get_file_name(name)))
    stem_key, stem_word_count = _parse_component(stem)
    if stem_word_count and (prefix := _parse_component(MASK_WORD.split(stem)[0])[0]):
        stem_key = prefix  # 7_mask_2 is the second mask of 7
    word_count = stem_word_count + sum(count for _, count in directories)
    return ParsedName(tuple(key for key, _ in directories if key), stem_key, word_count)


@lru_cache(maxsize=1024)
def _parse_component(component: str) -> tuple[str, int]:
    """Return the words of the directory name or stem `component` that identify it, and its number of mask words."""
    remainder, mask_word_count = MASK_WORD.subn(" ", _separate_words(component))
    words = re.findall(r"\d+|[^\W\d_]+", remainder)
    return " ".join(word for word in words if word not in STOP_WORDS), mask_word_count


def _separate_words(text: str) -> str:
    """Return `text` in lowercase, with a space at each camelCase boundary."""
    return re.sub("(?<=[a-z])(?=[A-Z])", " ", text).lower()


def _get_naming_pattern(name: str) -> tuple[str, ...]:
    """Return the directory, the mask words and the suffix of `name`."""
    stem, _, suffix = get_file_name(name).rpartition(".")
    return get_directory(name), *MASK_WORD.findall(_separate_words(stem)), suffix.lower()


def _confirm_candidates(candidates: list[Candidate], files: dict[str, Path]) -> dict[str, str]:
    """Map each of `candidates` that is a mask to its image, or to "" if that is ambiguous.

    Decodes a sample for each naming pattern, and all its files only if the sample's results differ.
    """
    by_pattern = defaultdict(list)
    for candidate in candidates:
        by_pattern[_get_naming_pattern(candidate.name), candidate.qualifier].append(candidate)
    confirmed = []
    for group in by_pattern.values():
        sample = group[:: math.ceil(len(group) / SAMPLE_SIZE)]
        sample_results = {_is_mask(candidate, files) for candidate in sample}
        if sample_results == {True}:
            confirmed += group
        elif True in sample_results:
            confirmed += [candidate for candidate in group if _is_mask(candidate, files)]
    return {name: images[0] if len(images) == 1 else "" for name, images, *_ in confirmed}


def _is_mask(candidate: Candidate, files: dict[str, Path]) -> bool:
    """Return whether the pixels of `candidate` are those of a mask.

    It must be piecewise constant. Unless it is explicit, it must also have its image's aspect ratio, less than half
    its edge fraction, and different content.
    """
    mask = _load_gray(files[candidate.name])
    if mask is None or not _is_piecewise_constant(mask):
        return False
    if candidate.is_explicit:
        return True
    image = _load_gray(files[candidate.images[0]])
    if image is None:
        return False
    if candidate.qualifier or image.shape != mask.shape:  # weaker evidence: two drawings could match this way
        aspect_ratio_error = abs(image.shape[0] * mask.shape[1] / (image.shape[1] * mask.shape[0]) - 1)
        has_few_levels = len(np.unique(mask)) <= MAX_LEVEL_COUNT
        if aspect_ratio_error > MAX_ASPECT_RATIO_ERROR or not has_few_levels or _is_piecewise_constant(image):
            return False
        rows = np.arange(image.shape[0]) * mask.shape[0] // image.shape[0]
        columns = np.arange(image.shape[1]) * mask.shape[1] // image.shape[1]
        mask = mask[np.ix_(rows, columns)]  # nearest-neighbor resize
    if 2 * _compute_edge_fraction(mask) >= _compute_edge_fraction(image):
        return False
    return bool(np.ptp(mask) == 0 or np.corrcoef(mask.ravel(), image.ravel())[0, 1] < MIN_COPY_CORRELATION)


def _is_piecewise_constant(pixels: np.ndarray | None) -> bool:
    """Return whether the (H, W) image `pixels` has few edges or few gray levels. False for None."""
    if pixels is None:
        return False
    return _compute_edge_fraction(pixels) <= MAX_EDGE_FRACTION or len(np.unique(pixels)) <= MAX_LEVEL_COUNT


def _compute_edge_fraction(pixels: np.ndarray) -> float:
    """Return the fraction of `pixels` that differ from their left or upper neighbor."""
    is_edge = (pixels[1:, 1:] != pixels[1:, :-1]) | (pixels[1:, 1:] != pixels[:-1, 1:])
    return np.count_nonzero(is_edge) / max(is_edge.size, 1)


def _load_gray(path: Path) -> np.ndarray | None:
    """Return the channel sum of the image at `path`, subsampled without interpolation; None if it is unreadable."""
    try:
        pixels = load_image(path, ORIGINAL_SIZE)
    except DataError:
        return None
    step = 1 + max(pixels.shape[:2]) // 2048
    return np.atleast_3d(pixels[::step, ::step]).sum(axis=2, dtype=np.int16)
