"""The trained model, which maps images to scores, labels and probabilities, and the reading of its file."""

import json
import logging
import operator
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voc_fv import store
from voc_fv.backend import Device, create_cpu_device
from voc_fv.backend.threads import count_available_cores
from voc_fv.classifiers.calibration import Calibration, Decisions
from voc_fv.classifiers.novelty import NoveltyDetector, NoveltyFeatures
from voc_fv.config import Config, parse_settings
from voc_fv.errors import DataError, StageError, format_suggestion
from voc_fv.images.input_conversion import FULL_SIZE, load_input_image
from voc_fv.model.devices import select_device_for_configs
from voc_fv.model.embedder import Embedder, stack_vectors
from voc_fv.model.evidence import Explainer, get_unexplainable_reason
from voc_fv.model.executor import Executor, ItemBatch
from voc_fv.model.training_record import TrainingRecord
from voc_fv.model.window_encoder import WindowEncoder, WindowWeights
from voc_fv.sources import Item

# By kind of descriptor or encoder: the values implied by a model file that was saved before these keys existed.
LEGACY_DEFAULTS_BY_KIND = {"network": {"scaling": "mean-std"}, "llc": {"search": "faiss"}}

log = logging.getLogger(__name__)

UNCALIBRATED_MESSAGE = (
    "This model is from vocfv 0.3 or earlier, and has no fitted thresholds or probabilities. Retrain it."
)


class ItemEmbedding(NamedTuple):
    """What `Model.classify` needs of one image or bag."""

    vector: np.ndarray  # (D,) normalized
    is_blank: bool  # whether the image has a single color, or the bag is empty
    novelty_features: NoveltyFeatures  # with one row
    window_scores: np.ndarray | float = 0  # (C,) the weighted scores of its best windows, to add to its scores


@dataclass(frozen=True)
class Model:
    """A trained image classifier. It is picklable and thread-safe.

    The parameter `images` is one image or a list of them. Each is a path, a file's bytes, a PIL image, or a grayscale
    or RGB array. A model of precomputed descriptors takes bags instead: their paths, (T, D) arrays, or mappings with
    the arrays of such a file.
    """

    config: Config
    embedder: Embedder
    classes: list[str]
    weights: np.ndarray  # (C, D)
    biases: np.ndarray  # (C,)
    training_record: TrainingRecord
    calibration: Calibration | None
    has_blank_class: bool = False  # whether some class consists mostly of blank images
    windows: WindowWeights | None = None
    novelty_detector: NoveltyDetector | None = None

    @property
    def device(self) -> Device:
        return self.embedder.device

    @property
    def single_label(self) -> bool:
        """Whether every training image had exactly one label."""
        return bool(self.calibration and self.calibration.single_label)

    def embed(self, images: Any) -> np.ndarray:
        """Return the (N, D) normalized vectors of `images`."""
        embeddings = self.iter_embeddings(images, windows=False)
        return stack_vectors((embedding.vector for embedding in embeddings), self.embedder.dim)

    def scores(self, images: Any) -> np.ndarray:
        """Return the (N, C) scores of `images`, in the order of `classes`. Each class's threshold is zero."""
        return self.classify(self.iter_embeddings(images)).scores

    def predict(self, images: Any) -> list[list[str]]:
        """Return the class names of each of `images`: at most one if `single_label`, and none if it is unfamiliar."""
        return [self._get_class_names(row) for row in self.classify(self.iter_embeddings(images)).labels]

    def predict_proba(self, images: Any) -> np.ndarray:
        """Return the (N, C) probabilities of `images`, in the order of `classes`. Rows sum to 1 if `single_label`."""
        if not self.calibration:
            raise StageError(UNCALIBRATED_MESSAGE)
        return np.asarray(self.classify(self.iter_embeddings(images)).probabilities)

    def find_unfamiliar(self, images: Any) -> np.ndarray:
        """Return an (N,) mask of the `images` that are unlike the training set, and so get no label."""
        return self.classify(self.iter_embeddings(images)).unfamiliar

    def explain(self, image: Any, name: str) -> np.ndarray:
        """Return the (H, W) evidence for (positive) and against (negative) the class `name` at each pixel of `image`.

        The map has the image's full size, after EXIF orientation. It sums to the class's score minus its bias, which
        is the score of an image with no descriptors.
        """
        class_index = self.get_class_index(name)
        explainer = self.explainer
        if isinstance(image, list | tuple):
            raise DataError(f"image must be a single image; got a {type(image).__name__} of length {len(image)}")
        pixels = load_input_image(image, FULL_SIZE.with_value_range(self.config.image.value_range))
        return explainer(self.config.image.resize(pixels)).compute_heatmap(class_index, *pixels.shape[:2])

    def get_class_index(self, name: str) -> int:
        """Return the index of the class `name` in `classes`. Raises `DataError` if there is no such class."""
        if name not in self.classes:
            raise DataError(f"The model has no class {name!r}.{format_suggestion(str(name), self.classes)}")
        return self.classes.index(name)

    def _get_class_names(self, class_mask: np.ndarray) -> list[str]:
        return [self.classes[index] for index in np.flatnonzero(class_mask)]

    def iter_embeddings(self, images: Any, windows: bool = True) -> Iterator[ItemEmbedding]:
        """Lazily yield the embedding of each of `images`. If `windows` is false, window scores are not computed."""
        source = self.config.source
        # Create the cached encoders here, before the worker threads need them.
        encode_raw = self._raw_encoder
        window_encoder = self._window_encoder
        is_single_input = source.is_single_item(images) or not isinstance(images, Iterable)
        inputs = [images] if is_single_input else list(images)

        def embed_item(item: Item) -> ItemEmbedding:
            output_cache = store.InMemoryOutputCache()
            raw_vectors = encode_raw(item, output_cache)
            raw_matrices = [vector[None] for vector in raw_vectors]
            features = self.embedder.compute_novelty_features(raw_matrices, [item.shape[:2]])
            embedding = ItemEmbedding(self.embedder.fuse_channels(raw_vectors), source.is_blank(item), features)
            if not (windows and self.windows and window_encoder):
                return embedding
            grids = window_encoder.encode_cells(item, output_cache)
            best_scores = window_encoder.score_windows(grids, self.windows.weights).max(axis=0)
            return embedding._replace(window_scores=self.windows.fusion_weights * best_scores)

        embeddings = ItemBatch(inputs, source, Executor(self.device)).map(lambda device: embed_item)
        for index, (image, embedding) in enumerate(zip(inputs, embeddings, strict=True)):
            if not embedding.vector.any():
                name = image if isinstance(image, str | PathLike) else f"Image {index}"
                log.warning("%s: %s, so its vector is zero.", name, source.empty_item_reason)
            yield embedding

    def classify(self, embeddings: Iterable[ItemEmbedding]) -> Decisions:
        """Return the scores, labels and probabilities of `embeddings`, holding one vector in memory at a time."""
        score_rows = []
        is_blank = []
        is_unfamiliar: list[bool] = []
        for embedding in embeddings:
            item_scores = self.score_vectors(embedding.vector) + embedding.window_scores
            score_rows.append(item_scores)
            is_blank.append(embedding.is_blank)
            is_unfamiliar.extend(self.detect_novelty(embedding.novelty_features, item_scores[None]))
        scores = np.reshape(score_rows, (-1, len(self.classes)))
        return self.decide(scores, np.array(is_blank, bool), np.array(is_unfamiliar, bool))

    def detect_novelty(self, features: NoveltyFeatures, scores: np.ndarray) -> np.ndarray:
        """Return an (N,) mask of the unfamiliar images, given their `features` and (N, C) `scores`."""
        if not self.novelty_detector:
            return np.zeros(len(scores), bool)
        return self.novelty_detector.find_unfamiliar(features, scores)

    def score_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Return the (…, C) scores of the (…, D) normalized `vectors`, without the window scores."""
        return vectors @ self.weights.T + self.biases

    def decide(self, scores: np.ndarray, blank: np.ndarray, unfamiliar: np.ndarray) -> Decisions:
        """Return the labels and probabilities for the (N, C) `scores`, as used by `predict`, the F1 and the report.

        `blank` and `unfamiliar` are (N,) masks. A blank image gets no label, unless the model has a blank class.
        """
        has_zero_vector = (scores == self.biases.astype(scores.dtype)).all(axis=1)
        is_rejected = np.where(blank | has_zero_vector, not self.has_blank_class, unfamiliar)
        if self.calibration:
            return self.calibration.decide(scores, is_rejected)
        return Decisions(scores, (scores > 0) & ~is_rejected[:, None], None, is_rejected)

    @cached_property
    def _raw_encoder(self) -> Callable[..., list[np.ndarray]]:
        return self.embedder.create_raw_encoder()

    @cached_property
    def _window_encoder(self) -> WindowEncoder | None:
        return WindowEncoder(self.config.windows, self.embedder.channels) if self.config.windows else None

    @cached_property
    def explainer(self) -> Explainer:
        """The `Explainer` of this model. Raises `StageError` if the model cannot be explained."""
        if reason := get_unexplainable_reason(self.config):
            raise StageError(reason)
        windows = (self._window_encoder, self.windows) if self._window_encoder and self.windows else None
        return Explainer(self.embedder.channels, self.weights, self.biases, windows)

    def save(self, path: str | PathLike) -> None:
        """Write the model to the file `path`, which `load_model` and `vocfv predict` read."""
        path = resolve_model_path(Path(path))
        if path.exists() and path.stat().st_size and not store.is_stage_file(path):
            raise StageError(f"{path}: exists, and vocfv did not write it. Choose another path.")
        if store.is_stage_file(path):
            with store.open_stage_file(path, False) as file:
                if file.header.stage != "train":
                    raise StageError(f"{path}: written by `vocfv {file.header.stage}`. Choose another path.")
        path.parent.mkdir(parents=True, exist_ok=True)
        store.save_stage_file(path, store.Header("train"), self.get_stored_values())

    def __reduce__(self) -> tuple:
        """Pickle as a call of `voc_fv.load_model` on the file's bytes, so that no internal name enters the pickle."""
        content = bytes(store.serialize_stage_file(store.Header("train"), self.get_stored_values()))
        device = "cpu" if self.device.name == "cpu" else "auto"  # the next machine may have no GPU
        workers = None if self.device.workers == count_available_cores() else self.device.workers
        return operator.call, (_PublicModelLoader(), content, device, workers)

    def get_settings(self) -> dict[str, Any]:
        """Return the settings that the model depends on: its config without `data` and `eval`."""
        return self.config.pin_network_revisions().dump_effective_settings("data", "eval")

    def get_stored_values(self) -> dict[str, Any]:
        """Return the contents of model.h5, by stored key."""
        values = {
            "config": json.dumps(self.get_settings()),
            "classes": self.classes,
            "weights": self.weights,
            "biases": self.biases,
            "knows_blanks": self.has_blank_class,
            **store.get_stored_values(self.training_record),
        }
        optional_records = {"calibration": self.calibration, "windows": self.windows, "novelty": self.novelty_detector}
        for group, record in optional_records.items():
            if record:
                values |= store.get_stored_values(record, group)
        return values | self.embedder.get_stored_values()


class _PublicModelLoader:
    """Unpickles as `voc_fv.load_model`. The function itself would be pickled by the name of this module."""

    def __call__(self, *arguments: Any) -> Model:
        return load_model(*arguments)

    def __reduce__(self) -> tuple:
        return pkgutil.resolve_name, ("voc_fv:load_model",)


def load_model(path: str | PathLike | bytes, device: str = "auto", workers: int | None = None) -> Model:
    """Load a trained model, with `classes`, `predict`, `predict_proba`, `scores`, `embed` and `explain`.

    Parameters
    ----------
    path : a model.h5, its bytes, or the work directory that holds one
    device : "auto", "cpu" or "cuda"
    workers : CPU threads, or None for every core
    """
    model = read_model(path if isinstance(path, bytes) else resolve_model_path(Path(path)), create_cpu_device())
    selected_device = select_device_for_configs([model.config], device, workers)
    return replace(model, embedder=Embedder(model.embedder.channels, selected_device))


def resolve_model_path(path: Path) -> Path:
    """Return the model.h5 in `path` if that is a directory, and otherwise `path`."""
    return path / "model.h5" if path.is_dir() else path


def read_model(path: Path | bytes, device: Device) -> Model:
    """Read a model for `device` from `path`, which is a model file or its bytes."""
    with store.open_serialized(path) if isinstance(path, bytes) else store.open_stage_file(path) as file:
        if file.header.stage != "train":
            raise StageError(
                f"{file.path}: written by `vocfv {file.header.stage}`. A model is the model.h5 of `vocfv train`."
            )
        settings = json.loads(file.read("config"), object_hook=_add_legacy_defaults)
        config = parse_settings(Config, settings, str(file.path))
        return Model(
            config=config,
            embedder=Embedder.read(config.all_channels, file, device),
            classes=file.read("classes"),
            weights=file.read("weights"),
            biases=file.read("biases"),
            training_record=file.read_record(TrainingRecord),
            calibration=file.read_record(Calibration, "calibration") if "calibration" in file else None,
            has_blank_class="knows_blanks" in file and bool(file.read("knows_blanks")),
            windows=file.read_record(WindowWeights, "windows") if config.windows else None,
            novelty_detector=file.read_record(NoveltyDetector, "novelty") if "novelty" in file else None,
        )


def _add_legacy_defaults(section: dict[str, Any]) -> dict[str, Any]:
    """Return `section` of a saved model's settings, with the implied values of keys that are newer than the file."""
    if "max_side" in section:  # the `image` section, which has no kind
        return {"value_range": "per-image-maximum"} | section
    return LEGACY_DEFAULTS_BY_KIND.get(str(section.get("kind")), {}) | section
