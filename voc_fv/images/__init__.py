"""Conversion of an image file or an array to oriented 8-bit pixels of a bounded size."""

from voc_fv.images.decoding import ImageMetadata, has_image_suffix, load_image, load_preview, read_image_metadata
from voc_fv.images.pixels import as_pixels
from voc_fv.images.sizes import ImageSize, resize_image
