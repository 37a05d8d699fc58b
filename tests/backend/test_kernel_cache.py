"""Tests of the disk cache of compiled kernels, and of the memory that importing the backend allocates."""

import os
import subprocess
import sys
from pathlib import Path

import voc_fv

KERNEL_IMPORT = "from voc_fv.backend.cpu_kernels.jit import kernel\n"


def run_python(code, module_directory):
    """Run `code` in a subprocess that can import from `module_directory`, and return its stdout split at whitespace."""
    python_path = os.pathsep.join([str(module_directory), str(Path(voc_fv.__file__).parents[1])])
    command = [sys.executable, "-B", "-c", code]
    return subprocess.check_output(command, env=os.environ | {"PYTHONPATH": python_path}, text=True).split()


def test_cache_is_invalidated_when_a_callee_in_another_file_changes(tmp_path):
    (tmp_path / "outer.py").write_text(f"{KERNEL_IMPORT}from inner import inner\n@kernel\ndef outer(): return inner()")

    def get_result_and_cache_hits(return_value):
        (tmp_path / "inner.py").write_text(f"{KERNEL_IMPORT}@kernel\ndef inner(): return {return_value}")
        return run_python("from outer import outer; print(outer(), len(outer.stats.cache_hits))", tmp_path)

    assert get_result_and_cache_hits(return_value=1) == ["1", "0"]
    assert get_result_and_cache_hits(return_value=1) == ["1", "1"]
    assert get_result_and_cache_hits(return_value=2) == ["2", "0"]


def test_importing_the_backend_allocates_less_than_16_mib(tmp_path):
    code = """
import numpy, tracemalloc
tracemalloc.start()
import voc_fv.backend
print(tracemalloc.get_traced_memory()[1])"""
    (peak_bytes,) = run_python(code, tmp_path)
    assert int(peak_bytes) < 2**24


def test_cache_separates_vector_widths_with_a_generic_target(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    imports = f"{KERNEL_IMPORT}from voc_fv.backend.cpu_kernels.product import PANEL_BYTES\n"
    (tmp_path / "panel.py").write_text(f"{imports}@kernel\ndef get_panel_bytes(): return PANEL_BYTES")

    def get_panel_bytes_and_cache_hits(has_avx512):
        code = f"""
import llvmlite.binding as llvm
features = llvm.get_host_cpu_features()
features["avx512f"] = {has_avx512}
llvm.get_host_cpu_features = lambda: features
from panel import get_panel_bytes
print(get_panel_bytes(), len(get_panel_bytes.stats.cache_hits))"""
        return run_python(code, tmp_path)

    assert get_panel_bytes_and_cache_hits(has_avx512=False) == ["64", "0"]
    assert get_panel_bytes_and_cache_hits(has_avx512=True) == ["256", "0"]
    assert get_panel_bytes_and_cache_hits(has_avx512=False) == ["64", "1"]
