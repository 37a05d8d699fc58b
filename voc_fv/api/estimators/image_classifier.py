"""A scikit-learn classifier that trains the model of a config on images."""

import os
import warnings
from collections.abc import Hashable
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d

from voc_fv.api.estimators.config_estimator import ConfigEstimator
from voc_fv.api.estimators.descriptor_sets import validate_images
from voc_fv.classifiers.calibration import Decisions
from voc_fv.config import Config
from voc_fv.datasets.file_scanner import FileScanner
from voc_fv.datasets.grouping import label_components, link_equal_keys
from voc_fv.datasets.groups import Grouper, create_record
from voc_fv.errors import ConfigError, DataError, raise_if_problems
from voc_fv.images.packed_hashes import compute_fingerprint, pack_hashes
from voc_fv.model.executor import ItemBatch
from voc_fv.model.training import FoldPlan, TrainingItems, find_training_warnings, train_model
from voc_fv.sources import Item
from voc_fv.support.files import compute_content_digest


class ImageClassifier(ClassifierMixin, ConfigEstimator):
    """Trains the model of a config on images, as `vocfv run` does, without a work directory.

    Images are paths, arrays or PIL images. A config with precomputed descriptors takes bags instead.

    Parameters
    ----------
    config : a YAML file, or the name of a shipped config
    settings : overrides of its keys, as in {"svm.c": 10}
    cache : a directory for a network's outputs. Without it they are cached only while fitting.
    device : "auto", "cpu" or "cuda"
    workers : the number of CPU threads, or None for every core

    Attributes
    ----------
    classes_ : the sorted labels of `y`, or the column indices of an indicator matrix
    model_ : the trained `Model`, which also has `explain`, `embed` and `find_unfamiliar`
    """

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Train on the N images `X`.

        `y` is N labels, or an (N, C) indicator matrix of 0 and 1. Images with the same value in `groups`, such as a
        patient's id, share a fold when C and the probabilities are fitted. So do duplicates. An empty or missing
        value groups nothing.
        """
        config, batch = self._prepare_fit(X)
        if config.windows:
            raise ConfigError("windows: fit takes no boxes. Pass settings={'windows': None}, or use run_experiment.")
        check_consistent_length(batch.inputs, y, groups)
        classes, class_names, labels, indicator_dtype = _encode_targets(y)
        group_names = [] if groups is None else ["" if _is_missing(group) else str(group) for group in groups]
        if all(isinstance(item, str | os.PathLike) for item in batch.inputs):
            items, group_indices = _inspect_files(batch, config, labels, group_names)
        else:
            items, group_indices = _inspect_objects(batch, config, group_names)
        plan = FoldPlan(labels, group_indices, config.seed)

        with self._open_output_cache() as output_cache:
            embedder, log_likelihoods = self._fit_embedder(config, batch, output_cache)
            encodings = embedder.encode_training_set(batch, output_cache)
            fold_encodings = {}
            for fold in plan.refitted_folds:
                training_batch = batch.select(np.flatnonzero(plan.folds != fold).tolist())
                fold_embedder = embedder.refit(training_batch, output_cache, config.seed)
                fold_encodings[fold] = fold_embedder.encode_training_set(batch, output_cache)
        self.model_ = train_model(config, class_names, items, plan, encodings, fold_encodings, log_likelihoods)
        self.classes_ = classes
        self._indicator_dtype = indicator_dtype
        for message in find_training_warnings(self.model_, items, labels):
            warnings.warn(message, stacklevel=2)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return labels for the images `X`, shaped and typed like the `y` of `fit`.

        If that was a vector, every image gets its top class, even one that `model_.predict` would give no label.
        """
        decisions = self._classify_images(X)
        if self._indicator_dtype is not None:
            return decisions.labels.astype(self._indicator_dtype)
        return self.classes_[decisions.scores.argmax(axis=1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the (N, C) probabilities of the images `X`, in the order of `classes_`."""
        return np.asarray(self._classify_images(X).probabilities)

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the (N, C) scores of the images `X`; for a vector of two classes, the (N,) margin of the second."""
        scores = self._classify_images(X).scores
        if self._indicator_dtype is None and len(self.classes_) == 2:
            return (scores[:, 1] - scores[:, 0]) / 2
        return scores

    def save(self, path: str | os.PathLike) -> None:
        """Write the model to `path`, as the model.h5 that `vocfv predict` and `load_model` read."""
        check_is_fitted(self)
        self.model_.save(path)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _classify_images(self, X: Any) -> Decisions:
        """Return the scores, probabilities and labels of the images `X`."""
        check_is_fitted(self)
        return self.model_.classify(self.model_.iter_embeddings(validate_images(X, self.model_.config.source)))


def _is_missing(value: object) -> bool:
    """Return whether `value` is None, NaN or pandas' NA."""
    return value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>"))


def _encode_targets(y: Any) -> tuple[np.ndarray, list[str], np.ndarray, np.dtype | None]:
    """Return `classes_`, the class names, the (N, C) labels of ±1, and the dtype of an indicator matrix `y`."""
    if np.ndim(y) == 1:
        if missing_rows := [row for row, label in enumerate(y) if _is_missing(label)]:
            raise DataError(f"y must have no missing labels; got one at index {missing_rows[0]}.")
        values = np.asarray(y)
        # pandas' nullable integers convert to floats or objects, which scikit-learn does not take for classes.
        is_nullable = not isinstance(getattr(y, "dtype", values.dtype), np.dtype)
        y = np.array(list(y)) if is_nullable or values.dtype == object else values
    target_type = type_of_target(y, input_name="y")
    indicator_dtype = None
    if target_type in ("binary", "multiclass"):
        classes, class_indices = np.unique(column_or_1d(y, warn=True), return_inverse=True)
        names = classes
        is_positive = class_indices[:, None] == np.arange(len(classes))
    elif target_type == "multilabel-indicator":
        matrix = np.asarray(y.toarray() if hasattr(y, "toarray") else y)
        classes = np.arange(matrix.shape[1])
        is_positive = matrix > 0
        indicator_dtype = matrix.dtype
        names = getattr(y, "columns", classes)
        if not np.isin(matrix, (0, 1)).all():
            raise DataError(f"y must be an indicator matrix of 0 and 1; got the values {np.unique(matrix).tolist()}.")
    else:
        raise DataError(f"y must be a vector of class labels or an indicator matrix; got a '{target_type}' target.")
    class_names = [str(name) for name in names]
    for name, count in zip(class_names, is_positive.sum(axis=0), strict=True):
        if count in (0, len(is_positive)):
            raise DataError(f"y must have positives and negatives of each class; '{name}' has {count} positives.")
    return classes, class_names, np.where(is_positive, 1, -1).astype(np.int8), indicator_dtype


def _inspect_files(
    batch: ItemBatch, config: Config, labels: np.ndarray, group_names: list[str]
) -> tuple[TrainingItems, np.ndarray]:
    """Return the items and the (N,) groups of a `batch` of paths, with clips and duplicates found as in a run."""
    paths = [Path(path).absolute() for path in batch.inputs]
    source = batch.source
    workers = batch.device.workers
    scan = FileScanner(workers).scan_files(paths).filter_for_source(source)
    raise_if_problems(list(scan.errors.values()))
    metadata = [scan.images[path] for path in paths]
    root = Path(os.path.commonpath([path.parent for path in paths]))
    records = [
        create_record(root, path, map(str, np.flatnonzero(row > 0)), group_name, scan.images[path])
        for path, row, group_name in zip(paths, labels, group_names or [""] * len(paths), strict=True)
    ]
    grouping = Grouper(workers).group_records(records, config.data, "groups" if group_names else "")
    items = TrainingItems(
        [source.get_item_shape(entry) for entry in metadata],
        np.array([source.is_blank_file(path, scan.images[path]) for path in paths]),
        [entry.digest for entry in metadata],
        pack_hashes([entry.fingerprint for entry in metadata]),
    )
    return items, grouping.get_group_indices(paths)


def _inspect_objects(batch: ItemBatch, config: Config, group_names: list[str]) -> tuple[TrainingItems, np.ndarray]:
    """Return the items and the (N,) groups of a `batch` in memory, where only exact duplicates are found."""

    def inspect_item(item: Item) -> tuple[tuple[int, int], bool, str, str]:
        if isinstance(item, np.ndarray):
            values = item
            fingerprint = compute_fingerprint(item if item.dtype == np.uint8 else np.rint(255 * item).astype(np.uint8))
        else:
            values, fingerprint = item.vectors, ""
        return item.shape[:2], batch.source.is_blank(item), compute_content_digest(values.tobytes()), fingerprint

    shapes, is_blank, digests, fingerprints = zip(*batch.map(lambda device: inspect_item), strict=True)
    keys: list[tuple[Hashable, int]] = [(("group", name), row) for row, name in enumerate(group_names) if name]
    if config.data.duplicates != "off":
        keys += [(digest, row) for row, digest in enumerate(digests)]
    items = TrainingItems(list(shapes), np.array(is_blank), list(digests), pack_hashes(fingerprints))
    return items, label_components(len(batch), link_equal_keys(keys))
