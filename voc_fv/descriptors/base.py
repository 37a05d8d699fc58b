"""The base classes of all descriptors, and the container that they return."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import ClassVar, NamedTuple, Self

import numpy as np

from voc_fv.backend import Array, Device
from voc_fv.backend.lattice import Lattice
from voc_fv.backend.projection import Projection
from voc_fv.images.views import Views
from voc_fv.sources import Item
from voc_fv.support.settings import Settings

NamedArrays = dict[str, np.ndarray]
# cache(key, compute) returns the arrays that are stored under `key`, and calls compute() only on a cache miss.
OutputCache = Callable[[tuple, Callable[[], NamedArrays]], NamedArrays]


class Patches(NamedTuple):
    """The descriptors of T patches, with the position and scale of each."""

    vectors: Array  # (T, D) float32
    # (T, 3) float32, on the host: the center (x, y) in pixels from the top left corner, and log₂ of the scale
    frames: np.ndarray

    @classmethod
    def from_vectors(cls, vectors: np.ndarray) -> "Patches":
        """Wrap (T, D) `vectors` that have no positions, with frames of zeros."""
        return cls(vectors, np.zeros((len(vectors), 3), np.float32))

    @classmethod
    def concatenate(cls, blocks: Iterable["Patches"], xp: ModuleType = np) -> "Patches":
        """Concatenate `blocks`, whose vectors belong to the array namespace `xp`."""
        vectors, frames = zip(*blocks, strict=True)
        return cls(xp.concat(vectors) if len(vectors) > 1 else vectors[0], np.concatenate(frames))

    def iter_blocks(self, device: Device) -> Iterator["Patches"]:
        """Split the host arrays into blocks of rows, and yield each with its vectors on `device`."""
        block_size = device.get_block_row_count(self.vectors.shape[1])
        for start in range(0, len(self.vectors), block_size):
            rows = slice(start, start + block_size)
            yield Patches(device.to_device(self.vectors[rows]), self.frames[rows])

    def sample_rows(self, max_count: int, rng: np.random.Generator) -> "Patches":
        """Return up to `max_count` of the patches, sampled by `rng` without replacement."""
        indices = rng.permutation(len(self.vectors))[:max_count]
        return Patches(self.vectors[indices], self.frames[indices])


ExtractFunction = Callable[[np.ndarray], Iterator[Patches]]  # maps an image to blocks of descriptors


class RandomSubset(NamedTuple):
    """A request to extract only a random `fraction` of an image's patches."""

    fraction: float
    rng: np.random.Generator

    def sample_indices(self, patch_count: int) -> np.ndarray:
        """Return `fraction` of the indices below `patch_count`, rounded up, in ascending order."""
        sample_size = min(math.ceil(self.fraction * patch_count), patch_count)
        return np.sort(self.rng.choice(patch_count, sample_size, replace=False))


class DescriptorExtractor(ABC):
    """Extracts local descriptors from an item, which is an image unless a subclass specifies otherwise."""

    @property
    @abstractmethod
    def dim(self) -> int:
        """The dimension D of a descriptor."""

    @abstractmethod
    def count_patches(self, height: int, width: int) -> int:
        """Return the number of patches in an item of `height` x `width`, including low-contrast ones."""

    @abstractmethod
    def extract_blocks(self, image: Item, device: Device, subset: RandomSubset | None = None) -> Iterator[Patches]:
        """Yield the descriptors of `image` in non-empty blocks, with their vectors on `device`.

        `image` is (H, W) grayscale or (H, W, 3) RGB, of uint8 or of floats in [0, 1]. If `subset` is not None, only
        that fraction of the patches is extracted.
        """

    def create_projecting_extractor(self, projection: Projection, device: Device) -> ExtractFunction | None:
        """Return a variant of `extract_blocks` that also applies `projection`, or None if no fused kernel does both."""
        return None

    def get_lattice(self, frames: np.ndarray) -> Lattice | None:
        """Return the lattice of the block with these (T, 3) `frames`, or None if adjacent patches are not similar."""
        return None

    def split_into_blocks(self, patches: Patches, device: Device) -> Iterator[Patches]:
        """Split `patches` from `extract_patches` into blocks on `device`, with lattices as in `extract_blocks`."""
        return patches.iter_blocks(device)

    def extract_with_source_frames(self, image: Item, device: Device) -> Iterator[tuple[Patches, np.ndarray]]:
        """Yield each block of `extract_blocks` with the (T, 3) frames of its patches in `image`, before mirroring."""
        return ((patches, patches.frames) for patches in self.extract_blocks(image, device))

    def compute_patch_sizes(self, frames: np.ndarray, height: int, width: int) -> np.ndarray:
        """Return the size in pixels of the patches at (T, 3) `frames` in an image of `height` x `width`.

        The result holds (T, 2) widths and heights, or (T, 1) side lengths for square patches.
        """
        raise NotImplementedError

    def iter_views(self, image: Item, views: Views) -> Iterator[Item]:
        """Yield `image` and the crops and flips of it that `views` specifies."""
        return views.iter_views(image)

    def normalize_frames(self, patches: Patches, height: int, width: int) -> Patches:
        """Return `patches` with their centers divided by the `width` and `height` of their image."""
        divisors = np.array([width, height, 1], np.float32)
        return Patches(patches.vectors, np.divide(patches.frames, divisors, order="F"))  # column-major is faster

    def extract_patches(self, image: Item, device: Device, subset: RandomSubset | None = None) -> Patches:
        """Return all blocks of `extract_blocks(image, device, subset)` concatenated, as host arrays."""
        # Filling preallocated arrays is faster than concatenating, which would hold all blocks in memory.
        max_count = self.count_patches(*image.shape[:2])
        vectors = np.empty((max_count, self.dim), np.float32)
        frames = np.empty((max_count, 3), np.float32)
        end = 0
        for block in self.extract_blocks(image, device, subset):
            start = end
            end += len(block.frames)
            vectors[start:end] = device.to_numpy(block.vectors)
            frames[start:end] = block.frames
        return Patches(vectors[:end], frames[:end])

    def sample_patches(self, image: Item, device: Device, sample_size: int, rng: np.random.Generator) -> Patches:
        """Return `sample_size` random descriptors of `image`, or fewer if it is small or mostly uniform."""
        # Oversample by a factor of 2, because low-contrast patches are dropped.
        fraction = 2 * sample_size / max(self.count_patches(*image.shape[:2]), 1)
        return self.extract_patches(image, device, RandomSubset(fraction, rng)).sample_rows(sample_size, rng)


class Descriptor(Settings, DescriptorExtractor):
    """A descriptor extractor whose only state is its settings. Each field is a config key."""

    # If true, `dim` and `count_patches` load a model, and the outputs are expensive enough to cache.
    is_pretrained: ClassVar[bool] = False

    @property
    def gives_probabilities(self) -> bool:
        """Whether each descriptor is a probability distribution."""
        return False

    def compute_fingerprint(self) -> str:
        """Return a digest of what the descriptors depend on besides the settings and the pixels, such as weights."""
        return ""

    def pin_revision(self) -> Self:
        """Return settings with a fixed model revision, which give the same descriptors anywhere and at any time."""
        return self

    def with_output_cache(self, cache: OutputCache) -> DescriptorExtractor:
        """Return an equivalent extractor that stores its expensive intermediate outputs in `cache`."""
        return self


def convert_to_float32(pixels: np.ndarray, device: Device) -> Array:
    """Return `pixels`, of uint8 or of floats in [0, 1], as float32 in [0, 1] on `device`."""
    values = device.xp.astype(device.to_device(pixels), device.xp.float32)
    return values / 255 if pixels.dtype == np.uint8 else values


def convert_to_rgb(image: np.ndarray) -> np.ndarray:
    """Return an (H, W) or (H, W, 3) `image` as (H, W, 3)."""
    return image if image.ndim == 3 else np.dstack([image] * 3)


def allocate_sample_counts(total_count: int, image_count: int) -> np.ndarray:
    """Return how many descriptors to sample per image: `image_count` near-equal integers that sum to `total_count`."""
    return np.diff(np.arange(image_count + 1) * total_count // image_count)
