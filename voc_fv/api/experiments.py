"""`vocfv run` as a function."""

from os import PathLike, fspath
from pathlib import Path
from typing import Any

from voc_fv.config import format_overrides
from voc_fv.workflow.request import Request
from voc_fv.workflow.runner import run_pipeline


def run_experiment(
    config: str | PathLike,
    data: str | PathLike | None = None,
    work_directory: str | PathLike | None = None,
    settings: dict[str, Any] | None = None,
    *,
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
    cache: str | PathLike | None = None,
    vocabulary: str | PathLike | None = None,
) -> dict[str, Any]:
    """Run every stage that is out of date, as `vocfv run` does, and return the contents of results.json.

    Parameters
    ----------
    config : a YAML file, or the name of a shipped config
    data : the data set, or None for the config's `data.root`
    work_directory : where the stage files, the model and the report are written; by default work/<config name>
    settings : overrides of the config's keys, as in {"svm.c": 10}
    device : "auto", "cpu" or "cuda"
    workers : the number of CPU threads, or None for every core
    scheduler : the address of a Dask scheduler, whose workers then extract, fit and encode
    cache : a directory for a network's outputs, which runs may share
    vocabulary : a model whose PCA and vocabularies are reused
    """
    request = Request(
        fspath(config),
        _convert_path(data),
        _convert_path(work_directory),
        device,
        workers,
        tuple(format_overrides(settings or {})),
        scheduler,
        _convert_path(cache),
        _convert_path(vocabulary),
    )
    with request.open_experiment() as experiment:
        return run_pipeline(experiment)


def _convert_path(path: str | PathLike | None) -> Path | None:
    """Return `path` as a `Path`, or None if it is None."""
    return None if path is None else Path(path)
