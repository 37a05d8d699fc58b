"""Descriptors that another program computed. An item is a `Bag` of them rather than an image."""

from collections.abc import Iterator
from typing import Literal

from voc_fv.backend import Device
from voc_fv.descriptors.base import Descriptor, Patches, RandomSubset
from voc_fv.images.views import Views
from voc_fv.sources.bags import Bag
from voc_fv.support.settings import PositiveInt


class Precomputed(Descriptor):
    """Passes through descriptors of dimension `width`. With `probabilities`, each is a probability distribution."""

    kind: Literal["precomputed"] = "precomputed"
    width: PositiveInt | None = None
    probabilities: bool = False

    @property
    def dim(self) -> int:
        """The dimension of a descriptor, or 0 until `width` has been inferred from the data."""
        return self.width or 0

    @property
    def gives_probabilities(self) -> bool:
        return self.probabilities

    def count_patches(self, row_count: int, width: int) -> int:
        """Return the number of descriptors in a bag of shape (`row_count`, `width`)."""
        return row_count

    def extract_blocks(self, bag: Bag, device: Device, subset: RandomSubset | None = None) -> Iterator[Patches]:
        """Yield the rows of `bag`, or a `subset` of them, in blocks on `device`."""
        rows = subset.sample_indices(len(bag.vectors)) if subset else slice(None)
        return Patches(bag.vectors[rows], bag.frames[rows]).iter_blocks(device)

    def iter_views(self, bag: Bag, views: Views) -> Iterator[Bag]:
        """Yield only `bag`, which cannot be cropped or flipped. `views` is ignored."""
        yield bag

    def normalize_frames(self, patches: Patches, row_count: int, width: int) -> Patches:
        """Return `patches` unchanged, because the frames of a bag are already normalized."""
        return patches
