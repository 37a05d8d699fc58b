"""Which stages `run` rebuilds, and how it recovers from failures."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import (
    CLASSES,
    build_tiny_arguments,
    create_strict_device,
    create_striped_image,
    parse_executed_stages,
    read_hdf5_array,
    read_results_json,
    run_predict_for_scores,
    run_vocfv,
    run_vocfv_in_subprocess,
)
from helpers.references import compute_relative_error
from PIL import Image

from voc_fv.evaluation.formatting import format_interval
from voc_fv.support.files import lock_directory

ALL_STAGES = ["extract", "fit-pca", "fit-gmm", "encode trainval", "encode folds", "encode test", "train", "eval"]


def test_run_trains_accurate_model_and_writes_stage_files(voc):
    result = run_vocfv("run", *build_tiny_arguments(voc))
    assert parse_executed_stages(result) == ALL_STAGES
    assert read_results_json()["map"] > 0.9 and list(read_results_json()["ap"]) == list(CLASSES)
    assert result.stdout.splitlines()[-1].split(maxsplit=2) == [
        "mAP",
        f"{read_results_json()['map']:.3f}",
        format_interval(read_results_json()["map_interval"]),
    ]
    assert read_hdf5_array("out/descriptors.h5", "sample").shape == (2400, 144)
    assert read_hdf5_array("out/encodings-test.h5", "vectors").shape == (12, 2 * 6 * 12 + 5)
    assert (np.diff(read_hdf5_array("out/gmm.h5", "log_likelihood")) > -1e-4).all()
    assert len(Path("out/results/comp1_cls_test_down.txt").read_text().splitlines()) == 12

    shutil.rmtree(voc / "JPEGImages")
    file_results = json.loads(run_vocfv("score", "out/results", "--data", voc, "--json").stdout)
    assert file_results.items() <= read_results_json().items() and file_results["ap"]
    info_output = run_vocfv("info", "out/gmm.h5").stdout
    assert all(text in info_output for text in ("fit-gmm", "6 x 12", "vocabulary.size", "pca.h5"))


def test_separate_stage_commands_match_run_for_any_worker_count(voc):
    run_vocfv("run", *build_tiny_arguments(voc), "--workers", 1)
    for stage in ("extract", "fit-pca", "fit-gmm", "encode", "train", "eval"):
        run_vocfv(stage, *build_tiny_arguments(voc.parent.parent, work_directory="staged"), "--workers", 3)
    np.testing.assert_array_equal(
        read_hdf5_array("staged/scores.h5", "scores"), read_hdf5_array("out/scores.h5", "scores")
    )


@pytest.mark.parametrize(
    ("setting", "expected_stages"),
    [
        ("svm.c=10", []),
        ("eval.metric=area", ALL_STAGES[7:]),
        ("svm.c=3", ALL_STAGES[6:]),
        ("normalize.alpha=0.3", ALL_STAGES[6:]),
        ("encoder.weights=false", ALL_STAGES[3:]),
        ("vocabulary.size=5", ALL_STAGES[2:]),
        ("pca.dim=10", ALL_STAGES[1:]),
        ("descriptor.step=5", ALL_STAGES),
        ("seed=1", ALL_STAGES),
    ],
)
def test_changed_setting_rebuilds_only_dependent_stages(voc, setting, expected_stages):
    run_vocfv("run", *build_tiny_arguments(voc))
    assert parse_executed_stages(run_vocfv("run", *build_tiny_arguments(voc, setting))) == expected_stages


def test_changed_default_invalidates_stage_files(voc):
    run_vocfv("run", *build_tiny_arguments(voc))
    prelude = """
from voc_fv.encoders import normalize
class Normalize(normalize.Normalize):
    per_component: bool = True
normalize.Normalize = Normalize  # before the schema is imported
"""
    assert parse_executed_stages(run_vocfv_in_subprocess(prelude, "run", *build_tiny_arguments(voc))) == ALL_STAGES[6:]


def test_changed_data_rebuilds_only_dependent_stages(voc, rng):
    def run_and_list_stages():
        return parse_executed_stages(run_vocfv("run", *build_tiny_arguments(voc)))

    def replace_image(name):
        """Overwrite the image `name` with new pixels, and restore its timestamps."""
        path = voc / "JPEGImages" / name
        original_stat = path.stat()
        create_striped_image(["down"], rng).save(path)
        os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))

    def edit_class_list(name, old_line, new_line):
        path = voc / "ImageSets/Main" / name
        path.write_text(path.read_text().replace(old_line, new_line))

    run_and_list_stages()
    (voc / "JPEGImages/000001.jpg").touch()
    assert run_and_list_stages() == []
    voc = voc.rename(voc.with_name("moved"))
    assert run_and_list_stages() == ["eval"] and "moved" in Path("out/report.html").read_text()
    (voc / "JPEGImages/000031.jpg").rename(voc / "JPEGImages/000031.jpeg")
    assert run_and_list_stages() == ["eval"] and "000031.jpeg" in Path("out/report.html").read_text()
    replace_image("000030.jpg")
    assert run_and_list_stages() == ["encode test", "eval"]
    edit_class_list("down_test.txt", "000026 -1", "000026  1")
    assert run_and_list_stages() == ["eval"]
    edit_class_list("down_trainval.txt", "000002 -1", "000002  1")
    assert run_and_list_stages() == ["encode folds", "train", "eval"]  # the folds are stratified by label
    replace_image("000003.jpg")
    assert run_and_list_stages() == ALL_STAGES


def test_clean_requires_finished_run_and_leaves_results_up_to_date(voc):
    run_vocfv("extract", *build_tiny_arguments(voc))
    assert "not finished" in run_vocfv("clean", "demo", "--work", "out", expect_failure=True).stderr
    run_vocfv("run", *build_tiny_arguments(voc, "svm.c=5"))
    run_vocfv("train", *build_tiny_arguments(voc))
    assert "not finished" in run_vocfv("clean", "demo", "--work", "out", expect_failure=True).stderr
    run_vocfv("run", *build_tiny_arguments(voc))
    run_vocfv("extract", *build_tiny_arguments(voc, "seed=1"))
    assert "this descriptors.h5" in run_vocfv("clean", *build_tiny_arguments(voc), expect_failure=True).stderr
    run_vocfv("extract", *build_tiny_arguments(voc), "--all")
    run_vocfv("clean", "demo", "--work", "out")
    assert sorted(path.name for path in Path("out").glob("*.h5")) == ["gmm.h5", "model.h5", "pca.h5", "scores.h5"]
    assert parse_executed_stages(run_vocfv("run", *build_tiny_arguments(voc))) == []
    assert parse_executed_stages(run_vocfv("run", *build_tiny_arguments(voc, "svm.c=2"))) == ALL_STAGES[3:]


def test_missing_and_corrupt_files_are_rebuilt(voc):
    run_vocfv("run", *build_tiny_arguments(voc))
    Path("out/gmm.h5").write_bytes(Path("out/gmm.h5").read_bytes()[:900])
    assert "gmm.h5: damaged" in run_vocfv("info", "out/gmm.h5", expect_failure=True).stderr
    Path("out/results.json").unlink()
    assert parse_executed_stages(run_vocfv("run", *build_tiny_arguments(voc))) == ["fit-gmm", "eval"]


def test_file_of_newer_format_is_not_overwritten(voc):
    run_vocfv("run", *build_tiny_arguments(voc))
    with h5py.File("out/model.h5", "r+") as file:
        file.attrs["format_version"] = 99
    assert "newer vocfv" in run_vocfv("run", *build_tiny_arguments(voc), expect_failure=True).stderr


def test_missing_or_stale_input_error_lists_commands_to_run(voc):
    message = run_vocfv("fit-gmm", *build_tiny_arguments(voc), expect_failure=True).stderr
    assert "descriptors.h5 is missing" in message
    suggested_commands = [line for line in message.splitlines() if line.startswith("  vocfv")]
    for command in suggested_commands:
        run_vocfv(*shlex.split(command)[1:])
    run_vocfv("fit-gmm", *build_tiny_arguments(voc))
    message = run_vocfv("encode", *build_tiny_arguments(voc, "pca.dim=8"), expect_failure=True).stderr
    assert "pca.dim changed" in message and "vocfv fit-pca demo" in message


def test_encode_uses_descriptors_stored_by_extract_all(voc, monkeypatch):
    settings = build_tiny_arguments(voc, "pooling.grids=[[2,2]]")
    run_vocfv("run", *settings)
    expected = read_hdf5_array("out/encodings-test.h5", "vectors")
    assert parse_executed_stages(run_vocfv("extract", *settings, "--all")) == ["extract"]
    assert len(read_hdf5_array("out/descriptors.h5", "all/positions")) == 36 * read_results_json()["patches_per_image"]
    Path("out/encodings-test.h5").unlink()
    monkeypatch.setattr("voc_fv.sources.ImageSource.load_file", None)
    run_vocfv("encode", *settings)
    assert compute_relative_error(read_hdf5_array("out/encodings-test.h5", "vectors"), expected) < 1e-4


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGINT"])
@pytest.mark.parametrize(
    ("fatal_call_number", "expected_log"), [(4, "fit-gmm: resuming after 3"), (16, "encode trainval: resuming after 9")]
)
def test_killed_run_resumes_with_identical_scores(voc, signal_name, fatal_call_number, expected_log):
    settings = ("vocabulary.max_iter=6", "vocabulary.tol=0")
    run_vocfv("run", *build_tiny_arguments(voc, *settings, work_directory="uninterrupted"))
    prelude = f"""
import itertools, os, signal, time
from voc_fv.workflow.build import Build
signal.signal(signal.SIGINT, signal.default_int_handler)
call_numbers = itertools.count(1)
def checkpoint_or_send_signal(build):
    if next(call_numbers) < {fatal_call_number}:
        return True
    os.kill(os.getpid(), signal.{signal_name})
    time.sleep(9)
Build.should_checkpoint = checkpoint_or_send_signal
"""
    process = run_vocfv_in_subprocess(prelude, "run", *build_tiny_arguments(voc, *settings))
    assert process.returncode in (-signal.SIGKILL, 130) and "Traceback" not in process.stderr
    assert expected_log in run_vocfv("run", *build_tiny_arguments(voc, *settings)).stderr
    np.testing.assert_array_equal(
        read_hdf5_array("out/scores.h5", "scores"), read_hdf5_array("uninterrupted/scores.h5", "scores")
    )
    assert not list(Path("out").glob("*.partial"))


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX limits")
@pytest.mark.parametrize("setting", ["seed=1", "pca.dim=11", "encoder.weights=false", "eval.metric=area"])
def test_full_disk_leaves_existing_files_intact(voc, setting):
    run_vocfv("run", *build_tiny_arguments(voc))
    original_contents = {path: path.read_bytes() for path in Path("out").glob("*.h5")}
    process = run_vocfv_in_subprocess(
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))",
        "run",
        *build_tiny_arguments(voc, setting),
    )
    assert process.returncode == 1
    assert "cannot write it: File too large" in process.stderr and "Traceback" not in process.stderr
    assert original_contents == {path: path.read_bytes() for path in Path("out").glob("*.h5")}
    run_vocfv("run", *build_tiny_arguments(voc, setting))


def test_insufficient_disk_space_is_reported_before_writing(voc, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: shutil._ntuple_diskusage(9, 9, 2 * 10**6))
    assert "2.0 MB free" in run_vocfv("run", *build_tiny_arguments(voc), expect_failure=True).stderr
    monkeypatch.setattr("voc_fv.support.files.DISK_RESERVE_BYTES", 0)  # now the sample alone would fit
    assert (
        "descriptors.h5: needs" in run_vocfv("extract", *build_tiny_arguments(voc), "--all", expect_failure=True).stderr
    )


def test_concurrent_run_in_same_directory_is_rejected(voc):
    with lock_directory(Path("out")):
        assert "another vocfv is running" in run_vocfv_in_subprocess("", "run", *build_tiny_arguments(voc)).stderr


def test_degenerate_images_keep_their_rows_in_encodings(voc, rng):
    pixels_by_id = {
        "000002": np.full((40, 40), 9),
        "000025": np.zeros((1, 1)),
        "000026": rng.integers(0, 255, (16, 193)),
    }
    for image_id, pixels in pixels_by_id.items():
        Image.fromarray(pixels.astype(np.uint8)).save(voc / f"JPEGImages/{image_id}.jpg")
    assert "encoded as zeros" in run_vocfv("run", *build_tiny_arguments(voc)).stderr
    assert read_hdf5_array("out/encodings-test.h5", "vectors").any(axis=1).tolist() == [row != 1 for row in range(12)]
    assert np.isfinite(read_hdf5_array("out/scores.h5", "scores")).all() and read_results_json()["map"] > 0.7


def test_run_fails_if_images_have_no_descriptors(voc):
    assert (
        "too few, small or flat"
        in run_vocfv("run", *build_tiny_arguments(voc, "descriptor.cell_sizes=[20]"), expect_failure=True).stderr
    )


def test_class_without_positives_is_accepted_only_in_test_split(voc):
    for split, fails in (("test", False), ("trainval", True)):
        path = voc / f"ImageSets/Main/down_{split}.txt"
        path.write_text(path.read_text().replace("  1", " -1"))
        result = run_vocfv("run", *build_tiny_arguments(voc), expect_failure=fails)
        assert "no positive" in result.output
    assert read_results_json()["ap"]["down"] is None and "'down'" in result.stderr
    run_vocfv("run", *build_tiny_arguments(voc, "data.ignore=[down]"))
    assert list(read_results_json()["ap"]) == ["across", "slanted"]


@pytest.mark.parametrize(
    "settings",
    [
        ("descriptor.kind=sift", "pooling.grids=[[1,1],[1,2]]", "svm.c=auto"),
        ("encoder.kind=llc", "pca=null", "vocabulary.size=40"),
        ("encoder.kind=super-vector", "normalize.alpha=1"),
        ("encoder.kind=vlad",),
        ("svm.solver=streaming", "svm.c=auto"),
        ("encoder.kind=bow", "svm.loss=logistic"),
    ],
    ids=" ".join,
)
def test_alternative_methods_train_and_predict(voc, settings):
    run_vocfv("check", *build_tiny_arguments(voc, *settings))
    run_vocfv("run", *build_tiny_arguments(voc, *settings))
    assert read_results_json()["map"] > 0.8
    np.testing.assert_allclose(
        run_predict_for_scores(voc / "JPEGImages/000024.jpg"), read_hdf5_array("out/scores.h5", "scores")[0], atol=1e-3
    )


def test_large_training_set_uses_streaming_solver_and_logs_it(voc, monkeypatch):
    monkeypatch.setattr("voc_fv.classifiers.training.MAX_KERNEL_IMAGES", 23)
    monkeypatch.delattr("voc_fv.classifiers.image_vectors.ImageVectors.compute_kernel_matrix")
    assert "no kernel matrix, since there are over 23 images" in run_vocfv("run", *build_tiny_arguments(voc)).stderr
    assert read_results_json()["map"] > 0.8
    run_vocfv("run", *build_tiny_arguments(voc, work_directory="single-threaded"), "--workers", 1)
    np.testing.assert_array_equal(
        read_hdf5_array("single-threaded/model.h5", "weights"), read_hdf5_array("out/model.h5", "weights")
    )


def test_stage_files_are_portable_between_devices(voc, monkeypatch):
    def run_on_array_device(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr("voc_fv.model.devices.select_device", lambda *_: create_strict_device())
            return run_vocfv(*arguments)

    run_vocfv("run", *build_tiny_arguments(voc))
    cpu_vectors = read_hdf5_array("out/encodings-test.h5", "vectors")
    cpu_scores = read_hdf5_array("out/scores.h5", "scores")
    for name in ("encodings-test.h5", "model.h5", "scores.h5"):
        Path("out", name).unlink()
    assert parse_executed_stages(run_on_array_device("run", *build_tiny_arguments(voc))) == ALL_STAGES[5:]
    assert compute_relative_error(read_hdf5_array("out/encodings-test.h5", "vectors"), cpu_vectors) < 1e-3
    np.testing.assert_allclose(read_hdf5_array("out/scores.h5", "scores"), cpu_scores, atol=5e-3)

    # A refitted mixture differs by rounding, so all vectors that derive from the old one must be recomputed.
    Path("out/gmm.h5").unlink()
    assert parse_executed_stages(run_on_array_device("run", *build_tiny_arguments(voc))) == ALL_STAGES[2:]
    assert parse_executed_stages(run_on_array_device("run", *build_tiny_arguments(voc, "seed=1"))) == ALL_STAGES
    assert (
        parse_executed_stages(run_vocfv("run", *build_tiny_arguments(voc, "seed=1", "encoder.weights=false")))
        == ALL_STAGES[3:]
    )
    assert read_results_json()["map"] > 0.8


def test_demo_succeeds_and_prints_notice():
    result = run_vocfv("demo", "--device", "cpu")
    assert "This was a demo" in result.stdout and read_results_json("work/demo")["map"] > 0.7


def test_importing_cli_does_not_import_heavy_libraries():
    code = "import sys, voc_fv.cli; print({'numpy', 'pydantic', 'h5py'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_sigint_inside_kernel_exits_without_traceback(voc):
    prelude = """
import ctypes, signal
from voc_fv.backend.cpu_kernels.jit import kernel
from voc_fv.vocabularies import em
signal.signal(signal.SIGINT, signal.default_int_handler)
raise_signal = ctypes.CDLL(None)["raise"]
raise_signal.argtypes = [ctypes.c_int]
interrupt_in_kernel = kernel(lambda: raise_signal(2))
em.iter_fit_states = lambda *arguments, **options: interrupt_in_kernel()
"""
    process = run_vocfv_in_subprocess(prelude, "run", *build_tiny_arguments(voc), "--workers", "1")
    assert process.returncode == 130 and "Traceback" not in process.stderr
