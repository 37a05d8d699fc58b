"""Reader for class directories: <class>/1.jpg, <split>/<class>/1.jpg or <class>/<split>/1.jpg."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from voc_fv.datasets.file_index import FileIndex
from voc_fv.datasets.path_names import (
    IMAGE_DIRECTORIES,
    MASK_DIRECTORIES,
    NONSTANDARD_SPLITS,
    STOP_WORDS,
    are_split_names,
    find_split_in_name,
    get_directory,
    get_file_name,
    get_path_component,
    map_names_to_splits,
    parse_split_name,
)
from voc_fv.datasets.reserved_labels import UNLABELED_NAMES
from voc_fv.datasets.rows import Row, RowSet, create_positive_labels
from voc_fv.datasets.types import DataSettings
from voc_fv.errors import format_name_list

METADATA_SUFFIXES = (
    ".txt",
    ".csv",
    ".tsv",
    ".json",
    ".jsonl",
    ".xml",
    ".yaml",
    ".yml",
    ".html",
    ".log",
    ".names",
    ".mat",
)
DIRECTORY_LAYOUT_HINT = "To use the directory names as classes: --set data.layout=folders"
OVERRIDE_HINT = "If the directories are correct: --set data.layout=folders"
_DIRECTORY_CLASS_CACHE: WeakKeyDictionary[FileIndex, dict[str, str]] = WeakKeyDictionary()


class DirectoryRole(NamedTuple):
    """The split and class that an image directory represents."""

    split: str
    class_directory: str  # its relative path; empty if there is none
    subdirectory: str  # the path from `class_directory` to the image directory

    @property
    def label(self) -> str:
        """The class name, or "" if there is no class directory."""
        return get_file_name(self.class_directory).strip()


def infer_directory_roles(directories: Collection[str]) -> dict[str, DirectoryRole]:
    """Map the relative image `directories` to their roles. Split directories may be above or below the classes."""
    depth = _count_wrapper_levels(directories)
    top_level_names = _get_names_at_depth(directories, depth) - {""}
    names_with_subdirectories = {
        get_path_component(directory, depth) for directory in directories if get_path_component(directory, depth + 1)
    }
    # A directory named train without subdirectories is a class: the vehicle.
    has_training_split = any(_is_training_split(name, top_level_names) for name in names_with_subdirectories)
    if are_split_names(top_level_names) or has_training_split:
        return _infer_roles_below_splits(directories, depth)
    second_level_names = _get_names_at_depth(directories, depth + 1) - {""}
    if are_split_names(second_level_names) or (second_level_names and all(map(parse_split_name, second_level_names))):
        splits = map_names_to_splits(second_level_names)
        roles = {}
        for directory in directories:
            role = _create_role(directory, splits.get(get_path_component(directory, depth + 1), ""), depth)
            roles[directory] = role._replace(subdirectory=role.subdirectory.partition("/")[2])  # drop the split
        return roles
    return {directory: _create_role(directory, "", depth) for directory in directories}


def _infer_roles_below_splits(directories: Collection[str], split_depth: int) -> dict[str, DirectoryRole]:
    """Map the relative image `directories` to their roles, given that component `split_depth` is the split."""
    directories_by_name = defaultdict(list)
    for directory in directories:
        directories_by_name[get_path_component(directory, split_depth)].append(directory)
    splits = map_names_to_splits(directories_by_name)
    class_depths = {name: _find_class_depth(group, split_depth + 1) for name, group in directories_by_name.items()}
    roles = {}
    for directory in directories:
        name = get_path_component(directory, split_depth)
        roles[directory] = _create_role(directory, splits[name], class_depths[name])
    return roles


def _get_names_at_depth(directories: Iterable[str], depth: int) -> set[str]:
    """Return the components of `directories` at index `depth`, including "" if one has too few."""
    return {get_path_component(directory, depth) for directory in directories}


def _is_training_split(name: str, sibling_names: Collection[str]) -> bool:
    """Return whether `name` denotes train or trainval. It may have other words if `sibling_names` has a test split."""
    sibling_splits = {find_split_in_name(sibling) or sibling.lower() for sibling in sibling_names}
    has_held_out_split = not sibling_splits.isdisjoint(NONSTANDARD_SPLITS | {"test", "val"})
    split = find_split_in_name(name) if has_held_out_split else parse_split_name(name)
    return split in ("train", "trainval")


def _count_wrapper_levels(directories: Collection[str]) -> int:
    """Count the leading components that all `directories` share and that only wrap the data set, as in an archive."""
    depth = 0
    while len(names := _get_names_at_depth(directories, depth)) == 1:
        child_names = _get_names_at_depth(directories, depth + 1)
        if "" in child_names or (_is_training_split(names.pop(), ()) and not are_split_names(child_names)):
            break
        depth += 1
    return depth


def _find_class_depth(directories: Collection[str], min_depth: int) -> int:
    """Return the index, at least `min_depth`, of the class component in the `directories` of one split.

    Skips repeated and generic names, as in seg_train/seg_train/forest and test/images.
    """
    depth = min_depth
    while len(names := _get_names_at_depth(directories, depth)) == 1 and (name := names.pop()):
        repeats_parent = name == get_path_component(next(iter(directories)), depth - 1)
        is_generic = name.lower() in STOP_WORDS | NONSTANDARD_SPLITS | {"unknown"} or parse_split_name(name) == "test"
        if not (repeats_parent or is_generic):
            break
        depth += 1
    return depth


def _create_role(directory: str, split: str, class_depth: int) -> DirectoryRole:
    """Return the role of `directory`, which is in `split` and whose component `class_depth` is the class."""
    components = directory.split("/")
    class_directory = "/".join(components[: class_depth + 1]) if get_path_component(directory, class_depth) else ""
    return DirectoryRole(split, class_directory, "/".join(components[class_depth + 1 :]))


def get_directory_classes(file_index: FileIndex) -> dict[str, str]:
    """Map each image directory of `file_index` to the class that its path implies; {} for under two classes."""
    if file_index not in _DIRECTORY_CLASS_CACHE:
        roles = infer_directory_roles(set(map(get_directory, file_index.images)))
        classes = {directory: role.label for directory, role in roles.items() if role.label}
        _DIRECTORY_CLASS_CACHE[file_index] = classes if len(set(classes.values())) > 1 else {}
    return _DIRECTORY_CLASS_CACHE[file_index]


def matches_directory_classes(file_index: FileIndex, image_labels: Iterable[tuple[str, str]]) -> bool:
    """Return whether the (image, label) pairs `image_labels` map one-to-one onto two or more class directories."""
    pairs = {(get_directory_classes(file_index).get(get_directory(image)), label) for image, label in image_labels}
    directory_classes = {class_name for class_name, _ in pairs}
    labels = {label for _, label in pairs}
    return None not in directory_classes and 1 < len(pairs) == len(directory_classes) == len(labels)


def read_class_directories(
    file_index: FileIndex, data: DataSettings, images: Collection[str], split_depth: int | None = None
) -> RowSet:
    """Label images by the names of their directories.

    Args:
        file_index: The data set's files.
        data: The `data` settings. A suspicious directory is a problem, or a warning if `data.layout` is "folders".
        images: The relative paths of the images to label; may be a subset of those in `file_index`.
        split_depth: The index of the path component that names the split, or None to detect it.
    """
    row_set = RowSet("a directory for each class")
    directories = set(map(get_directory, images))
    if split_depth is None:
        roles = infer_directory_roles(directories)
    else:
        roles = _infer_roles_below_splits(directories, split_depth)
    labeled_splits = {role.split for role in roles.values() if role.label}
    labels_by_directory = {directory: create_positive_labels([role.label]) for directory, role in roles.items()}
    for image in images:
        path = file_index.images[image]
        directory = get_directory(image)
        role = roles[directory]
        is_label_missing = not role.label and role.split in labeled_splits
        error = f"{path}: the image is in no class directory." if is_label_missing else ""
        labels = dict(labels_by_directory[directory]) or None
        row_set.rows.append(Row(image, path, labels, str(path), error, image=image, split=role.split))
    if len(roles) == 2 and not any(role.split for role in roles.values()):
        row_set.warnings += [
            f"{file_index.root / role.class_directory}: treated as a class, not a split, since it contains no class "
            "directories."
            for role in roles.values()
            if role.label.lower() == "train"
        ]
    messages = [
        *_check_class_names(file_index, roles.values(), data),
        *_check_subdirectories(file_index, roles.values(), row_set),
        *_check_directories_without_images(file_index, roles.values()),
        *_check_mask_directories(file_index, images, roles),
    ]
    if data.layout == "folders":
        row_set.warnings += messages
    else:
        row_set.problems += [f"{message} {OVERRIDE_HINT}" for message in messages]
    return row_set


def _check_class_names(file_index: FileIndex, roles: Iterable[DirectoryRole], data: DataSettings) -> list[str]:
    """Return a message for each class of `roles` that is named like a split or images/, unless `data` lists it."""
    roles_by_class = {role.label: role for role in roles if role.label and role.label not in data.classes + data.ignore}
    lowercase_names = set(map(str.lower, roles_by_class))
    messages = []
    for name, role in sorted(roles_by_class.items()):
        path = file_index.root / role.class_directory
        lowercase_name = name.lower()
        is_split_name = bool(parse_split_name(name)) or lowercase_name in NONSTANDARD_SPLITS
        is_plausible_class = (
            lowercase_name == "train"
            or lowercase_name in UNLABELED_NAMES
            or f"in{lowercase_name}" in lowercase_names  # valid and invalid are classes
        )
        if is_split_name and not is_plausible_class and not role.split:
            messages.append(
                f"{path}: this is the name of a split, but its sibling directories appear to be classes. "
                "Move them into a directory named train."
            )
        elif lowercase_name in IMAGE_DIRECTORIES:
            messages.append(f"{path}: '{name}' is unlikely to be a class, and no file labels its images.")
    return messages


def _check_mask_directories(file_index: FileIndex, images: Iterable[str], roles: dict[str, DirectoryRole]) -> list[str]:
    """Return a message for each class in `roles` that is named like masks/ and whose `images` all match other stems.

    If another class name contains "mask", such as no_masks, then masks is a class.
    """
    mask_directories = {role.class_directory for role in roles.values() if role.label.lower() in MASK_DIRECTORIES}
    other_labels = (role.label for role in roles.values() if role.class_directory not in mask_directories)
    if not mask_directories or any("mask" in label.lower() for label in other_labels):
        return []
    stems_by_directory = defaultdict(set)
    for image in images:
        stems_by_directory[roles[get_directory(image)].class_directory].add(get_file_name(image).partition(".")[0])
    image_stems = set()
    for directory in stems_by_directory.keys() - mask_directories:
        image_stems |= stems_by_directory[directory]
    messages = []
    for directory in sorted(mask_directories):
        unmatched_stems = stems_by_directory[directory] - image_stems
        if all(re.sub(r"[_-][a-z]+$", "", stem) in image_stems for stem in unmatched_stems):
            messages.append(
                f"{file_index.root / directory}: these look like masks of the other images, which vocfv does not read "
                "as labels."
            )
    return messages


def _check_subdirectories(file_index: FileIndex, roles: Iterable[DirectoryRole], row_set: RowSet) -> list[str]:
    """Return a message for each class directory of `roles` with several subdirectories, which may be the classes.

    A class directory with both images and a single subdirectory only adds a warning to `row_set`.
    """
    subdirectories_by_class = defaultdict(set)
    for role in roles:
        subdirectories_by_class[role.class_directory].add(role.subdirectory)
    messages = []
    for directory, subdirectories in sorted(subdirectories_by_class.items()):
        if len(subdirectories) > 1:
            path = file_index.root / directory
            names = sorted(subdirectories - {""})
            message = (
                f"{path}/: the images in {format_name_list(names)} are merged into the one class of this directory."
            )
            if len(names) > 1:
                messages.append(f"{message} If those are the classes, pass --data {path}/ instead.")
            else:
                row_set.warnings.append(message)
    return messages


def _check_directories_without_images(file_index: FileIndex, roles: Iterable[DirectoryRole]) -> list[str]:
    """Return a message for each sibling of the class directories of `roles` that has only unsupported file types."""
    class_parents = {get_directory(role.class_directory) for role in roles if role.label}
    class_depths = {len(parent.split("/")) if parent else 0 for parent in class_parents}
    directories_with_images = {
        "/".join(directory.split("/")[: depth + 1])
        for directory in set(map(get_directory, file_index.images))
        for depth in class_depths
    }
    unsupported_files = defaultdict(list)
    for file in file_index.metadata_files:
        for depth in class_depths:
            directory = "/".join(file.split("/")[: depth + 1])
            is_sibling = directory != file and get_directory(directory) in class_parents
            if is_sibling and directory not in directories_with_images and not file.lower().endswith(METADATA_SUFFIXES):
                unsupported_files[directory].append(get_file_name(file))
    return [
        f"{file_index.root / directory}/: this class would have no image. "
        f"Its {len(names)} files ({format_name_list(names)}) are "
        "of an unsupported type. Convert them to PNG or JPEG, or move the directory out of the data set."
        for directory, names in unsupported_files.items()
    ]
