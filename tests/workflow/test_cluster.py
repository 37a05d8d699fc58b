"""Runs with `--scheduler`, on a real Dask scheduler and two worker processes on loopback."""

import shutil
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import build_tiny_arguments, read_hdf5_array, read_results_json, run_vocfv, run_vocfv_in_subprocess
from helpers.bags import make_bag_arguments, write_bags
from helpers.local_dask import LocalDask
from helpers.objects import WINDOW_SETTINGS, write_object_dataset

import voc_fv
from voc_fv.workflow.build import Build
from voc_fv.workflow.executors import dask_client, dask_worker

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
SETTINGS = (
    "vocabulary.max_iter=6",
    "vocabulary.tol=0",
    "vocabulary.samples=9000",
    "descriptor.step=2",
    "append=[position]",
)


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with LocalDask(tmp_path_factory.mktemp("dask")) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    shared_cluster.ensure_workers(2)
    return shared_cluster


@pytest.fixture(scope="module")
def local_result(clean_voc, tmp_path_factory):
    """The scores and the mAP of a run without a cluster."""
    work_directory = tmp_path_factory.mktemp("local")
    run_vocfv("run", *build_tiny_arguments(clean_voc, *SETTINGS, work_directory=work_directory))
    return read_hdf5_array(work_directory / "scores.h5", "scores"), read_results_json(work_directory)["map"]


def run_on_cluster(cluster, voc, fails=False):
    return run_vocfv("run", *build_tiny_arguments(voc, *SETTINGS), "--scheduler", cluster.address, expect_failure=fails)


def assert_matches_local_result(local_result):
    expected_scores, expected_map = local_result
    np.testing.assert_allclose(read_hdf5_array("out/scores.h5", "scores"), expected_scores, atol=1e-3)
    assert read_results_json()["map"] == pytest.approx(expected_map)


def test_workers_read_local_feature_files(cluster, monkeypatch):
    bags = write_bags("bags")
    run_vocfv("run", *make_bag_arguments(bags, work_directory="local"))
    monkeypatch.setattr("voc_fv.sources.BagSource.load_file", None)
    run_vocfv("run", *make_bag_arguments(bags), "--scheduler", cluster.address)
    np.testing.assert_allclose(
        read_hdf5_array("out/scores.h5", "scores"), read_hdf5_array("local/scores.h5", "scores"), atol=1e-3
    )


def test_workers_train_and_score_windows(cluster, monkeypatch):
    data_root = write_object_dataset(Path("photos"), 9, 3)
    settings = (*WINDOW_SETTINGS, "windows.passes=1")
    run_vocfv("run", *build_tiny_arguments(data_root, *settings))
    local_vectors = read_hdf5_array("out/windows-test.h5", "vectors")
    for path in Path("out").glob("windows*.h5"):
        path.unlink()
    monkeypatch.setattr("voc_fv.sources.ImageSource.load_file", None)
    run_vocfv("windows", *build_tiny_arguments(data_root, *settings), "--scheduler", cluster.address)
    np.testing.assert_allclose(read_hdf5_array("out/windows-test.h5", "vectors"), local_vectors, atol=1e-5)


def test_workers_do_the_computation_and_match_local_run(cluster, voc, local_result, monkeypatch):
    # Disabled in this process only, so the run succeeds only if the workers read the images and hold the sample.
    monkeypatch.setattr("voc_fv.sources.ImageSource.load_file", None)
    monkeypatch.setattr("voc_fv.workflow.outputs.create_file_explainer", lambda *_: None)  # it loads images locally
    monkeypatch.setattr(dask_worker.Shard, "__init__", None)
    monkeypatch.setattr(dask_client, "REDUCTION_FAN_IN", 2)
    submitted_functions = []
    submit_task = dask_client.DaskExecutor.submit_task

    def record_and_submit(executor, function, *arguments):
        submitted_functions.append(function.func)
        return submit_task(executor, function, *arguments)

    monkeypatch.setattr(dask_client.DaskExecutor, "submit_task", record_and_submit)
    run_on_cluster(cluster, voc.relative_to(Path.cwd()))
    assert_matches_local_result(local_result)
    assert "Dask cluster of CPU, 2 threads" in read_results_json()["device"]
    shard_count = submitted_functions.count(dask_worker.Shard)
    assert submitted_functions.count(dask_worker.Shard.compute_statistics) == 6 * shard_count > 6
    assert dask_worker.sum_statistics in submitted_functions


@pytest.mark.parametrize(("stage", "fatal_call_number"), [("fit-gmm", 3), ("encode", 2)])
def test_run_survives_killed_worker(cluster, voc, local_result, monkeypatch, stage, fatal_call_number):
    calling_stages = []

    def kill_worker_once(build):
        calling_stages.append(build.target.stage)
        if build.target.stage == stage and calling_stages.count(stage) == fatal_call_number:
            cluster.kill_busiest_worker()

    monkeypatch.setattr(Build, "should_checkpoint", kill_worker_once)
    run_on_cluster(cluster, voc)
    assert len(cluster.workers) == 1
    assert_matches_local_result(local_result)


def test_run_resumes_after_client_is_killed(cluster, voc, local_result):
    prelude = """
import itertools, os, signal
from voc_fv.workflow.build import Build
call_numbers = itertools.count(1)
def checkpoint_or_kill(build):
    if next(call_numbers) < 16:
        return True
    os.kill(os.getpid(), signal.SIGKILL)
Build.should_checkpoint = checkpoint_or_kill
"""
    process = run_vocfv_in_subprocess(
        prelude, "run", *build_tiny_arguments(voc, *SETTINGS), "--scheduler", cluster.address
    )
    assert process.returncode == -signal.SIGKILL
    assert "encode trainval: resuming after 9" in run_on_cluster(cluster, voc).stderr
    assert_matches_local_result(local_result)


@pytest.mark.skipif(not Path("/proc/self/cwd").exists(), reason="needs a path that differs between processes")
def test_worker_without_access_to_images_is_reported(cluster, voc):
    message = run_on_cluster(cluster, Path("/proc/self/cwd", voc.relative_to(Path.cwd())), fails=True).stderr
    assert "Worker tcp://127.0.0.1" in message and "000000.jpg" in message and "same path on every worker" in message
    assert not list(Path("out").glob("*.h5"))


def test_every_image_digest_is_verified_on_its_worker(cluster, voc, monkeypatch):
    image_path = voc / "JPEGImages/000007.jpg"

    def overwrite_image(executor):
        shutil.copy(image_path.with_stem("000008"), image_path)

    monkeypatch.setattr(dask_client.DaskExecutor, "check_workers", overwrite_image)
    assert f"has a different file at {image_path}" in run_on_cluster(cluster, voc, fails=True).stderr


def test_worker_with_different_code_version_is_rejected(cluster, voc):
    modified_package = shutil.copytree(Path(voc_fv.__file__).parent, Path("other/voc_fv").absolute())
    with (modified_package / "normalize.py").open("a") as file:
        file.write("# changed\n")
    cluster.add_worker(modified_package.parent)
    try:
        message = run_on_cluster(cluster, voc, fails=True).stderr
    finally:
        cluster.kill_worker(cluster.workers[-1])
    assert "Worker tcp://127.0.0.1" in message and "Install the same on both" in message


def test_unreachable_scheduler_is_reported(voc, monkeypatch):
    monkeypatch.setattr(dask_client, "CONNECT_TIMEOUT_SECONDS", 1)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{unused_socket.getsockname()[1]}", "nonsense://"):
            assert (
                f"{address}: cannot reach"
                in run_vocfv("run", *build_tiny_arguments(voc), "--scheduler", address, expect_failure=True).stderr
            )


def test_port_of_non_scheduler_server_is_reported(cluster, voc):
    with cluster.create_client() as client, socket.create_server(("127.0.0.1", 0)) as silent_server:
        for address in (next(iter(client.nthreads())), f"127.0.0.1:{silent_server.getsockname()[1]}"):
            prelude = "from voc_fv.workflow.executors import dask_client; dask_client.CONNECT_TIMEOUT_SECONDS = 2"
            process = run_vocfv_in_subprocess(prelude, "run", *build_tiny_arguments(voc), "--scheduler", address)
            assert process.returncode == 1 and "cannot reach" in process.stderr and "Traceback" not in process.stderr


def test_lost_scheduler_connection_is_reported(voc, tmp_path, monkeypatch):
    with LocalDask(tmp_path) as cluster:
        assert "nowhere" in run_on_cluster(cluster, "nowhere", fails=True).stderr  # without waiting for a worker
        cluster.ensure_workers(1)
        monkeypatch.setattr(Build, "should_checkpoint", lambda build: cluster.scheduler.kill())
        assert "lost the connection to the scheduler" in run_on_cluster(cluster, voc, fails=True).stderr


def test_missing_cluster_extra_error_includes_install_command(voc, monkeypatch):
    monkeypatch.setattr(dask_client, "find_spec", lambda name: None)
    assert (
        'pip install ".[cluster]"'
        in run_vocfv("run", *build_tiny_arguments(voc), "--scheduler", "127.0.0.1:1", expect_failure=True).stderr
    )


def test_local_run_does_not_import_dask(voc):
    prelude = "import sys; sys.modules['dask'] = sys.modules['distributed'] = None"
    assert run_vocfv_in_subprocess(prelude, "run", *build_tiny_arguments(voc)).returncode == 0
