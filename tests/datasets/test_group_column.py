"""The table reader assigns each image its patient, specimen or video."""

from pathlib import Path

import pytest
from helpers.exports import CLASSES, create_labeled_images, write_csv, write_file

from voc_fv.datasets import DataSettings
from voc_fv.datasets.format_detection import detect_layout
from voc_fv.errors import DataError
from voc_fv.sources import DEFAULT_IMAGE_SOURCE

ROOT = Path("set")
EXPECTED_GROUPS = {f"p{index:02}": f"g{index // 4}" for index in range(16)}


def write_images(pattern="{stem}.jpg"):
    """Write 16 images, and return the relative path, class name and group of each."""
    rows = []
    for stem, class_name, pixels in create_labeled_images():
        relative_path = pattern.format(stem=stem, class_name=class_name)
        write_file(ROOT / relative_path, pixels)
        rows.append((relative_path, class_name, EXPECTED_GROUPS[stem]))
    return rows


def read_layout(root=ROOT, **settings):
    return detect_layout(root, DataSettings(**settings), DEFAULT_IMAGE_SOURCE)


def get_groups(layout):
    return {example.path.stem: example.group for example in layout.list_examples(None)}


def get_classes(layout):
    return tuple(sorted({name for example in layout.list_examples(None) for name in example.labels}))


@pytest.mark.parametrize(
    "heading",
    ["patient_id", "PatientID", "subject", "specimen", "video_name", "clip", "lesion_id", "case_id", "Case", "group"],
)
def test_group_column_is_detected_by_heading(heading):
    table = write_csv(ROOT / "a.csv", [("path", "label", heading), *write_images()])
    for layout in (read_layout(), read_layout(table)):
        assert (layout.group_column, get_groups(layout), layout.warnings) == (heading, EXPECTED_GROUPS, [])


@pytest.mark.parametrize("heading", ["patient_age", "patient_sex", "lesion_type", "video_length", "site"])
def test_attribute_column_is_a_group_column_only_by_setting(heading):
    write_csv(ROOT / "a.csv", [("path", "label", heading), *write_images()])
    assert read_layout().group_column == ""
    assert get_groups(read_layout(group_column=heading)) == EXPECTED_GROUPS


def test_label_alias_is_not_a_group_column():
    rows = [(path, class_name, class_name.upper()) for path, class_name, _ in write_images()]
    write_csv(ROOT / "a.csv", [("path", "label", "subject"), *rows])
    assert read_layout().group_column == ""


def test_coarsest_column_is_used():
    rows = [(path, name, index // 2, group) for index, (path, name, group) in enumerate(write_images())]
    write_csv(ROOT / "a.csv", [("path", "label", "lesion_id", "patient_id"), *rows])
    assert read_layout().group_column == "patient_id"


def test_group_column_is_not_used_as_label_column():
    rows = write_images()
    write_csv(ROOT / "a.csv", [("path", "plant", "specimen"), *rows])
    assert get_classes(read_layout()) == get_classes(read_layout(group_column="none")) == CLASSES
    write_csv(ROOT / "a.csv", [("path", "subject"), *(row[:2] for row in rows)])
    with pytest.raises(DataError, match="label_column=subject"):
        read_layout()
    assert get_classes(read_layout(label_column="subject")) == CLASSES


def test_binary_column_named_like_a_group_is_a_class():
    rows = [(path, int(name == "reed"), int(name == "wave")) for path, name, _ in write_images()]
    write_csv(ROOT / "a.csv", [("path", "clip", "lesion"), *rows])
    assert (get_classes(read_layout()), read_layout().group_column) == (("clip", "lesion"), "")


@pytest.mark.parametrize("settings", [{}, {"layout": "folders"}])
def test_group_table_is_combined_with_class_directories(settings):
    rows = [(path, group) for path, _, group in write_images("{class_name}/{stem}.jpg")]
    write_csv(ROOT / "a.csv", [("path", "video"), *rows])
    layout = read_layout(**settings)
    assert (get_classes(layout), get_groups(layout)) == (CLASSES, EXPECTED_GROUPS)
    assert layout.warnings == layout.problems == []


def test_groups_are_read_from_every_split_table():
    rows = write_images()
    for split, split_rows in (("train", rows[:12]), ("test", rows[12:])):
        write_csv(ROOT / f"{split}.csv", [("path", "label", "patient"), *split_rows])
    assert get_groups(read_layout()) == EXPECTED_GROUPS


def test_none_disables_detection_unless_it_is_a_heading():
    rows = write_images()
    write_csv(ROOT / "a.csv", [("path", "label", "patient"), *rows])
    assert set(get_groups(read_layout(group_column="none")).values()) == {""}
    write_csv(ROOT / "a.csv", [("path", "label", "none"), *rows])
    assert get_groups(read_layout(group_column="none")) == EXPECTED_GROUPS


def test_missing_column_and_conflicting_rows_are_rejected():
    rows = write_images()
    write_csv(ROOT / "a.csv", [("path", "label", "patient"), *rows, (*rows[0][:2], "g9")])
    assert "line 18: 'patient' is 'g9'" in read_layout().problems[0]
    with pytest.raises(DataError, match="has a column 'donor'"):
        read_layout(group_column="donor")
    assert read_layout(group_column="none").problems == []
