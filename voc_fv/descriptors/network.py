"""The outputs of a pretrained network for each patch of an image (Dixit et al. 2015), or for the whole image.

The network runs once on the whole image at each of a few sizes, so overlapping patches share their computation.
Its last layer is a grid of cells, and the descriptor of a patch is the mean over a square window of cells.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from socket import gethostname
from typing import Annotated, Literal, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field, field_validator

from voc_fv.backend import Device
from voc_fv.descriptors.base import Descriptor, DescriptorExtractor, OutputCache, Patches, RandomSubset, convert_to_rgb
from voc_fv.descriptors.grid import create_grid_frames
from voc_fv.descriptors.pretrained import (
    Backbone,
    BackboneOutputs,
    Checkpoint,
    RuntimeConfig,
    Scaling,
    load_backbone,
    select_runtime_config,
)
from voc_fv.support.settings import NonEmptyTuple


class Network(Descriptor):
    """Descriptors from the pretrained `model`, a Hugging Face id (at `revision`) or a directory.

    The image is resized to about size x size pixels for each of `sizes`, and its values are normalized as `scaling`
    specifies. `output` selects the values that form a descriptor, and a patch is `window` x `window` cells.
    """

    kind: Literal["network"] = "network"
    model: Annotated[str, Field(min_length=1)] = "microsoft/resnet-50"
    revision: Annotated[str, Field(min_length=1)] | None = None
    scaling: Scaling = "processor"
    output: Literal["probabilities", "log-probabilities", "log-ratios", "logits", "features", "pooled"] = "features"
    sizes: NonEmptyTuple[Annotated[int, Field(ge=32, le=2048)]] = (224, 320, 448)
    window: Annotated[int, Field(ge=1)] = 1

    is_pretrained = True

    @field_validator("model")
    @classmethod
    def _make_path_absolute(cls, model: str) -> str:
        """Make `model` absolute if it is a directory: `predict` and cluster workers have other working directories."""
        directory = Path(model).expanduser()
        return str(directory.absolute()) if directory.is_dir() else model

    @property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.model, self.revision)

    @property
    def uses_classifier_head(self) -> bool:
        """Whether `output` is derived from the logits."""
        return self.output not in ("features", "pooled")

    @property
    def forward_pass_settings(self) -> Self:
        """The settings whose descriptors are the cached cells. Equal for all descriptors that share a forward pass."""
        return self.model_copy(update={"output": "logits" if self.uses_classifier_head else "features", "window": 1})

    @property
    def dim(self) -> int:
        backbone = self.get_backbone("cpu")
        if self.output == "pooled":
            return backbone.pooled_dim
        return backbone.dim - 1 if self.output == "log-ratios" else backbone.dim

    @property
    def gives_probabilities(self) -> bool:
        return self.output == "probabilities"

    def compute_fingerprint(self) -> str:
        """Return the digest of the checkpoint's files."""
        return self.checkpoint.compute_digest()

    def pin_revision(self) -> Self:
        """Return a copy whose `revision` is the hub commit that is in use."""
        return self.model_copy(update={"revision": self.checkpoint.commit})

    def with_output_cache(self, cache: OutputCache) -> DescriptorExtractor:
        """Return an equivalent extractor that stores the outputs of each forward pass in `cache`."""
        return CachingNetworkExtractor(self.pin_revision(), cache, self.compute_fingerprint())

    def get_runtime_config(self, device_name: str) -> RuntimeConfig:
        """Return the PyTorch device and precision to use for the vocfv device `device_name`."""
        # Saved models with "mean-std" scaling were trained without int16, and must keep their scores.
        return select_runtime_config(device_name, allow_int16=self.scaling == "processor")

    def get_backbone(self, device_name: str) -> Backbone:
        """Return the network for the vocfv device `device_name`, loading it on first use."""
        runtime_config = self.get_runtime_config(device_name)
        return load_backbone(self.checkpoint, self.uses_classifier_head, self.scaling, runtime_config)

    def count_patches(self, height: int, width: int) -> int:
        """Return the number of window positions in an image of `height` x `width`, summed over `sizes`."""
        if self.output == "pooled":
            return len(self.sizes)
        backbone = self.get_backbone("cpu")
        patch_count = 0
        for size in self.sizes:
            grid_shape = backbone.compute_grid_shape(height, width, size)
            patch_count += math.prod(max(cell_count - self.window, 0) + 1 for cell_count in grid_shape)
        return patch_count

    def compute_patch_sizes(self, frames: np.ndarray, height: int, width: int) -> np.ndarray:
        """Return the (T, 2) pixel widths and heights of patches in an image of `height` x `width`.

        The (T, 3) `frames` must all have the same scale, as those of a block from `extract_blocks` do.
        """
        if self.output == "pooled":
            row_count = column_count = 1
        else:
            size = round(2 ** -float(frames[0, 2]))
            row_count, column_count = self.get_backbone("cpu").compute_grid_shape(height, width, size)
        image_fractions = np.minimum(self.window / np.array([column_count, row_count], np.float32), 1)
        return np.broadcast_to(image_fractions * (width, height), (len(frames), 2))

    def extract_blocks(
        self, image: np.ndarray, device: Device, subset: RandomSubset | None = None
    ) -> Iterator[Patches]:
        """Run the network on `image`, and yield its descriptors, or a `subset` of them, in blocks on `device`."""
        return self.extract_from_outputs(partial(self.run_backbone, image, device=device), image, device, subset)

    def run_backbone(self, image: np.ndarray, size: int, device: Device) -> BackboneOutputs:
        """Run one forward pass on `device`, with `image` resized to about `size` x `size` pixels."""
        return self.get_backbone(device.name).run_image(convert_to_rgb(image), size, device.threads_per_task)

    def extract_from_outputs(
        self,
        get_outputs: Callable[[int], BackboneOutputs],
        image: np.ndarray,
        device: Device,
        subset: RandomSubset | None,
    ) -> Iterator[Patches]:
        """Implement `extract_blocks`, where `get_outputs(size)` returns the network's outputs for `image` at `size`."""
        for size in self.sizes:
            outputs = get_outputs(size)
            # The pooled output is treated as a grid of one cell that covers the image.
            cells = outputs.pooled[None, None] if self.output == "pooled" else outputs.cells
            cells = cells.astype(np.float32)
            centers_by_axis = []
            for axis, image_length in enumerate(image.shape[:2]):
                cell_count = cells.shape[axis]
                window = min(self.window, cell_count)
                if window > 1:
                    cells = sliding_window_view(cells, window, axis).mean(axis=-1)
                centers_by_axis.append((np.arange(cell_count - window + 1) + window / 2) * image_length / cell_count)
            centers_y, centers_x = centers_by_axis
            vectors = cells.reshape(-1, cells.shape[2])
            frames = create_grid_frames(centers_x, centers_y, 1 / size)
            rows = subset.sample_indices(len(vectors)) if subset else slice(None)
            yield from Patches(self._transform_logits(vectors[rows]), frames[rows]).iter_blocks(device)

    def _transform_logits(self, values: np.ndarray) -> np.ndarray:
        """Convert (T, D) `values` to `output`. Features and plain logits are returned unchanged.

        From logits ν, the probabilities are π = softmax ν, and their natural parameters are log π and log(π / π_last).
        """
        from scipy.special import log_softmax, softmax

        match self.output:
            case "probabilities":
                return softmax(values, axis=1)
            case "log-probabilities":
                return log_softmax(values, axis=1)
            case "log-ratios":
                return values[:, :-1] - values[:, -1:]
        return values


@dataclass(frozen=True)
class CachingNetworkExtractor(DescriptorExtractor):
    """Extracts the descriptors of `network`, and runs a forward pass only if its outputs are not in `cache`."""

    network: Network
    cache: OutputCache
    weights_digest: str  # the network's fingerprint at the start of the run

    @property
    def dim(self) -> int:
        return self.network.dim

    def count_patches(self, height: int, width: int) -> int:
        return self.network.count_patches(height, width)

    def compute_patch_sizes(self, frames: np.ndarray, height: int, width: int) -> np.ndarray:
        return self.network.compute_patch_sizes(frames, height, width)

    def extract_blocks(
        self, image: np.ndarray, device: Device, subset: RandomSubset | None = None
    ) -> Iterator[Patches]:
        """Yield the network's descriptors of `image`. Raises `ConfigError` if its weights have changed."""
        network = self.network
        if network.compute_fingerprint() != self.weights_digest:
            raise network.checkpoint.create_error(f"has other weights on {gethostname()} than this run began with.")

        def get_cached_outputs(size: int) -> BackboneOutputs:
            runtime_config = network.get_runtime_config(device.name)
            key = (self.weights_digest, runtime_config, network.uses_classifier_head, network.scaling, size, image)
            return BackboneOutputs(**self.cache(key, lambda: network.run_backbone(image, size, device)._asdict()))

        return network.extract_from_outputs(get_cached_outputs, image, device, subset)
