"""The arguments of a command or of `run_experiment`. Imports are deferred, so that the CLI starts quickly."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from voc_fv.config import Config
    from voc_fv.workflow.experiment import Experiment
    from voc_fv.workflow.run_context import RunContext


@dataclass(frozen=True)
class Request:
    """The CONFIG argument and its options, as the user gave them."""

    config: str  # a YAML file, or the name of a shipped config
    data_path: Path | None = None
    work_directory: Path | None = None
    device: str = "auto"
    workers: int | None = None
    overrides: tuple[str, ...] = ()  # each is KEY=VALUE
    scheduler: str | None = None  # the address of a Dask scheduler
    cache_directory: Path | None = None  # for network outputs
    vocabulary_path: Path | None = None  # a model whose PCA and vocabularies are reused

    @property
    def config_name(self) -> str:
        return Path(self.config).stem

    @property
    def resolved_work_directory(self) -> Path:
        """The value of --work, or else work/<config name>."""
        return self.work_directory or Path("work", self.config_name)

    @property
    def saved_model_path(self) -> Path | None:
        """The model file that CONFIG refers to, or None if it is a config. A shipped config's name takes precedence."""
        from voc_fv.config import list_bundled_configs

        path = Path(self.config)
        if path.is_dir() and self.config not in list_bundled_configs():
            return path / "model.h5"
        return path if path.suffix == ".h5" else None

    def read_config(self, *extra_overrides: str) -> "Config":
        """Load the config, and apply --set, then `extra_overrides` (each KEY=VALUE), then --data."""
        from voc_fv.config import load_config

        config = load_config(self.config, (*self.overrides, *extra_overrides))
        if self.data_path:
            config = config.model_copy(update={"data": config.data.model_copy(update={"root": str(self.data_path)})})
        return config

    @contextmanager
    def open_run_context(self, *configs: "Config") -> Iterator["RunContext"]:
        """Yield a context whose executor is the Dask cluster, or else a local device that supports all `configs`."""
        from voc_fv.model.devices import select_device_for_configs
        from voc_fv.model.executor import Executor
        from voc_fv.workflow.executors.dask_client import connect_to_cluster
        from voc_fv.workflow.run_context import RunContext

        if self.scheduler:
            with connect_to_cluster(self.scheduler, self.device, self.workers) as cluster_executor:
                yield RunContext(
                    self.resolved_work_directory, cluster_executor, self.cache_directory, self.vocabulary_path
                )
        else:
            local_executor = Executor(select_device_for_configs(configs, self.device, self.workers))
            yield RunContext(self.resolved_work_directory, local_executor, self.cache_directory, self.vocabulary_path)

    @contextmanager
    def open_experiment(self) -> Iterator["Experiment"]:
        """Yield the requested experiment, with its data validated and its work directory locked."""
        from voc_fv.workflow import runner

        config = self.read_config()
        with (
            self.open_run_context(config) as context,
            runner.open_experiment(
                self.config_name, config, context, protect_model=self.work_directory is None
            ) as experiment,
        ):
            yield experiment

    def format_command(self, command_name: str) -> str:
        """Return the shell command line that runs `vocfv <command_name>` with these arguments."""
        options = [
            ("--data", self.data_path),
            ("--work", self.work_directory),
            ("--device", None if self.device == "auto" else self.device),
            ("--workers", self.workers),
            ("--scheduler", self.scheduler),
            ("--cache", self.cache_directory),
            ("--vocabulary", self.vocabulary_path),
            *(("--set", override) for override in self.overrides),
        ]
        words = ["vocfv", command_name, self.config]
        for flag, value in options:
            if value:
                words += [flag, str(value)]
        return shlex.join(words)
