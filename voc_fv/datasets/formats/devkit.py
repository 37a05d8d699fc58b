"""The Pascal VOC devkit layout: JPEGImages, with class lists in ImageSets/Main or XML files in Annotations."""

import re
from collections import Counter, defaultdict
from functools import cached_property, partial
from pathlib import Path

from voc_fv.datasets.boxes import Box
from voc_fv.datasets.filesystem import contains_user_files, list_visible_files, normalize_unicode, read_text
from voc_fv.datasets.formats.xml_annotations import apply_voc_annotation, read_voc_boxes
from voc_fv.datasets.masks import find_masks, format_mask_warning, group_by_image
from voc_fv.datasets.path_names import IGNORED_FILE_PATTERN, get_file_name, strip_extension
from voc_fv.datasets.reserved_labels import (
    clear_placeholder_labels,
    find_reserved_names,
    format_reserved_warning,
    remove_reserved_labels,
)
from voc_fv.datasets.types import ABSENT, DIFFICULT, PRESENT, SPLIT_ALIASES, DataSettings, Example, Layout
from voc_fv.errors import DataError, format_name_list
from voc_fv.sources import Source, has_item_suffix, select_item_files

LABELS_BY_FLAG = {"1": PRESENT, "+1": PRESENT, "0": DIFFICULT, "-1": ABSENT}
FIRST_YEAR_OF_AREA_AP = 2010
STANDARD_LIST_NAMES = (*SPLIT_ALIASES, "default")  # CVAT exports a task without splits as default.txt
# The entries that the official archives and CVAT create in and around the devkit, including those for other tasks.
KNOWN_ENTRY_PATTERN = re.compile(
    r"JPEGImages|[Ff]eatures|[Aa]nnotations|ImageSets|Segmentation\w*|labelmap\.txt|VOC.*|local|results|view\w+\.m"
    r"|example_\w+\.m|create_\w+\.m|devkit_doc\.pdf|\..*|__MACOSX"
)


def find_devkit(root: Path) -> Path | None:
    """Return `root` if it is a devkit, or else the VOC<year> directory up to two levels below it, or None.

    Raises `DataError` if there are several.
    """
    for candidates in ([root], root.glob("VOC*"), root.glob("*/VOC*")):
        devkits = sorted(
            path for path in candidates if (path / "JPEGImages").is_dir() or (path / "ImageSets/Main").is_dir()
        )
        if len(devkits) > 1:
            raise DataError(f"{root} contains several data sets. Pass --data one of: {', '.join(map(str, devkits))}")
        if devkits:
            return devkits[0]
    return None


class DevkitLayout(Layout):
    """The devkit in the directory `root`, whose input items `source` selects, read with the settings `data`.

    In ImageSets/Main, a split list (val.txt) has an image id on each line, and a class list (cat_val.txt) has an
    image id and a flag: 1 for present, 0 for difficult, -1 for absent.
    """

    description = "Pascal VOC layout"
    ties_keep_order = True

    def __init__(self, root: Path, source: Source, data: DataSettings) -> None:
        super().__init__(root)
        self._source = source
        self._data = data
        files = list_visible_files(root / "ImageSets/Main")
        self._list_paths = {strip_extension(file): path for file, path in files.items() if file.endswith(".txt")}
        year_match = re.search(r"VOC(20\d\d)", root.resolve().name)
        self.metric = "area" if year_match and int(year_match[1]) >= FIRST_YEAR_OF_AREA_AP else "voc07"

    def has_labels(self) -> bool:
        """Return whether there are class lists or XML annotations. If not, the labels are in another format."""
        return any(map(self._get_class_lists, self._split_names)) or bool(self._annotation_paths)

    def report_unused_files(self, input_path: Path) -> None:
        """Warn of unused files in the devkit and its parents up to `input_path`, and register nonstandard splits."""
        self._report_unknown_entries(input_path)
        if self._masks:
            self.warnings.append(format_mask_warning(self._item_directory, self._masks))
        if self._unsupported_files:
            self.warnings.append(
                f"{self._item_directory}: not read as images: {format_name_list(self._unsupported_files)}."
            )
        if not any(map(self.has_split, STANDARD_LIST_NAMES)):
            self.warnings += [
                f"{self._list_paths[name]}: not read: '{name}' is not a split." for name in self._split_names
            ]
            return
        listed_ids: set[str] = set()
        for name in self._split_names:
            if name in self._list_paths:
                listed_ids.update(map(self._normalize_id, _read_nonblank_lines(self._list_paths[name])))
                if name.lower() not in STANDARD_LIST_NAMES:
                    self.splits[name.lower()] = str(self._list_paths[name])
            else:
                longest_list = max(self._get_class_lists(name).values(), key=lambda path: path.stat().st_size)
                lines = _read_nonblank_lines(longest_list)
                listed_ids.update(self._normalize_id(line.rsplit(maxsplit=1)[0]) for line in lines)
        if unlisted_ids := [image_id for image_id in self._image_paths if image_id not in listed_ids]:
            self.warnings.append(f"{self._item_directory}: in no list, so not used: {format_name_list(unlisted_ids)}.")
        if self.root.resolve().name == "VOC2007" and self.has_split("val") and not self.has_split("test"):
            self.warnings.append(
                f"{self.root}: VOC 2007's test archive (VOCtest_06-Nov-2007.tar) is missing, so the metrics are for "
                "val and cannot be compared with published ones. To download it: vocfv download voc2007 DIRECTORY"
            )

    def _report_unknown_entries(self, input_path: Path) -> None:
        """Warn of entries that are not part of the layout, in the root and in up to two parents within `input_path`."""
        parents = [parent for parent in self.root.parents if parent.is_relative_to(input_path)]
        for directory in [self.root, *parents[:2]]:
            unknown_names = [
                path.name
                for path in sorted(directory.iterdir())
                if not self.root.is_relative_to(path)
                and not KNOWN_ENTRY_PATTERN.fullmatch(path.name)
                and not IGNORED_FILE_PATTERN.fullmatch(path.name)
                and contains_user_files(path)
            ]
            if unknown_names:
                self.warnings.append(
                    f"{directory}: not read, since not part of the VOC layout: {format_name_list(unknown_names)}."
                )

    @cached_property
    def _split_names(self) -> list[str]:
        """The standard splits that end class lists (val for cat_val.txt), and all lists that are not class lists."""
        suffixes = {name.rpartition("_")[2] for name in self._list_paths if "_" in name}
        names = suffixes.intersection(STANDARD_LIST_NAMES) | self._list_paths.keys()
        return sorted(name for name in names if names.isdisjoint(_list_underscore_suffixes(name)))

    def has_split(self, split: str) -> bool:
        """Return whether `split` has a split list or class lists."""
        list_name = self._resolve_split_name(split)
        return list_name in self._list_paths or bool(self._get_class_lists(list_name))

    def list_examples(self, split: str | None) -> list[Example]:
        """Return the examples of `split`, or all for None, without reserved labels and placeholder test labels."""
        examples = self._read_examples(split)
        is_test = split in (self._data.test, "test" if self.has_split("test") else "val")
        class_names = {name for example in examples for name in example.labels or ()}
        warnings = []
        if reserved_names := find_reserved_names(class_names, self._data):
            original_count = len(examples)
            examples = remove_reserved_labels(examples, reserved_names, is_test)
            removed_count = original_count - len(examples)
            warnings.append(format_reserved_warning(self.root, class_names, reserved_names, removed_count))
        for name in find_reserved_names(self.declared_classes, self._data):
            del self.declared_classes[name]
        if is_test:
            warnings += clear_placeholder_labels(self.root, str(split), examples)
        self.warnings += [warning for warning in warnings if warning not in self.warnings]
        return examples

    def _read_examples(self, split: str | None) -> list[Example]:
        """Read the examples of `split`, or all for None, from its class lists, or else from the XML annotations."""
        if split is None and self.has_split("default"):
            split = "default"
        if split is None:
            return self._read_annotated_examples(list(dict.fromkeys([*self._image_paths, *self._annotation_paths])))
        split = self._resolve_split_name(split)
        image_ids = self._read_split_list(self._list_paths[split]) if split in self._list_paths else []
        if class_lists := self._get_class_lists(split):
            return self._read_listed_examples(image_ids, class_lists)
        return self._read_annotated_examples(image_ids)

    def _resolve_split_name(self, split: str) -> str:
        """Return the stem of the list for `split`, or `split` if there is none. CVAT writes Validation.txt for val."""
        if split in self._list_paths:
            return split
        synonyms = (
            name for name in self._list_paths if SPLIT_ALIASES.get(name.lower(), "") == SPLIT_ALIASES.get(split)
        )
        return next(synonyms, split)

    def _get_class_lists(self, split: str) -> dict[str, Path]:
        """Map each class name to the path of its list <class>_<split>.txt."""
        suffix = f"_{split}"
        return {name.removesuffix(suffix): path for name, path in self._list_paths.items() if name.endswith(suffix)}

    def _read_split_list(self, path: Path) -> list[str]:
        """Return the distinct image ids in the split list `path`, and add a problem for each duplicate."""
        counts = Counter(_read_nonblank_lines(path))
        self.problems += [
            f"{path}: '{image_id}' is listed {count} times." for image_id, count in counts.items() if count > 1
        ]
        return list(counts)

    def _read_class_list(self, path: Path) -> dict[str, int]:
        """Map each image id in the class list `path` to its label, and add a problem for each invalid line."""
        labels: dict[str, int] = {}
        for line_number, line in enumerate(normalize_unicode(read_text(path)).splitlines(), 1):
            fields = line.strip().rsplit(maxsplit=1)
            if len(fields) == 2 and fields[1] in LABELS_BY_FLAG and fields[0] not in labels:
                labels[fields[0]] = LABELS_BY_FLAG[fields[1]]
            elif fields:
                cause = "is listed twice" if fields[0] in labels else "is not an image id followed by 1, 0 or -1"
                self.problems.append(f"{path}, line {line_number}: '{line.strip()}' {cause}.")
        return labels

    def _read_listed_examples(self, image_ids: list[str], class_lists: dict[str, Path]) -> list[Example]:
        """Label `image_ids` from `class_lists`. If `image_ids` is empty, the longest class list supplies the ids."""
        labels_by_class = {name: self._read_class_list(path) for name, path in class_lists.items()}
        if not image_ids:
            longest_list = max(labels_by_class.values(), key=len)
            image_ids = list(longest_list)
        labels_by_image: dict[str, dict[str, int]] = {image_id: {} for image_id in image_ids}
        # CVAT omits an untagged image from every class list, and adds a list for `background` with no positive.
        untagged_ids = set(labels_by_image).difference(*labels_by_class.values())
        if 0 < len(untagged_ids) < len(labels_by_image):
            self.warnings.append(
                f"{self.root}: in no class list, so treated as negative for all classes: "
                f"{format_name_list(sorted(untagged_ids))}."
            )
        for class_name, class_labels in labels_by_class.items():
            if class_name != "background" or PRESENT in class_labels.values():
                self.declared_classes.setdefault(class_name, str(class_lists[class_name]))
            if mismatched_ids := sorted((class_labels.keys() ^ labels_by_image.keys()) - untagged_ids):
                mismatch = "extra" if mismatched_ids[0] in class_labels else "not listed"
                self.problems.append(
                    f"{class_lists[class_name]}: its images are not those of the split: '{mismatched_ids[0]}' is "
                    f"{mismatch} ({len(mismatched_ids)} in all)."
                )
                continue
            for image_id, label in class_labels.items():
                if label != ABSENT:
                    labels_by_image[image_id][class_name] = label
        # The test lists of VOC 2008 and later withhold their labels: every flag is 0.
        is_labeled = any(any(class_labels.values()) for class_labels in labels_by_class.values())
        return [
            self._create_example(image_id, labels if is_labeled else None)
            for image_id, labels in labels_by_image.items()
        ]

    def _read_annotated_examples(self, image_ids: list[str]) -> list[Example]:
        """Label `image_ids` from their XML annotations. If none has an annotation, they are unlabeled."""
        annotation_paths = [self._annotation_paths.get(self._normalize_id(image_id)) for image_id in image_ids]
        examples = [self._create_example(image_id, None) for image_id in image_ids]
        if any(annotation_paths):
            for example, annotation_path in zip(examples, annotation_paths, strict=True):
                apply_voc_annotation(example, annotation_path)
        return examples

    def _create_example(self, image_id: str, labels: dict[str, int] | None) -> Example:
        """Return the example for `image_id` with `labels`. If its file is missing, it gets the expected path."""
        stem = self._normalize_id(image_id)
        paths = self._image_paths.get(stem) or [self._item_directory / f"{image_id}{self._default_suffix}"]
        error = f"{paths[0]} and {paths[1].name} have the same id. Remove one." if len(paths) > 1 else ""
        box_reader = partial(self._read_boxes, image_id)
        return Example(image_id, paths[0], labels, "", error, boxes=box_reader, masks=self._mask_paths.get(stem, ()))

    def _read_boxes(self, image_id: str, height: int, width: int) -> list[Box]:
        """Return the boxes of the `height` x `width` image `image_id`; none if it has no annotation."""
        annotation_path = self._annotation_paths.get(self._normalize_id(image_id))
        return read_voc_boxes(annotation_path, height, width) if annotation_path else []

    def _normalize_id(self, image_id: str) -> str:
        """Return `image_id` without the file extension that some lists include."""
        return (
            strip_extension(image_id) if image_id not in self._image_paths and has_item_suffix(image_id) else image_id
        )

    @cached_property
    def _item_directory(self) -> Path:
        """The directory of the input items. Local features may be in JPEGImages or in Features."""
        directories = [path for path in (self.root / "JPEGImages", *self.root.glob("[Ff]eatures")) if path.is_dir()]
        for directory in directories:
            if len(directories) == 1 or any(map(self._source.supports_filename, list_visible_files(directory))):
                return directory
        return self.root / "JPEGImages"

    @cached_property
    def _files(self) -> dict[str, Path]:
        """The files in the item directory, by relative path."""
        return list_visible_files(self._item_directory)

    @cached_property
    def _default_suffix(self) -> str:
        """The extension for the expected path of a missing item."""
        return next((paths[0].suffix for paths in self._image_paths.values()), ".jpg")

    @cached_property
    def _unsupported_files(self) -> list[str]:
        """The files in the item directory that are neither items, XML files nor ignored."""
        files = (file for file in self._files if not has_item_suffix(file) and not file.lower().endswith(".xml"))
        return [file for file in files if not IGNORED_FILE_PATTERN.fullmatch(get_file_name(file))]

    @cached_property
    def _image_paths(self) -> dict[str, list[Path]]:
        """The paths of the items with each image id."""
        paths = defaultdict(list)
        for file, path in select_item_files(self._files, self._source).items():
            if file not in self._masks:
                paths[strip_extension(file)].append(path)
        return paths

    @cached_property
    def _masks(self) -> dict[str, str]:
        """The masks in the item directory: see `find_masks`."""
        return find_masks(self._files)

    @cached_property
    def _mask_paths(self) -> dict[str, tuple[Path, ...]]:
        """The masks of each image id: those in the item directory, or else its file in SegmentationClass."""
        class_masks = list_visible_files(self.root / "SegmentationClass")
        paths: dict[str, tuple[Path, ...]] = {
            strip_extension(file): (path,) for file, path in class_masks.items() if file.lower().endswith(".png")
        }
        for image, mask_paths in group_by_image(self._masks, self._files).items():
            paths[strip_extension(image)] = mask_paths
        return paths

    @cached_property
    def _annotation_paths(self) -> dict[str, Path]:
        """The XML file of each image id, in Annotations or else in JPEGImages."""
        directory = next(self.root.glob("[Aa]nnotations"), self.root / "JPEGImages")
        files = list_visible_files(directory)
        return {strip_extension(file): path for file, path in files.items() if file.lower().endswith(".xml")}


def _read_nonblank_lines(path: Path) -> list[str]:
    """Return the stripped, NFC-normalized, non-blank lines of the text file `path`."""
    return [line for raw_line in normalize_unicode(read_text(path)).splitlines() if (line := raw_line.strip())]


def _list_underscore_suffixes(name: str) -> list[str]:
    """Return the text after each underscore of `name`: "a_b_c" gives ["b_c", "c"]."""
    return [name[index + 1 :] for index, character in enumerate(name) if character == "_"]
