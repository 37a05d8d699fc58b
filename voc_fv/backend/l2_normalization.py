"""L2 normalization that leaves zero vectors unchanged."""

from voc_fv.backend.device import Array, Device


def l2_normalize(vectors: Array, device: Device) -> Array:
    """Return `vectors`, an array on `device`, L2-normalized along the last axis. Zero vectors stay zero."""
    squared_norms = device.xp.vecdot(vectors, vectors)[..., None]
    return vectors * compute_inverse_sqrt(squared_norms, device)


def compute_inverse_sqrt(squared_norms: Array, device: Device) -> Array:
    """Return 1 / sqrt(`squared_norms`) on `device`, with 1 where a value is not positive."""
    xp = device.xp
    return xp.where(squared_norms > 0, squared_norms, xp.ones_like(squared_norms)) ** -0.5
