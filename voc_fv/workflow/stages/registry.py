"""The interface of a stage's module, and the module of each stage in `STAGES`."""

from typing import Protocol

from voc_fv.workflow.build import Build
from voc_fv.workflow.experiment import Experiment
from voc_fv.workflow.stages import encode, evaluate, extract, fit_gmm, fit_pca, train, windows
from voc_fv.workflow.targets import Target


class StageModule(Protocol):
    """A module that implements a stage. It only reads stage files, calls the lower layers and writes one target."""

    def estimate_file_bytes(self, experiment: Experiment, target: Target) -> int:
        """Return the approximate size of the file of `target`, excluding HDF5 metadata."""

    def build_target(self, experiment: Experiment, build: Build) -> None:
        """Compute and write `build.target`, whose inputs are up to date."""


STAGE_MODULES: dict[str, StageModule] = {
    "extract": extract,
    "fit-pca": fit_pca,
    "fit-gmm": fit_gmm,
    "encode": encode,
    "windows": windows,
    "train": train,
    "eval": evaluate,
}
