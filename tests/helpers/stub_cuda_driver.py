"""Runs the fused kernels of the config `exp2` through Triton's real compiler and launcher, without a GPU.

Arguments: COMPUTE_CAPABILITY SHARED_MEMORY_KIB BUILD_DIRECTORY

NumPy replaces CuPy, a stub library that computes nothing replaces NVIDIA's driver, and importing PyTorch is blocked.
The script prints the launched kernels as JSON.
"""

import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

STREAM_HANDLE = 7
# The attribute numbers are those of cuda.h. Every other driver function returns success.
STUB_DRIVER_SOURCE = """
int launch_count, stream;
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return 0; }
/* With one device Triton uses its default driver, and with none it uses _CupyDriver. */
int cuDeviceGetCount(int *count) { *count = CAPABILITY == 90; return 0; }
int cuModuleLoadData(long *module) { *module = 1; return 0; }
int cuFuncGetAttribute(int *value, int attribute) { *value = attribute == 0 ? 1024 : 0; return 0; }
int cuDeviceGetAttribute(int *value, int attribute) {
  *value = attribute == 75 ? CAPABILITY / 10 : attribute == 76 ? CAPABILITY % 10 : SHARED_MEMORY_BYTES;
  return 0;
}
int cuLaunchKernelEx(long *config) { launch_count++; stream = config[4]; return 0; }
"""


def load_stub_driver(capability: int, shared_memory_bytes: int, build_directory: Path) -> ctypes.CDLL:
    """Compile and load a stub libcuda in `build_directory` that reports `capability` and `shared_memory_bytes`."""
    from triton.backends import nvidia

    header = (Path(nvidia.__file__).parent / "include/cuda.h").read_text()
    function_names = {name for name in re.findall(r"CUDAAPI (cu\w+)\(", header) if f"{name}(" not in STUB_DRIVER_SOURCE}
    function_names |= {f"{name}_v2" for name in function_names}
    source = STUB_DRIVER_SOURCE + "".join(f"int {name}() {{ return 0; }}\n" for name in function_names)
    options = [f"-DCAPABILITY={capability}", f"-DSHARED_MEMORY_BYTES={shared_memory_bytes}", "-Wl,-soname,libcuda.so.1"]
    library_path = build_directory / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", *options, "-o", library_path, "-xc", "-"]
    subprocess.run(command, input=source.encode(), check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = str(build_directory)
    return ctypes.CDLL(library_path)


class FakeCupyArray(np.ndarray):
    """A NumPy array that exposes its address as `data.ptr`, like a CuPy array."""

    @property
    def data(self):
        return SimpleNamespace(ptr=self.ctypes.data)


def create_fake_cupy():
    """Return a NumPy-based replacement for the parts of the `cupy` module that `CupyLauncher` uses."""

    def wrap_constructor(constructor):
        return lambda *arguments: constructor(*arguments).view(FakeCupyArray)

    cuda = SimpleNamespace(
        runtime=SimpleNamespace(getDevice=lambda: 0, setDevice=lambda _: None),
        get_current_stream=lambda: SimpleNamespace(ptr=STREAM_HANDLE),
    )
    return SimpleNamespace(
        ndarray=FakeCupyArray,
        cuda=cuda,
        empty=wrap_constructor(np.zeros),
        asarray=wrap_constructor(np.asarray),
        ascontiguousarray=wrap_constructor(np.ascontiguousarray),
    )


def launch_kernels(launcher, all_variants: bool) -> None:
    """Launch the kernels of the config `exp2` on `launcher`, and their other specializations if `all_variants`."""
    from voc_fv.backend import Device
    from voc_fv.backend.gpu_kernels import FusedKernels
    from voc_fv.backend.projection import Projection
    from voc_fv.vocabularies.gmm import Gmm
    from voc_fv.vocabularies.kmeans import Codebook

    class FakeDevice(Device):
        def to_device(self, array, dtype=np.float32):
            return launcher.as_contiguous(array, dtype)

        def get_block_row_count(self, floats_per_row):
            return 2**17

    device = FakeDevice("cuda", "stub driver", 1)
    kernels = FusedKernels(launcher)
    allocate = launcher.allocate_array
    centers = np.random.default_rng(0).normal(size=(512, 96))
    cells = allocate((2500, 9))
    corners = allocate(100, np.int64)
    offsets = allocate(16, np.int64)
    weights = allocate(144)

    def sum_posteriors(vocabulary: Gmm | Codebook):
        kernels.PosteriorKernel(vocabulary.to_linear_scores(device), device).compute_sums(
            allocate((1000, len(vocabulary.origin)))
        )

    sum_posteriors(Gmm(np.full(512, 1 / 512), centers, np.ones_like(centers)))
    kernels.apply_separable_filter(allocate((50, 50, 9)), np.ones(8, np.float32), 2, np.arange(20))
    projection = Projection(allocate(144), allocate((144, 96)))
    kernels.compute_projected_histograms(cells, corners, offsets, weights, 0.2, True, projection)
    if all_variants:
        sum_posteriors(Codebook(centers))  # hard assignment
        sum_posteriors(Codebook(np.tile(centers, 4)))  # wide rows, like a network's, scored segment by segment
        kernels.compute_patch_histograms(cells, corners, offsets, weights, 0.2, True)  # no projection


def inspect_kernel(kernel, build_directory: Path) -> dict:
    """Return the target and resource usage of the compiled `kernel`. Its cubin is written to `build_directory`."""
    from triton import knobs

    cubin_path = build_directory / "cubin"
    cubin_path.write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin_path], text=True)
    return {
        "name": kernel.name,
        "target": kernel.metadata.target.arch,
        "shared_memory_bytes": kernel.metadata.shared,
        "register_count": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "mma_instructions": sorted(set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", kernel.asm["ptx"]))),
    }


def block_pytorch_import() -> None:
    """Make `import torch` raise `ModuleNotFoundError` in this process."""

    def find_spec(name, *_):
        if name == "torch":
            raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, SimpleNamespace(find_spec=find_spec))


def main(capability: int, shared_memory_bytes: int, build_directory: Path) -> None:
    block_pytorch_import()
    driver = load_stub_driver(capability, shared_memory_bytes, build_directory)
    from triton.compiler import CompiledKernel

    from voc_fv.backend.gpu_kernels.launching import CupyLauncher

    launched_kernels = []
    original_getitem = CompiledKernel.__getitem__

    def record_launch(kernel, grid):
        launched_kernels.append(kernel)
        return original_getitem(kernel, grid)

    CompiledKernel.__getitem__ = record_launch
    major, minor = divmod(capability, 10)
    properties = {
        "multiProcessorCount": 132,
        "sharedMemPerBlockOptin": shared_memory_bytes,
        "major": major,
        "minor": minor,
    }
    # Each variant takes seconds to compile, so only one architecture gets all of them.
    launch_kernels(CupyLauncher(create_fake_cupy(), properties), all_variants=capability == 90)
    report = {name: ctypes.c_int.in_dll(driver, name).value for name in ("launch_count", "stream")}
    report["kernels"] = [inspect_kernel(kernel, build_directory) for kernel in dict.fromkeys(launched_kernels)]
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), 1024 * int(sys.argv[2]), Path(sys.argv[3]))
