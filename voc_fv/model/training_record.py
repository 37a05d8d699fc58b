"""The training metadata in model.h5, which inference does not need. It contains no file names."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from voc_fv import store
from voc_fv.support.stored_fields import stored_as


@dataclass(frozen=True)
class TrainingRecord:
    # the inverse regularization strength, as configured or as chosen by cross-validation
    c: float = stored_as("c")
    # of the first channel's vocabulary, after each EM iteration
    log_likelihood: np.ndarray = stored_as("log_likelihood")
    # (N,) the content digests of the training images, as bytes
    digests: np.ndarray = stored_as("digests", default_factory=lambda: np.empty(0))
    # (M,) the indices of the training images that a fold held out: all, unless the set is large
    held_out_rows: np.ndarray = stored_as("held_out_rows", default_factory=lambda: np.empty(0))
    # (M, C) their cross-validated scores
    held_out_scores: np.ndarray = stored_as("held_out_scores", default_factory=lambda: np.empty(0))
    # To recognize re-encoded training images: see `images.packed_hashes`. Both are empty in older models.
    # (N, FINGERPRINT_BYTES) uint8
    perceptual_hashes: np.ndarray = stored_as("perceptual_hashes", default_factory=lambda: np.empty(0))
    # (N,) the group of each training image
    groups: np.ndarray = stored_as("groups", default_factory=lambda: np.empty(0))

    @classmethod
    def read(cls, model_path: Path) -> "TrainingRecord":
        """Read the record from the file at `model_path`. Formats 1 and 2 store only `c` and `log_likelihood`."""
        with store.open_stage_file(model_path) as file:
            return file.read_record(cls)
