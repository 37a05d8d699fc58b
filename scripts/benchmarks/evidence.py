"""Measures the faithfulness and the cost of evidence maps.

The config `fast` is trained on the training photographs, and explains the test photographs.
"""

import cv2
import numpy as np
from harness import measure_time, read_image
from PIL import Image

import voc_fv
from benchmarks.inputs import BenchmarkContext
from benchmarks.launcher import build_config_arguments, measure_vocfv
from voc_fv.datasets import DataSettings, load_dataset
from voc_fv.model.trained_model import Model

WATERMARK_SHAPE = (40, 110)  # height and width, in pixels
PEAK_MARGIN = 8  # half the smallest patch size: a patch centered on the watermark's border extends this far outside
REMOVED_PATCH_FRACTION = 0.05  # of each channel
IMAGE_COUNT = 40


def run_evidence_benchmarks(context: BenchmarkContext):
    """Check that evidence locates a watermark and identifies the most important patches, and time `Model.explain`."""
    table = context.table
    rng = np.random.default_rng(0)
    dataset = load_dataset(DataSettings(root=str(context.dataset_root)))
    is_positive_by_path = {}
    for dataset_split in (dataset.train, dataset.test):
        is_positive_by_path.update(zip(dataset_split.paths, dataset_split.labels > 0, strict=True))
    positive_counts = np.sum([is_positive_by_path[path] for path in context.train_paths], axis=0)
    class_index = int(np.argmax(positive_counts))

    def train_binary_model(name, transform_positive):
        """Train a model for the most frequent class, applying `transform_positive` to its positive images."""
        data_directory = context.scratch_directory / name
        work_directory = context.scratch_directory / f"{name}-work"
        for index, path in enumerate(context.train_paths):
            is_positive = is_positive_by_path[path][class_index]
            class_directory = data_directory / ("present" if is_positive else "absent")
            class_directory.mkdir(parents=True, exist_ok=True)
            pixels = transform_positive(read_image(path)) if is_positive else read_image(path)
            Image.fromarray(pixels).save(class_directory / f"{index}.jpg", quality=90)
        measure_vocfv("run", *build_config_arguments("fast", data_directory, work_directory))
        return voc_fv.load_model(work_directory, "cpu", 1)

    images = [read_image(path) for path in context.test_paths[:IMAGE_COUNT]]
    model = train_binary_model("watermarked", lambda pixels: _draw_watermark(pixels, rng)[0])
    is_peak_on_watermark = []
    for image in images:
        watermarked_image, top_left = _draw_watermark(image, rng)
        evidence_map = model.explain(watermarked_image, "present")
        peak_offset = np.subtract(np.unravel_index(evidence_map.argmax(), evidence_map.shape), top_left)
        is_within_bounds = (peak_offset >= -PEAK_MARGIN) & (peak_offset < np.add(WATERMARK_SHAPE, PEAK_MARGIN))
        is_peak_on_watermark.append(is_within_bounds.all())
    table.check_at_least("Evidence: fraction of maps that peak on a watermark", np.mean(is_peak_on_watermark), 0.8, 2)

    model = train_binary_model("unmodified", lambda pixels: pixels)
    ranked_drops, random_drops = np.transpose([_measure_score_drops(model, image, rng) for image in images])
    label = f"  score drop without {REMOVED_PATCH_FRACTION:.0%} of the patches"
    value = f"highest evidence {ranked_drops.mean():.3f}; random {random_drops.mean():.3f}"
    table.add_row(label, value, "larger in every image", (ranked_drops > random_drops).all())
    for name, timed_images in (
        ("a thumbnail", [cv2.resize(images[0], (64, 48))]),
        ("photographs", images[:10]),
        ("12 megapixels", [cv2.resize(images[0], (4000, 3000))]),
    ):
        jpegs = [cv2.imencode(".jpg", image)[1].tobytes() for image in timed_images]
        explain_seconds = measure_time(lambda jpegs=jpegs: [model.explain(jpeg, "present") for jpeg in jpegs])
        predict_seconds = measure_time(lambda jpegs=jpegs: [model.scores(jpeg) for jpeg in jpegs])
        label = f"  explain, {name}"
        table.check_overhead(label, explain_seconds / len(jpegs), "a prediction", predict_seconds / len(jpegs), 3)


def _draw_watermark(pixels, rng):
    """Return a copy of `pixels` with a watermark at a position drawn from `rng`, and that (top, left) position."""
    height, width = WATERMARK_SHAPE
    top = int(rng.integers(pixels.shape[0] - height + 1))
    left = int(rng.integers(pixels.shape[1] - width + 1))
    white = (255, 255, 255)
    with_text = cv2.putText(pixels.copy(), "SAMPLE", (left, top + 28), cv2.FONT_HERSHEY_SIMPLEX, 0.9, white, 2)
    return cv2.rectangle(with_text, (left, top), (left + width, top + height), white, 2), (top, left)


def _measure_score_drops(model: Model, image, rng):
    """Return the decrease in the top class score of `model` when patches of `image` are removed.

    The first value is for the patches with the highest evidence, and the second for patches drawn from `rng`.
    """
    evidence = model.explainer(image)
    class_index = evidence.scores.argmax()
    attributions = evidence.iter_attributions(class_index)
    ranked_vectors = []
    random_vectors = []
    for encoder, channel_patches in zip(model.explainer.encoders, evidence.encoded_channels, strict=True):
        rows = np.concatenate([part.vectors for part in channel_patches.blocks])
        patch_evidence = np.concatenate([next(attributions).values for _ in channel_patches.blocks])
        removed_count = round(REMOVED_PATCH_FRACTION * len(rows))
        for channel_vectors, removal_order in (
            (ranked_vectors, np.argsort(-patch_evidence)),
            (random_vectors, rng.permutation(len(rows))),
        ):
            remaining_rows = rows[removal_order[removed_count:]]
            channel_vectors.append(
                encoder.bound_encoder.compute_vector(encoder.bound_encoder.compute_statistics(remaining_rows)).astype(
                    np.float32
                )
            )
    return [
        evidence.scores[class_index] - model.score_vectors(model.embedder.fuse_channels(channel_vectors))[class_index]
        for channel_vectors in (ranked_vectors, random_vectors)
    ]
