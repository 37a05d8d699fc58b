"""Each setting that a data set's messages suggest works when it is given on the command line."""

import re
import shlex
from functools import partial
from pathlib import Path

import pytest
from helpers import build_tiny_arguments, exports, read_results_json, run_vocfv, tool_exports
from helpers.exports import create_labeled_images, write_csv, write_file
from helpers.objects import WINDOW_SETTINGS
from helpers.tool_exports import collect_messages, count_positives, write_images

from voc_fv.config import load_config
from voc_fv.datasets import load_dataset
from voc_fv.datasets.setting_hints import format_setting

ROOT = Path("set")
CLASS_COUNTS = {"reed": 8, "wave": 8}
DAY_COUNTS = {"day0": 8, "day1": 8}


def build_table(root, headings, create_cells, name="labels.csv"):
    """Write a table with `headings`, and the cells `create_cells(index, class_name)` after each image's path."""
    rows = [(file, *create_cells(index, label)) for index, (file, label) in enumerate(write_images(root))]
    return write_csv(root / name, [("path", *headings), *rows]).parent


def build_joined_labels(root, separator, as_list=False):
    """Write a table, or a text list if `as_list`, in which every fourth image has two labels joined by `separator`."""
    labels = ["reed", "wave", f"reed{separator}wave", "wave"]
    if not as_list:
        return build_table(root, ["label"], lambda index, _: [labels[index % 4]])
    lines = [f"{file} {labels[index % 4]}\n" for index, (file, _) in enumerate(write_images(root))]
    return write_file(root / "labels.txt", "".join(lines)).parent


def build_day_directories(root, file_name, line, header="", day_count=2, line_count=16):
    """Write images into a directory for each day, and the file `file_name` with a `line` for each."""
    lines = []
    for index, (stem, name, pixels) in enumerate(create_labeled_images()):
        path = write_file(root / f"day{index // 8 % day_count}/{stem}.jpg", pixels).relative_to(root).as_posix()
        lines.append(line.format(path=path, name=name, site=index % 3) + "\n")
    write_file(root / file_name, header + "".join(lines[:line_count]))
    return root


def build_separate_split_table(root):
    build_table(root, ["part"], lambda index, _: ["train" if index < 12 else "test"], "splits/splits.csv")
    return build_table(root, ["plant", "site"], lambda index, name: [name, index % 3])


def build_small_conflicting_table(root):
    write_csv(root / "scripts/skip.csv", [("path", "label"), ("p00.jpg", "blurred"), ("p01.jpg", "dark")])
    return build_table(root, ["plant", "site"], lambda index, name: [name, index % 3])


def build_split_column(root, heading, values):
    """Write a table with a column `heading`, in which each of `values` fills an equal run of rows."""
    return build_table(root, ["label", heading], lambda index, name: [name, values[index * len(values) // 16]])


def build_unlabeled_test_split(root):
    splits = ["train"] * 10 + ["val"] * 4 + ["test"] * 2
    return build_table(root, ["label", "split"], lambda index, name: [name if index < 14 else "", splits[index]])


def build_test_only_class(root, class_name):
    return build_table(
        root,
        ["label", "split"],
        lambda index, name: [class_name if index == 15 else name, "train" if index < 12 else "test"],
    )


def build_external_labels(root):
    build_day_directories(root / "images", ".unused", "")
    write_file(root / "labels/day0/p00.txt", "0 .5 .5 .2 .2")
    return root / "images"


def build_invalid_class_column(root):
    return build_table(
        root, ["reed", "wave", "blur"], lambda index, _: [1 - index % 2, index % 2, "?" if index == 0 else index // 8]
    )


def build_outlier_label(root, label):
    """Write a table whose first row has `label` instead of its class name."""
    return build_table(root, ["label"], lambda index, name: [label if index == 0 else name])


def apply_settings(root, options):
    """Load `root` with the command-line `options`, which are split as a shell splits them."""
    overrides = [word for word in shlex.split(options) if word != "--set"]
    return load_config("demo", [f"data.root={root}", *overrides]).data


def assert_remedy_works(root, options, expected_counts):
    data = apply_settings(root, options)
    dataset = load_dataset(data)
    assert count_positives(dataset) == expected_counts
    assert not dataset.find_training_problems()
    assert options not in "\n".join(dataset.warnings)


MULTI_LABEL_COUNTS = {"reed": 8, "wave": 12}
DIRECTORY_LAYOUT_OPTION = "--set data.layout=folders"
LITERAL_REMEDIES = [
    (partial(build_joined_labels, separator=" "), "--set data.label_separator=space", MULTI_LABEL_COUNTS),
    (partial(build_joined_labels, separator="/"), """--set 'data.label_separator="/"'""", MULTI_LABEL_COUNTS),
    (partial(build_joined_labels, separator="&"), """--set 'data.label_separator="&"'""", MULTI_LABEL_COUNTS),
    (
        partial(build_joined_labels, separator="+"),
        "--set data.label_separator=none",
        {"reed": 4, "reed+wave": 4, "wave": 8},
    ),
    (partial(build_joined_labels, separator=" ", as_list=True), "--set data.label_separator=space", MULTI_LABEL_COUNTS),
    (
        partial(build_joined_labels, separator=",", as_list=True),
        """--set 'data.label_separator=","'""",
        MULTI_LABEL_COUNTS,
    ),
    (
        partial(build_joined_labels, separator=", ", as_list=True),
        "--set data.label_separator=none",
        {"reed": 4, "reed, wave": 4, "wave": 8},
    ),
    (
        partial(build_day_directories, file_name="mine.txt", line="{path} {name}"),
        "--set data.layout=lists",
        CLASS_COUNTS,
    ),
    (partial(build_day_directories, file_name="mine.txt", line="{path} {name}"), DIRECTORY_LAYOUT_OPTION, DAY_COUNTS),
    (partial(build_day_directories, file_name="labels.xlsx", line=""), DIRECTORY_LAYOUT_OPTION, DAY_COUNTS),
    (
        partial(build_day_directories, file_name="a.csv", line="{path},{name},{site}", header="path,a,b\n"),
        DIRECTORY_LAYOUT_OPTION,
        DAY_COUNTS,
    ),
    (
        partial(build_day_directories, file_name="a.csv", line="{path},{name}", line_count=6),
        DIRECTORY_LAYOUT_OPTION,
        DAY_COUNTS,
    ),
    (build_external_labels, DIRECTORY_LAYOUT_OPTION, DAY_COUNTS),
    (
        partial(tool_exports.build_extra_directory, directory_name="holdout"),
        DIRECTORY_LAYOUT_OPTION,
        CLASS_COUNTS | {"holdout": 8},
    ),
    (
        partial(tool_exports.build_extra_directory, directory_name="no_label"),
        """--set 'data.classes=["no_label", "reed", "wave"]'""",
        CLASS_COUNTS | {"no_label": 8},
    ),
    (
        partial(build_table, headings=["label"], create_cells=lambda index, _: [index % 3 - 1]),
        """--set 'data.classes=["-1", "0", "1"]'""",
        {"-1": 6, "0": 5, "1": 5},
    ),
    (tool_exports.build_label_studio_questions, "--set data.label_column=is_reed", {"no": 8, "yes": 8}),
    (tool_exports.build_cvat_attributes, "--set 'data.label_column=plant kind'", CLASS_COUNTS),
    (tool_exports.build_uncertain_labels, """--set 'data.class_columns=["reed", "wave"]'""", CLASS_COUNTS),
    (
        partial(build_table, headings=["subject"], create_cells=lambda _, name: [name]),
        "--set data.label_column=subject",
        CLASS_COUNTS,
    ),
    (build_unlabeled_test_split, "--set data.test=val", {"reed": 7, "wave": 7}),
    (
        partial(build_split_column, heading="split", values=["train", "holdout"]),
        "--set data.test=holdout",
        CLASS_COUNTS,
    ),
    (
        partial(build_split_column, heading="split", values=["train", "2024"]),
        """--set 'data.test="2024"'""",
        CLASS_COUNTS,
    ),
    (
        partial(build_split_column, heading="split", values=["train", "site b"]),
        "--set 'data.test=site b'",
        CLASS_COUNTS,
    ),
    (partial(build_test_only_class, class_name="fern"), """--set 'data.ignore=["fern"]'""", {"reed": 8, "wave": 7}),
    (
        partial(build_test_only_class, class_name="hart's tongue"),
        format_setting("ignore", ["hart's tongue"]),
        {"reed": 8, "wave": 7},
    ),
]
TEMPLATE_REMEDIES = [
    (tool_exports.build_aligned_columns, "data.label_column=NAME", "--set 'data.label_column=column 2'", CLASS_COUNTS),
    (build_small_conflicting_table, "data.label_column=NAME", "--set data.label_column=plant", CLASS_COUNTS),
    (
        partial(
            build_table,
            headings=["plant", "site", "split"],
            create_cells=lambda index, name: [name, index % 3, "train" if index < 12 else "test"],
        ),
        "data.label_column=NAME",
        "--set data.label_column=plant",
        CLASS_COUNTS,
    ),
    (build_separate_split_table, "data.label_column=NAME", "--set data.label_column=plant", CLASS_COUNTS),
    (
        partial(build_table, headings=["label", "label2"], create_cells=lambda index, name: [index % 3, name]),
        "choose one with --set data.label_column=NAME",
        "--set data.label_column=label2",
        CLASS_COUNTS,
    ),
    (
        partial(build_table, headings=["label", "category"], create_cells=lambda index, name: [index % 3, name]),
        "For another: --set data.label_column=NAME",
        "--set data.label_column=category",
        CLASS_COUNTS,
    ),
    (build_invalid_class_column, "data.class_columns=[A, B]", "--set 'data.class_columns=[reed, wave]'", CLASS_COUNTS),
    (
        partial(build_outlier_label, label="n/a"),
        "name the classes to learn in data.classes",
        "--set 'data.classes=[reed, wave]'",
        {"reed": 7, "wave": 8},
    ),
    (
        partial(build_outlier_label, label="reeed"),
        "name the classes to learn in data.classes",
        "--set 'data.classes=[reed, wave]'",
        {"reed": 7, "wave": 8},
    ),
    (
        partial(build_split_column, heading="fold", values=[0, 1]),
        "--set data.split_column=fold and name its values in data.train and data.test",
        "--set data.split_column=fold --set data.train=0 --set data.test=1",
        CLASS_COUNTS,
    ),
    (
        partial(build_split_column, heading="split", values=["A", "B"]),
        "name them in data.train and data.test",
        "--set data.train=A --set data.test=B",
        CLASS_COUNTS,
    ),
    (
        tool_exports.build_fold_tables,
        "Choose in data.train and data.test",
        "--set data.train=train_subset0 --set data.test=test_subset0",
        CLASS_COUNTS,
    ),
]


@pytest.mark.parametrize(("build", "options", "expected_counts"), LITERAL_REMEDIES)
def test_suggested_option_works_verbatim(build, options, expected_counts):
    root = build(ROOT)
    assert options in collect_messages(root)
    assert_remedy_works(root, options, expected_counts)


@pytest.mark.parametrize(("build", "suggestion", "options", "expected_counts"), TEMPLATE_REMEDIES)
def test_suggested_setting_works_with_the_users_value(build, suggestion, options, expected_counts):
    root = build(ROOT)
    assert suggestion in collect_messages(root)
    assert_remedy_works(root, options, expected_counts)
    assert suggestion not in "\n".join(load_dataset(apply_settings(root, options)).warnings)


def test_class_columns_are_not_suggested_when_set():
    message = collect_messages(build_invalid_class_column(ROOT), class_columns=("reed", "wave", "blur"))
    assert "'?' in the column 'blur'" in message
    assert "data.class_columns" not in message


def test_group_pattern_allows_splitting_single_group_classes():
    arguments = build_tiny_arguments(exports.build_class_directories(ROOT), "data.group_pattern=^[a-z]+")
    assert "data.group_pattern; '.*'" in run_vocfv("run", *arguments, expect_failure=True).stderr
    assert_remedy_works(ROOT, "--set 'data.group_pattern=.*'", CLASS_COUNTS)


def test_group_column_none_ignores_conflicting_groups():
    table = build_table(ROOT, ["label", "patient"], lambda index, name: [name, index // 4]) / "labels.csv"
    write_file(table, table.read_text() + "p00.jpg,reed,9\n")
    assert "--set data.group_column=none" in collect_messages(ROOT)
    assert_remedy_works(ROOT, "--set data.group_column=none", CLASS_COUNTS)


def build_conflicting_tables(root):
    build_table(root, ["label"], lambda _, name: [name], "a.csv")
    return build_table(root, ["label"], lambda index, _: [index % 3], "b.csv")


def build_two_devkits(root):
    for year in (2007, 2012):
        exports.build_cvat_devkit_export(root / f"VOC{year}")
    return root


@pytest.mark.parametrize("build", [exports.build_nested_class_directories, build_conflicting_tables, build_two_devkits])
def test_suggested_data_path_works(build):
    path = re.search(r"--data (?:one of: )?(set[^\s,]+)", collect_messages(build(ROOT)))[1]
    assert list(count_positives(tool_exports.load_from_path(path))) == ["reed", "wave"]


@pytest.mark.parametrize("value", ["plain", "two words", "1", "1e3", "true", "null", "a: b", "it's", "#1", "[a]", "é"])
def test_formatted_setting_keeps_its_value(value):
    assert apply_settings(ROOT, format_setting("label_column", value)).label_column == value


def test_config_that_needs_boxes_runs_without_windows():
    arguments = build_tiny_arguments(exports.build_class_directories(ROOT), *WINDOW_SETTINGS)
    assert "--set windows=null" in run_vocfv("run", *arguments, expect_failure=True).stderr
    run_vocfv("run", *arguments, "--set", "windows=null")
    assert list(read_results_json()["ap"]) == ["reed", "wave"]
