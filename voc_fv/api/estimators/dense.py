"""A scikit-learn transformer that extracts dense HOG descriptors."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from voc_fv.api.estimators.descriptor_sets import DescriptorSequence, ListTransformer, get_row_index, validate_images
from voc_fv.config import parse_settings
from voc_fv.descriptors import Hog
from voc_fv.encoders.base import make_indexed_names
from voc_fv.images import ImageSize
from voc_fv.images.value_range import ValueRange
from voc_fv.sources import ImageSource


class DenseHog(ListTransformer, auto_wrap_output_keys=None):
    """Transforms images (paths or arrays) to a lazy sequence of (T, 144) arrays of HOG descriptors.

    Parameters
    ----------
    cell_sizes : the cell side at each scale, in pixels. A patch is 4 x 4 cells.
    step : the grid spacing, in pixels
    orientations : the number of orientation bins per cell
    signed : whether the bins span 360° rather than 180°
    interpolate : whether a pixel contributes to adjacent cells
    clip : the maximum value between the two L2 normalizations
    root : whether to L1-normalize the result and take its square root
    min_gradient : patches with a weaker gradient are dropped
    mirror : give a patch and its mirror image the same descriptor
    max_side, min_side : the limits to which an image's longer side is scaled
    value_range : the (low, high) of 16-bit values that maps to 0..255, "per-image", or "auto" to select it in `fit`

    Attributes
    ----------
    value_range_ : the range that `fit` selected. Without `fit`, "auto" scales each image separately.
    """

    def __init__(
        self,
        cell_sizes: Sequence[int] = (4, 6, 8, 10),
        step: float = 3,
        *,
        orientations: int = 9,
        signed: bool = True,
        interpolate: bool = True,
        clip: float = 0.2,
        root: bool = True,
        min_gradient: float = 0.001,
        mirror: bool = False,
        max_side: int = 512,
        min_side: int = 0,
        value_range: ValueRange = "auto",
    ) -> None:
        self.cell_sizes = cell_sizes
        self.step = step
        self.orientations = orientations
        self.signed = signed
        self.interpolate = interpolate
        self.clip = clip
        self.root = root
        self.min_gradient = min_gradient
        self.mirror = mirror
        self.max_side = max_side
        self.min_side = min_side
        self.value_range = value_range

    def fit(self, X: Any, y: Any = None) -> Self:
        """Select the value range from the 16-bit images in `X`. `y` is ignored."""
        _, source = self._parse_parameters()
        training_bounds = map(source.measure_value_bounds, validate_images(X, source))
        self.value_range_ = source.size.resolve_value_range(training_bounds).value_range
        return self

    def fit_transform(self, X: Any, y: Any = None) -> DescriptorSequence:
        """Fit to the images `X`, and return their descriptors. `y` is ignored."""
        images = list(X) if isinstance(X, Iterator) else X  # an iterator can be consumed only once
        return self.fit(images).transform(images)

    def transform(self, X: Any) -> DescriptorSequence:
        """Return a lazy sequence of the descriptors of the images `X`."""
        descriptor, source = self._parse_parameters()
        if source.size.value_range == "auto":
            source = ImageSource(source.size.with_value_range(getattr(self, "value_range_", "auto")))
        return DescriptorSequence(validate_images(X, source), descriptor, source, get_row_index(X))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return a name for each dimension of a descriptor. `input_features` is ignored."""
        descriptor, _ = self._parse_parameters()
        return np.array(make_indexed_names("hog", descriptor.dim), object)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Ignore `transform`, since bags are not tabular. This lets `Pipeline.set_output` configure the later steps."""
        return self

    def _parse_parameters(self) -> tuple[Hog, ImageSource]:
        """Validate the parameters, and return the descriptor settings and the image source that they define."""
        settings = self.get_params()
        size = parse_settings(ImageSize, {key: settings.pop(key) for key in ImageSize.model_fields}, "DenseHog")
        return parse_settings(Hog, settings, "DenseHog"), ImageSource(size)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags
