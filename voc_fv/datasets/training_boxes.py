"""Reads the bounding boxes of a dataset's training images."""

from voc_fv.datasets.boxes import Box
from voc_fv.datasets.file_scanner import ScanResult
from voc_fv.datasets.types import Dataset
from voc_fv.errors import DataError, raise_if_problems
from voc_fv.images import ImageMetadata


def read_training_boxes(dataset: Dataset, scan: ScanResult) -> list[list[Box]]:
    """Return the boxes of `dataset.classes` for each training image of `dataset`. `scan` provides the image sizes.

    Raises `DataError` if a box is invalid, or if no image has one.
    """
    classes = set(dataset.classes)
    boxes_per_image: list[list[Box]] = []
    problems = []
    for path in dataset.train.paths:
        metadata = scan.images[path]
        assert isinstance(metadata, ImageMetadata)  # a config with `windows` accepts only images
        read_boxes = dataset.train.boxes.get(path)
        try:
            boxes = read_boxes(metadata.height, metadata.width) if read_boxes else []
        except DataError as error:
            problems.append(str(error))
        else:
            boxes_per_image.append([box for box in boxes if box.name in classes])
    raise_if_problems(problems, "To learn without boxes, add: --set windows=null")
    if boxes_per_image and not any(boxes_per_image):
        raise DataError(
            f"{dataset.root}: this config learns from boxes, and the {dataset.train.name} split has none. "
            "They are read from VOC, COCO and YOLO labels. To learn without boxes, add: --set windows=null"
        )
    return boxes_per_image
