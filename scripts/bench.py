"""make bench: compare speed and memory use with peer libraries, in one run, on two threads and real photographs."""

import argparse
import os
import tempfile
import warnings
from pathlib import Path

from benchmarks import (
    classifiers,
    commands,
    descriptors,
    encoders,
    estimators,
    evidence,
    intervals,
    release,
    scale,
    vocabularies,
)
from benchmarks.inputs import THREAD_COUNT, BenchmarkContext
from helpers import vlfeat
from threadpoolctl import threadpool_limits

from voc_fv.backend.cpu_kernels import product

DEFAULT_SECTIONS = {
    "descriptors": descriptors.run_hand_crafted_benchmarks,
    "network": descriptors.run_network_benchmarks,
    "pca": vocabularies.run_pca_benchmarks,
    "em": vocabularies.run_gmm_benchmarks,
    "dirichlet": vocabularies.run_dirichlet_benchmarks,
    "kmeans": vocabularies.run_kmeans_benchmarks,
    "fisher": encoders.run_fisher_benchmarks,
    "anchors": release.run_anchor_benchmarks,
    "words": encoders.run_codebook_encoder_benchmarks,
    "classifiers": classifiers.run_classifier_benchmarks,
    "estimators": estimators.run_estimator_benchmarks,
    "intervals": intervals.run_interval_benchmarks,
    "evidence": evidence.run_evidence_benchmarks,
    "classes": scale.run_class_count_benchmarks,
    "first-run": release.run_compilation_benchmark,
    "commands": commands.run_command_benchmarks,
    "large-commands": commands.run_large_command_benchmarks,
    "cluster": scale.run_cluster_benchmarks,
}
OPTIONAL_SECTIONS = {"scale": scale.run_image_count_benchmarks}  # needs 18 GB of disk space


def main():
    sections = DEFAULT_SECTIONS | OPTIONAL_SECTIONS
    section_names = ", ".join(sections)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a data set of photographs, such as VOC 2007")
    parser.add_argument("sections", nargs="*", help=f"the sections to run, from: {section_names}")
    parser.add_argument("--float32", action="store_true", help="disable the int16 product, except in subprocesses")
    arguments = parser.parse_args()
    if unknown_names := set(arguments.sections) - set(sections):
        parser.error(f"each section must be one of: {section_names}; got {unknown_names.pop()!r}")
    if arguments.float32:
        product.is_int16_fast = lambda: False
    warnings.simplefilter("ignore")  # the peer libraries warn that their short fits have not converged
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREAD_COUNT])
    if vlfeat.library:
        vlfeat.set_thread_count(THREAD_COUNT)
    else:
        print("VLFeat is not installed, so its rows are skipped.")
    with threadpool_limits(THREAD_COUNT), tempfile.TemporaryDirectory() as scratch_directory:
        context = BenchmarkContext(arguments.data, Path(scratch_directory))
        for name in arguments.sections or DEFAULT_SECTIONS:
            sections[name](context)
    context.table.exit_with_status()


if __name__ == "__main__":
    main()
