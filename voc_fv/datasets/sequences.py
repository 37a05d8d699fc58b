"""Numbered sequences of file names, which are the candidates for video clips."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

NUMBER_PATTERN = re.compile("([0-9]+)")
FILE_SUFFIX_PATTERN = re.compile(r"(\.rf\.[0-9a-zA-Z]{8,})?\.\w+$")  # with the hash that a Roboflow export adds
FRAME_PREFIX_PATTERN = re.compile("frame[-_ .]?$", re.IGNORECASE)
VIDEO_NAME_PATTERN = re.compile(
    r"(?<![a-z])(clip|video|vid|movie)[-_ ]?[0-9]+[^0-9]|[._](mp4|avi|mov|mkv|webm)(?![a-z])", re.I
)
MAX_NUMBER_POSITIONS = 3  # how many of a name's numbers are tried as the frame number


class FrameName(NamedTuple):
    """A relative path, parsed as the name of a video frame."""

    directories: tuple[str, ...]
    template: tuple[str, ...]  # the text around the frame number
    number: tuple[int, ...]  # the sort key within the sequence


class FrameSequence(NamedTuple):
    """Images whose names differ only in the frame number."""

    indices: tuple[int, ...]  # in frame order
    is_named_video: bool  # whether the path identifies a video, as clip03_017.jpg and video_2/017.jpg do
    has_frame_prefix: bool  # whether the frame number follows the word "frame"
    naming_scheme: str  # the template without its numbers, which the clips of one export share


def parse_frame_names(name: str, class_names: Iterable[str]) -> list[FrameName]:
    """Return the possible parses of the relative path `name` as a frame name, the most likely first.

    The frame number is the one after "frame", or else one of the last numbers. The final parse takes all numbers
    together, for names that have both a counter and a timestamp.

    Any of the image's `class_names` in the file name is read as a directory, since the label may change within a clip.
    """
    *directories, file_name = name.split("/")
    stem = FILE_SUFFIX_PATTERN.sub("", file_name)
    for class_name in sorted(class_names):
        if (unlabeled_stem := _remove_class_name(stem, class_name)) != stem:
            directories, stem = [class_name, *directories], unlabeled_stem
    parts = NUMBER_PATTERN.split(stem)
    positions = sorted(
        range(1, len(parts), 2), key=lambda index: (not FRAME_PREFIX_PATTERN.search(parts[index - 1]), -index)
    )
    candidates = [
        FrameName(tuple(directories), ("".join(parts[:index]), "".join(parts[index + 1 :])), (int(parts[index]),))
        for index in positions[:MAX_NUMBER_POSITIONS]
    ]
    if len(positions) > 1:
        candidates.append(FrameName(tuple(directories), tuple(parts[::2]), tuple(map(int, parts[1::2]))))
    return candidates


def _remove_class_name(stem: str, class_name: str) -> str:
    """Remove the word `class_name` and one separator from `stem`, unless it may identify a frame or a video."""
    if class_name.lower() not in stem.lower() or class_name.isdigit() or VIDEO_NAME_PATTERN.search(f"{class_name}_"):
        return stem
    word = re.escape(class_name)
    return re.sub(rf"^{word}[-_ .]|[-_ .]{word}(?=[-_ .]|$)", "", stem, count=1, flags=re.IGNORECASE)


def find_sequences(names: Mapping[int, FrameName]) -> list[FrameSequence]:
    """Return the sequences of at least two of `names`, whose keys are image indices.

    Each directory has its own sequences. A clip's frames may also be spread over the directories of classes or splits,
    so names that share a template form a sequence across directories too, unless a frame number occurs in several.
    """
    by_template = defaultdict(list)
    for index in sorted(names, key=lambda index: names[index].number):
        by_template[names[index].template].append(index)
    candidates = dict.fromkeys(
        tuple(indices)
        for same_template in by_template.values()
        if len(same_template) > 1
        for indices in _split_by_directory(same_template, names, depth=0)
    )
    return [
        FrameSequence(
            indices,
            _is_named_video([names[index] for index in indices]),
            _has_frame_prefix(names[indices[0]]),
            NUMBER_PATTERN.sub("", "/".join(names[indices[0]].template)),
        )
        for indices in candidates
        if len(indices) > 1
    ]


def _has_frame_prefix(name: FrameName) -> bool:
    """Return whether `name` has one frame number, which follows the word "frame"."""
    return len(name.number) == 1 and bool(FRAME_PREFIX_PATTERN.search(name.template[0]))


def _split_by_directory(indices: list[int], names: Mapping[int, FrameName], depth: int) -> Iterator[list[int]]:
    """Yield `indices`, which share their last `depth` directories, and its subsets that share more."""
    frames = {(names[index].directories, names[index].number) for index in indices}
    if len(frames) == len({number for _, number in frames}):
        yield indices
    if len({directories for directories, _ in frames}) > 1:
        subsets = defaultdict(list)
        for index in indices:
            subsets[names[index].directories[-depth - 1 :]].append(index)
        for subset in subsets.values():
            yield from _split_by_directory(subset, names, depth + 1)


def _is_named_video(names: list[FrameName]) -> bool:
    """Return whether the text before the frame number, or a parent directory common to `names`, identifies a video."""
    if len(names[0].number) > 1:
        return False
    parents = {name.directories[-1:] for name in names}
    parent = "".join(parents.pop()) if len(parents) == 1 else ""
    return bool(VIDEO_NAME_PATTERN.search(f"{parent}/{names[0].template[0]}"))
