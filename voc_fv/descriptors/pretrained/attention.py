"""Attention in bfloat16 for CPUs without AMX, on which PyTorch's fused kernel is no faster than in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

DEFAULT_OPTIONS = {"attn_mask": None, "dropout_p": 0, "is_causal": False, "enable_gqa": False}


class PerHeadAttentionMode(TorchFunctionMode):
    """A context manager that dispatches this thread's supported attention calls to `compute_attention_per_head`."""

    def __torch_function__(self, function: Callable, _types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if function is scaled_dot_product_attention and _is_supported_call(args, kwargs):
            query, key, value = args
            return compute_attention_per_head(query, key, value, kwargs.get("scale"))
        return function(*args, **kwargs)


def _is_supported_call(args: tuple, kwargs: dict[str, Any]) -> bool:
    """Return whether an attention call with `args` and `kwargs` has batch size 1 and default options, except `scale`.

    Swin passes a batch of many small windows, which is left to the fused kernel.
    """
    if len(args) != 3:
        return False
    if not all(tensor.ndim == 4 and tensor.shape[:2] == (1, args[0].shape[1]) for tensor in args):
        return False
    options = {name: value for name, value in kwargs.items() if name != "scale"}
    return options.get("attn_mask") is None and DEFAULT_OPTIONS | options == DEFAULT_OPTIONS


def compute_attention_per_head(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None = None
) -> torch.Tensor:
    """Return softmax(scale · Q Kᵀ) V (Vaswani et al. 2017, eq. 1), for tensors of shape (1, heads, tokens, dim).

    `scale` defaults to 1 / √dim. The matrix products use oneDNN, and the scores of one head fit in the CPU cache.
    """
    if scale is None:
        scale = query.shape[-1] ** -0.5
    query = query[0] * scale
    # Centering the keys adds a constant to each row of scores, which the softmax ignores. Smaller scores have a smaller
    # rounding error.
    key = key[0] - key[0].mean(dim=1, keepdim=True)
    head_outputs = [torch.softmax(q @ k.T, dim=-1) @ v for q, k, v in zip(query, key, value[0], strict=True)]
    return torch.stack(head_outputs, dim=1).transpose(0, 1)[None]
