"""Validation of the estimators' input X, and a lazy sequence of the descriptors of its images."""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any

from sklearn.base import BaseEstimator, TransformerMixin

from voc_fv.backend import Device, create_cpu_device
from voc_fv.descriptors import DescriptorExtractor, Precomputed
from voc_fv.errors import DataError
from voc_fv.model.executor import Executor, ItemBatch
from voc_fv.sources import BagSource, Item, Source


def get_row_index(X: Any) -> Any:
    """Return the pandas index of `X`, or of the input that `X` was computed from. None if there is no such index."""
    if isinstance(X, DescriptorSequence):
        return X.row_index
    return X.index if hasattr(X, "iloc") else None


def _preserve_row_index(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `method` so that a DataFrame result has the index of X. scikit-learn copies it only from a pandas object."""

    @wraps(method)
    def call_with_row_index(self: Any, X: Any, *arguments: Any, **options: Any) -> Any:
        output = method(self, X, *arguments, **options)
        row_index = get_row_index(X)
        if row_index is not None and hasattr(output, "iloc"):
            output.index = row_index
        return output

    return call_with_row_index


class ListTransformer(TransformerMixin, BaseEstimator):
    """The base class of transformers whose X is a list with one item per image, rather than a feature matrix."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)  # adds the wrappers of `set_output`, which must run first
        for method_name in {"transform", "fit_transform"} & vars(cls).keys():
            setattr(cls, method_name, _preserve_row_index(getattr(cls, method_name)))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        return tags


class DescriptorSequence(Sequence):
    """A lazy sequence whose item i is the (T, D) array that `descriptor` extracts from `images[i]`.

    `source` loads the images, and `row_index` is their pandas index, if any. The arrays are not cached, since they can
    take 40 MB per image.
    """

    def __init__(
        self, images: list[Any], descriptor: DescriptorExtractor, source: Source, row_index: Any = None
    ) -> None:
        self.images = images
        self.descriptor = descriptor
        self.source = source
        self.dim = descriptor.dim
        self.row_index = row_index

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            row_index = None if self.row_index is None else self.row_index[index]
            return DescriptorSequence(self.images[index], self.descriptor, self.source, row_index)
        return self.descriptor.extract_patches(self.load_item(index), create_cpu_device()).vectors

    def create_batch(self, device: Device) -> ItemBatch:
        """Return the images as a batch that is processed on `device`."""
        return ItemBatch(self.images, self.source, Executor(device))

    def load_item(self, index: int) -> Item:
        """Return the pixels or the bag of the image at `index`."""
        return self.source.load_input(self.images[index], index)


def as_descriptor_sequence(X: Any, dim: int | None, probabilities: bool) -> DescriptorSequence:
    """Wrap `X`, which is one bag per image or the output of `DenseHog`, as a lazy sequence of descriptors.

    The descriptors must have dimension `dim`; if it is None, it is inferred from the first non-empty bag. If
    `probabilities` is set, they must be probability vectors.
    """
    if isinstance(X, DescriptorSequence) and dim in (None, X.dim):
        needs_validation = probabilities and not getattr(X.descriptor, "gives_probabilities", False)
        if not needs_validation:
            return X
    if BagSource().is_single_item(X):
        raise DataError(
            f"X must be a list with a (T, {dim or 'D'}) array for each image; got a single bag. Pass [bag]."
        )
    bags = list(X)
    dim = BagSource(dim).infer_descriptor_dim(iter_first_nonempty_shape(bags, BagSource()))
    return DescriptorSequence(
        bags, Precomputed(width=dim, probabilities=probabilities), BagSource(dim, (), probabilities)
    )


def iter_first_nonempty_shape(inputs: list[Any], source: Source) -> Iterator[tuple[int, ...]]:
    """Yield the shape of the first non-empty item of `inputs`, if any. `source` loads nothing until iteration."""
    for index, item_input in enumerate(inputs):
        shape = source.load_input(item_input, index).shape
        if shape[0]:
            yield shape
            return


def validate_images(X: Any, source: Source) -> list[Any]:
    """Return `X` as a list. Raises `DataError` unless it is a batch of inputs for `source`."""
    if not source.is_batch(X):
        raise DataError("X must be a list of images or of paths; got a single image. Pass [image].")
    if isinstance(X, DescriptorSequence):
        raise DataError("X must contain images; got descriptors. For descriptors, use FisherEncoder.")
    images = list(X)
    source.check_input_type(images)
    return images
