"""The six stages, and a seventh for a config with windows. `registry.py` maps each name to its implementation."""

from typing import NamedTuple


class StageProperties(NamedTuple):
    """What the dependency graph and `vocfv clean` need to know about a stage."""

    version: int  # increment it to invalidate the files that the stage wrote before
    is_distributed: bool = False  # whether it runs on the cluster, if there is one
    intermediate_pattern: str = ""  # the glob pattern of its files, if `vocfv clean` deletes them

    @property
    def is_intermediate(self) -> bool:
        """Whether its files are large, and are needed only to build later targets."""
        return bool(self.intermediate_pattern)


STAGES = {
    "extract": StageProperties(version=1, is_distributed=True, intermediate_pattern="descriptors.h5"),
    "fit-pca": StageProperties(version=1),
    "fit-gmm": StageProperties(version=1, is_distributed=True),
    "encode": StageProperties(version=1, is_distributed=True, intermediate_pattern="encodings-*.h5"),
    "windows": StageProperties(version=3, is_distributed=True),
    "train": StageProperties(version=2),
    "eval": StageProperties(version=1),
}
