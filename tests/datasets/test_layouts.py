"""Each supported format yields the correct classes and splits, or an error that names the cause."""

import json
import shutil
import unicodedata
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest
from helpers import build_tiny_arguments, exports, format_annotation_xml, run_vocfv
from helpers.exports import (
    CLASSES,
    build_class_directories,
    create_labeled_images,
    create_three_splits,
    write_csv,
    write_file,
)

from voc_fv.datasets import DataSettings, load_dataset, spelling
from voc_fv.errors import DataError

ROOT = Path("set")
EXPECTED_LABELS = {stem: [name] for stem, name, _ in create_labeled_images(20)}
TRAIN_STEMS = [f"p{index:02}" for index in range(18)]
TEST_STEMS = [f"p{index:02}" for index in range(18, 24)]


def load_from_path(root=ROOT, **settings):
    return load_dataset(DataSettings(root=str(root), **settings))


def get_labels_by_stem(dataset):
    """Map the stem of each labeled image of `dataset` to its positive classes."""
    positives = {}
    for split in (dataset.train, dataset.test):
        if split.labels is not None:
            for path, row in zip(split.paths, split.labels, strict=True):
                positives[path.stem] = [name for name, label in zip(dataset.classes, row, strict=True) if label > 0]
    return positives


def get_stems(split):
    return sorted(path.stem for path in split.paths)


def assert_correct_labels(root=ROOT, image_count=16, expected_warning="", **settings):
    """Load and return `root`, asserting that it has `image_count` correctly labeled images and no errors.

    Its warnings must contain `expected_warning`; if that is empty, there must be none.
    """
    dataset = load_from_path(root, **settings)
    assert not dataset.problems
    assert not dataset.bad_images
    if expected_warning:
        assert expected_warning in "\n".join(dataset.warnings)
    else:
        assert not dataset.warnings
    assert dataset.classes == list(CLASSES)
    assert get_labels_by_stem(dataset) == dict(list(EXPECTED_LABELS.items())[:image_count])
    assert all(path.is_file() for path in dataset.train.paths + dataset.test.paths)
    return dataset


def assert_correct_splits(root=ROOT, **options):
    """Assert that `root` has the labels and splits of `create_three_splits`, with valid merged into train."""
    dataset = assert_correct_labels(root, 24, **options)
    assert (get_stems(dataset.train), get_stems(dataset.test)) == (TRAIN_STEMS, TEST_STEMS)


def collect_errors(root=ROOT, **settings):
    """Return the error, or else the problems, of loading `root` with `settings`."""
    try:
        dataset = load_from_path(root, **settings)
    except DataError as error:
        return str(error)
    return "\n".join([*dataset.problems, *dataset.bad_images.values()])


def write_split_images(pattern):
    """Write three splits to `pattern`, such as "{split}/{stem}.jpg", and return (stem, class name) pairs by split."""
    splits = create_three_splits()
    for split, items in splits.items():
        for stem, name, pixels in items:
            write_file(ROOT / pattern.format(split=split, stem=stem, name=name), pixels)
    return {split: [item[:2] for item in items] for split, items in splits.items()}


def write_images(pattern="{stem}.jpg"):
    """Write 16 images to the paths `pattern`, and return their (stem, class name) pairs."""
    for number, (stem, name, pixels) in enumerate(create_labeled_images()):
        write_file(ROOT / pattern.format(stem=stem, name=name, day=number // 8), pixels)
    return [item[:2] for item in create_labeled_images()]


def create_coco_document(items):
    """Return a COCO document for the (stem, class name) pairs `items`."""
    return {
        "categories": [
            {"id": 0, "name": "plants", "supercategory": "none"},
            *({"id": 7 + index, "name": name, "supercategory": "plants"} for index, name in enumerate(CLASSES)),
        ],
        "images": [{"id": index, "file_name": f"{stem}.jpg"} for index, (stem, _) in enumerate(items)],
        "annotations": [
            {"image_id": index, "category_id": 7 + CLASSES.index(name)} for index, (_, name) in enumerate(items)
        ],
    }


def format_yolo_line(name):
    return f"{CLASSES.index(name)} 0.5 0.5 0.8 0.8\n"


@pytest.mark.parametrize(
    "build",
    [
        exports.build_one_hot_table_per_split,
        exports.build_metadata_table_per_split,
        exports.build_coco_file_per_split,
        exports.build_yolo_dataset,
    ],
)
def test_exports_with_three_splits_are_read(build):
    assert_correct_splits(build(ROOT))
    assert_correct_splits(ROOT.parent)


@pytest.mark.parametrize(
    "build",
    [exports.build_table_with_image_directory, exports.build_table_without_extensions, exports.build_one_hot_table],
)
def test_table_variants_are_read(build):
    assert_correct_labels(build(ROOT))
    assert_correct_labels(ROOT)


@pytest.mark.parametrize(
    "build", [exports.build_split_lists_with_class_directories, exports.build_splits_inside_class_directories]
)
def test_predefined_splits_are_preserved(build):
    assert get_stems(assert_correct_labels(build(ROOT)).train) == TRAIN_STEMS[:8]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (exports.build_space_separated_labels, "data.label_separator=space"),
        (exports.build_nested_class_directories, f"--data {ROOT / 'set'}/"),
        (exports.build_class_with_unsupported_files, "scan/: this class would have no image. Its 8 files"),
        (exports.build_gbk_encoded_annotation, "p00.xml: the text is not UTF-8. Save it as UTF-8"),
        (exports.build_partial_voc_annotations, "p06.jpg: the image has no XML file"),
        (lambda root: exports.build_yolo_dataset(root) / "images", "found no labelled images"),
    ],
)
def test_ambiguous_data_set_is_rejected(build, message):
    assert message in collect_errors(build(ROOT))


def test_label_column_with_custom_heading_is_detected():
    dataset = assert_correct_labels(
        exports.build_table_with_custom_headings(ROOT), expected_warning="from the column 'plant'"
    )
    assert len(dataset.test) == 8
    assert dataset.test.labels is None


def test_column_settings_override_detection():
    rows = [
        (index % 3, stem, name, "AB"[index > 7])
        for index, (stem, name) in enumerate(write_images("day{day}/{stem}.jpg"))
    ]
    write_csv(ROOT / "notes.csv", [("site", "photo", "plant", "part"), *rows])
    assert "'site', 'photo', 'plant', 'part'. Specify it with --set data.label_column" in collect_errors()
    assert "Did you mean 'plant'" in collect_errors(label_column="plnt")
    dataset = assert_correct_labels(path_column="photo", label_column="plant", split_column="part", train="A", test="B")
    assert get_stems(dataset.train) == TRAIN_STEMS[:8]
    assert load_from_path(layout="folders").classes == ["day0", "day1"]


def test_class_columns_must_be_set_if_table_has_other_columns():
    rows = [
        (index % 3, stem, int(name == "reed"), int(name == "wave")) for index, (stem, name) in enumerate(write_images())
    ]
    write_csv(ROOT / "labels.csv", [("age", "image", *CLASSES), *rows])
    assert "data.class_columns" in collect_errors()
    assert_correct_labels(class_columns=CLASSES)


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        (exports.build_json_cell_labels, {}),
        (exports.build_space_separated_labels, {"label_separator": "space"}),
        (lambda root: exports.build_multi_label_table(root, repr), {}),
        (
            lambda root: exports.build_multi_label_table(
                root, lambda names: json.dumps([{"x": 1, "rectanglelabels": names}])
            ),
            {},
        ),
    ],
)
def test_multi_label_cells_are_parsed(build, settings):
    assert Counter(map(tuple, get_labels_by_stem(load_from_path(build(ROOT), **settings)).values())) == {
        ("reed",): 8,
        ("wave",): 8,
        CLASSES: 8,
    }


def test_multi_word_class_names_are_not_split():
    names = ["black bear", "brown bear", "panda", "red panda"]
    write_csv(ROOT / "a.csv", [("path", "label"), *((f"{index}.jpg", names[index % 4]) for index in range(16))])
    assert load_from_path(ROOT / "a.csv").classes == names


def test_untagged_image_of_cvat_devkit_export_is_negative():
    dataset = load_from_path(exports.build_cvat_devkit_export(ROOT))
    assert not dataset.problems
    assert get_labels_by_stem(dataset) == dict(list(EXPECTED_LABELS.items())[:16]) | {"p00": []}
    assert dataset.classes == list(CLASSES)


def test_tiny_imagenet_val_labels_are_read_from_list():
    exports.build_tiny_imagenet(ROOT)
    write_file(ROOT / "train/reed/reed_boxes.txt", "p00.jpg\t1\t2\t30\t40\np02.jpg\t1\t2\t30\t40\n")
    assert get_stems(assert_correct_labels(expected_warning="reed_boxes.txt: not read").test) == TRAIN_STEMS[12:16]


def test_missing_voc_2007_test_archive_is_reported():
    dataset = assert_correct_labels(exports.build_voc2007_without_test_split(ROOT), expected_warning="test archive")
    assert dataset.test.name == "val"
    assert "metrics are for val" in dataset.warnings[0]


def test_directories_with_split_words_are_not_merged_into_splits():
    dataset = assert_correct_labels(
        exports.build_directories_with_split_words(ROOT), 24, expected_warning="'train_masks' are not used"
    )
    assert len(dataset.train) == 16
    assert "excluded_from_training" in "".join(dataset.warnings)
    assert get_stems(load_from_path(test="train_masks").test) == list(EXPECTED_LABELS)[24:32]


def test_partial_annotations_take_precedence_over_directories():
    assert load_from_path(exports.build_partial_voc_annotations(ROOT)).classes == list(CLASSES)


def test_hugging_face_json_lines_are_read():
    for split, items in write_split_images("data/{split}/{stem}.jpg").items():
        lines = (json.dumps({"file_name": f"{stem}.jpg", "text": stem, "labels": [name]}) for stem, name in items)
        write_file(ROOT / f"data/{split}/metadata.jsonl", "\n".join(lines))
    write_file(ROOT / "README.md", "")
    assert_correct_splits()


def test_official_coco_layout_is_read():
    for split, items in write_split_images("{split}2017/{stem}.jpg").items():
        write_file(ROOT / f"annotations/instances_{split}2017.json", json.dumps(create_coco_document(items)))
        write_file(
            ROOT / f"annotations/person_keypoints_{split}2017.json",
            json.dumps(create_coco_document(items) | {"annotations": []}),
        )
    assert_correct_splits(expected_warning="not read")
    content = create_coco_document([(stem, EXPECTED_LABELS[stem][0]) for stem in TRAIN_STEMS[:12]])
    del content["annotations"][0]
    input_path = write_file(ROOT / "annotations/instances_train2017.json", json.dumps(content))
    assert get_labels_by_stem(load_from_path())["p00"] == get_labels_by_stem(load_from_path(input_path))["p00"] == []
    assert load_from_path(input_path).train.paths[0].is_file()
    write_file(input_path, json.dumps(content)[:-9])
    assert "instances_train2017.json" in collect_errors()


def test_roboflow_yolo_export_is_read():
    for split, items in write_split_images("{split}/images/{stem}.jpg").items():
        for stem, name in items:
            write_file(ROOT / f"{split}/labels/{stem}.txt", format_yolo_line(name))
    paths = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write_file(ROOT / "data.yaml", paths + "names: {0: reed, 1: wave}")
    assert_correct_splits()
    write_file(ROOT / "train/labels/p00.txt", "")
    (ROOT / "train/labels/p01.txt").unlink()
    dataset = load_from_path()
    assert get_labels_by_stem(dataset)["p00"] == get_labels_by_stem(dataset)["p01"] == []
    assert "p01.jpg" in dataset.warnings[0]
    write_file(ROOT / "train/labels/p02.txt", "2 0.5 0.5 0.8 0.8")
    assert "p02.txt, line 1: class 2 has no name" in collect_errors()


def test_yolo_splits_with_same_directory_do_not_overlap():
    for stem, name in write_images("images/train/{stem}.jpg"):
        write_file(ROOT / f"labels/train/{stem}.txt", format_yolo_line(name))
    write_file(ROOT / "mine.yaml", "train: images/train\nval: images/train\nnames: [reed, wave]")
    dataset = assert_correct_labels()
    assert len(dataset.train) + len(dataset.test) == 16


def test_darknet_layout_is_read():
    for split, items in write_split_images("obj/{stem}.jpg").items():
        write_file(ROOT / f"{split}.txt", "".join(f"data/obj/{stem}.jpg\n" for stem, _ in items))
        for stem, name in items:
            write_file(ROOT / f"obj/{stem}.txt", format_yolo_line(name))
    write_file(ROOT / "obj.names", "reed\nwave\n")
    assert_correct_splits()


def test_kaggle_ids_are_resolved_within_their_split():
    for number, (_, _, pixels) in enumerate(create_labeled_images()):
        write_file(ROOT / f"train_images/{number}.jpg", pixels)
        write_file(ROOT / f"test_images/{number}.jpg", pixels)
    write_csv(ROOT / "train.csv", [("id", "label"), *((index, CLASSES[index % 2]) for index in range(16))])
    write_csv(ROOT / "test.csv", [("id",), *((index,) for index in range(4))])
    write_csv(ROOT / "sample_submission.csv", [("id", "label"), *((index, "reed") for index in range(4))])
    (ROOT / "train_images/3.jpg").unlink()
    dataset = load_from_path()
    assert [path.parent.name for path in dataset.train.paths if path.exists()] == ["train_images"] * 15
    assert dataset.test.ids == [f"test_images/{index}.jpg" for index in range(4)]
    assert dataset.test.labels is None


def test_mit_indoor_uses_only_the_listed_images():
    items = write_images("Images/{name}/{stem}.jpg")
    for split, split_items in (("Train", items[:8]), ("Test", items[8:14])):
        write_file(ROOT / f"{split}Images.txt", "".join(f"{name}/{stem}.jpg\n" for stem, name in split_items))
    assert get_stems(assert_correct_labels(image_count=14, expected_warning="p15.jpg").train) == TRAIN_STEMS[:8]
    write_file(ROOT / "test2.txt", "reed/p00.jpg\n")
    assert "p00.jpg is also in" in collect_errors()


def test_cub_lists_are_read():
    items = list(enumerate(write_images("images/{name}/{stem}.jpg"), 1))
    write_file(ROOT / "images.txt", "".join(f"{image_id} {name}/{stem}.jpg\n" for image_id, (stem, name) in items))
    write_file(
        ROOT / "image_class_labels.txt",
        "".join(f"{image_id} {CLASSES.index(name) + 1}\n" for image_id, (_, name) in items),
    )
    write_file(ROOT / "train_test_split.txt", "".join(f"{image_id} {int(image_id <= 10)}\n" for image_id, _ in items))
    write_file(ROOT / "classes.txt", "1 reed\n2 wave\n")
    assert get_stems(assert_correct_labels().train) == TRAIN_STEMS[:10]


@pytest.mark.parametrize("pattern", ["my photos/{stem}.jpg", "{name}/{stem}.jpg"])
def test_caffe_lists_are_read(pattern):
    for split, items in write_split_images(pattern).items():
        lines = (f"/home/me/{pattern.format(stem=stem, name=name)} {CLASSES.index(name)}\n" for stem, name in items)
        write_file(ROOT / f"{split}.txt", "".join(lines))
    if "name" not in pattern:
        write_file(ROOT / "classes.txt", "reed\nwave\n")
    assert_correct_splits()


def test_label_studio_export_is_read_and_conflicts_are_rejected():
    def create_task(stem, name):
        result = [{"type": "choices", "value": {"choices": [name]}}]
        return {"data": {"image": f"/data/upload/3/0a1b2c3d-{stem}.jpg"}, "annotations": [{"result": result}]}

    tasks = [create_task(*item) for item in write_images("images/{stem}.jpg")]
    assert_correct_labels(write_file(ROOT / "project-3.json", json.dumps(tasks)).parent)
    tasks[0]["annotations"] += tasks[1]["annotations"]
    write_file(ROOT / "project-3.json", json.dumps(tasks))
    assert "task 1: its annotations disagree" in collect_errors()


def test_cvat_for_images_export_is_read():
    splits = write_split_images("images/{split}/{stem}.jpg")
    images = (
        f'<image name="{stem}.jpg" subset="{split}"><tag label="{name}"/></image>'
        for split in splits
        for stem, name in splits[split]
    )
    write_file(ROOT / "annotations.xml", f"<annotations><meta/>{''.join(images)}</annotations>")
    assert_correct_splits()


def test_labelme_sidecars_are_read():
    for stem, name in write_images("day{day}/{stem}.jpg"):
        write_file(next(ROOT.glob(f"*/{stem}.jpg")).with_suffix(".json"), json.dumps({"shapes": [{"label": name}]}))
    assert_correct_labels()


@pytest.mark.parametrize(("path_form", "table_form"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_paths_match_across_unicode_normalization_forms(path_form, table_form):
    items = write_images(unicodedata.normalize(path_form, "été/{stem}.jpg"))
    rows = [(unicodedata.normalize(table_form, f"été/{stem}.jpg"), name) for stem, name in items]
    assert_correct_labels(write_csv(ROOT / "labels.csv", [("path", "label"), *rows]))
    assert_correct_labels()


def test_missing_image_does_not_resolve_to_same_name_in_other_directory():
    write_images("{name}/{stem}.jpg")
    write_csv(ROOT / "labels.csv", [("path", "label"), ("reed/p00.jpg", "a"), ("reed/p01.jpg", "b"), ("p02", "b")])
    shutil.copy(ROOT / "reed/p02.jpg", ROOT / "wave")
    dataset = load_from_path()
    assert ROOT / "wave/p01.jpg" not in dataset.train.paths + dataset.test.paths
    assert "may be reed/p02.jpg or wave/p02.jpg" in collect_errors()
    assert "not used" in "".join(dataset.warnings)


def test_sidecar_in_other_image_directory_is_not_paired():
    for stem, name in write_images("a/{stem}.jpg"):
        write_file(ROOT / f"a/{stem}.xml", format_annotation_xml({name: 1}))
    (ROOT / "b").mkdir()
    (ROOT / "a/p00.jpg").rename(ROOT / "b/p00.jpg")
    assert "p00.jpg: the image has no XML" in collect_errors()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mine.json", json.dumps({"p00.jpg": "x", "p01.jpg": "y"})),
        ("mine.xml", '<all><i f="p00.jpg"/><i f="p01.jpg"/></all>'),
        ("mine.txt", "p00.jpg x\np01.jpg y"),
        ("labels.xlsx", "PK"),
    ],
)
def test_label_file_in_unknown_format_is_reported(name, content):
    write_images("day{day}/{stem}.jpg")
    write_file(ROOT / name, content)
    assert name in collect_errors()
    assert "data.layout=folders" in collect_errors()
    dataset = load_from_path(layout="folders")
    assert not dataset.problems
    assert name in dataset.warnings[0]


def write_label_files(files, image_pattern="photos/{stem}.jpg"):
    """Write three splits of images to `image_pattern`, and label files with a line for each image. Returns `ROOT`.

    `files` maps path templates to line templates. In a two-line template, the first line is the header.
    """
    lines = {}
    for split, items in write_split_images(image_pattern).items():
        for stem, name in items:
            fields = {
                "split": split,
                "stem": stem,
                "name": name,
                "class_index": CLASSES.index(name),
                "is_reed": int(name == "reed"),
            }
            for path, text in files.items():
                *header, line = text.format(**fields).split("\n")
                lines.setdefault(path.format(**fields), header).append(line)
    for path, text in lines.items():
        write_file(ROOT / path, "\n".join(text))
    return ROOT


XML_TEMPLATE = "<annotation><object><name>{name}</name></object></annotation>"


@pytest.mark.parametrize(
    ("files", "expected_warning"),
    [
        ({"labels.csv": "image,label\n{stem},{name}", "{split}.csv": "image\n{stem}"}, ""),
        ({"labels.csv": "image,label\n{stem},{name}", "splits.csv": "image,split\n{stem},{split}"}, ""),
        ({"labels.csv": "image,label\n{stem},{name}", "{split}.txt": "{stem}"}, ""),
        ({"labels.txt": "{stem}.jpg {name}", "{split}_list.txt": "{stem}.jpg"}, ""),
        ({"all.csv": "image,class\n{stem},{name}", "{split}_labels.csv": "image,class\n{stem},{name}"}, "all.csv"),
        ({"xml/{stem}.xml": XML_TEMPLATE, "{split}.csv": "image,class\n{stem},{name}"}, "only the splits are read"),
        ({"{split}.csv": "image,reed,wave\n{stem},{is_reed}.0,{class_index}.000e+00"}, ""),
        ({"{split}.txt": "{name} photos/{stem}.jpg"}, ""),
    ],
)
def test_labels_and_splits_are_joined_across_files(files, expected_warning):
    assert_correct_splits(write_label_files(files), expected_warning=expected_warning)


@pytest.mark.parametrize(
    "files",
    [
        {"{split}.txt": "{stem}.jpg 1,2,30,40,{class_index} 5,6,70,80,{class_index}"},  # Keras YOLO
        {"{split}.lst": "7\t{class_index}.000000\tphotos/{stem}.jpg"},  # MXNet
        {"photos/{stem}.txt": "{class_index} .5 .5 .2 .2", "{split}.txt": "photos/{stem}.jpg"},
    ],
)
def test_class_indices_are_mapped_to_names(files):
    write_file(ROOT / "classes.txt", "reed\nwave\n")
    assert_correct_splits(write_label_files(files))


def test_yolo_config_is_accepted_as_data_path():
    assert_correct_splits(exports.build_yolo_dataset(ROOT) / "data.yaml")
    assert "nests over" in collect_errors(write_file(ROOT / "data.yaml", "names: " + "[" * 99 + "]" * 99))


def test_unlisted_images_are_training_images_if_only_test_is_listed():
    write_file(build_class_directories(ROOT) / "testing_list.txt", "reed/p00.jpg\nwave/p01.jpg\n")
    assert get_stems(assert_correct_labels(expected_warning="all unlisted images are used for training").test) == [
        "p00",
        "p01",
    ]


def test_split_lists_are_used_with_directory_layout():
    assert_correct_splits(
        write_label_files({"{split}.txt": "{name}/{stem}.jpg 3 1 4"}, "{name}/{stem}.jpg"), layout="folders"
    )


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        ("image,label\n{stem},{name}", "p00,reed", "p00,#REF!", "line 2: '#REF!' looks like a missing label"),
        ("image,label\n{stem},{class_index}", "p00,0", "p00,about 0", "line 2: 'about 0' looks like a missing label"),
        ("image,label\n{stem},{name}", "p00,reed", "p00,\uff52eed", "looks like a misspelling of 'reed'"),
        (
            "image,reed,wave\n{stem},{is_reed},{class_index}",
            "p00,1",
            "p00,n/a",
            "line 2: 'n/a' in the column 'reed' is neither",
        ),
        ("image,label,label2\n{stem},{name},{class_index}", "", "", "two columns have the heading 'label'"),
    ],
)
def test_invalid_label_cell_is_rejected(text, old, new, message):
    table = write_label_files({"{split}.csv": text}) / "train.csv"
    write_file(table, table.read_text().replace(old, new))
    assert message in collect_errors()


def test_empty_cell_in_single_label_table_is_reported():
    write_csv(ROOT / "a.csv", [("image", "label"), ("p00", ""), *write_images()[1:]])
    assert "line 2: the label is empty (1 in all)" in load_from_path().warnings[0]


def test_split_name_variants_are_merged():
    table = write_label_files({"a.csv": "image,label,split\n{stem},{name},{split}"}) / "a.csv"
    assert_correct_splits(write_file(table, table.read_text().replace("train", "Train.", 1)))


@pytest.mark.parametrize(
    ("files", "input_path", "message"),
    [
        ({"images/day{class_index}/{stem}.txt": "{name}"}, "", "it may contain labels"),
        ({"images/day{class_index}/{stem}.json": '{{"kind": "{name}"}}'}, "", "it may contain labels"),
        ({"{name}.txt": "{stem}.jpg"}, "", "reed.txt: it may contain labels"),
        (
            {"labels/day{class_index}/{stem}.txt": "{class_index} .5 .5 .2 .2"},
            "images",
            "the labels appear to be outside",
        ),
    ],
)
def test_directory_classes_are_rejected_if_unread_labels_exist(files, input_path, message):
    write_label_files(files)
    for path in sorted(ROOT.glob("photos/*")):
        write_file(ROOT / f"images/day{int(path.stem[1:]) % 2}" / path.name, path.read_bytes())
        path.unlink()
    assert message in collect_errors(ROOT / input_path)
    assert not collect_errors(ROOT / input_path, layout="folders")


@pytest.mark.parametrize("name", ["test", "training", "Validation", "holdout", "images"])
def test_split_or_image_directory_name_is_rejected_as_class(name):
    shutil.copytree(build_class_directories(ROOT) / "reed", ROOT / name)
    assert str(ROOT / name) in collect_errors()
    assert not collect_errors(layout="folders")


@pytest.mark.parametrize(
    "names", [("bus", "train"), ("invalid", "valid"), ("flask", "test_tube", "train"), ("bullet_train", "bus", "train")]
)
def test_class_names_with_split_words_are_accepted(names):
    for name in names:
        for stem, _, pixels in create_labeled_images(2):
            write_file(ROOT / name / f"{stem}.jpg", pixels)
    dataset = load_from_path()
    assert dataset.classes == list(names)
    assert not dataset.problems


def test_unused_files_are_reported():
    build_class_directories(ROOT)
    (ROOT / "fern").mkdir()
    for name in ("reed/clip.mp4", "docs/notes.txt", "README.txt", "reed/Thumbs.db"):
        write_file(ROOT / name, "")
    (ROOT / "wave/more").mkdir()
    (ROOT / "wave/p01.jpg").rename(ROOT / "wave/more/p01.jpg")
    warnings = assert_correct_labels(expected_warning="fern: the directory is empty").warnings
    assert len(warnings) == 4
    assert all(word in "".join(warnings) for word in ("clip.mp4", "notes.txt", "merged"))


def test_unused_devkit_files_are_reported(voc):
    assert not load_from_path(voc.parent).warnings
    shutil.copy(voc / "JPEGImages/000000.jpg", voc / "JPEGImages/new.jpg")
    write_file(voc / "labels.csv", "path,label")
    assert all(word in "".join(load_from_path(voc).warnings) for word in ("'new'", "labels.csv"))


@pytest.mark.parametrize("work_directory", ["work/demo", "."])
def test_work_directory_inside_data_set_is_skipped(work_directory):
    build_class_directories(Path())
    for _ in range(2):
        assert "not read" not in run_vocfv("run", *build_tiny_arguments(".", work_directory=work_directory)).output
    assert_correct_labels(".")


@pytest.mark.parametrize("name", ["x" * 240, "芦" * 80, "?" * 80])
def test_class_name_too_long_for_result_file_is_rejected(name):
    rows = [(stem, name if label == "reed" else label) for stem, label in write_images()]
    write_csv(ROOT / "a.csv", [("path", "label"), *rows])
    assert "too long for its result file" in collect_errors()


def test_score_reuses_label_settings_of_run():
    write_label_files({"{split}.csv": "image,reed,wave,age\n{stem},{is_reed},{class_index},7{class_index}"})
    run_vocfv("run", *build_tiny_arguments(ROOT, work_directory="out"), "--set", "data.class_columns=[reed, wave]")
    scored = json.loads(run_vocfv("score", "out/results", "--data", ROOT, "--json").stdout)
    assert scored["ap"] == json.loads(Path("out/results.json").read_text())["ap"]


def test_user_files_in_work_directory_are_reported():
    build_class_directories(ROOT)
    for name in ("fern/.vocfv", "fern/model.h5", "fern/report.changed-1", "fern/demo-images/a/1.png"):
        write_file(ROOT / name, "")
    assert_correct_labels()
    write_file(ROOT / "fern/1.jpg", create_labeled_images()[0][2])
    assert_correct_labels(expected_warning="work directory of vocfv: 'fern/1.jpg'.")


def test_symlink_cycles_are_not_followed():
    build_class_directories(ROOT)
    (ROOT / "reed/a").symlink_to("../wave")
    (ROOT / "wave/b").symlink_to("../reed")
    dataset = load_from_path()
    assert len(dataset.train) + len(dataset.test) == 32


def test_label_files_with_license_prefix_are_read():
    for stem, name in write_images("images/license_{stem}.jpg"):
        write_file(ROOT / f"labels/license_{stem}.txt", format_yolo_line(name))
    write_file(ROOT / "license_plates.yaml", "names: [reed, wave]")
    write_file(ROOT / "LICENSE.txt", "MIT")
    dataset = load_from_path()
    assert not dataset.warnings
    assert get_labels_by_stem(dataset) == {f"license_{stem}": EXPECTED_LABELS[stem] for stem in TRAIN_STEMS[:16]}


@pytest.mark.parametrize(
    ("suffix", "line", "invalid_content", "reason"),
    [
        ("txt", "{stem}.jpg {name}", "", "it is empty"),
        ("txt", "{stem}.jpg {name}", "x.jpg reed\ny.jpg wave", "its lines do not name the images"),
        ("txt", "{stem}.jpg {name}", "#photos/p20.jpg reed", "its lines do not name the images"),
        ("csv", "image,label\n{stem},{name}", "image,label", "it has no rows"),
    ],
)
def test_split_file_without_usable_rows_is_rejected(suffix, line, invalid_content, reason):
    write_label_files({f"{{split}}.{suffix}": line})
    write_file(ROOT / f"test.{suffix}", invalid_content)
    assert f"test.{suffix}: it is named after a split, but is not read, since {reason}" in collect_errors()


def test_coco_file_with_split_word_is_not_merged_into_split():
    splits = write_split_images("images/{stem}.jpg")
    for split, items in (splits | {"train_old": splits["test"]}).items():
        write_file(ROOT / f"{split}.json", json.dumps(create_coco_document(items)))
    assert_correct_splits(expected_warning="the images of 'train_old' are not used")


@pytest.mark.parametrize(("fold", "message"), [("", "is also in"), ("fold", "Choose in data.train and data.test")])
def test_coco_folds_are_not_merged(fold, message):
    items = write_images()
    items_by_file = {"train_{}1": items[:8], "val_{}1": items[8:], "train_{}2": items[8:], "val_{}2": items[:8]}
    for name, split_items in items_by_file.items():
        write_file(ROOT / f"{name.format(fold)}.json", json.dumps(create_coco_document(split_items)))
    assert message in collect_errors()
    if fold:
        assert get_stems(load_from_path(train="train_fold1", test="val_fold1").train) == TRAIN_STEMS[:8]


def test_nonstandard_split_list_can_be_selected_for_testing():
    write_label_files({"{split}.txt": "{stem}.jpg {name}"})
    (ROOT / "test.txt").rename(ROOT / "holdout.txt")
    assert "data.test=holdout" in load_from_path().warnings[0]
    assert_correct_splits(test="holdout")


def test_rows_with_zero_confidence_are_negative():
    rows = [(stem, name, int(name == true_name)) for stem, true_name in write_images() for name in CLASSES]
    write_csv(ROOT / "a.csv", [("ImageID", "LabelName", "Confidence"), *rows])
    assert_correct_labels()


@pytest.mark.parametrize("heading", ["is_training", "split", "train"])
def test_boolean_split_column_is_used_or_reported(heading):
    rows = [(stem, name, int(stem < "p08")) for stem, name in write_images()]
    write_csv(ROOT / "a.csv", [("path", "label", heading), *rows])
    settings = {}
    if heading != "is_training":
        assert_correct_labels(expected_warning="in data.train and data.test")
        settings = {"split_column": heading, "train": "1", "test": "0"}
    assert get_stems(assert_correct_labels(**settings).train) == TRAIN_STEMS[:8]


def test_numpy_array_cells_are_parsed():
    rows = [(stem, "[ 3 12]" if name == "reed" else "[7]") for stem, name in write_images()]
    write_csv(ROOT / "a.csv", [("path", "labels"), *rows])
    assert load_from_path().classes == ["12", "3", "7"]


def test_unique_label_per_image_is_reported():
    write_csv(ROOT / "a.csv", [("path", "target"), *((stem, f"{stem[1:]}.5") for stem, _ in write_images())])
    assert "are these the right labels?" in load_from_path().find_training_problems()[0]


def test_archive_is_rejected_with_unpack_hint():
    assert "unpacked first" in collect_errors(write_file(ROOT / "set.zip", b"PK\3\4"))


def test_misspelling_search_compares_few_candidates_per_name(monkeypatch, rng):
    names = ["".join(letters) for letters in rng.choice(list("abcdefghijklmnop"), (4000, 12))]
    counts = Counter(dict.fromkeys(names[:2000], 9) | dict.fromkeys(names[2000:], 1) | {names[1999][1:]: 1})
    get_close_matches = Mock(wraps=spelling.get_close_matches)
    monkeypatch.setattr(spelling, "get_close_matches", get_close_matches)
    assert spelling.find_misspellings(counts)[names[1999][1:]] == names[1999]
    assert sum(len(call.args[1]) for call in get_close_matches.call_args_list) < 10 * 2001


def test_mask_directory_is_rejected_as_class():
    write_images("photos/{stem}.jpg")
    write_images("masks/{stem}_mask.png")
    assert "look like masks" in collect_errors()
