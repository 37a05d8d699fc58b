"""ctypes bindings for VLFeat, a test reference and benchmark baseline. Debian and Ubuntu ship it as libvlfeat-dev."""

import ctypes
from ctypes import POINTER, c_double, c_float, c_int, c_size_t, c_void_p
from ctypes.util import find_library

import numpy as np

VL_TYPE_FLOAT = 1
_library_path = find_library("vl")
library = ctypes.CDLL(_library_path) if _library_path else None


def _call_function(name, return_type, *arguments):
    """Call the VLFeat function `name`, which returns `return_type`. Arrays in `arguments` are passed as pointers."""
    function = getattr(library, name)
    function.restype = return_type
    c_arguments = [c_void_p(value.ctypes.data) if isinstance(value, np.ndarray) else value for value in arguments]
    return function(*c_arguments)


def _to_float32(*arrays):
    """Return `arrays` as C-contiguous float32 arrays."""
    return [np.ascontiguousarray(array, np.float32) for array in arrays]


def set_thread_count(thread_count):
    """Make VLFeat use `thread_count` threads."""
    _call_function("vl_set_num_threads", None, c_size_t(thread_count))


def compute_fisher_vector(descriptors, gmm):
    """Return VLFeat's unnormalized (2·K·D,) Fisher vector of the (T, D) `descriptors` under `gmm`."""
    descriptors, weights, means, variances = _to_float32(descriptors, gmm.weights_, gmm.means_, gmm.covariances_)
    vector = np.empty(2 * means.size, np.float32)
    component_count, dim = map(c_size_t, means.shape)
    gmm_arguments = (means, dim, component_count, variances, weights)
    descriptor_count = c_size_t(len(descriptors))
    flags = 0
    _call_function(
        "vl_fisher_encode", c_size_t, vector, VL_TYPE_FLOAT, *gmm_arguments, descriptors, descriptor_count, flags
    )
    return vector


def run_em(descriptors, gmm, max_iter):
    """Run up to `max_iter` EM iterations on the (T, D) `descriptors` from `gmm`. For timing: the fit is discarded."""
    descriptors, weights, means, variances = _to_float32(descriptors, gmm.weights_, gmm.means_, gmm.covariances_)
    component_count, dim = map(c_size_t, means.shape)
    handle = c_void_p(_call_function("vl_gmm_new", c_void_p, VL_TYPE_FLOAT, dim, component_count))
    for parameter_name, values in (("priors", weights), ("means", means), ("covariances", variances)):
        _call_function(f"vl_gmm_set_{parameter_name}", None, handle, values)
    _call_function("vl_gmm_set_max_num_iterations", None, handle, c_size_t(max_iter))
    _call_function("vl_gmm_em", c_double, handle, descriptors, c_size_t(len(descriptors)))
    _call_function("vl_gmm_delete", None, handle)


class _DsiftFilter(ctypes.Structure):
    """The leading fields of VlDsiftFilter, whose accessors are inline and therefore not exported by the library."""

    _fields_ = (
        ("size_and_step", c_int * 4),
        ("bounds", c_int * 4),
        ("geometry", c_int * 5),
        ("use_flat_window", c_int),
        ("window_size", c_double),
        ("frame_count", c_int),
        ("descriptor_dim", c_int),
        ("frames", POINTER(c_double)),
        ("descriptors", POINTER(c_float)),
    )


def extract_phow(gray_image, cell_sizes=(4, 6, 8, 10), step=3):
    """Yield PHOW features of the uint8 `gray_image` for each of `cell_sizes`, sampled every `step` pixels.

    Each result is that of the fast `vl_dsift` on the smoothed image: (T, 128) descriptors, and (T, 4) frames of x, y,
    scale and contrast.
    """
    (image,) = _to_float32(gray_image / np.float32(255))
    height, width = image.shape
    smoothed_image = np.empty_like(image)
    row_stride = c_size_t(width)
    image_arguments = (image, c_size_t(width), c_size_t(height), row_stride)
    for cell_size in cell_sizes:
        sigma = c_double(cell_size / 6)
        _call_function("vl_imsmooth_f", None, smoothed_image, row_stride, *image_arguments, sigma, sigma)
        handle = _call_function("vl_dsift_new_basic", POINTER(_DsiftFilter), width, height, step, cell_size)
        dsift = handle.contents
        dsift.use_flat_window = 1
        dsift.window_size = 1.5
        dsift.bounds[0] = dsift.bounds[1] = 3 * (max(cell_sizes) - cell_size) // 2
        _call_function("vl_dsift_process", None, handle, smoothed_image)
        yield (
            np.ctypeslib.as_array(dsift.descriptors, (dsift.frame_count, dsift.descriptor_dim)).copy(),
            np.ctypeslib.as_array(dsift.frames, (dsift.frame_count, 4)).copy(),
        )
        _call_function("vl_dsift_delete", None, handle)
