"""Benchmarks each descriptor on one thread, on a thumbnail, a VOC image, and an image with ten times its pixels."""

from functools import partial
from importlib.util import find_spec

import cv2
import numpy as np
from harness import ResultTable, measure_time
from helpers import vlfeat
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage
from skimage import feature
from threadpoolctl import threadpool_limits

import voc_fv
from benchmarks.inputs import BenchmarkContext
from voc_fv.descriptors.color import OPPONENT_AXES
from voc_fv.descriptors.pretrained import Checkpoint

IMAGE_SIZES = ((64, 64), (500, 375), (1581, 1186))  # (width, height)
TEXTBOOK_HOG_KWARGS = {"cell_sizes": [4], "step": 4, "signed": False, "interpolate": False, "root": False}
NETWORKS = (  # display name, model ID, input sizes
    ("ResNet-50", "microsoft/resnet-50", (64, 224, 704)),
    ("DINOv2-base", "facebook/dinov2-base", (56, 280, 882)),
)


def run_hand_crafted_benchmarks(context: BenchmarkContext):
    """Compare the HOG, SIFT and color descriptors with peer libraries at each of `IMAGE_SIZES`."""
    with threadpool_limits(1):
        for image_size in IMAGE_SIZES:
            _time_descriptors(context.table, cv2.resize(context.images[0], image_size, interpolation=cv2.INTER_CUBIC))


def _time_descriptors(table: ResultTable, rgb_image):
    """Time each hand-crafted descriptor and its peer on `rgb_image` (H, W, 3), and add the rows to `table`."""
    gray_image = cv2.cvtColor(rgb_image, cv2.COLOR_RGB2GRAY)
    size_label = f"{rgb_image.shape[1]} x {rgb_image.shape[0]}"

    copy_seconds = measure_time(partial(np.copy, voc_fv.dense_hog(gray_image, device="cpu").vectors))
    seconds = measure_time(partial(voc_fv.dense_hog, gray_image, device="cpu"))
    table.check_overhead(f"dense_hog, {size_label}", seconds, "copying its output", copy_seconds)

    peer_seconds = measure_time(partial(feature.hog, gray_image, pixels_per_cell=(4, 4), cells_per_block=(4, 4)))
    seconds = measure_time(partial(voc_fv.dense_hog, gray_image, device="cpu", **TEXTBOOK_HOG_KWARGS))
    table.check_speedup("  textbook, cells of 4", seconds, "scikit-image", peer_seconds)

    if vlfeat.library:
        seconds = measure_time(partial(voc_fv.dense_sift, gray_image, root=False, device="cpu"))
        peer_seconds = measure_time(lambda: list(vlfeat.extract_phow(gray_image)))
        table.check_speedup(f"dense_sift, {size_label}", seconds, "VLFeat", peer_seconds)

    seconds = measure_time(partial(voc_fv.dense_colour, rgb_image, device="cpu"))
    peer_seconds = measure_time(partial(_compute_color_descriptors_with_scipy, rgb_image))
    table.check_speedup(f"dense_colour, {size_label}", seconds, "SciPy", peer_seconds)


def _compute_color_descriptors_with_scipy(rgb_image):
    """Return the (T, 96) color descriptors of the uint8 `rgb_image` (H, W, 3), computed with SciPy's filters."""
    pixels = rgb_image / np.float32(255) @ OPPONENT_AXES.T.astype(np.float32)
    descriptors_by_scale = []
    for cell_size in (4, 8):
        means = ndimage.uniform_filter(pixels, cell_size, axes=(0, 1))
        mean_squares = ndimage.uniform_filter(pixels**2, cell_size, axes=(0, 1))
        cells = np.dstack([means, np.sqrt(np.abs(mean_squares - means**2))])
        patches = sliding_window_view(np.copysign(np.sqrt(np.abs(cells)), cells), (4 * cell_size,) * 2, (0, 1))
        cell_centers = slice(cell_size // 2, None, cell_size)
        descriptors_by_scale.append(patches[::3, ::3, :, cell_centers, cell_centers].reshape(-1, 96))
    return np.concatenate(descriptors_by_scale)


def run_network_benchmarks(context: BenchmarkContext):
    """Compare `dense_network` with an unmodified forward pass of each of `NETWORKS`."""
    if not find_spec("transformers"):
        print("The extra 'deep' is not installed, so the network rows are skipped.")
        return
    import torch
    from transformers import AutoModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    square_image = cv2.resize(context.images[0], (440, 440))
    for name, model_id, input_sizes in NETWORKS:
        run_forward_pass = torch.inference_mode()(AutoModel.from_pretrained(Checkpoint(model_id).directory).eval())
        for size in input_sizes:
            seconds = measure_time(partial(voc_fv.dense_network, square_image, model_id, sizes=[size], device="cpu"))
            forward_seconds = measure_time(partial(run_forward_pass, torch.zeros(1, 3, size, size)))
            label = f"dense_network, {name}, {size} x {size}"
            context.table.check_overhead(label, seconds, "its forward pass", forward_seconds)
