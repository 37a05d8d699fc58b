"""Data sets with reserved labels, folds or several questions. Each builder writes into `root` and returns `--data`."""

import json

from helpers.exports import CLASSES, build_class_directories, create_labeled_images, write_csv, write_file
from voc_fv.datasets import DataSettings, load_dataset
from voc_fv.errors import DataError


def load_from_path(root, **settings):
    """Load the data set at `root` with the `data` settings `settings`."""
    return load_dataset(DataSettings(root=str(root), **settings))


def collect_messages(root, **settings):
    """Return the error, or else the problems and warnings, of loading `root` with `settings`."""
    try:
        dataset = load_from_path(root, **settings)
    except DataError as error:
        return str(error)
    return "\n".join([*dataset.problems, *dataset.bad_images.values(), *dataset.warnings])


def count_positives(dataset):
    """Return the number of positive images of each class of `dataset`, which must have no problem."""
    assert not dataset.problems
    assert not dataset.bad_images
    splits = [split for split in (dataset.train, dataset.test) if split.labels is not None]
    counts = sum((split.labels > 0).sum(axis=0) for split in splits)
    return dict(zip(dataset.classes, counts.tolist(), strict=True))


def write_images(directory, images_per_class=8):
    """Write JPEG files of alternating classes into `directory`, and return the file name and class name of each."""
    return [
        (write_file(directory / f"{stem}.jpg", pixels).name, name)
        for stem, name, pixels in create_labeled_images(images_per_class)
    ]


def build_extra_directory(root, directory_name):
    """Class directories, and 8 more images in `directory_name`."""
    for stem, _, pixels in create_labeled_images(12)[16:]:
        write_file(root / directory_name / f"{stem}.jpg", pixels)
    return build_class_directories(root)


def build_constant_test_labels(root, test_label):
    """Caffe lists of 16 training images, and of 8 test images that all have `test_label`."""
    rows = write_images(root / "images", 12)
    write_file(root / "train_list.txt", "".join(f"images/{file} {CLASSES.index(name)}\n" for file, name in rows[:16]))
    write_file(root / "test_list.txt", "".join(f"images/{file} {test_label}\n" for file, _ in rows[16:]))
    return root


def create_result(from_name, result_type, value):
    """Return a Label Studio result of the control `from_name`."""
    return {"from_name": from_name, "to_name": "image", "type": result_type, "value": {result_type: value}}


def create_tasks(root, create_results):
    """Write images under `root`, and return Label Studio tasks with the results `create_results(index, class_name)`."""
    return [
        {
            "id": index + 1,
            "data": {"image": f"/data/local-files/?d=images/{file}"},
            "annotations": [{"result": create_results(index, name)}],
        }
        for index, (file, name) in enumerate(write_images(root / "images"))
    ]


def build_label_studio_export(root, create_results):
    """A Label Studio export of `create_tasks(root, create_results)`."""
    return write_file(root / "export.json", json.dumps(create_tasks(root, create_results))).parent


def build_label_studio_questions(root):
    """A Label Studio export with two independent yes/no questions."""
    return build_label_studio_export(
        root,
        lambda index, name: [
            create_result("is_reed", "choices", ["yes" if name == "reed" else "no"]),
            create_result("is_reviewed", "choices", ["yes" if index % 4 < 2 else "no"]),
        ],
    )


def build_cvat_attributes(root):
    """A CVAT export with one constant tag, whose attribute "plant kind" is the class."""
    images = (
        f'<image name="{file}"><tag label="plant"><attribute name="plant kind">{name}</attribute></tag></image>'
        for file, name in write_images(root / "images")
    )
    return write_file(root / "annotations.xml", f"<annotations>{''.join(images)}</annotations>").parent


def build_fold_tables(root, pattern="labels/{split}_subset{fold}.csv", column_count=2):
    """Train and test tables for 4 folds, at the paths `pattern`. With `column_count=1`, they have no labels."""
    rows = write_images(root / "images")
    for fold in range(4):
        test_rows = rows[4 * fold : 4 * fold + 4]
        for split, split_rows in (("train", [row for row in rows if row not in test_rows]), ("test", test_rows)):
            table_rows = [row[:column_count] for row in (("filename", "label"), *split_rows)]
            write_csv(root / pattern.format(split=split, fold=fold), table_rows)
    return root


def build_uncertain_labels(root, other_values=("", "0.0", "-1.0", "0.0")):
    """A one-hot table whose non-positive cells cycle through the 4 `other_values`."""
    rows = []
    for index, (file, class_name) in enumerate(write_images(root)):
        flags = ["1.0" if column == class_name else other_values[index // 2 % 4] for column in CLASSES]
        rows.append((file, 30 + index // 3, *flags))
    return write_csv(root / "labels.csv", [("path", "age", *CLASSES), *rows])


def build_aligned_columns(root, file_name="labels.csv", header=""):
    """A table `file_name` with the whitespace-delimited columns path, label and day, below the text `header`."""
    rows = enumerate(write_images(root / "images"))
    write_file(
        root / file_name, header + "".join(f"images/{file}  {name:<12}{index // 4}\n" for index, (file, name) in rows)
    )
    return root


def write_yolo_split(root, image_directory, items):
    """Write `items` into `root / image_directory`, and their YOLO labels into the parallel labels directory."""
    for stem, name, pixels in items:
        write_file(root / image_directory / f"{stem}.jpg", pixels)
        write_file(
            root / image_directory.replace("images", "labels") / f"{stem}.txt", f"{CLASSES.index(name)} .5 .5 .4 .4\n"
        )
