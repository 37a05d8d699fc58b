"""Encodes an image while keeping each patch's box and posteriors.

Posterior statistics are sums over patches. Evidence maps decompose such a sum, and windows sum a subset of its terms.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, cast

import numpy as np

from voc_fv.backend import create_cpu_device
from voc_fv.backend.assignments import Assignments
from voc_fv.descriptors import DescriptorExtractor, Patches
from voc_fv.encoders.base import PosteriorEncoder
from voc_fv.images.views import Views
from voc_fv.model.channel import FittedChannel
from voc_fv.model.encoding import PatchBlock, prepare_blocks
from voc_fv.vocabularies.statistics import PosteriorStatistics


class AssignedPatches(NamedTuple):
    """A block of patches from one pooling tile, with their posteriors."""

    tile: int
    vectors: np.ndarray  # (T, D) projected descriptors
    boxes: np.ndarray  # (T, 4) center x, center y, width and height, in fractions of the whole image's sides
    assignments: Assignments


class EncodedPatches(NamedTuple):
    """All patches of one image in one channel, and their pooled statistics."""

    blocks: list[AssignedPatches]
    statistics_by_region: dict[int, PosteriorStatistics]  # from `ChannelEncoder.pool_regions`


class AssignmentEncoder:
    """Encodes images in `channel`, whose encoder must be linear. It runs on the CPU, whose kernels keep posteriors."""

    def __init__(self, channel: FittedChannel) -> None:
        extractor = channel.settings.descriptor
        self.channel_encoder, self._extract_projected = channel.create_encoder_with_fused_pca(
            extractor, create_cpu_device(1)
        )
        self.bound_encoder = cast(PosteriorEncoder, self.channel_encoder.bound_encoder)

    def encode_patches(self, extractor: DescriptorExtractor, views: Views, image: np.ndarray) -> EncodedPatches:
        """Return the patches that `extractor` gives for the `views` of `image`, with posteriors and statistics."""
        assigned_blocks = []
        statistics_by_tile: dict[int, PosteriorStatistics] = {}
        blocks = self._extract_blocks_with_boxes(extractor, views, image)
        for tile, (vectors, frames), lattice in self.channel_encoder.project_and_split(blocks):
            assignments: list[Assignments] = []  # the scorer appends to it
            statistics = statistics_by_tile.get(tile)
            statistics_by_tile[tile] = self.bound_encoder.scorer.accumulate_statistics(
                statistics, vectors, lattice, assignments
            )
            assigned_blocks.append(AssignedPatches(tile, vectors, frames[:, -4:], Assignments.concatenate(assignments)))
        return EncodedPatches(assigned_blocks, self.channel_encoder.pool_regions(statistics_by_tile))

    def create_patch_scorer(self, rule: np.ndarray) -> Callable[[AssignedPatches], np.ndarray]:
        """Return a function from T patches to their (T,) values Σ_k γ_tk·(slopes_k·f(x_t) + offset_k).

        Row k of `rule` is slopes_k followed by offset_k, and f is the vocabulary's feature map.
        """
        from voc_fv.backend.cpu_kernels.patch_statistics import add_patch_scores, pad_to_lane_multiple

        slopes = pad_to_lane_multiple(rule[:, :-1])
        offsets = rule[:, -1].copy()

        def score_patches(patches: AssignedPatches) -> np.ndarray:
            features = pad_to_lane_multiple(self.bound_encoder.scorer.feature_map(patches.vectors, np.float32))
            values = np.zeros(len(patches.vectors))
            add_patch_scores(patches.assignments, features, slopes, offsets, values)
            return values

        return score_patches

    def _extract_blocks_with_boxes(
        self, extractor: DescriptorExtractor, views: Views, image: np.ndarray
    ) -> Iterator[PatchBlock]:
        """Yield the blocks of `extract_descriptors`, with four more frame columns for each patch's box in `image`.

        The first three columns refer to the view, which may be cropped or mirrored.
        """
        device = self.channel_encoder.device
        height, width = image.shape[:2]
        for view, (left, top, x_direction) in views.iter_views_with_transforms(image):
            for patches, source_frames in self._extract_view(extractor, view):
                (block,) = prepare_blocks(extractor, [patches], view.shape, device)
                frames = np.empty((len(block.patches.frames), 7), np.float32, order="F")
                frames[:, :3] = block.patches.frames
                frames[:, 3] = left + x_direction * source_frames[:, 0]
                frames[:, 4] = top + source_frames[:, 1]
                frames[:, 5:] = extractor.compute_patch_sizes(source_frames, *view.shape[:2])
                frames[:, 3:] /= np.array([width, height, width, height], np.float32)
                yield PatchBlock(Patches(block.patches.vectors, frames), block.lattice)

    def _extract_view(self, extractor: DescriptorExtractor, view: np.ndarray) -> Iterable[tuple[Patches, np.ndarray]]:
        """Yield each block of patches of `view`, with the frames in pixels that they were extracted from."""
        if self._extract_projected:
            return ((patches, patches.frames) for patches in self._extract_projected(view))
        return extractor.extract_with_source_frames(view, self.channel_encoder.device)
