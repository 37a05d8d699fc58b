"""Reader for COCO JSON: a file for each split, with its images, categories and annotations."""

import re
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from voc_fv.datasets.boxes import Box, create_bounding_box, parse_coordinates, resolve_reference_size
from voc_fv.datasets.file_index import FileIndex
from voc_fv.datasets.filesystem import read_text_prefix
from voc_fv.datasets.path_names import get_file_name, map_files_to_splits
from voc_fv.datasets.rows import RowSet, normalize_class_name
from voc_fv.datasets.types import DataSettings
from voc_fv.errors import DataError

OTHER_TASK_PREFIXES = ("person_keypoints", "panoptic", "stuff", "captions")  # distributed with instances_*.json


class Segmentation(NamedTuple):
    """The polygons of an object, each as [x1, y1, x2, y2, ...]."""

    polygons: list[list[float]]


def read_coco(file_index: FileIndex, data: DataSettings) -> RowSet:
    """Read the COCO files in `file_index`, taking each one's split from its name. `data` is unused."""
    row_set = RowSet("COCO annotations")
    files = list(file_index.select_metadata_files(".json"))
    if any(get_file_name(file).startswith("instances") for file in files):
        files = [file for file in files if not get_file_name(file).startswith(OTHER_TASK_PREFIXES)]
    documents = {}
    for file in files:
        path = file_index.metadata_files[file]
        document = file_index.read_json(file)
        if document is None and re.search(r'"(licenses|categories|annotations|images)"\s*:', read_text_prefix(path)):
            raise DataError(f"{path}: cannot read it, since {file_index.skip_reasons.get(file)}.")
        if isinstance(document, dict) and {"images", "categories"} <= document.keys():
            documents[file] = document
    for file, split in map_files_to_splits(documents).items():
        try:
            _add_document_rows(row_set, file_index, file, documents[file], split)
        except (KeyError, TypeError, AttributeError) as error:
            cause = f"an entry has no {error}" if isinstance(error, KeyError) else "an entry is of the wrong type"
            raise DataError(f"{file_index.metadata_files[file]}: not valid COCO: {cause}.") from None
    row_set.report_overlapping_splits()
    return row_set


def _add_document_rows(
    row_set: RowSet, file_index: FileIndex, label_file: str, document: dict[str, Any], split: str
) -> None:
    """Add a row of `split` to `row_set` for each image in `document`, the parsed content of `label_file`."""
    path = file_index.metadata_files[label_file]
    categories = document["categories"]
    class_names = {str(category["id"]): normalize_class_name(str(category["name"])) for category in categories}
    if not all(category["name"] or category["name"] == 0 for category in categories):
        raise DataError(f"{path}: one of its categories has no name.")
    objects_by_image: dict[str, list[tuple[str, object]]] = {str(image["id"]): [] for image in document["images"]}
    for key, entries_by_id in (("images", objects_by_image), ("categories", class_names)):
        if len(entries_by_id) < len(document[key]):
            raise DataError(f"{path}: two of its {key} have the same id.")
    for annotation in document.get("annotations") or ():
        for instance in annotation.get("segments_info", [annotation]):
            image_id = str(annotation["image_id"])
            category_id = str(instance["category_id"])
            if image_id not in objects_by_image or category_id not in class_names:
                unknown_id = (
                    f"image_id {image_id}" if image_id not in objects_by_image else f"category_id {category_id}"
                )
                raise DataError(f"{path}: an annotation has {unknown_id}, which the file does not list.")
            objects_by_image[image_id].append((class_names[category_id], _get_geometry(instance)))
    # Roboflow lists the project name as a category, which is the supercategory of the actual classes.
    supercategories = {category.get("supercategory") for category in categories}
    row_set.declared_classes |= {name: str(path) for name in class_names.values() if name not in supercategories}
    for image in document["images"]:
        reference = image.get("file_name") or image["coco_url"]
        objects = objects_by_image[str(image["id"])]
        location = f"{path}, image {image['id']}"
        # A file without annotations, such as image_info_test2017.json, lists unlabeled images.
        labels = [class_name for class_name, _ in objects] if document.get("annotations") else None
        row = row_set.add_row(file_index, label_file, reference, labels, split, location)
        row.boxes = partial(_create_boxes, objects, (image.get("height"), image.get("width")), location)


def _get_geometry(instance: dict[str, Any]) -> object:
    """Return the unvalidated bbox of the annotation `instance`, or else its `Segmentation`. A crowd gives None."""
    if instance.get("iscrowd"):
        return None
    if bbox := instance.get("bbox"):
        return bbox
    polygons = instance.get("segmentation")
    return Segmentation(polygons) if polygons and isinstance(polygons, list) else None


def _create_boxes(
    objects: list[tuple[str, object]], declared_size: tuple[object, object], location: str, height: int, width: int
) -> list[Box]:
    """Convert the COCO objects of one image to boxes.

    Args:
        objects: (class name, geometry) pairs. A geometry is [left, top, width, height], a `Segmentation` or None.
        declared_size: The image's (height, width) according to the COCO file.
        location: The file and image id, for error messages.
        height, width: The actual size of the image, in pixels.
    """
    reference_size = resolve_reference_size(declared_size, height, width, location)
    boxes = []
    for class_name, geometry in objects:
        if isinstance(geometry, Segmentation):
            coordinates = parse_coordinates(chain.from_iterable(geometry.polygons), class_name, location)
            boxes += create_bounding_box(class_name, coordinates[::2], coordinates[1::2], reference_size, location)
        elif geometry:
            bbox = geometry if isinstance(geometry, list) and len(geometry) == 4 else []  # empty raises below
            left, top, box_width, box_height = parse_coordinates(bbox, class_name, location)
            boxes += create_bounding_box(
                class_name, (left, left + box_width), (top, top + box_height), reference_size, location
            )
    return boxes
