"""Each export is read according to the conventions of the tool that wrote it."""

import json
from pathlib import Path

import pytest
from helpers import format_annotation_xml, tool_exports
from helpers.exports import CLASSES, create_labeled_images, write_csv, write_file
from helpers.tool_exports import (
    collect_messages,
    count_positives,
    create_result,
    load_from_path,
    write_images,
    write_yolo_split,
)

from voc_fv.datasets import DataSettings, load_for_scoring
from voc_fv.datasets.types import DIFFICULT
from voc_fv.sources import DEFAULT_IMAGE_SOURCE

ROOT = Path("set")
EXPECTED_COUNTS = {"reed": 8, "wave": 8}


def get_split_sizes(dataset):
    """Return the train and test image counts of `dataset`, which must have no problem."""
    assert not dataset.problems
    assert not dataset.bad_images
    return len(dataset.train), len(dataset.test)


@pytest.mark.parametrize("name", ["no_label", "_unlabeled", "Unlabeled", "__ignore__"])
def test_reserved_directory_is_not_a_class(name):
    dataset = load_from_path(tool_exports.build_extra_directory(ROOT, name))
    assert count_positives(dataset) == EXPECTED_COUNTS
    assert sum(get_split_sizes(dataset)) == 16
    assert "8 images with no other label are not used" in dataset.warnings[0]


@pytest.mark.parametrize("names", [("label", "no_label"), ("Labeled", "Unlabeled")])
def test_reserved_name_is_a_class_if_its_opposite_is_one(names):
    for stem, name, pixels in create_labeled_images():
        write_file(ROOT / names[CLASSES.index(name)] / f"{stem}.jpg", pixels)
    assert count_positives(load_from_path(ROOT)) == dict.fromkeys(names, 8)


@pytest.mark.parametrize("has_constant_val_labels", [False, True])
def test_val_is_suggested_for_testing_only_if_its_labels_vary(has_constant_val_labels):
    rows = [
        (file, name, ("train", "val", "test")[index // 8]) for index, (file, name) in enumerate(write_images(ROOT, 12))
    ]
    constant_splits = ("val", "test") if has_constant_val_labels else ("test",)
    rows = [(file, "reed" if split in constant_splits else name, split) for file, name, split in rows]
    table = write_csv(ROOT / "labels.csv", [("path", "label", "split"), *rows])
    assert ("data.test=val" in collect_messages(table)) != has_constant_val_labels


def test_reserved_name_in_ignore_keeps_its_images_as_negatives():
    assert (
        sum(get_split_sizes(load_from_path(tool_exports.build_extra_directory(ROOT, "no_label"), ignore=("no_label",))))
        == 24
    )


@pytest.mark.parametrize("layout", ["labelme", "devkit"])
def test_labelme_reserved_labels_are_not_classes(layout):
    for index, (stem, name, pixels) in enumerate(create_labeled_images(9)):
        labels = {16: ["_background_"], 17: ["__ignore__"]}.get(index, [name, "__ignore__"] if index < 8 else [name])
        if layout == "labelme":
            write_file(ROOT / f"{stem}.jpg", pixels)
            write_file(
                ROOT / f"{stem}.json", json.dumps({"flags": {}, "shapes": [{"label": label} for label in labels]})
            )
        else:
            write_file(ROOT / f"JPEGImages/{stem}.jpg", pixels)
            write_file(ROOT / f"Annotations/{stem}.xml", format_annotation_xml(dict.fromkeys(labels, 1)))
    dataset = load_from_path(ROOT)
    assert count_positives(dataset) == EXPECTED_COUNTS
    assert {path.stem for path in dataset.train.paths + dataset.test.paths} == {f"p{index:02}" for index in range(17)}


@pytest.mark.parametrize(
    ("label", "message"),
    [("0", "all 8 images of the test split have the label '0'"), ("-1", "'-1': reserved"), ("-1.0", "reserved")],
)
def test_constant_test_labels_leave_the_split_unlabeled(label, message):
    dataset = load_from_path(tool_exports.build_constant_test_labels(ROOT, label))
    assert (dataset.classes, get_split_sizes(dataset), dataset.test.labels) == (["0", "1"], (16, 8), None)
    assert message in dataset.warnings[0]


def test_constant_test_list_given_alone_is_unlabeled():
    test_list = tool_exports.build_constant_test_labels(ROOT, 0) / "test_list.txt"
    dataset = load_for_scoring(DataSettings(root=str(test_list)), DEFAULT_IMAGE_SOURCE)
    assert (len(dataset.test), dataset.test.labels) == (8, None)


def test_sentinel_does_not_prevent_class_names():
    write_file(tool_exports.build_constant_test_labels(ROOT, -1) / "classes.txt", "reed\nwave\n")
    assert count_positives(load_from_path(ROOT)) == EXPECTED_COUNTS


@pytest.mark.parametrize(
    ("labels", "expected"),
    [((-1, 1), {"-1": 12, "1": 12}), ((-1, 0, 1), {"0": 8, "1": 8}), ((-2, -1, 0), {"-1": 8, "-2": 8, "0": 8})],
)
def test_minus_one_is_a_class_only_on_a_signed_scale(labels, expected):
    rows = [(file, labels[index % len(labels)]) for index, (file, _) in enumerate(write_images(ROOT, 12))]
    assert count_positives(load_from_path(write_csv(ROOT / "a.csv", [("path", "label"), *rows]))) == expected


def test_uncertain_cells_are_excluded_like_difficult_objects():
    dataset = load_from_path(tool_exports.build_uncertain_labels(ROOT), class_columns=CLASSES)
    assert count_positives(dataset) == EXPECTED_COUNTS
    assert sum((split.labels == DIFFICULT).sum() for split in (dataset.train, dataset.test)) == 4


def test_minus_one_means_absent_without_zeros_and_is_ambiguous_with_few():
    dataset = load_from_path(tool_exports.build_uncertain_labels(ROOT, ["-1"] * 4), class_columns=CLASSES)
    assert count_positives(dataset) == EXPECTED_COUNTS
    assert DIFFICULT not in dataset.train.labels
    table = tool_exports.build_uncertain_labels(ROOT, ["-1", "-1", "-1", "0"])
    assert "either may mean absent" in collect_messages(table, class_columns=CLASSES)


def test_label_studio_questions_are_not_merged():
    expected = {f"{question}={choice}": 8 for question in ("is_reed", "is_reviewed") for choice in ("no", "yes")}
    assert count_positives(load_from_path(tool_exports.build_label_studio_questions(ROOT))) == expected


@pytest.mark.parametrize(
    ("create_results", "unused_type"),
    [
        (lambda name: [create_result("kind", "taxonomy", [["plant", name]])], None),
        (lambda name: [create_result("kind", "choices", [name]), create_result("stars", "rating", 3)], "rating"),
        (
            lambda name: [create_result("a", "rectanglelabels", [name]), {"type": "relation", "labels": ["on"]}],
            "relation",
        ),
        (lambda name: [create_result("a", "rectangle", 0), create_result("b", "labels", [name])], "rectangle"),
        (lambda name: [create_result("a", "polygonlabels", [name]), create_result("b", "brushlabels", [name])], None),
    ],
)
def test_label_studio_result_types_are_read_or_reported(create_results, unused_type):
    dataset = load_from_path(tool_exports.build_label_studio_export(ROOT, lambda _, name: create_results(name)))
    assert count_positives(dataset) == EXPECTED_COUNTS
    if unused_type:
        assert f"type '{unused_type}' are not used" in dataset.warnings[0]
    else:
        assert not dataset.warnings


def test_label_studio_taxonomy_nodes_with_one_name_are_not_merged():
    root = tool_exports.build_label_studio_export(
        ROOT,
        lambda index, name: [create_result("kind", "taxonomy", [[name, "other" if index < 8 else f"tall {name}"]])],
    )
    assert count_positives(load_from_path(root)) == dict.fromkeys(
        ("reed/other", "wave/other", "tall reed", "tall wave"), 4
    )


def test_label_studio_null_result_has_no_label():
    root = tool_exports.build_label_studio_export(
        ROOT, lambda index, name: [create_result("kind", "choices", [name])] if index else None
    )
    assert count_positives(load_from_path(root)) == {"reed": 7, "wave": 8}


def test_label_studio_task_files_with_skipped_and_ground_truth_annotations():
    tasks = tool_exports.create_tasks(ROOT, lambda _, name: [create_result("kind", "choices", [name])])
    tasks[0]["annotations"][0]["was_cancelled"] = True
    tasks[1]["annotations"] = [tasks[1]["annotations"][0] | {"ground_truth": True}, *tasks[2]["annotations"]]
    tasks[3]["completions"] = tasks[3].pop("annotations")
    for task in tasks:
        write_file(ROOT / f"tasks/{task['id']}.json", json.dumps(task))
    dataset = load_from_path(ROOT)
    assert count_positives(dataset) == {"reed": 7, "wave": 8}
    assert "task 1: not used, since it has no annotation" in "".join(dataset.warnings)


def test_cvat_attribute_is_named_when_labels_are_constant():
    assert "attribute 'plant kind'" in load_from_path(tool_exports.build_cvat_attributes(ROOT)).problems[0]
    assert "no attribute 'kind'" in collect_messages(ROOT, label_column="kind")


def test_fiftyone_labels_are_named_and_a_csv_file_replaces_them():
    rows = write_images(ROOT / "train/data", 12)
    for file, _ in rows[16:]:
        write_file(ROOT / "test/data" / file, (ROOT / "train/data" / file).read_bytes())
        (ROOT / "train/data" / file).unlink()
    splits = {"train": rows[:16], "test": rows[16:]}
    for split, split_rows in splits.items():
        labels = {Path(file).stem: CLASSES.index(name) for file, name in split_rows}
        write_file(ROOT / split / "labels.json", json.dumps({"classes": CLASSES, "labels": labels}))
    assert "labels.json may contain labels. Save the labels as a CSV file" in collect_messages(ROOT)
    for split, split_rows in splits.items():
        write_csv(ROOT / split / "labels.csv", [("path", "label"), *split_rows])
    assert get_split_sizes(load_from_path(ROOT)) == (16, 8)


def test_attribute_list_is_rejected_and_a_csv_file_replaces_it():
    rows = [
        (file, *("1" if column == name else "-1" for column in CLASSES), "train" if index < 16 else "test")
        for index, (file, name) in enumerate(write_images(ROOT / "images", 12))
    ]
    write_file(
        ROOT / "list_attr.txt",
        "24\nreed wave\n" + "".join(f"{file} {reed:>2} {wave:>2}\n" for file, reed, wave, _ in rows),
    )
    write_file(ROOT / "list_eval_partition.txt", "".join(f"{row[0]} {0 if row[3] == 'train' else 2}\n" for row in rows))
    for message in (collect_messages(ROOT), collect_messages(ROOT, label_separator="space")):
        assert "Save it as a CSV file" in message
        assert "label_separator" not in message
    write_csv(ROOT / "attributes.csv", [("path", *CLASSES, "split"), *rows])
    dataset = load_from_path(ROOT)
    assert (count_positives(dataset), get_split_sizes(dataset)) == ({"reed": 12, "wave": 12}, (16, 8))


def test_aligned_columns_without_header_need_a_label_column():
    message = collect_messages(tool_exports.build_aligned_columns(ROOT))
    assert "3 whitespace-delimited columns" in message
    assert "data.label_column" in message


@pytest.mark.parametrize("prefix", ["", "# "])
@pytest.mark.parametrize("file_name", ["labels.csv", "labels.txt"])
def test_aligned_columns_with_header_are_read(file_name, prefix):
    table = tool_exports.build_aligned_columns(ROOT, file_name, f"{prefix}path   label   day\n") / file_name
    assert count_positives(load_from_path(ROOT)) == count_positives(load_from_path(table)) == EXPECTED_COUNTS
    write_file(table, table.read_text().replace("wave ", "big wave ", 1))
    assert "line 3: expected 3 whitespace-delimited cells, got 4" in collect_messages(ROOT)


@pytest.mark.parametrize(
    ("pattern", "split_name", "column_count"),
    [
        ("labels/{split}_subset{fold}.csv", "{split}_subset{fold}", 2),
        ("fold{fold}/{split}.csv", "fold{fold}_{split}", 2),
        ("folds/{split}{fold}.csv", "{split}{fold}", 1),
    ],
)
def test_fold_tables_are_not_concatenated(pattern, split_name, column_count):
    tool_exports.build_fold_tables(ROOT, pattern, column_count)
    if column_count == 1:
        write_csv(ROOT / "labels.csv", [("filename", "label"), *write_images(ROOT / "images")])
    (problem,) = load_from_path(ROOT).problems
    assert all(split_name.format(split="train", fold=fold) in problem for fold in range(4))
    dataset = load_from_path(ROOT, **{split: split_name.format(split=split, fold=1) for split in ("train", "test")})
    assert get_split_sizes(dataset) == (12, 4)
    assert count_positives(dataset) == EXPECTED_COUNTS
    assert [path.stem for path in dataset.test.paths] == ["p04", "p05", "p06", "p07"]


def test_disjoint_tables_are_parts_of_one_split():
    rows = write_images(ROOT / "images")
    for name, shard in (("train_1", rows[:6]), ("train_2", rows[6:12]), ("test", rows[12:])):
        write_csv(ROOT / f"{name}.csv", [("path", "label"), *shard])
    assert get_split_sizes(load_from_path(ROOT)) == (12, 4)


def write_yolo_versions():
    items = create_labeled_images(16)
    for version, version_items in (("v1", items[:16]), ("v2", items[16:])):
        write_yolo_split(ROOT, f"{version}/images/train", version_items[:10])
        write_yolo_split(ROOT, f"{version}/images/val", version_items[10:])
    write_yolo_split(ROOT, "v1/images/test", items[:4])


@pytest.mark.parametrize("path", ["v2", "./v2/", "../datasets/v2", r"C:\sets\v2"])
def test_yolo_splits_are_relative_to_path(path):
    write_yolo_versions()
    write_file(ROOT / "data.yaml", f"path: {path}\ntrain: images/train\nval: images/val\nnames: [reed, wave]")
    dataset = load_from_path(ROOT)
    assert get_split_sizes(dataset) == (10, 6)
    assert {image.parts[1] for image in dataset.train.paths + dataset.test.paths} == {"v2"}


@pytest.mark.parametrize("is_absolute", [False, True])
def test_yolo_path_may_be_outside_the_config_directory(is_absolute):
    write_yolo_versions()
    path = (ROOT / "v2").absolute() if is_absolute else "../set/v2"
    config = write_file(
        Path("configs/plants.yaml"), f"path: {path}\ntrain: images/train\nval: images/val\nnames: [reed, wave]"
    )
    dataset = load_from_path(config)
    assert (get_split_sizes(dataset), count_positives(dataset)) == ((10, 6), EXPECTED_COUNTS)
    assert all("v2" in image.parts for image in dataset.train.paths + dataset.test.paths)


def test_yolo_versions_are_not_merged():
    write_yolo_versions()
    text = "train: images/train\nval: images/val\nnames: [reed, wave]"
    config = write_file(ROOT / "data.yaml", text)
    assert "may be v1/images/train or v2/images/train" in collect_messages(ROOT)
    config.rename(ROOT / "v1/data.yaml")
    config = write_file(ROOT / "v2/data.yaml", text)
    assert str(config) in collect_messages(ROOT)
    assert get_split_sizes(load_from_path(config)) == (10, 6)


@pytest.mark.parametrize("key", ["val", "validation"])
def test_yolo_config_with_nc_and_no_names_uses_class_indices(key):
    write_yolo_split(ROOT, "images/a", create_labeled_images(12)[:16])
    write_yolo_split(ROOT, "images/b", create_labeled_images(12)[16:])
    write_file(ROOT / "data.yaml", f"nc: 2\ntrain: images/a\n{key}: images/b\n")
    dataset = load_from_path(ROOT)
    assert (dataset.classes, get_split_sizes(dataset)) == (["0", "1"], (16, 8))
