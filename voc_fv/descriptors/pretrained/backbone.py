"""The forward pass from an image to the grid of cells in a network's last layer, and to its pooled output."""

import math
import threading
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from voc_fv.descriptors.pretrained.checkpoint import Checkpoint, format_library_error
from voc_fv.descriptors.pretrained.families import Scaling, load_adapter
from voc_fv.descriptors.pretrained.runtime import RuntimeConfig, limit_torch_threads, use_fastest_attention
from voc_fv.errors import VocfvError
from voc_fv.images import resize_image

MAX_ASPECT_RATIO = 4.0  # a more elongated image is resized to this ratio, so that its short side has enough cells
_load_lock = threading.Lock()


class BackboneOutputs(NamedTuple):
    """The result of a forward pass. The field names are also the keys of the cache files."""

    cells: np.ndarray  # (row_count, column_count, dim), in float16, as they are cached
    pooled: np.ndarray  # (pooled_dim,)


def load_backbone(
    checkpoint: Checkpoint, use_classifier_head: bool, scaling: Scaling, runtime_config: RuntimeConfig
) -> "Backbone":
    """Return a `Backbone` with these arguments, cached until the files of `checkpoint` change. Thread-safe."""
    with _load_lock:
        weights_digest = checkpoint.compute_digest()
        return _load_cached_backbone(checkpoint, weights_digest, use_classifier_head, scaling, runtime_config)


@lru_cache(maxsize=8)
def _load_cached_backbone(
    checkpoint: Checkpoint,
    _weights_digest: str,
    use_classifier_head: bool,
    scaling: Scaling,
    runtime_config: RuntimeConfig,
) -> "Backbone":
    """Construct a `Backbone`, or raise `ConfigError`. `_weights_digest` is only part of the cache key."""
    try:
        with limit_torch_threads(1):
            return Backbone(checkpoint, use_classifier_head, scaling, runtime_config)
    except VocfvError:
        raise
    except Exception as error:  # transformers raises many exception types for an unsuitable model
        model_type = "an image classifier" if use_classifier_head else "an image model"
        raise checkpoint.create_error(f"cannot run as {model_type}: {format_library_error(error)}") from None


class Backbone:
    """The network of `checkpoint`, loaded for `runtime_config`, with its input normalized as `scaling` specifies.

    Each cell holds the features of the last layer or, with `use_classifier_head`, the logits of those features.
    """

    def __init__(
        self, checkpoint: Checkpoint, use_classifier_head: bool, scaling: Scaling, runtime_config: RuntimeConfig
    ) -> None:
        self._checkpoint = checkpoint
        self._use_classifier_head = use_classifier_head
        self._runtime_config = runtime_config
        self._adapter = load_adapter(checkpoint, use_classifier_head, scaling, runtime_config)
        # A forward pass on a blank square image determines the dimensions and the stride.
        probe_size = self._adapter.probe_size
        tokens, pooler_output = self._compute_tokens(np.zeros((probe_size, probe_size, 3), np.uint8))
        token_count, self.dim = tokens.shape
        cells_per_side = math.isqrt(token_count)
        self.stride = round(probe_size / cells_per_side)  # pixels per cell
        self._prefix_token_count = token_count - cells_per_side**2  # a transformer's class token and any registers
        self.pooled_dim = len(self._pool_tokens(tokens, pooler_output))

    def compute_grid_shape(self, height: int, width: int, size: int) -> tuple[int, int]:
        """Return the row and column counts of cells for a `height` x `width` image resized to about `size`² pixels."""
        if self._adapter.requires_square_input:
            aspect_ratio = 1.0
        else:
            aspect_ratio = np.clip(width / height, 1 / MAX_ASPECT_RATIO, MAX_ASPECT_RATIO)
        cells_per_side = size / self.stride
        row_count = round(cells_per_side / math.sqrt(aspect_ratio))
        column_count = round(cells_per_side * math.sqrt(aspect_ratio))
        min_count = self._adapter.min_cells_per_side
        return max(row_count, min_count), max(column_count, min_count)

    def run_image(self, rgb: np.ndarray, size: int, thread_count: int) -> BackboneOutputs:
        """Resize `rgb` to about `size`² pixels, and run the network on it with `thread_count` threads.

        `rgb` is (H, W, 3), of uint8 or of floats in [0, 1].
        """
        row_count, column_count = self.compute_grid_shape(rgb.shape[0], rgb.shape[1], size)
        height = row_count * self.stride
        width = column_count * self.stride
        pixels = resize_image(rgb, height, width)
        try:
            with limit_torch_threads(thread_count):
                tokens, pooler_output = self._compute_tokens(pixels if pixels.dtype == np.uint8 else pixels * 255)
            cells = tokens[self._prefix_token_count :].reshape(row_count, column_count, self.dim)
        except (RuntimeError, ValueError, AssertionError) as error:  # timm checks the input size with an assertion
            raise self._checkpoint.create_error(
                f"fails on an input of {width} x {height} pixels, for the size {size} in descriptor.sizes: "
                f"{format_library_error(error)}"
            ) from None
        if not np.isfinite(cells).all():
            raise self._checkpoint.create_error("outputs NaN, or values that overflow float16.")
        return BackboneOutputs(cells, self._pool_tokens(tokens, pooler_output))

    def _compute_tokens(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Run the network on (H, W, 3) `pixels` in [0, 255].

        Returns its last layer as (token_count, dim) float16, and the output of its own pooler, or None if it has none.
        """
        import torch

        adapter = self._adapter
        with torch.inference_mode():
            batch = adapter.preprocess(pixels).to(self._runtime_config.device, self._runtime_config.dtype)
            with use_fastest_attention(self._runtime_config):
                outputs = adapter.forward(batch.contiguous(memory_format=torch.channels_last))
            tokens = outputs.logits if self._use_classifier_head else adapter.flatten_tokens(outputs.last_hidden_state)
            pooler_output = outputs.get("pooler_output") if adapter.has_pooler else None
            if pooler_output is not None:
                pooler_output = pooler_output.flatten().to("cpu", torch.float32).numpy()
            return tokens.to("cpu", torch.float16).numpy(), pooler_output

    def _pool_tokens(self, tokens: np.ndarray, pooler_output: np.ndarray | None) -> np.ndarray:
        """Return one vector for the whole image, from its (token_count, dim) `tokens`.

        With a class token, it is that token and the mean patch token: the linear probe's input in Oquab et al. (2024).
        Otherwise it is `pooler_output`, or the mean token if that is None.
        """
        mean_token = tokens[self._prefix_token_count :].mean(axis=0, dtype=np.float32)
        if self._prefix_token_count:
            return np.concatenate([tokens[0], mean_token])
        return mean_token if pooler_output is None else pooler_output
