"""The directories and the executor of a run."""

from dataclasses import dataclass
from pathlib import Path

from voc_fv.model.executor import Executor

# Subdirectories of a work directory.
NETWORK_OUTPUT_DIRECTORY = "network-outputs"
SWEEP_DIRECTORY = "sweep"


@dataclass(frozen=True)
class RunContext:
    """Where a run writes its files, and what computes them."""

    work_directory: Path
    executor: Executor
    cache_directory: Path | None = None  # for network outputs; None means a subdirectory of `work_directory`
    vocabulary_path: Path | None = None  # a model whose PCA and vocabularies are reused
    # Put each stage file in a subdirectory named after its cache key, so that many configs can share a directory.
    uses_key_directories: bool = False

    @property
    def network_output_directory(self) -> Path:
        return self.cache_directory or self.work_directory / NETWORK_OUTPUT_DIRECTORY
