"""Reader for YOLO and Darknet labels: a text file for each image, with a class index and coordinates on each line."""

import posixpath
import re
from functools import partial
from pathlib import Path
from typing import Any

from voc_fv.datasets.boxes import Box, create_bounding_box, parse_coordinates
from voc_fv.datasets.file_index import FileIndex
from voc_fv.datasets.filesystem import normalize_unicode, read_numbered_lines, read_text, read_text_prefix
from voc_fv.datasets.path_names import get_directory, get_file_name, map_directories_to_splits
from voc_fv.datasets.rows import Row, RowSet, create_positive_labels, normalize_class_name
from voc_fv.datasets.types import DataSettings
from voc_fv.errors import ConfigError, DataError, format_name_list
from voc_fv.support.yaml_text import parse_yaml

LABEL_LINE_PATTERN = re.compile(r"(\d{1,9})(?:\.0*)?(?:\s+[-+.\deE]+){4,}")
CLASS_NAME_FILES = ("classes.txt", ".names", "_darknet.labels")


def read_yolo(file_index: FileIndex, data: DataSettings) -> RowSet:
    """Read the YOLO sidecars in `file_index`, with the class names and splits of its data.yaml. `data` is unused."""
    row_set = RowSet("YOLO labels")
    sidecars = file_index.find_sidecars(".txt")
    if not any(_is_yolo_label_file(file_index.metadata_files[file]) for file in sidecars.values()):
        return row_set
    config = _load_dataset_config(file_index, row_set)
    class_names = _read_class_names(file_index, config, row_set)
    directory_splits = map_directories_to_splits(file_index.images, set(class_names.values()))
    configured_splits = _resolve_configured_splits(file_index, config, row_set)
    images = _select_images_under_path(file_index, config, configured_splits)
    row_set.has_split_column = len(images) < len(file_index.images)  # directories outside `path` must not add splits
    for image in images:
        row = row_set.add_sidecar_row(file_index, image, sidecars.get(image))
        directory_split = directory_splits.get(get_directory(image), "")
        if image in configured_splits:
            row.split = configured_splits[image]
        elif configured_splits and (not directory_split or directory_split in config):
            row.split = "unlisted"
        else:
            row.split = directory_split
        if image in sidecars:
            _apply_label_file(row, file_index.metadata_files[sidecars[image]], class_names, "kpt_shape" in config)
    _label_background_images(row_set, sidecars)
    if not configured_splits:
        for row in row_set.rows:
            row.split = ""  # assigned later, since split lists take precedence over directory names
    row_set.used_files |= {
        file for file in file_index.metadata_files if get_file_name(file) in ("obj.data", "notes.json")
    }
    return row_set


def _is_yolo_label_file(path: Path) -> bool:
    """Return whether the first non-blank line of `path` is a class index followed by coordinates."""
    first_line = read_text_prefix(path).strip().partition("\n")[0]
    return bool(LABEL_LINE_PATTERN.fullmatch(first_line.strip()))


def _apply_label_file(row: Row, path: Path, class_names: dict[int, str], is_pose_dataset: bool) -> None:
    """Set the labels and box reader of `row` from the label file `path`, or its error if the file is invalid.

    `class_names` maps class indices to names; if it is empty, the indices are the names.
    """
    labels = []
    try:
        for line_number, line in read_numbered_lines(path):
            if not (match := LABEL_LINE_PATTERN.fullmatch(line)):
                raise DataError(
                    f"{path}, line {line_number}: expected a class index followed by coordinates, got '{line[:60]}'."
                )
            class_index = int(match[1])
            if class_names and class_index not in class_names:
                raise DataError(
                    f"{path}, line {line_number}: class {match[1]} has no name: there are {len(class_names)} names, "
                    "indexed from 0."
                )
            labels.append(class_names.get(class_index, str(class_index)))
        row.labels = create_positive_labels(labels)
        row.boxes = partial(_read_boxes, path, labels, is_pose_dataset)
    except DataError as error:
        row.error = str(error)


def _read_boxes(path: Path, labels: list[str], is_pose_dataset: bool, height: int, width: int) -> list[Box]:
    """Return the boxes in the label file `path`, whose lines have the class names `labels`.

    A line has a center and a size, optionally followed by a confidence or keypoints; or, unless `is_pose_dataset`, the
    vertices of a polygon. The coordinates are normalized, so the image's `height` and `width` are unused.
    """
    boxes = []
    for class_name, (line_number, line) in zip(
        map(normalize_class_name, labels), read_numbered_lines(path), strict=False
    ):
        location = f"{path}, line {line_number}"
        values = parse_coordinates(line.split()[1:], class_name, location)
        has_keypoints = is_pose_dataset or 2 in values[6::3]  # a visibility flag of 2 cannot be a polygon coordinate
        if len(values) > 4 and len(values) % 2 == 0 and not has_keypoints:
            xs, ys = values[::2], values[1::2]
        else:
            center_x, center_y, box_width, box_height = values[:4]
            if min(box_width, box_height) < 0:
                raise DataError(f"{location}: a box of '{class_name}' has a negative width or height.")
            xs = [center_x - box_width / 2, center_x + box_width / 2]
            ys = [center_y - box_height / 2, center_y + box_height / 2]
        boxes += create_bounding_box(class_name, xs, ys, (1, 1), location)
    return boxes


def _label_background_images(row_set: RowSet, sidecars: dict[str, str]) -> None:
    """Give empty labels to the rows of labeled splits that have no file in `sidecars`, as is YOLO's convention.

    If those rows are the majority, the labeling is incomplete, and each gets an error instead.
    """
    labeled_splits = {row.split for row in row_set.rows if row.image in sidecars}
    background_rows = [row for row in row_set.rows if row.image not in sidecars and row.split in labeled_splits]
    if len(background_rows) > len(sidecars):
        for row in background_rows:
            row.error = f"{row.path}: like most images, it has no label file. If it has no class, add an empty one."
    elif background_rows:
        for row in background_rows:
            row.labels = {}
        image_ids = format_name_list(row.id for row in background_rows)
        row_set.warnings.append(f"Images with no label file are treated as negative for all classes: {image_ids}.")


def find_external_root(config_path: Path) -> Path | None:
    """Return the `path` of the YAML file `config_path`, if its `train` entry exists there and not next to the file."""
    config = _read_config(config_path)
    if not config.get("path") or not config.get("train"):
        return None
    entry = str(config["train"][0] if isinstance(config["train"], list) else config["train"])
    try:
        directory = (config_path.parent / Path(str(config["path"])).expanduser()).resolve()
        is_entry_external = (directory / entry).exists() and not (config_path.parent / entry).exists()
    except (OSError, RuntimeError, ValueError):  # another machine's path may be invalid or inaccessible here
        return None
    is_external = not directory.is_relative_to(config_path.parent.resolve())
    return directory if is_external and is_entry_external else None


def _read_config(path: Path) -> dict[str, Any]:
    """Return the mapping in the YAML file `path`, which is empty unless the file describes a YOLO data set."""
    if not re.search(r"\b(names|nc)[\"']?\s*:", read_text_prefix(path)):
        return {}
    try:
        content = parse_yaml(read_text(path), str(path))
    except ConfigError as error:
        raise DataError(str(error)) from None
    if not isinstance(content, dict):
        return {}
    if not isinstance(content.get("names"), list | dict) and not {"nc", "train"} <= content.keys():
        return {}
    return {"val": content["validation"]} | content if "validation" in content else content


def _load_dataset_config(file_index: FileIndex, row_set: RowSet) -> dict[str, Any]:
    """Return the top-most Ultralytics config in `file_index`, or {}, and mark it as used in `row_set`.

    The added key "source" is its relative path. Raises `DataError` if several configs are equally eligible.
    """
    configs = {
        file: config
        for file, path in file_index.select_metadata_files(".yaml", ".yml").items()
        if (config := _read_config(path))
    }
    if not configs:
        return {}
    config_file = min(configs, key=lambda file: (file.count("/"), get_file_name(file) != "data.yaml"))
    file_name = get_file_name(config_file)
    if file_name != "data.yaml" and any(other != configs[config_file] for other in configs.values()):
        raise DataError(
            f"{file_index.root}: {format_name_list(configs)} describe the data differently. "
            "Rename the correct one to data.yaml."
        )
    tied_files = [
        file for file in configs if file.count("/") == config_file.count("/") and get_file_name(file) == file_name
    ]
    if len(tied_files) > 1:
        paths = ", ".join(str(file_index.metadata_files[file]) for file in tied_files)
        raise DataError(f"{file_index.root} contains several data sets. Pass --data one of: {paths}")
    row_set.used_files.add(config_file)
    return configs[config_file] | {"source": config_file}


def _read_class_names(file_index: FileIndex, config: dict[str, Any], row_set: RowSet) -> dict[int, str]:
    """Map class indices to the names in `config`, or else in a classes.txt, and declare them in `row_set`."""
    names_by_file: dict[str, dict[Any, object]] = {}
    configured_names = config.get("names")
    if isinstance(configured_names, dict):
        names_by_file[config["source"]] = configured_names
    elif isinstance(configured_names, list):
        names_by_file[config["source"]] = dict(enumerate(configured_names))
    else:
        for file, path in file_index.select_metadata_files(*CLASS_NAME_FILES).items():
            names_by_file[file] = {line_number - 1: line for line_number, line in read_numbered_lines(path)}
    if not any(names_by_file.values()):
        row_set.warnings.append(
            f"{file_index.root}: the classes are numbers, since there is no classes.txt, obj.names or 'names' in "
            "data.yaml."
        )
        return {}
    longest_file, names = max(names_by_file.items(), key=lambda item: len(item[1]))
    path = file_index.metadata_files[longest_file]
    if conflicting_files := [file for file, other in names_by_file.items() if not other.items() <= names.items()]:
        raise DataError(f"{path} and {file_index.metadata_files[conflicting_files[0]]} index the classes differently.")
    if not all(str(index).isdecimal() and isinstance(name, str | int | float) for index, name in names.items()):
        raise DataError(f"{path}: 'names' must map each class index to a name.")
    row_set.used_files |= names_by_file.keys()
    class_names = {int(index): normalize_class_name(str(name)) for index, name in names.items()}
    row_set.declared_classes = dict.fromkeys(class_names.values(), str(path))
    return class_names


def _resolve_configured_splits(file_index: FileIndex, config: dict[str, Any], row_set: RowSet) -> dict[str, str]:
    """Map each image that `config` lists to its split; to the first one if it is in two, as with `val: images/train`.

    A split with an entry that matches no images is deleted from `config`, with a warning in `row_set`.
    """
    splits: dict[str, str] = {}
    for split in ("train", "val", "test"):
        value = config.get(split) or []
        for entry in map(str, value if isinstance(value, list) else [value]):
            images = _resolve_entry(file_index, config, entry, row_set)
            if not images:
                config_path = file_index.metadata_files[config["source"]]
                row_set.warnings.append(f"{config_path}: found no images at '{split}: {entry}'.")
                del config[split]  # fall back to the directory names
                break
            splits = dict.fromkeys(images, split) | splits
    return splits


def _split_path(path: object) -> list[str]:
    """Return the directory and file names in `path`, a value of the YAML file."""
    normalized = posixpath.normpath(normalize_unicode(str(path or "")).replace("\\", "/"))
    return [component for component in normalized.split("/") if component not in ("", ".", "..")]


def _select_images_under_path(file_index: FileIndex, config: dict[str, Any], splits: dict[str, str]) -> list[str]:
    """Return the images under `config["path"]` if that directory contains every image in `splits`; else all images."""
    components = _split_path(config.get("path")) if splits else []
    for start in range(len(components)):
        directory = f"/{'/'.join(components[start:])}/"
        if all(directory in f"/{image}" for image in splits):
            return [image for image in file_index.images if directory in f"/{image}"]
    return list(file_index.images)


def _resolve_entry(file_index: FileIndex, config: dict[str, Any], entry: str, row_set: RowSet) -> list[str]:
    """Return the images in the directory or list file `entry`, which is relative to `config["path"]`.

    That path is often another machine's, so its longest suffix that exists in `file_index` is used.
    A list file is marked as used in `row_set`.
    """
    components = _split_path(config.get("path")) + _split_path(entry)
    config_directory = get_directory(config["source"])
    for start in range(len(components)):
        suffix = "/".join(components[start:])
        if suffix == "images" and len(_split_path(entry)) > 1:  # the last component of valid/images names no split
            continue
        list_files = [file for file in file_index.select_metadata_files(".txt") if f"/{file}".endswith(f"/{suffix}")]
        directories = {
            image[: index + len(suffix)]
            for image in file_index.images
            if (index := f"/{image}".find(f"/{suffix}/")) >= 0
        }
        matches = list_files or sorted(directories)
        for exact_match in (posixpath.join(config_directory, suffix), suffix):
            if exact_match in matches:
                matches = [exact_match]
                break
        if len(matches) > 1:
            raise DataError(
                f"{file_index.metadata_files[config['source']]}: '{entry}' may be {' or '.join(matches[:2])}. "
                "Set 'path' in that file to the directory that it is relative to."
            )
        if list_files:
            row_set.used_files.add(matches[0])
            lines = read_numbered_lines(file_index.metadata_files[matches[0]])
            return [image for _, line in lines for image in file_index.find_images(line, matches[0])]
        if matches:
            return [image for image in file_index.images if image.startswith(f"{matches[0]}/")]
    return []
