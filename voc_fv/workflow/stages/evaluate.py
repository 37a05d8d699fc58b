"""The `eval` stage: the test split's scores, their metrics, the devkit's result files and the report."""

from typing import Any

import numpy as np

from voc_fv import store
from voc_fv.errors import summarize_cases
from voc_fv.model.trained_model import read_model
from voc_fv.model.training_record import TrainingRecord
from voc_fv.workflow.build import Build
from voc_fv.workflow.experiment import Experiment
from voc_fv.workflow.outputs import ModelEvaluation
from voc_fv.workflow.stages.train import open_vectors
from voc_fv.workflow.targets import Target


def estimate_file_bytes(experiment: Experiment, target: Target) -> int:
    """Return the total size of scores.h5 and the result files."""
    return 40 * (len(experiment.dataset.classes) + 1) * len(experiment.dataset.test)


def build_target(experiment: Experiment, build: Build) -> None:
    """Write scores.h5 and the text outputs. Up-to-date scores are reused, so that this works after `vocfv clean`."""
    data = experiment.data
    dataset = experiment.dataset
    if build.target.get_stale_reason():
        scores, is_unfamiliar = score_test_split(experiment)
        header = build.create_header()
    else:
        with store.open_stage_file(build.target.path) as file:
            scores = file.read("scores")
            is_unfamiliar = file.read("unfamiliar")
            header = file.header
    model = read_model(experiment.graph.model.path, experiment.device)
    decisions = model.decide(scores, data.get_blank_mask(dataset.test), is_unfamiliar)
    evaluation = ModelEvaluation(model, dataset, data.scan_result, decisions, experiment.metric)
    evaluation.save_scores(build.target.path, header, {"unfamiliar": is_unfamiliar})

    record = model.training_record
    held_out_split = dataset.train.select_rows(record.held_out_rows.tolist())
    held_out_decisions = model.decide(
        record.held_out_scores, data.get_blank_mask(held_out_split), np.zeros(len(held_out_split), bool)
    )
    results = evaluation.compute_results() | _describe_run(experiment, header)
    evaluation.write_outputs(
        experiment.manifest,
        experiment.compute_outputs_key(),
        results,
        held_out_split,
        held_out_decisions,
        experiment.network_outputs,
    )


def score_test_split(experiment: Experiment) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, C) scores of the test split, and an (N,) mask of its unfamiliar images."""
    graph = experiment.graph
    if experiment.dataset.cross_validated:
        scores = TrainingRecord.read(graph.model.path).held_out_scores
        return scores, np.zeros(len(scores), bool)
    model = read_model(graph.model.path, experiment.device)
    shapes = [experiment.data.get_shape(path) for path in experiment.dataset.test.paths]
    with open_vectors([channel.test_encodings for channel in graph.channels.values()]) as raw_vectors:
        scores = model.embedder.create_image_vectors(raw_vectors).map_row_blocks(model.score_vectors)
        novelty_features = model.embedder.compute_novelty_features(raw_vectors, shapes)
    if model.windows:
        assert graph.window_scores  # the model was trained with this config
        with open_vectors([graph.window_scores]) as (window_scores,):
            scores += model.windows.fusion_weights * window_scores[:]
    return scores.astype(np.float32), model.detect_novelty(novelty_features, scores)


def _describe_run(experiment: Experiment, header: store.Header) -> dict[str, Any]:
    """Return the entries of results.json about the settings, data and timings. `header` is that of scores.h5."""
    data = experiment.data
    dataset = experiment.dataset
    diagnostics = [summarize_cases(category, cases) for category, cases in data.diagnostics.items()]
    mean_patch_counts = [
        float(data.count_patches(channel.settings, data.all_paths).mean())
        for channel in experiment.graph.channels.values()
    ]
    vocabulary_path = experiment.context.vocabulary_path
    return {
        "config": experiment.name,
        "training_images": len(dataset.train),
        "cross_validated": dataset.cross_validated,
        "warnings": [*dataset.warnings, *diagnostics, *header.warnings],
        "patches_per_image": sum(mean_patch_counts),
        "settings": experiment.config.dump_effective_settings(),
        "vocabulary_from": str(vocabulary_path) if vocabulary_path else None,
        "timings": header.timings,
        "device": "; ".join(dict.fromkeys(header.devices.values())),
    }
