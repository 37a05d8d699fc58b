"""Compiles and launches the fused kernels for three GPU architectures, on a stub driver that computes nothing."""

import json
import os
import subprocess
import sys

import pytest
from helpers import stub_cuda_driver

triton = pytest.importorskip("triton")

MATMUL_KERNELS = {"compute_row_normalizers", "sum_row_chunks", "compute_patch_descriptors"}
OTHER_KERNELS = {"split_rows", "merge_chunk_sums", "filter_lines"}


@pytest.mark.parametrize(("capability", "shared_memory_kib"), [(80, 163), (89, 99), (90, 227)])
def test_kernels_compile_fit_in_shared_memory_and_launch_without_pytorch(capability, shared_memory_kib, tmp_path):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "TRITON_CACHE_DIR": str(tmp_path.parent / "triton"),
    }
    command = [sys.executable, stub_cuda_driver.__file__, str(capability), str(shared_memory_kib), tmp_path]
    report = json.loads(subprocess.check_output(command, env=environment))
    is_hopper = capability == 90
    assert report["launch_count"] == (19 if is_hopper else 8)
    assert report["stream"] == stub_cuda_driver.STREAM_HANDLE
    assert {kernel["name"] for kernel in report["kernels"]} == MATMUL_KERNELS | OTHER_KERNELS
    kernel_without_projection = report["kernels"][-1] if is_hopper else None  # it has no matrix product
    for kernel in report["kernels"]:
        assert kernel["target"] == capability
        assert kernel["shared_memory_bytes"] <= 1024 * shared_memory_kib
        if kernel["name"] in MATMUL_KERNELS and kernel is not kernel_without_projection:
            assert kernel["mma_instructions"] == ["wgmma" if is_hopper else "mma"]
        if is_hopper and triton.__version__.startswith("3.9."):  # the version in CI; others allocate differently
            assert kernel["spilled_bytes"] == 0, kernel
