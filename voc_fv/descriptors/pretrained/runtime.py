"""Selects the device, the precision, the thread count and the kernels with which a network runs."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch

TYPICAL_GRID_SIZE = 24  # the cells per side of a layer's input: a hint for the layout of its weights, not a limit
NO_FUSED_ACTIVATION: tuple = ("none", [], "")  # the last arguments of oneDNN's pointwise kernels


class RuntimeConfig(NamedTuple):
    """The PyTorch device and the precision of a network."""

    device: str  # "cpu" or "cuda"
    precision: str  # "float32", "bfloat16" or "int16", which applies to linear layers only and leaves the rest float32

    @property
    def dtype(self) -> "torch.dtype":
        """The dtype of the weights and the inputs."""
        import torch

        return torch.bfloat16 if self.precision == "bfloat16" else torch.float32


def select_runtime_config(device_name: str, allow_int16: bool = True) -> RuntimeConfig:
    """Return the fastest configuration for the vocfv device `device_name`, excluding int16 unless `allow_int16`.

    "cuda" falls back to the CPU if PyTorch cannot use the GPU, as when CuPy is installed with a CPU build of PyTorch.
    """
    if device_name == "cuda" and find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            return RuntimeConfig("cuda", "float32")
    precision = select_cpu_precision()
    if precision == "int16" and not allow_int16:
        precision = "float32"
    return RuntimeConfig("cpu", precision)


def select_cpu_precision() -> str:
    """Return the precision in which this CPU multiplies matrices fastest."""
    from voc_fv.backend.cpu_kernels.product import is_int16_fast

    if _has_cpu_feature("avx512bf16"):
        return "bfloat16"
    return "int16" if is_int16_fast() else "float32"


@cache
def _has_cpu_feature(feature: str) -> bool:
    """Return whether this CPU has the instruction set extension that LLVM calls `feature`."""
    from llvmlite.binding import get_host_cpu_features

    return bool(get_host_cpu_features().get(feature))


@contextmanager
def limit_torch_threads(thread_count: int) -> Iterator[None]:
    """Limit PyTorch to `thread_count` threads. By default, it starts one per core for each thread that calls it."""
    import torch

    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def prepare_for_inference(network: "torch.nn.Module", runtime_config: RuntimeConfig) -> "torch.nn.Module":
    """Return `network` in eval mode, converted for `runtime_config`, and with optimized layers on a CPU."""
    import torch

    from voc_fv.backend.cpu_kernels.product import LANES

    network = network.to(runtime_config.device, runtime_config.dtype).to(memory_format=torch.channels_last)
    network.eval().requires_grad_(False)
    if runtime_config.device != "cpu":
        return network
    precision = runtime_config.precision
    use_onednn = _is_onednn_available(precision)
    # Without AMX, the best layout of a convolution's weights depends on the input size, and a wrong layout is slow.
    pack_convolutions = use_onednn and precision == "bfloat16" and _has_cpu_feature("amx-bf16")
    for layer in network.modules():
        if type(layer) is torch.nn.Linear:  # a subclass may override `forward`
            if precision == "int16" and layer.in_features % LANES == 0:
                _quantize_linear_layer(layer)
            elif use_onednn:
                _pack_linear_layer(layer)
        elif type(layer) is torch.nn.Conv2d and pack_convolutions:
            _pack_convolution_layer(layer)
    return network


def use_fastest_attention(runtime_config: RuntimeConfig) -> AbstractContextManager:
    """Return a context manager in which a forward pass uses the fastest attention kernel for `runtime_config`."""
    is_cpu_bfloat16 = runtime_config == RuntimeConfig("cpu", "bfloat16")
    if is_cpu_bfloat16 and _is_onednn_available("bfloat16") and not _has_cpu_feature("amx-bf16"):
        from voc_fv.descriptors.pretrained.attention import PerHeadAttentionMode

        return PerHeadAttentionMode()
    return nullcontext()


def _is_onednn_available(precision: str) -> bool:
    """Return whether oneDNN supports `precision`. It is the kernel library of PyTorch's x86 builds, which have MKL."""
    import torch

    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    return precision != "bfloat16" or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _quantize_linear_layer(layer: "torch.nn.Linear") -> None:
    """Replace `layer.forward` with a matrix product in 16-bit integers."""
    import torch

    from voc_fv.backend.cpu_kernels.linear import IntegerLinear

    bias = torch.zeros(layer.out_features) if layer.bias is None else layer.bias
    apply_linear = IntegerLinear(layer.weight.numpy(), bias.numpy())
    layer.forward = lambda inputs: torch.from_numpy(apply_linear(inputs.numpy(), torch.get_num_threads()))


def _pack_linear_layer(layer: "torch.nn.Linear") -> None:
    """Replace `layer.forward` with a oneDNN kernel whose weights are reordered once, rather than for every image.

    These are the kernels that `torch.compile` calls. Called directly, they need no compiler and accept any size.
    """
    import torch

    kernels = torch.ops.mkldnn
    weight = kernels._reorder_linear_weight(layer.weight, TYPICAL_GRID_SIZE**2)
    layer.forward = lambda inputs: kernels._linear_pointwise(inputs, weight, layer.bias, *NO_FUSED_ACTIVATION)


def _pack_convolution_layer(layer: "torch.nn.Conv2d") -> None:
    """Replace `layer.forward` as `_pack_linear_layer` does, unless `layer` is grouped or has special padding."""
    import torch

    if layer.padding_mode != "zeros" or isinstance(layer.padding, str) or layer.groups > 1:
        return
    kernels = torch.ops.mkldnn
    geometry = (layer.padding, layer.stride, layer.dilation, layer.groups)
    typical_input_shape = [1, layer.in_channels, *(max(TYPICAL_GRID_SIZE, size) for size in layer.kernel_size)]
    weight = kernels._reorder_convolution_weight(layer.weight, *geometry, typical_input_shape)
    layer.forward = lambda inputs: kernels._convolution_pointwise(
        inputs, weight, layer.bias, *geometry, *NO_FUSED_ACTIVATION
    )
