"""Small data sets in common export formats.

Each `build_*` function writes one into the empty directory `root`, and returns the path to pass as `--data`.
Unless stated otherwise, it has 8 images of each of `CLASSES`.
"""

import csv
import json

import numpy as np
from PIL import Image

CLASSES = ("reed", "wave")
IMAGES_PER_CLASS = 8


def create_stripe_image(orientation, seed):
    """Return noisy (96, 96) uint8 stripes with `orientation` 0 (vertical), 1 (horizontal) or 2-3 (diagonal)."""
    rng = np.random.default_rng([orientation, seed])
    y, x = np.mgrid[:96, :96]
    position = (x, y, (x + y) * 0.7, (x - y) * 0.7)[orientation]
    signal = np.sin(position / rng.uniform(2, 4) + rng.uniform(0, 6))
    return np.clip(128 + 90 * signal + rng.normal(0, 10, x.shape), 0, 255).astype(np.uint8)


def write_file(path, content):
    """Write `content` (a pixel array, a string or bytes) to `path`, creating its parents, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_csv(path, rows):
    """Write `rows` to the CSV file `path`, creating its parents, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def create_labeled_images(images_per_class=IMAGES_PER_CLASS):
    """Return (stem, class name, pixels) for the images p00, p01, ..., whose classes alternate."""
    return [
        (f"p{2 * seed + class_index:02}", class_name, create_stripe_image(class_index, seed))
        for seed in range(images_per_class)
        for class_index, class_name in enumerate(CLASSES)
    ]


def create_three_splits():
    """Return 12 train, 6 valid and 6 test items of `create_labeled_images`, by split."""
    items = create_labeled_images(12)
    return {"train": items[:12], "valid": items[12:18], "test": items[18:]}


def _write_images(directory, items):
    """Write `items` as JPEG files into `directory`, and return the path and class name of each."""
    return [(write_file(directory / f"{stem}.jpg", pixels), class_name) for stem, class_name, pixels in items]


def _format_voc_annotation(class_name):
    return f"<annotation><object><name>{class_name}</name></object></annotation>"


def _format_id_list(items):
    return "".join(f"{stem}\n" for stem, _, _ in items)


def build_class_directories(root):
    for stem, class_name, pixels in create_labeled_images():
        write_file(root / class_name / f"{stem}.jpg", pixels)
    return root


def build_multi_label_table(root, format_cell):
    """8 reed images, 8 wave images and 8 with both labels. `format_cell` converts a list of labels to a cell."""
    rows = [("image", "labels")]
    for orientation, labels in enumerate((["reed"], ["wave"], ["reed", "wave"])):
        for seed in range(IMAGES_PER_CLASS):
            path = write_file(root / f"{orientation}_{seed}.jpg", create_stripe_image(orientation, seed))
            rows.append((path.name, format_cell(labels)))
    return write_csv(root / "labels.csv", rows)


def _build_voc_annotations(root):
    for path, class_name in _write_images(root / "JPEGImages", create_labeled_images()):
        write_file(root / f"Annotations/{path.stem}.xml", _format_voc_annotation(class_name))
    return root


def build_one_hot_table_per_split(root):
    """The splits of `create_three_splits`, each with a Roboflow _classes.csv."""
    for split, items in create_three_splits().items():
        lines = ["filename, reed, wave"]
        for path, class_name in _write_images(root / split, items):
            lines.append(f"{path.name}, {int(class_name == 'reed')}, {int(class_name == 'wave')}")
        write_file(root / split / "_classes.csv", "\n".join(lines) + "\n")
    return root


def build_metadata_table_per_split(root):
    """The splits of `create_three_splits`, each with a Hugging Face metadata.csv."""
    for split, items in create_three_splits().items():
        rows = [(path.name, class_name) for path, class_name in _write_images(root / split, items)]
        write_csv(root / split / "metadata.csv", [("file_name", "label"), *rows])
    return root


def build_coco_file_per_split(root):
    """The splits of `create_three_splits`, each with a COCO file."""
    categories = [{"id": index, "name": class_name} for index, class_name in enumerate(CLASSES)]
    for split, items in create_three_splits().items():
        images = []
        annotations = []
        for index, (path, class_name) in enumerate(_write_images(root / split, items)):
            category_id = CLASSES.index(class_name)
            images.append({"id": index, "file_name": path.name})
            annotations.append({"id": index, "image_id": index, "category_id": category_id, "bbox": [4] * 4})
        document = {"categories": categories, "images": images, "annotations": annotations}
        write_file(root / split / "_annotations.coco.json", json.dumps(document))
    return root


def build_yolo_dataset(root):
    """The splits of `create_three_splits`, in images/ and labels/, with a data.yaml."""
    for split, items in create_three_splits().items():
        for path, class_name in _write_images(root / "images" / split, items):
            write_file(root / "labels" / split / f"{path.stem}.txt", f"{CLASSES.index(class_name)} 0.5 0.5 0.8 0.8\n")
    write_file(root / "data.yaml", "train: images/train\nval: images/valid\ntest: images/test\nnames: [reed, wave]\n")
    return root


def build_table_with_custom_headings(root):
    """A table with the headings id and plant for 16 images in train/, and 8 unlabeled images in test/."""
    items = create_labeled_images(12)
    rows = [(path.stem, class_name) for path, class_name in _write_images(root / "train", items[:16])]
    _write_images(root / "test", items[16:])
    write_csv(root / "labels.csv", [("id", "plant"), *rows])
    return root


def build_table_with_image_directory(root):
    """A train.csv whose file names are relative to train/."""
    rows = [(path.name, class_name) for path, class_name in _write_images(root / "train", create_labeled_images())]
    write_csv(root / "train.csv", [("image", "label"), *rows])
    return root


def build_table_without_extensions(root):
    rows = [(path.stem, class_name) for path, class_name in _write_images(root, create_labeled_images())]
    return write_csv(root / "labels.csv", [("image_name", "tags"), *rows])


def build_one_hot_table(root):
    rows = [
        (path.name, int(class_name == "reed"), int(class_name == "wave"))
        for path, class_name in _write_images(root, create_labeled_images())
    ]
    return write_csv(root / "labels.csv", [("filename", *CLASSES), *rows])


def build_space_separated_labels(root):
    """A multi-label table with the ambiguous cell "reed wave", which must not silently become a third class."""
    return build_multi_label_table(root, " ".join)


def build_json_cell_labels(root):
    """A multi-label table as Label Studio writes it: a single choice as plain text, and several as JSON."""
    return build_multi_label_table(
        root, lambda labels: labels[0] if len(labels) == 1 else json.dumps({"choices": labels})
    )


def build_nested_class_directories(root):
    """Class directories in set/, and 4 images in samples/. Neither set nor samples is a class."""
    build_class_directories(root / "set")
    for index in range(4):
        write_file(root / f"samples/{index}.jpg", create_stripe_image(index % 2, 50 + index))
    return root


def build_split_lists_with_class_directories(root):
    """Class directories in images/, and lists of 8 train and 8 test images in meta/."""
    build_class_directories(root / "images")
    for split, items in (("train", create_labeled_images()[:8]), ("test", create_labeled_images()[8:])):
        write_file(root / f"meta/{split}.txt", "".join(f"{class_name}/{stem}\n" for stem, class_name, _ in items))
    return root


def build_splits_inside_class_directories(root):
    """8 images in <class>/train and 8 in <class>/test."""
    for index, (stem, class_name, pixels) in enumerate(create_labeled_images()):
        write_file(root / class_name / ("train" if index < 8 else "test") / f"{stem}.jpg", pixels)
    return root


def build_class_with_unsupported_files(root):
    """Class directories, and a directory scan/ of 8 DICOM files."""
    for index in range(IMAGES_PER_CLASS):
        write_file(root / f"scan/{index}.dcm", bytes(128) + b"DICM")
    return build_class_directories(root)


def build_cvat_devkit_export(root):
    """CVAT's VOC export: a `background` list with no positive, and the untagged image p00 in no class list."""
    items = create_labeled_images()
    _write_images(root / "JPEGImages", items)
    write_file(root / "ImageSets/Main/default.txt", _format_id_list(items))
    for label in ("background", *CLASSES):
        lines = [f"{stem} {1 if class_name == label else -1: d}\n" for stem, class_name, _ in items[1:]]
        write_file(root / f"ImageSets/Main/{label}_default.txt", "".join(lines))
    return root


def build_tiny_imagenet(root):
    """12 images in train/<class>/images, and 4 in val/images that val_annotations.txt labels."""
    items = create_labeled_images()
    for stem, class_name, pixels in items[:12]:
        write_file(root / f"train/{class_name}/images/{stem}.jpg", pixels)
    val_images = _write_images(root / "val/images", items[12:])
    lines = [f"{path.name}\t{class_name}\t4\t4\t90\t90\n" for path, class_name in val_images]
    write_file(root / "val/val_annotations.txt", "".join(lines))
    return root


def build_voc2007_without_test_split(root):
    """A devkit named VOC2007 with only the train, val and trainval lists."""
    devkit = _build_voc_annotations(root / "VOCdevkit/VOC2007")
    for split, items in (
        ("train", create_labeled_images()[:8]),
        ("val", create_labeled_images()[8:]),
        ("trainval", create_labeled_images()),
    ):
        write_file(devkit / f"ImageSets/Main/{split}.txt", _format_id_list(items))
    return root


def build_gbk_encoded_annotation(root):
    """VOC annotations, of which p00.xml is well-formed but encoded in GBK."""
    text = '<?xml version="1.0" encoding="GBK"?>'
    text += "<annotation><folder>芦苇</folder><object><name>reed</name></object></annotation>"
    write_file(_build_voc_annotations(root) / "Annotations/p00.xml", text.encode("gbk"))
    return root


def build_directories_with_split_words(root):
    """16 train and 8 test images, and 8 in each of two directories whose names merely contain a split word."""
    items = create_labeled_images(20)
    for directory, directory_items in (
        ("train", items[:16]),
        ("test", items[16:24]),
        ("train_masks", items[24:32]),
        ("excluded_from_training", items[32:]),
    ):
        for stem, class_name, pixels in directory_items:
            write_file(root / directory / class_name / f"{stem}.jpg", pixels)
    return root


def build_partial_voc_annotations(root):
    """40 images in day1/ and day2/, which are not classes. Only the first 6 have an XML sidecar."""
    for index, (stem, class_name, pixels) in enumerate(create_labeled_images(20)):
        path = write_file(root / f"day{1 + index // 20}" / f"{stem}.jpg", pixels)
        if index < 6:
            write_file(path.with_suffix(".xml"), _format_voc_annotation(class_name))
    return root
