"""vocfv never modifies or deletes a file that it did not write, and detects corruption of its own files."""

import itertools
import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import (
    build_tiny_arguments,
    create_striped_image,
    parse_executed_stages,
    read_hdf5_array,
    read_results_json,
    run_vocfv,
    write_class_directories,
)
from PIL import Image

import voc_fv
from voc_fv.workflow.build import Build


def write_user_file(path):
    """Write an HDF5 or text file that is not vocfv's to `path`, and return its bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if ".h5" in path.suffixes:
        with h5py.File(path, "w") as file:
            file["weights"] = np.arange(5)
    else:
        path.write_text('{"user": 1}')
    return path.read_bytes()


def flip_bit(path, bit_index):
    """Invert the bit at `bit_index` of the file at `path`."""
    content = bytearray(Path(path).read_bytes())
    content[bit_index // 8] ^= 1 << bit_index % 8
    Path(path).write_bytes(content)


@pytest.mark.parametrize(
    "name", ["model.h5", "report.html", "results.json", "gmm.h5.partial", "results/comp1_cls_test_down.txt"]
)
def test_user_file_is_not_replaced(voc, name):
    content = write_user_file(Path("out", name))
    result = run_vocfv("run", *build_tiny_arguments(voc), expect_failure=True)
    assert f"{Path('out', name)}: exists, and vocfv did not write it" in result.stderr and not parse_executed_stages(
        result
    )
    assert Path("out", name).read_bytes() == content


def test_user_files_are_unchanged_by_run_and_clean(voc):
    names = ["encodings-user.h5", "x.descriptors.h5", "results/comp1_cls_test_mine.txt", "model.h5.tmp", ".lock"]
    names += ["images.json", "network-outputs/ab/user.npz"]
    original_contents = {name: write_user_file(Path("out", name)) for name in names}
    run_vocfv("run", *build_tiny_arguments(voc))
    run_vocfv("run", *build_tiny_arguments(voc, "data.ignore=[down]"))
    shutil.copy("out/encodings-test.h5", "out/encodings-backup.h5")
    run_vocfv("clean", *build_tiny_arguments(voc))
    assert Path("out/encodings-backup.h5").exists()
    assert original_contents == {name: Path("out", name).read_bytes() for name in names}
    assert not Path("out/results/comp1_cls_test_down.txt").exists() and not Path("out/descriptors.h5").exists()
    write_user_file(Path("out/model.h5"))
    assert "did not write it" in run_vocfv("run", *build_tiny_arguments(voc), expect_failure=True).stderr


def test_edited_results_are_backed_up_and_regenerated_without_encoding(voc):
    run_vocfv("run", *build_tiny_arguments(voc))
    run_vocfv("clean", *build_tiny_arguments(voc))
    original_results = read_results_json()
    edited_text = json.dumps(original_results | {"map": 0.123})
    Path("out/results.json").write_text(edited_text)
    assert parse_executed_stages(run_vocfv("run", *build_tiny_arguments(voc))) == ["eval"]
    assert read_results_json() == original_results and Path("out/results.changed-1").read_text() == edited_text


def test_directory_copied_without_hidden_files_is_reused(voc):
    run_vocfv("run", *build_tiny_arguments(voc))
    shutil.copytree("out", "copy", ignore=shutil.ignore_patterns(".*"))
    assert parse_executed_stages(run_vocfv("run", *build_tiny_arguments(voc, "svm.c=3", work_directory="copy"))) == [
        "train",
        "eval",
    ]
    assert not list(Path("copy").rglob("*.changed-*"))


def test_user_results_are_not_replaced_when_manifest_is_missing(voc):
    run_vocfv("run", *build_tiny_arguments(voc))
    for name in ("report.html", "results.json"):
        work_directory = Path(name).stem
        shutil.copytree("out", work_directory, ignore=shutil.ignore_patterns(".*"))
        content = write_user_file(Path(work_directory, name))
        assert (
            "did not write it"
            in run_vocfv(
                "run", *build_tiny_arguments(voc, "svm.c=3", work_directory=work_directory), expect_failure=True
            ).stderr
        )
        assert Path(work_directory, name).read_bytes() == content


def test_file_at_results_directory_path_fails_before_any_stage(voc):
    write_user_file(Path("out/results"))
    result = run_vocfv("run", *build_tiny_arguments(voc), expect_failure=True)
    assert "must be a directory" in result.stderr and not parse_executed_stages(result)


def test_default_work_directory_rejects_different_dataset(rng):
    def run_in_default_directory(data, fails=False):
        arguments = build_tiny_arguments(data)
        work_index = arguments.index("--work")
        del arguments[work_index : work_index + 2]
        return run_vocfv("run", *arguments, expect_failure=fails)

    run_in_default_directory(write_class_directories(Path("first")))
    assert (
        "model of other images"
        in run_in_default_directory(write_class_directories(Path("second"), seed=1), fails=True).stderr
    )
    shutil.copytree("first", "relabelled")
    Path("relabelled/down").rename("relabelled/up")
    run_in_default_directory("relabelled", fails=True)
    create_striped_image(["down"], rng).save("first/down/new.png")
    run_in_default_directory(Path("first").rename("moved"))


def test_bit_flips_in_model_file_are_detected(voc, rng):
    run_vocfv("run", *build_tiny_arguments(voc))
    bit_count = 8 * Path("out/model.h5").stat().st_size
    for bit_index in [0, 110, 900, *rng.integers(bit_count, size=300)]:
        flip_bit("out/model.h5", bit_index)
        with pytest.raises(voc_fv.VocfvError, match="damaged"):
            voc_fv.load_model("out")
        flip_bit("out/model.h5", bit_index)


def test_corrupt_stage_files_are_rebuilt(voc):
    run_vocfv("run", *build_tiny_arguments(voc))
    expected_scores = read_hdf5_array("out/scores.h5", "scores")
    flip_bit("out/encodings-test.h5", 4 * Path("out/encodings-test.h5").stat().st_size)
    Path("out/scores.h5").write_bytes(b"nothing is left of it")
    assert parse_executed_stages(run_vocfv("run", *build_tiny_arguments(voc))) == ["encode test", "eval"]
    np.testing.assert_array_equal(read_hdf5_array("out/scores.h5", "scores"), expected_scores)


@pytest.mark.parametrize("is_corrupt", [False, True])
def test_resumed_run_preserves_warnings_and_discards_corrupt_rows(voc, monkeypatch, is_corrupt):
    Image.new("L", (40, 40)).save(voc / "JPEGImages/000001.jpg")
    for stage in ("extract", "fit-pca", "fit-gmm"):
        run_vocfv(stage, *build_tiny_arguments(voc))
    call_numbers = itertools.count(1)

    def checkpoint_or_interrupt(build):
        if next(call_numbers) > 5:
            raise KeyboardInterrupt
        return True

    with monkeypatch.context() as patch:
        patch.setattr(Build, "should_checkpoint", checkpoint_or_interrupt)
        run_vocfv("run", *build_tiny_arguments(voc), expect_failure=True)
    if is_corrupt:
        with h5py.File("out/encodings-trainval.h5.partial", "r+") as file:
            file["vectors"][0, 0] += 1
    assert ("resuming after 5" in run_vocfv("run", *build_tiny_arguments(voc)).stderr) != is_corrupt
    warning = read_results_json()["warnings"][-1]
    assert "encoded as zeros" in warning and "000001" in warning
    assert (
        warning in run_vocfv("run", *build_tiny_arguments(voc)).stderr
        and warning in Path("out/report.html").read_text()
    )


def test_embed_overwrites_only_its_own_archives(voc):
    run_vocfv("run", *build_tiny_arguments(voc))
    image = voc / "JPEGImages/000001.jpg"
    np.savez("user.npz", ids=["a"], vectors=[[1.0]])
    assert "did not write it" in run_vocfv("embed", "out", image, "-o", "user.npz", expect_failure=True).stderr
    for _ in range(2):
        run_vocfv("embed", "out", image, "-o", "embedded.npz")
    assert np.load("embedded.npz")["vectors"].shape == (1, read_results_json()["dimension"])
