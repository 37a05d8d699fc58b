"""The descriptor sample to which a vocabulary is fitted."""

import numpy as np

from voc_fv.backend import Array, Device
from voc_fv.errors import DataError
from voc_fv.vocabularies.base import Vocabulary
from voc_fv.vocabularies.statistics import NON_FINITE_MESSAGE, PosteriorStatistics, Scorer


class DescriptorSample:
    """Training descriptors, with their (D,) mean and variance.

    `blocks` are (T, D) arrays that are either resident on `device` or streamed to it from the host. Raises `DataError`
    if a value or its square is not finite.
    """

    def __init__(self, blocks: list[Array], device: Device) -> None:
        xp = device.xp
        self.blocks = blocks
        self.device = device
        self.row_count = sum(block.shape[0] for block in blocks)
        first_block = device.to_device(blocks[0])
        self.use_float64 = first_block.dtype == xp.float64
        # Subtracting one row from all rows avoids catastrophic cancellation in the variance.
        shift = xp.astype(first_block[0, :], xp.float64)
        sums = device.map_and_sum(
            lambda block: xp.sum(device.kernels.center_and_append_squares(block, shift), axis=0), blocks
        )
        if not xp.all(xp.isfinite(sums)):
            raise DataError(NON_FINITE_MESSAGE)
        first_moment, second_moment = np.split(device.to_numpy(sums) / self.row_count, 2)
        self.mean = device.to_numpy(shift) + first_moment
        self.variance = second_moment - first_moment * first_moment

    def compute_statistics(self, vocabulary: Vocabulary) -> PosteriorStatistics:
        """Run the E step: return the posterior statistics of all rows under `vocabulary`, on the host."""
        return Scorer(vocabulary.to_linear_scores(self.device, self.use_float64), self.device).sum_statistics(
            self.blocks
        )

    def draw_rows(self, max_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return up to `max_count` rows as a host array, drawn with `rng` without replacement.

        The result does not depend on how the sample is split into blocks.
        """
        device = self.device
        indices = np.sort(rng.choice(self.row_count, min(max_count, self.row_count), replace=False))
        selected_rows = []
        block_start = 0
        for block in self.blocks:
            block_end = block_start + block.shape[0]
            start, stop = np.searchsorted(indices, [block_start, block_end])
            block_indices = indices[start:stop] - block_start
            selected_rows.append(
                device.to_numpy(device.xp.take(device.to_device(block), device.to_device(block_indices), axis=0))
            )
            block_start = block_end
        return np.concatenate(selected_rows)
