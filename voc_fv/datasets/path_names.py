"""Classifies file and directory names: split names, generic image and label directories, and ignored files.

A `relative_path` is a POSIX path relative to the data set's root directory. A standard split is one of
"train", "val", "trainval" and "test".
"""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable

from voc_fv.datasets.types import SPLIT_ALIASES

IMAGE_DIRECTORIES = frozenset(("images", "image", "imgs", "img", "jpegimages"))
LABEL_DIRECTORIES = frozenset(("labels", "label", "annotations", "annotation", "annots", "xmls", "xml"))
MASK_DIRECTORIES = LABEL_DIRECTORIES | {"mask", "masks", "gt", "ground_truth", "segmentations", "trimaps"}
STOP_WORDS = IMAGE_DIRECTORIES | {"set", "data", "dataset", "split", "obj"}  # training_set is equivalent to training
NON_SPLIT_WORDS = LABEL_DIRECTORIES | frozenset(  # train_masks is not the training split
    "mask masks gt depth excluded exclude not no non old backup bak copy unused removed rejected".split()  # noqa: SIM905
)
NONSTANDARD_SPLITS = frozenset(
    ("eval", "evaluation", "holdout", "heldout", "pred", "predict", "unlabeled", "unlabelled")
)
ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")
IGNORED_FILE_PATTERN = re.compile(
    r"(readme|licen[cs]e|copying|copyright|citation|changelog)"
    r"(?!.*\.(csv|tsv|jsonl?|xml|ya?ml|names)$)([._ -].*)?"  # license_plates.csv may contain labels
    r"|.*sample_?submission.*|~\$.*|icon\r|thumbs\.db|desktop\.ini|.*\.(md|rst|py|ipynb|sh|cache)|.*:zone\.identifier",
    re.IGNORECASE,
)


def get_directory(relative_path: str) -> str:
    """Return the parent directory of `relative_path`, or "" for a top-level entry."""
    return relative_path.rpartition("/")[0]


def get_file_name(relative_path: str) -> str:
    """Return the last component of `relative_path`."""
    return relative_path.rpartition("/")[2]


def strip_extension(relative_path: str) -> str:
    """Return `relative_path` up to its last period, or "" if it contains none."""
    return relative_path.rpartition(".")[0]


def get_path_component(directory: str, depth: int) -> str:
    """Return the component of the relative path `directory` at index `depth`, or "" if it has too few."""
    components = directory.split("/")
    return components[depth] if depth < len(components) else ""


def tokenize_name(name: str) -> list[str]:
    """Split `name` into lowercase words. TrainImages, train_images and train2017 all start with "train"."""
    text = re.sub("([a-z])([A-Z])", r"\1 \2", unicodedata.normalize("NFKC", name)).lower()
    text = re.sub("train[ _-]?val(?![a-z])", "trainval", text)
    return re.findall(r"[^\W\d_]+", re.sub("(train|test|val)(set|data|images|list)", r"\1 \2", text))


def find_split_in_name(name: str) -> str:
    """Return the standard split that the words of the file or directory `name` denote; "" for none or several."""
    splits = {SPLIT_ALIASES[word] for word in tokenize_name(name) if word in SPLIT_ALIASES}
    return splits.pop() if len(splits) == 1 else ""


def parse_split_name(name: str) -> str:
    """Return the standard split if `name` denotes only that (train2017, Test Set), or else "" (test_tube)."""
    return "" if _get_qualifiers(name) else find_split_in_name(name)


def strip_label_words(relative_path: str) -> str:
    """Return the stem of `relative_path` without words such as "labels": val_annotations.txt gives "val"."""
    stem = strip_extension(get_file_name(relative_path))
    return re.sub("(?i)labels?|annot(ation)?s?|lists?|(?<![a-z])gt(?![a-z])", " ", stem).strip(" _-.")


def _get_qualifiers(name: str) -> frozenset[str]:
    """Return the words of `name` that are neither split words nor stop words."""
    return frozenset(tokenize_name(name)).difference(SPLIT_ALIASES, STOP_WORDS)


def map_names_to_splits(sibling_names: Iterable[str]) -> dict[str, str]:
    """Map each of `sibling_names` to a split.

    If several names denote one standard split (train, train_2), the closest match is mapped to it. All other names
    are mapped to themselves in lowercase; such splits are reported as unused unless the config selects them.
    """
    splits = {name: name.lower() for name in sibling_names}
    candidates = defaultdict(list)
    for name in splits:
        if (split := find_split_in_name(name)) and not NON_SPLIT_WORDS & _get_qualifiers(name):
            candidates[split].append(name)
    for split, names in candidates.items():
        matches = [name for name in names if name.lower() in SPLIT_ALIASES]
        if not matches:
            matches = list(filter(parse_split_name, names))
        if not matches and len(names) == 1:
            matches = names
        splits |= dict.fromkeys(matches, split)
    return splits


def map_files_to_splits(label_files: Iterable[str]) -> dict[str, str]:
    """Map each relative path in `label_files` to the split in its file name, or to "" if there is none."""
    stems = {file: strip_label_words(file) for file in label_files}
    splits = map_names_to_splits(filter(find_split_in_name, stems.values()))
    if "train" in splits.values():
        splits |= {stem: stem.lower() for stem in stems.values() if stem.lower() in NONSTANDARD_SPLITS}
    return {file: splits.get(stem, "") for file, stem in stems.items()}


def are_split_names(sibling_names: Collection[str]) -> bool:
    """Return whether two of `sibling_names` denote different splits.

    Unless there are only two names, they must have equal qualifiers: seg_train and seg_test, not test_tube and train.
    """
    splits_by_qualifiers = defaultdict(set)
    for name in sibling_names:
        if split := find_split_in_name(name):
            splits_by_qualifiers[_get_qualifiers(name)].add(split)
    if any(len(splits) > 1 for splits in splits_by_qualifiers.values()):
        return True
    return len(sibling_names) == 2 and len(set(map(find_split_in_name, sibling_names)) - {""}) == 2


def map_directories_to_splits(images: Iterable[str], class_names: set[str]) -> dict[str, str]:
    """Map the parent directory of each relative path in `images` to its split.

    For data sets whose `class_names` come from label files. The result is empty if no directory level names splits.
    """
    directories = set(map(get_directory, images))
    if (depth := find_split_depth(directories, class_names)) is None:
        return {}
    splits = map_names_to_splits({get_path_component(directory, depth) for directory in directories} - {""})
    return {directory: splits.get(get_path_component(directory, depth), "") for directory in directories}


def find_split_depth(directories: Collection[str], class_names: set[str]) -> int | None:
    """Return the first component index at which `directories` name splits other than `class_names`, or None."""
    for depth in range(max((directory.count("/") + 1 for directory in directories), default=0)):
        sibling_names = {get_path_component(directory, depth) for directory in directories} - {""}
        candidates = sibling_names - class_names
        splits = set(map(parse_split_name, candidates))
        is_train_sufficient = len(sibling_names) <= 2 or not NONSTANDARD_SPLITS.isdisjoint(
            map(str.lower, sibling_names)
        )
        if are_split_names(candidates) or "test" in splits or (is_train_sufficient and splits & {"train", "trainval"}):
            return depth
    return None
