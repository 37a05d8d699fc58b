"""Linear classifiers by averaged stochastic gradient descent, on vectors that stream from disk.

Each class minimizes ½·|w|² + C·Σ_i loss(y_i·(w·x_i + b)), as on the kernel matrix. scikit-learn performs the updates.
With λ = 1 / (C·N), step t has the learning rate 1 / (1/η₀ + λ·t) (Bottou 2012): 1 / (1/η₀ + p/C) after p epochs.

Most rows lie well beyond the margin, where the hinge loss has no gradient. One matrix product finds them for a whole
block, and they are skipped.
"""

from functools import partial
from operator import call

import numpy as np

from voc_fv.backend.threads import map_in_order
from voc_fv.classifiers.image_vectors import MIN_BLOCK_ROWS, ImageVectors, split_range
from voc_fv.support.progress import create_progress_bar

# Rows are centered and scaled to about this norm. The bias has a constant feature of 1, so it changes more slowly
# than the weights, as it must: each update to it shifts every score.
ROW_NORM = 4.0
INITIAL_LEARNING_RATES = {"hinge": 0.5 / ROW_NORM**2, "logistic": 4 / ROW_NORM**2, "squared": 0.25 / ROW_NORM**2}  # η₀
TARGET_STEP_COUNT = 150_000  # a smaller set gets more epochs, to approach this many steps
MIN_EPOCHS = 5
MAX_EPOCHS = 12
BLOCK_FLOATS = 2**23
MAX_BLOCK_ROWS = 512
SKIP_MARGINS = {"hinge": 1.1, "logistic": np.inf, "squared": np.inf}  # rows with at least this margin are skipped
SKLEARN_LOSS_NAMES = {"hinge": "hinge", "logistic": "log_loss", "squared": "squared_error"}
BURN_IN_FRACTION = 1 / 3  # the first steps are too far from the optimum to enter the average


def get_epoch_count(image_count: int) -> int:
    """Return the number of SGD epochs for a training set of `image_count` images."""
    return int(np.clip(round(TARGET_STEP_COUNT / image_count), MIN_EPOCHS, MAX_EPOCHS))


def fit_streaming(
    vectors: ImageVectors, labels: np.ndarray, c: float, loss: str, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the (C, D) weights and (C,) biases of the averaged SGD iterates.

    Parameters
    ----------
    vectors : the (N, D) training vectors
    labels : (N, C) of ±1, where 0 excludes a row from that class
    c : the inverse regularization strength
    loss : "hinge", "logistic" or "squared"
    rng : shuffles the rows for each epoch
    """
    row_count = len(vectors)
    device = vectors.device
    row_order = np.concatenate([rng.permutation(row_count) for _ in range(get_epoch_count(row_count))])
    shuffled_vectors = vectors.select_rows(row_order)
    block_size = min(max(BLOCK_FLOATS // vectors.dim, MIN_BLOCK_ROWS), MAX_BLOCK_ROWS, row_count)
    block_slices = split_range(len(row_order), block_size)
    center, scale = _estimate_center_and_scale(device.to_numpy(shuffled_vectors.read_rows(block_slices[0])))
    scaled_c = c / scale**2

    optimizers = [_AveragedSgd(class_labels, scaled_c, loss, vectors.dim) for class_labels in labels.T]

    def load_block(block_slice: slice) -> np.ndarray:
        block = device.to_numpy(shuffled_vectors.read_rows(block_slice))
        block -= center
        block *= scale
        return block

    blocks = create_progress_bar(device.map(load_block, block_slices), "classifiers", "blocks", len(block_slices))
    for block_slice, block in zip(block_slices, blocks, strict=True):
        learning_rate = 1 / (1 / INITIAL_LEARNING_RATES[loss] + block_slice.start / row_count / scaled_c)
        is_averaged = block_slice.stop > BURN_IN_FRACTION * len(row_order)
        parameters = np.array([optimizer.get_parameters() for optimizer in optimizers])
        scores = parameters[:, :-1] @ block.T + parameters[:, -1:]
        updates = (
            partial(optimizer.process_block, block, row_order[block_slice], class_scores, learning_rate, is_averaged)
            for optimizer, class_scores in zip(optimizers, scores, strict=True)
        )
        list(map_in_order(call, updates, device.workers))

    mean_parameters = np.array([optimizer.parameter_sum / optimizer.averaged_row_count for optimizer in optimizers])
    weights = scale * mean_parameters[:, :-1]
    return weights, mean_parameters[:, -1] - np.einsum("cd,d->c", weights, center, dtype=np.float64)


def _estimate_center_and_scale(block: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the (D,) mean of the rows of `block`, and the factor that scales the centered rows to `ROW_NORM`."""
    # For unit vectors, the total variance is about 1 if they are orthogonal, and 0 if they are identical.
    total_variance = max(float(block.var(axis=0).sum()), 0.01)
    return block.mean(axis=0), ROW_NORM / total_variance**0.5


class _AveragedSgd:
    """The optimizer state of one class, with the (N,) `labels`, for vectors of `dim` entries."""

    def __init__(self, labels: np.ndarray, c: float, loss: str, dim: int) -> None:
        from sklearn.linear_model import SGDClassifier

        self._labels = labels
        self._loss = loss
        self._weight_decay = 1 / (c * len(labels))  # λ
        self._model = SGDClassifier(SKLEARN_LOSS_NAMES[loss], learning_rate="constant", shuffle=False, random_state=0)
        self.parameter_sum = np.zeros(dim + 1, np.float32)  # of the iterates, weighted by their blocks' row counts
        self.averaged_row_count = 0

    @property
    def _is_fitted(self) -> bool:
        return hasattr(self._model, "coef_")

    def get_parameters(self) -> np.ndarray:
        """Return the current (D + 1,) parameters: the weights, followed by the bias."""
        if not self._is_fitted:
            return np.zeros_like(self.parameter_sum)
        return np.append(self._model.coef_, np.float32(self._model.intercept_))

    def process_block(
        self, block: np.ndarray, rows: np.ndarray, scores: np.ndarray, learning_rate: float, is_averaged: bool
    ) -> None:
        """Take one SGD step for each vector of `block`.

        Parameters
        ----------
        block : (B, D) centered and scaled vectors
        rows : (B,) their indices in the training set
        scores : (B,) their scores under the current parameters
        learning_rate : of every step in this block
        is_averaged : whether to add the resulting parameters to `parameter_sum`
        """
        from sklearn import config_context

        labels = self._labels[rows]
        is_active = (labels != 0) & (labels * scores < SKIP_MARGINS[self._loss])
        shrinkage = max(1 - learning_rate * self._weight_decay, 0) ** len(block)
        if is_active.any():
            if is_active.mean() < 0.5:  # otherwise copying the active rows costs more than it saves
                block, labels, is_active = block[is_active], labels[is_active], is_active[is_active]
            self._model.eta0 = learning_rate
            # The remaining rows also apply the weight decay of the skipped ones.
            self._model.alpha = (1 - shrinkage ** (1 / len(block))) / learning_rate
            classes = None if self._is_fitted else [False, True]  # validating them takes as long as 50 steps
            sample_weights = is_active
            if self._loss == "squared":  # its gradient is unbounded, so a step on a row of large norm could diverge
                sample_weights = is_active / np.maximum(learning_rate * (np.vecdot(block, block) + 1), 1)
            with config_context(assume_finite=True, skip_parameter_validation=True):
                self._model.partial_fit(block, labels > 0, classes, sample_weight=sample_weights)
        elif self._is_fitted:
            self._model.coef_ *= shrinkage
        if is_averaged:  # once for each block: scikit-learn's own averaging, at every step, would double the time
            self.parameter_sum += len(rows) * self.get_parameters()
            self.averaged_row_count += len(rows)
