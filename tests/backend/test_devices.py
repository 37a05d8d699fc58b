"""Tests of device selection, the `Accelerator` and `scripts/gpu_check.py`."""

import logging
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import h5py
import numpy as np
import pytest
from helpers import build_tiny_arguments, create_strict_device, parse_executed_stages, run_vocfv, stub_cuda_driver
from helpers.references import compute_relative_error

import voc_fv
from voc_fv.api.functions import as_gmm
from voc_fv.backend import Device, array_kernels, create_cpu_device, cuda, select_device, selection, self_test
from voc_fv.backend.linear_scores import LinearScores
from voc_fv.config import load_config
from voc_fv.descriptors import Hog
from voc_fv.errors import DeviceError
from voc_fv.images.views import Views
from voc_fv.model.embedder import FittedChannel
from voc_fv.model.encoding import sample_descriptors
from voc_fv.model.fitting import fit_channel
from voc_fv.vocabularies.gmm import Gmm
from voc_fv.vocabularies.pca import fit_pca
from voc_fv.vocabularies.statistics import Scorer

PASSING_GPU_TEST = "import pytest\n@pytest.mark.gpu\ndef test(): pass"


@pytest.fixture
def patch_open_gpu(monkeypatch, caplog):
    """A function that replaces `cuda.open_gpu` with its argument. The cached GPU is reset around the test."""
    caplog.set_level(logging.INFO, "voc_fv")
    selection._initialize_gpu.cache_clear()
    yield lambda open_gpu: monkeypatch.setattr("voc_fv.backend.cuda.open_gpu", open_gpu)
    selection._initialize_gpu.cache_clear()


def test_auto_selects_a_gpu_that_passes_the_self_test(patch_open_gpu, caplog):
    patch_open_gpu(create_strict_device)
    assert select_device("auto", workers=5).workers == 5
    assert "strict arrays (the self-test matched" in caplog.text


def test_auto_rejects_a_gpu_with_tf32_precision(patch_open_gpu, caplog):
    device = create_strict_device()
    patch_open_gpu(lambda: replace(device, to_host=lambda array: device.to_host(array).astype(np.float16)))
    assert select_device("auto").name == "cpu"
    assert "differs from the CPU by" in caplog.text


def test_auto_rejects_a_gpu_whose_first_kernel_raises(patch_open_gpu, caplog):
    patch_open_gpu(lambda: replace(create_strict_device(), xp=SimpleNamespace()))
    assert select_device("auto").name == "cpu"
    with pytest.raises(DeviceError, match="AttributeError"):
        select_device("cuda")


def test_gpu_without_fused_kernels_is_selected_and_the_reason_is_logged(patch_open_gpu, monkeypatch, caplog):
    patch_open_gpu(create_strict_device)
    runtime = SimpleNamespace(getDeviceProperties=lambda _: {"major": 7, "minor": 5})
    cupy = SimpleNamespace(cuda=SimpleNamespace(runtime=runtime, Device=lambda: SimpleNamespace(id=0)))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    assert select_device("cuda").fused_kernels is None
    reason = "the GPU's compute capability must be at least 8.0; got 7.5"
    assert f"Kernels: array operations (no fused kernels: {reason}" in caplog.text


def test_gpu_is_rejected_if_the_fused_self_test_crashes_it(patch_open_gpu, monkeypatch, caplog):
    device = create_strict_device()
    to_host = MagicMock(side_effect=device.to_host)

    def simulate_crash():
        to_host.side_effect = RuntimeError("an illegal memory access was encountered")
        raise to_host.side_effect

    patch_open_gpu(lambda: replace(device, to_host=to_host))
    monkeypatch.setattr("voc_fv.backend.cuda.create_fused_kernels", simulate_crash)
    assert select_device("auto").name == "cpu"
    with pytest.raises(DeviceError, match=r"illegal memory access.*uninstall Triton"):
        select_device("cuda")


def test_long_compiler_error_is_logged_with_its_start_and_end(patch_open_gpu, monkeypatch, caplog):
    patch_open_gpu(create_strict_device)
    error = RuntimeError("at 12:4:\n" + "a line of the kernel\n" * 100 + "the cause")
    monkeypatch.setattr("voc_fv.backend.cuda.create_fused_kernels", MagicMock(side_effect=error))
    assert select_device("cuda").fused_kernels is None
    message = caplog.messages[-1]
    assert "at 12:4:" in message
    assert message.endswith("the cause)")
    assert len(message) < 500


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("error_factor", "expected_status"), [(1, "fused (the self-test matched"), (np.nan, "array"), (1.001, "array")]
)
def test_fused_kernels_are_selected_only_if_they_pass_the_self_test(
    error_factor, expected_status, patch_open_gpu, monkeypatch, caplog
):
    pytest.importorskip("triton")
    from helpers.simulated_gpu import create_simulated_gpu

    def create_inaccurate_kernel(model: LinearScores, device):
        """Add an error to the log-likelihood of hard assignment, which is the last output of the self-test."""
        offset_error = 50 * (error_factor - 1) * model.hard_assignment
        return array_kernels.PosteriorKernel(replace(model, offsets=model.offsets + offset_error), device)

    gpu = create_simulated_gpu(truncate_products=True)
    kernels = gpu.fused_kernels
    if error_factor != 1:
        kernels = SimpleNamespace(**vars(array_kernels))
        setattr(kernels, array_kernels.PosteriorKernel.__name__, create_inaccurate_kernel)
    patch_open_gpu(lambda: replace(gpu, fused_kernels=None))
    monkeypatch.setattr("voc_fv.backend.cuda.create_fused_kernels", lambda: kernels)
    assert select_device("auto").fused_kernels is (kernels if error_factor == 1 else None)
    assert f"Kernels: {expected_status}" in caplog.text


@pytest.mark.parametrize("initial_value", [None, "1"])
def test_tf32_is_disabled_for_the_first_matmul_and_then_restored(initial_value, monkeypatch):
    if initial_value is None:
        monkeypatch.delenv("CUPY_TF32", raising=False)
    else:
        monkeypatch.setenv("CUPY_TF32", initial_value)
    values_during_matmul = []
    cupy = MagicMock()
    cupy.ones().__matmul__.side_effect = lambda _: values_during_matmul.append(os.environ["CUPY_TF32"])
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setitem(sys.modules, "array_api_compat.cupy", np)
    cuda.open_gpu()
    assert values_during_matmul == ["0"]
    assert os.environ.get("CUPY_TF32") == initial_value


def test_opening_the_gpu_modifies_no_other_environment_variable(monkeypatch):
    monkeypatch.delenv("CUPY_TF32", raising=False)
    monkeypatch.setitem(sys.modules, "cupy", MagicMock())
    monkeypatch.setitem(sys.modules, "array_api_compat.cupy", np)
    with monkeypatch.context() as patch:
        patch.setattr(os, "putenv", putenv := MagicMock())
        patch.setattr(os, "unsetenv", unsetenv := MagicMock())
        cuda.open_gpu()
    assert [os.fsdecode(call.args[0]) for call in putenv.mock_calls + unsetenv.mock_calls] == ["CUPY_TF32"] * 2


def test_concurrent_device_selection_opens_the_gpu_once(patch_open_gpu):
    barrier = threading.Barrier(4)
    opened_devices = []

    def open_gpu():
        time.sleep(0.05)  # lets the other threads run
        opened_devices.append(create_strict_device())
        return opened_devices[-1]

    def select_concurrently(device_name):
        barrier.wait()
        return select_device(device_name).name

    patch_open_gpu(open_gpu)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(select_concurrently, ["cuda"] * 4)) == ["strict"] * 4
    assert len(opened_devices) == 1


def test_cuda_without_cupy_fails_before_writing_output(patch_open_gpu, monkeypatch, voc):
    monkeypatch.setitem(sys.modules, "cupy", None)
    message = run_vocfv("run", *build_tiny_arguments(voc), "--device", "cuda", expect_failure=True).stderr
    assert "CuPy is not installed" in message
    assert 'pip install ".[cuda12]"' in message
    assert not Path("out").exists()


def test_block_row_count_scales_with_free_memory():
    row_counts = [create_strict_device(byte_count).get_block_row_count(512) for byte_count in (0, 2**26, 2**28, 2**40)]
    assert row_counts == [1, 1024, 4096, 2**17]


def test_strict_device_rejects_host_arrays():
    with pytest.raises((TypeError, ValueError, RuntimeError)):
        create_strict_device().to_device(np.ones(3)) + np.ones(3)


@pytest.mark.gpu
def test_cupy_tf32_environment_variable_does_not_reduce_precision():
    try:
        select_device("cuda")
    except DeviceError:
        pytest.skip("no usable GPU")
    code = f"""
from voc_fv.backend import select_device
from {self_test.__name__} import measure_matmul_error
print(measure_matmul_error(select_device("cuda")))"""
    environment = os.environ | {"CUPY_TF32": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    assert float(subprocess.check_output([sys.executable, "-c", code], env=environment)) < 2e-6


def run_gpu_check(*arguments, setup_code=""):
    """Run `setup_code` and then `scripts/gpu_check.py` with `arguments` in a subprocess, and return its result."""
    scripts_directory = Path(__file__).parents[2] / "scripts"
    code = f"{setup_code}\nimport runpy; runpy.run_module('gpu_check', run_name='__main__')"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(scripts_directory), *sys.path])}
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, env=environment)


def test_gpu_check_passes_in_the_interpreter_without_pytorch():
    pytest.importorskip("triton")
    Path("test_one.py").write_text(PASSING_GPU_TEST)
    setup_code = f"from {stub_cuda_driver.__name__} import block_pytorch_import; block_pytorch_import()"
    process = run_gpu_check("--rehearse", "--tests", "test_one.py", setup_code=setup_code)
    assert process.returncode == 0, process.stdout + process.stderr
    for expected_text in (
        "against float64",
        "not timed: no PyTorch",
        "| fused kernels | array kernels |",
        "(in use)",
        "1 passed",
    ):
        assert expected_text in process.stdout


def run_gpu_check_test_step(device_name):
    """Run only the pytest step of `gpu_check.py`, on the current directory and the device `device_name`."""
    setup_code = f"""
import types, gpu_check
table = gpu_check.ResultTable()
gpu_check.run_gpu_tests(table, types.SimpleNamespace(name={device_name!r}), ["."])
table.exit_with_status()"""
    Path("test_one.py").write_text(PASSING_GPU_TEST)
    return run_gpu_check(setup_code=setup_code)


def test_gpu_check_fails_if_the_pytest_process_has_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    process = run_gpu_check_test_step("cuda")
    assert process.returncode == 1
    assert "No usable GPU" in process.stderr
    assert "MISSED" in process.stdout


def test_gpu_check_runs_the_remaining_tests_after_an_import_error():
    Path("test_missing_dependency.py").write_text("import a_package_that_is_not_installed")
    process = run_gpu_check_test_step("cpu")
    assert process.returncode == 1
    assert "1 passed" in process.stdout
    assert "1 error" in process.stdout


def test_gpu_check_fails_without_a_gpu():
    process = run_gpu_check(setup_code="import sys; sys.modules['cupy'] = None")
    assert process.returncode == 1
    assert process.stderr.startswith("Error: No usable GPU: CuPy is not installed")


def test_cpu_reuses_the_stage_files_of_an_accelerator(accelerator, voc, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("voc_fv.model.devices.select_device", lambda *_: accelerator)
        for stage in ("extract", "fit-pca", "fit-gmm", "encode"):
            run_vocfv(stage, *build_tiny_arguments(voc))
    Path("out/encodings-test.h5").rename("accelerator.h5")
    assert parse_executed_stages(run_vocfv("encode", *build_tiny_arguments(voc))) == ["encode test"]
    with h5py.File("accelerator.h5") as accelerator_file, h5py.File("out/encodings-test.h5") as cpu_file:
        assert compute_relative_error(accelerator_file["vectors"], cpu_file["vectors"]) < 1e-3


def test_sums_are_independent_of_block_and_filter_band_size(photograph, monkeypatch):
    gmm = as_gmm(voc_fv.GaussianMixture(8, max_iter=2, random_state=0).fit(voc_fv.dense_hog(photograph).vectors))

    def compute_feature_sums(device):
        block = next(Hog().extract_blocks(photograph, replace(device, get_free_bytes=lambda: 2**30)))
        return Scorer(gmm.to_linear_scores(device), device).sum_statistics([block.vectors]).sums

    expected = compute_feature_sums(create_strict_device())
    monkeypatch.setattr("voc_fv.backend.array_kernels.FILTER_BAND_ROWS", 16)
    assert compute_relative_error(compute_feature_sums(create_strict_device(2**22)), expected) < 1e-5


@pytest.fixture
def device_and_synchronizations(monkeypatch):
    """A strict device, and a list that gets an entry for each operation that would synchronize a GPU with the host."""
    device = create_strict_device(2**32)
    synchronizations = []

    def record_calls(function):
        def wrapper(array):
            synchronizations.append(function)
            return function(array)

        return wrapper

    array_class = type(device.to_device(0.0))
    for method_name in ("__bool__", "__float__", "__int__", "__index__"):
        monkeypatch.setattr(array_class, method_name, record_calls(getattr(array_class, method_name)))
    return replace(device, to_host=record_calls(device.to_host)), synchronizations


def make_small_channel(photograph, *overrides) -> FittedChannel:
    """Return an `exp2` channel with the config `overrides`, and 8 dimensions and 4 Gaussians from `photograph`."""
    channel = load_config("exp2", ["pca.dim=8", "descriptor.step=6", *overrides]).all_channels[""]
    patches = channel.descriptor.extract_patches(photograph, create_cpu_device())
    pca = fit_pca([patches.vectors], 8, create_cpu_device())
    rows = channel.create_projector(pca, create_cpu_device())(
        channel.descriptor.normalize_frames(patches, *photograph.shape)
    ).astype(np.float64)
    return FittedChannel(channel, pca, Gmm(np.full(4, 0.25), rows[::100][:4], np.tile(rows.var(axis=0), (4, 1))))


def test_host_does_not_synchronize_per_block(photograph, device_and_synchronizations, rng):
    device, synchronizations = device_and_synchronizations
    channel = make_small_channel(photograph)
    channel.create_image_encoder(channel.settings.descriptor, Views(), device)(photograph)
    assert len(synchronizations) == 3  # the low-contrast mask, the finiteness check and the final vector
    synchronizations.clear()
    Scorer(channel.vocabulary.to_linear_scores(device), device).sum_statistics(
        list(rng.normal(size=(20, 10, 8)).astype(np.float32))
    )
    assert len(synchronizations) <= 4


@pytest.mark.parametrize("overrides", [[], ["pca.whiten=0.5", "append=[position]", "pooling.grids=[[1,1],[3,1]]"]])
def test_projection_in_the_descriptor_kernel_matches_cpu(overrides, photograph, accelerator):
    image = photograph.copy()
    image[:60] = 0  # low-contrast patches are dropped
    channel = make_small_channel(photograph, *overrides)
    actual = channel.create_image_encoder(channel.settings.descriptor, Views(), accelerator)(image)
    expected = channel.create_image_encoder(channel.settings.descriptor, Views(), create_cpu_device())(image)
    assert compute_relative_error(actual, expected) < 1e-4


def test_anchor_pruning_applies_on_cpu_but_not_on_accelerator(photograph, accelerator):
    hog = Hog(cell_sizes=[8], step=2)
    settings = load_config("exp2", ["pca.dim=8", "vocabulary.size=64", "vocabulary.max_iter=2"]).all_channels[""]
    channel = fit_channel(
        settings, sample_descriptors(hog, 0, create_cpu_device(), photograph, 2000, 0), 0, create_cpu_device()
    )[0]

    def uses_anchor_pruning(device):
        default_vector = channel.create_image_encoder(hog, Views(), device)(photograph)
        exact_vector = replace(channel, without_anchors=True).create_image_encoder(hog, Views(), device)(photograph)
        return not np.array_equal(default_vector, exact_vector)

    assert uses_anchor_pruning(create_cpu_device())
    assert not uses_anchor_pruning(accelerator)


def test_masks_copied_in_batches_keep_their_order_and_values(rng):
    device: Device = create_strict_device(2**12)
    masks = [rng.random(size) < 0.5 for size in (100, 1, 200, 50, 7)]
    host_pairs = device.copy_masks_to_host(enumerate(map(device.to_device, masks)), floats_per_row=1)
    actual = [(index, mask.tolist()) for index, mask in host_pairs]
    expected = [(index, mask.tolist()) for index, mask in enumerate(masks)]
    assert actual == expected
