"""Selection of the settings that the report lists: only those that affected the run."""

import json
from collections.abc import Iterator
from typing import Any

from voc_fv.datasets import Dataset
from voc_fv.support.settings import flatten_settings

VOCABULARY_FITTING_KEYS = ("samples", "max_iter", "tol", "variance_floor")
MIXTURE_ENCODER_KINDS = ("fisher", "dirichlet")  # the other encoders use a k-means codebook, which has no variances


def format_effective_settings(results: dict[str, Any], dataset: Dataset) -> dict[str, str]:
    """Return the settings in `results` that affected the run on `dataset`, in the syntax of `--set`."""
    settings = {key: value for key, value in flatten_settings(results["settings"]) if value not in (None, "", [])}
    is_vocabulary_reused = bool(results.get("vocabulary_from"))
    unused_prefixes = (
        *_iter_unused_data_keys(dataset),
        *_iter_unused_pipeline_prefixes(settings, is_vocabulary_reused),
    )
    return {
        key: json.dumps(value, ensure_ascii=False)
        for key, value in settings.items()
        if not key.startswith(unused_prefixes)
    }


def _iter_unused_data_keys(dataset: Dataset) -> Iterator[str]:
    """Yield the keys of the `data` settings that had no effect on the splits of `dataset`."""
    if "split at random" not in dataset.description:
        yield from ("data.test_fraction", "data.split_seed")
    if dataset.cross_validated:
        yield from ("data.train", "data.test")
    if not dataset.train:  # a saved model was evaluated, without training
        yield from ("data.train", "data.cross_validate")


def _iter_unused_pipeline_prefixes(settings: dict[str, Any], is_vocabulary_reused: bool) -> Iterator[str]:
    """Yield the keys, and the prefixes of whole sections, of the flattened `settings` that had no effect.

    `is_vocabulary_reused` means that the vocabulary was loaded from another run instead of being fitted.
    """
    channel_prefixes = [key.removesuffix("encoder.kind") for key in settings if key.endswith("encoder.kind")]
    for prefix in channel_prefixes:
        for section in (f"{prefix}augment.train", f"{prefix}augment.test"):
            if not settings[f"{section}.crops"]:
                yield f"{section}.crop_size"
        if settings[f"{prefix}descriptor.kind"] == "precomputed":
            yield from ("image.", f"{prefix}augment.")
        if is_vocabulary_reused:
            yield from (f"{prefix}vocabulary.{key}" for key in VOCABULARY_FITTING_KEYS)
        if settings[f"{prefix}encoder.kind"] not in MIXTURE_ENCODER_KINDS:
            yield f"{prefix}vocabulary.variance_floor"
        if len(channel_prefixes) == 1:
            yield f"{prefix}weight"
