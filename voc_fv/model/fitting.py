"""Fits a channel: sample descriptors, fit the PCA, then fit the vocabulary.

The stages `extract`, `fit-pca` and `fit-gmm` call the three steps separately, and store each result.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np

from voc_fv.backend import Device
from voc_fv.config import Channel
from voc_fv.descriptors import DescriptorExtractor, Patches, allocate_sample_counts
from voc_fv.model.channel import FittedChannel
from voc_fv.model.encoding import sample_descriptors
from voc_fv.model.executor import ItemBatch
from voc_fv.vocabularies import em
from voc_fv.vocabularies.pca import Pca, fit_pca
from voc_fv.vocabularies.sample import DescriptorSample


def iterate_sample(batch: ItemBatch, extractor: DescriptorExtractor, sample_size: int, seed: int) -> Iterator[Patches]:
    """Yield random descriptors of each item of `batch`: equal quotas that add up to at most `sample_size`."""
    quotas = allocate_sample_counts(sample_size, len(batch))
    rows = np.flatnonzero(quotas).tolist()

    def create_sampler(device: Device) -> Callable[..., Patches]:
        return partial(sample_descriptors, extractor, seed, device)

    return batch.select(rows).map(create_sampler, quotas[rows].tolist(), rows)


def draw_sample(batch: ItemBatch, extractor: DescriptorExtractor, sample_size: int, seed: int) -> Patches:
    """Return the descriptors of `iterate_sample` as one array. `batch` must not be empty."""
    return Patches.concatenate(iterate_sample(batch, extractor, sample_size, seed))


def fit_projection(channel: Channel, blocks: Iterable[Patches], device: Device) -> Pca | None:
    """Fit the PCA of `channel` to the descriptors in `blocks`. Returns None if the channel has no PCA."""
    if not channel.pca:
        return None
    return fit_pca((block.vectors for block in blocks), channel.pca.dim, device)


def iter_vocabulary_fits(
    channel: Channel, sample: DescriptorSample, seed: em.Seed, resumed: em.FitState | None = None
) -> Iterator[em.FitState]:
    """Yield the fit of `channel`'s vocabulary to the projected `sample` after each iteration, from `resumed` on."""
    settings = channel.vocabulary
    trainer = channel.encoder.vocabulary_type.create_trainer(sample, settings.variance_floor)
    initial_fit = resumed
    if initial_fit is None:
        initial_fit = em.FitState(trainer.initialize_model(settings.size, np.random.default_rng(seed)))
    return em.iter_fit_states(trainer, initial_fit, settings.max_iter, settings.tol)


def fit_channel(channel: Channel, patches: Patches, seed: em.Seed, device: Device) -> tuple[FittedChannel, em.FitState]:
    """Fit the PCA and the vocabulary of `channel` to the sample `patches`. Also returns the EM history."""
    pca = fit_projection(channel, patches.iter_blocks(device), device)
    projected_blocks = device.map(channel.create_projector(pca, device), patches.iter_blocks(device))
    blocks = device.cache_blocks(projected_blocks, patches.vectors.nbytes)
    *_, fit = iter_vocabulary_fits(channel, DescriptorSample(blocks, device), seed)
    return FittedChannel(channel, pca, fit.model), fit


def refit_channel(fitted: FittedChannel, batch: ItemBatch, extractor: DescriptorExtractor, seed: int) -> FittedChannel:
    """Fit the channel `fitted` again to `batch`, a fold's training items. Keep it if they have too few descriptors."""
    settings = fitted.settings
    sample = draw_sample(batch, extractor, settings.vocabulary.samples, seed) if batch else None
    if sample is None or len(sample.frames) < settings.min_sample_count:
        return fitted
    return fit_channel(settings, sample, seed, batch.device)[0]
