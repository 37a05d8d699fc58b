"""The transformation from raw descriptors to a vocabulary's input: PCA, then optional position and scale features."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from voc_fv.backend import Array, Device
from voc_fv.backend.l2_normalization import l2_normalize
from voc_fv.descriptors import Patches
from voc_fv.vocabularies.pca import Pca

AppendedFeature = Literal["position", "scale"]
Projector = Callable[[Patches], Array]
FRAME_COLUMNS = {"position": [0, 1], "scale": [2]}
# Scales octaves to about the standard deviation of a position, for vocabularies that use Euclidean distances.
FRAME_COLUMN_WEIGHTS = np.array([1, 1, 0.25], np.float32)


def get_appended_columns(append: Sequence[AppendedFeature]) -> list[int]:
    """Return the sorted indices of the columns of `Patches.frames` that contain the features named in `append`."""
    columns: set[int] = set()
    for feature_name in append:
        columns.update(FRAME_COLUMNS[feature_name])
    return sorted(columns)


def create_patch_projector(
    pca: Pca | None, device: Device, whiten: float = 0, append: Sequence[AppendedFeature] = ()
) -> Projector:
    """Return a function that maps patches to the input rows of a vocabulary, on `device`.

    It applies `pca`, if any, with the whitening exponent `whiten`, then appends the features named in `append`
    (Sánchez, Perronnin and de Campos 2012). If `whiten` is nonzero and `pca` is None, the descriptors must already have
    been transformed by `Pca.create_projection`, and are only L2-normalized.
    """
    columns = get_appended_columns(append)
    apply_pca = pca.create_projector(device, whiten) if pca else None

    def project_patches(patches: Patches) -> Array:
        vectors = device.to_device(patches.vectors)
        if apply_pca:
            vectors = apply_pca(vectors)
        elif whiten:
            vectors = l2_normalize(vectors, device)
        if not columns:
            return vectors
        frame_features = device.to_device(patches.frames[:, columns] * FRAME_COLUMN_WEIGHTS[columns])
        return device.xp.concat([vectors, frame_features], axis=1)

    return project_patches
