"""Tests for dataset loading: equivalent inputs load identically, and errors name the invalid file."""

import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CLASSES,
    build_tiny_arguments,
    format_annotation_xml,
    read_results_json,
    run_vocfv,
    write_class_directories,
)

from voc_fv.datasets import DataSettings, load_dataset
from voc_fv.datasets.filesystem import list_visible_files
from voc_fv.errors import DataError


def load_from_root(root, **settings):
    """Load the dataset at `root` with the `data` `settings`."""
    return load_dataset(DataSettings(root=str(root), **settings))


def load_contents(root):
    """Return the classes, and each split's image bytes and labels, of the error-free dataset at `root`."""
    dataset = load_from_root(root)
    assert not dataset.problems and not dataset.bad_images
    split_contents = []
    for split in (dataset.train, dataset.test):
        split_contents.append(([path.read_bytes() for path in split.paths], split.labels.tolist()))
    return dataset.classes, split_contents


def transform_files(root, pattern, transform):
    """Apply `transform` to the text of each file under `root` that matches the glob `pattern`."""
    for path in root.glob(pattern):
        path.write_bytes(transform(path.read_text(encoding="utf-8")).encode())


def delete_class_lists(root):
    """Delete the per-class lists of the devkit at `root`, so that labels are read from the XML files."""
    for path in root.glob("ImageSets/Main/*_*.txt"):
        path.unlink()


def collect_errors(root):
    """Return the error messages of the dataset at `root`, one per line."""
    dataset = load_from_root(root)
    return "\n".join([*dataset.problems, *dataset.bad_images.values()])


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "  \n\n"),
        lambda text: text.replace(" ", "\t").strip(),
    ],
)
def test_lists_accept_bom_crlf_and_extra_whitespace(voc, clean_voc, transform):
    transform_files(voc, "ImageSets/Main/*", transform)
    assert load_contents(voc) == load_contents(clean_voc)


@pytest.mark.parametrize("has_class_lists", [True, False])
def test_unicode_ids_mixed_extensions_and_system_files_are_accepted(voc, clean_voc, has_class_lists):
    prefix = "my.photo é 写真 "
    transform_files(voc, "ImageSets/Main/*", lambda text: text.replace("0000", prefix))
    for index, path in enumerate(sorted(voc.glob("[JA]*/*"))):
        suffix = (".JPG", ".jpeg", ".png")[index % 3] if path.suffix == ".jpg" else ".xml"
        path.rename(path.with_name(unicodedata.normalize("NFD", prefix + path.stem[4:] + suffix)))
    for directory in ("JPEGImages", "Annotations", "ImageSets/Main"):
        for name in (".DS_Store", "._000001.jpg", "._000001.xml", "._down_test.txt", "Thumbs.db"):
            (voc / directory / name).write_bytes(b"\0\xff")
    if not has_class_lists:
        delete_class_lists(voc)
    assert load_contents(voc) == load_contents(clean_voc)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<difficult>0</difficult>", ""),
        ("<difficult>0</difficult>", "<difficult/>"),
        ("<difficult>0</difficult>", "<difficult>Unspecified</difficult>"),
        ("<object>", "<object><part><name>hand</name><difficult>1</difficult></part>"),
        ("<object>", "<object><attributes><attribute><name>rotation</name></attribute></attributes>"),
        ("<annotation>", "\ufeff<annotation><owner><name>someone</name></owner>"),
        ("<name>", "<name>\r\n "),
    ],
)
def test_xml_annotation_variants_load_identically(voc, clean_voc, old, new):
    delete_class_lists(voc)
    transform_files(voc, "Annotations/*", lambda text: text.replace(old, new))
    assert load_contents(voc) == load_contents(clean_voc)


def test_image_without_objects_is_negative_for_all_classes(voc):
    delete_class_lists(voc)
    (voc / "Annotations/000001.xml").write_text(format_annotation_xml({}))
    assert load_from_root(voc).train.labels[1].tolist() == [-1, -1, -1]


@pytest.mark.parametrize(("image_directory", "label_directory"), [("", ""), ("images", "labels")])
def test_export_with_split_directories_loads_like_the_devkit(clean_voc, image_directory, label_directory):
    split_names = 18 * ["train"] + 6 * ["valid"] + 12 * ["test"]
    for index in range(36):
        split = Path("export", split_names[index])
        for directory, source in (
            (image_directory, f"JPEGImages/{index:06}.jpg"),
            (label_directory, f"Annotations/{index:06}.xml"),
        ):
            (split / directory).mkdir(parents=True, exist_ok=True)
            shutil.copy(clean_voc / source, split / directory)
    assert load_contents("export") == load_contents(clean_voc)


def test_random_split_is_seeded_and_stratified(voc):
    shutil.rmtree(voc / "ImageSets")
    dataset = load_from_root(voc)
    assert sorted(dataset.train.ids + dataset.test.ids) == [f"{index:06}" for index in range(36)]
    assert dataset.test.ids == load_from_root(voc).test.ids != load_from_root(voc, split_seed=1).test.ids
    directory_dataset = load_from_root(write_class_directories(Path("folders")))
    assert (directory_dataset.test.labels > 0).any(axis=0).all()


def test_voc2012_without_test_split_uses_val_and_the_area_metric(voc):
    for path in voc.glob("ImageSets/Main/*"):
        path.rename(path.with_name(path.name.replace("trainval", "train").replace("test", "val")))
    dataset = load_from_root(voc.rename(voc.with_name("VOC2012")).parent)
    assert (dataset.train.name, dataset.test.name, dataset.metric) == ("train", "val", "area")
    with pytest.raises(DataError, match="no split named 'tset'"):
        load_from_root(dataset.root, test="tset")


def test_root_with_two_voc_years_is_ambiguous(voc):
    shutil.copytree(voc, voc.with_name("VOC2012"))
    with pytest.raises(DataError, match="several data sets"):
        load_from_root(voc.parent)


def test_class_directories_are_evaluated_by_accuracy():
    write_class_directories(Path("photos/train"))
    write_class_directories(Path("photos/Test"), 3, seed=1)
    assert "mean class accuracy" in run_vocfv("run", *build_tiny_arguments("photos")).stdout
    assert read_results_json()["confusion"] == (3 * np.eye(3)).tolist()


def test_unlabeled_test_split_has_scores_but_no_ap(voc):
    shutil.copytree(voc / "JPEGImages", "photos/test")
    write_class_directories(Path("photos/train"))
    transform_files(voc, "ImageSets/Main/*_test.txt", lambda text: text.replace("-1", " 0").replace(" 1", " 0"))
    for data, count in (("photos", 36), (voc, 12)):
        assert "no labels" in run_vocfv("run", *build_tiny_arguments(data)).stdout
        assert read_results_json()["map"] is None
        assert len(Path("out/results/comp1_cls_test_down.txt").read_text().splitlines()) == count


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace(",", ";").replace("\n", "\r\n"),
        lambda text: "My photos,,\n,,\n" + text.replace("\n", ",\n") + ",,\n",
        lambda text: text.replace("path,label,split", "File Name, Class, Split").replace("/", "\\"),
        lambda text: text.replace(",", "\t"),
        lambda text: "\n".join('"' + row.replace(",", '","') + '"' for row in text.splitlines()),
    ],
)
def test_csv_dialects_load_identically(transform):
    write_class_directories(Path("photos/train"), 3)
    write_class_directories(Path("photos/test"), 2, seed=1)
    expected = load_contents("photos")
    rows = [f"{path.as_posix()},{path.parent.name},{path.parts[1]}\n" for path in sorted(Path().glob("photos/*/*/*"))]
    Path("labels.csv").write_bytes(transform("path,label,split\n" + "".join(rows)).encode())
    assert load_contents("labels.csv") == load_contents(".") == expected


def test_table_supports_multiple_labels_per_image():
    Path("labels.csv").write_text(
        'path,label,split\na.jpg,cat|dog,train\nb.jpg,cat,train\nb.jpg,"dog",train\nc.jpg,,train\nd.jpg,dog,test'
    )
    assert load_from_root("labels.csv").train.labels.tolist() == [[1, 1], [1, 1], [-1, -1]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'path,label\na.jpg,"cat', "line 2"),
        (b"a,b\n1,2", "no header"),
        (b"path,label\n\xe9.jpg,x", "UTF-8"),
    ],
)
def test_invalid_table_raises_data_error(content, message):
    Path("labels.csv").write_bytes(content)
    with pytest.raises(DataError, match=f"labels.csv.*{message}"):
        load_from_root("labels.csv")


def test_list_errors_name_the_file_and_line(voc):
    transform_files(voc, "ImageSets/Main/down_test.txt", lambda text: text.replace("000025  1", "000025 yes"))
    transform_files(voc, "ImageSets/Main/trainval.txt", lambda text: text + "000003\n")
    errors = collect_errors(voc)
    assert "down_test.txt, line 2" in errors and "trainval.txt: '000003' is listed 2 times" in errors


@pytest.mark.parametrize("image_id", ["000001", "000025"])
@pytest.mark.parametrize("misspelling", ["dwon", "Down", "doown"])
def test_misspelled_class_error_names_the_file(voc, image_id, misspelling):
    delete_class_lists(voc)
    (voc / f"Annotations/{image_id}.xml").write_text(format_annotation_xml({misspelling: 1}))
    assert f"{image_id}.xml: class '{misspelling}' looks like a misspelling of 'down'" in collect_errors(voc)
    assert not load_from_root(voc, classes=CLASSES).problems


def test_class_only_in_the_test_split_gets_a_spelling_suggestion():
    write_class_directories(Path("photos/train"))
    write_class_directories(Path("photos/test"), class_names=("across", "down", "slnted"))
    assert "Did you mean 'slanted'" in collect_errors("photos")


def corrupt_files(voc):
    """Corrupt or delete five files of the devkit at `voc`, and return the expected error message of each."""
    delete_class_lists(voc)
    images = voc / "JPEGImages"
    (images / "000001.jpg").write_bytes((images / "000001.jpg").read_bytes()[:1200])
    (images / "000002.jpg").write_bytes(b"")
    (images / "000025.jpg").write_text("<html>Not found</html>")
    (images / "000035.jpg").unlink()
    (voc / "Annotations/000005.xml").write_text("<annotation><object>")
    return [
        "000001.jpg: cannot read",
        "000002.jpg: the file is empty",
        "000025.jpg: not a readable",
        "000035.jpg: the image is missing",
        "000005.xml: broken XML",
    ]


def test_corrupt_files_fail_a_run_before_any_stage_unless_skipped(voc):
    expected = corrupt_files(voc)
    message = run_vocfv("run", *build_tiny_arguments(voc), expect_failure=True).stderr
    assert all(text in message for text in expected) and not list(Path("out").glob("*.h5"))
    assert "Bad images skipped: 5" in run_vocfv("run", *build_tiny_arguments(voc, "data.skip_bad_images=true")).stdout
    assert (read_results_json()["skipped"], read_results_json()["training_images"], read_results_json()["images"]) == (
        5,
        21,
        10,
    )
    assert read_results_json()["map"] > 0.9


def test_check_reports_all_problems_in_one_run(voc):
    assert all(
        word in run_vocfv("check", *build_tiny_arguments(voc)).stdout
        for word in ("time", "memory", "disk", "CPU", "No problems")
    )
    expected = corrupt_files(voc)
    (voc / "Annotations/000007.xml").write_text(format_annotation_xml({"dwon": 1}))
    shutil.copy(voc / "JPEGImages/000000.jpg", voc / "JPEGImages/000030.jpg")
    output = run_vocfv("check", *build_tiny_arguments(voc), expect_failure=True).stdout
    assert all(text in output for text in [*expected, "'dwon'", "000030.jpg is the same image as"])
    assert not Path("out").exists()


def test_empty_or_missing_root_is_an_error():
    Path("empty").mkdir()
    assert "found no labelled images" in run_vocfv("run", *build_tiny_arguments("empty"), expect_failure=True).stderr
    assert "no such file or directory" in run_vocfv("run", *build_tiny_arguments("absent"), expect_failure=True).stderr


@pytest.mark.parametrize(
    ("train", "test"),
    [("Training", "Testing"), ("seg_train/seg_train", "seg_test/seg_test"), ("set/train", "set/test")],
)
def test_split_directory_aliases_are_recognized(train, test):
    for root, names in (("plain", ("train", "test")), ("other", (train, test))):
        for seed, name in enumerate(names):
            write_class_directories(Path(root, name), 2, seed=seed)
    assert load_contents("other") == load_contents("plain")


def test_cvat_split_list_names_are_recognized(voc, clean_voc):
    delete_class_lists(voc)
    for old, new in (("trainval", "Train"), ("test", "Validation")):
        (voc / f"ImageSets/Main/{old}.txt").rename(voc / f"ImageSets/Main/{new}.txt")
    assert load_contents(voc) == load_contents(clean_voc)


def test_class_named_train_and_unrelated_label_files_keep_the_directory_layout():
    write_class_directories(Path("photos"), class_names=("bus", "car", "train"))
    Path("photos/car/0.xml").write_text(format_annotation_xml({"wheel": 1}))
    Path("photos/notes.csv").write_text("photo,species\ncar/0.png,x")
    dataset = load_from_root("photos")
    assert dataset.classes == ["bus", "car", "train"] and not dataset.bad_images
    assert "notes.csv: not read" in "".join(dataset.warnings) and "split at random" in dataset.format_summary()


def test_unused_images_are_reported():
    Path("labels.csv").write_text("path,label,split\na.jpg,x,train\nb.jpg,x,trian\nc.jpg,x,\nd.jpg,x,test,y\n,x,test")
    assert all(f"labels.csv, line {line}:" in collect_errors("labels.csv") for line in (3, 4, 5, 6))
    for name in ("train", "holdout"):
        write_class_directories(Path("photos", name), 2)
    assert "data.test=holdout" in collect_errors("photos")
    assert len(load_from_root("photos", test="holdout").test) == 6


def test_headerless_table_per_split_is_loaded():
    Path("train.csv").write_text('a.jpg,"tench, Tinca tinca"\nb.jpg,carp')
    Path("test.csv").write_text("c.jpg,carp")
    dataset = load_from_root(".")
    assert (dataset.classes, dataset.test.ids) == (["carp", "tench, Tinca tinca"], ["c.jpg"])
    Path("test.csv").write_text('c.jpg,"carp, tench"')
    assert load_from_root(".").test.labels.tolist() == [[-1, 1, 1]]


def test_default_work_directory_is_not_overwritten_by_another_dataset(voc):
    def get_arguments_without_work_option(data):
        return [argument for argument in build_tiny_arguments(data) if argument not in ("--work", "out")]

    run_vocfv("run", *get_arguments_without_work_option(voc))
    other = write_class_directories(Path("photos"), class_names="abc")
    assert (
        "a model of other images"
        in run_vocfv("run", *get_arguments_without_work_option(other), expect_failure=True).stderr
    )
    run_vocfv("run", *build_tiny_arguments(other, work_directory="work/demo"))
    assert sorted(path.name for path in Path("work/demo/results").iterdir()) == [
        f"comp1_cls_test_{name}.txt" for name in "abc"
    ]


def test_control_characters_in_names_are_errors():
    Path("labels.csv").write_text('path,label\n"a\nb.jpg",cat\nc.jpg,dog\0')
    assert collect_errors("labels.csv").count("control character") == 2


def test_symlinks_are_followed_except_for_cycles():
    Path("photos/a").mkdir(parents=True)
    Path("other").mkdir()
    Path("other/1.jpg").touch()
    Path("photos/b").symlink_to("../other")
    Path("photos/a/up").symlink_to("..")
    assert list(list_visible_files(Path("photos"))) == ["b/1.jpg"]
