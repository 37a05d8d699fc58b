"""The options that several commands share."""

import os
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path

import click

from voc_fv.workflow.request import Request

PATH = click.Path(path_type=Path)

THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM")


def _limit_library_threads(context: click.Context, _: click.Parameter, workers: int | None) -> int | None:
    """Set `THREAD_COUNT_VARIABLES` to `workers` until `context` closes, and return `workers`.

    Each library sizes its thread pool when it is imported, which happens after the options are parsed.
    """
    if workers:
        for name in THREAD_COUNT_VARIABLES:
            if previous_value := os.environ.get(name):
                context.call_on_close(partial(os.environ.update, {name: previous_value}))
            else:
                context.call_on_close(partial(os.environ.pop, name))
            os.environ[name] = str(workers)
    return workers


device_option = click.option(
    "--device",
    "device_name",
    type=click.Choice(["auto", "cpu", "cuda"]),
    default="auto",
    help="auto selects a GPU if one works.",
)
workers_option = click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    callback=_limit_library_threads,
    help="CPU threads.  [default: every core]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def add_request_options(command: Callable[..., None], metavar: str = "CONFIG") -> Callable[..., None]:
    """Add the config argument, shown as `metavar`, and its options to `command`, which gets them as one `Request`."""

    @click.argument("config", metavar=metavar)
    @click.option(
        "--data", type=PATH, help="The data set: a directory, a table, or YOLO's data.yaml.  [default: the config's]"
    )
    @click.option("--work", type=PATH, help="The directory for stage files.  [default: work/<config name>]")
    @device_option
    @workers_option
    @click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a setting; repeatable.")
    @click.option("--scheduler", metavar="ADDRESS", help="A Dask scheduler, whose workers extract, fit and encode.")
    @click.option("--cache", type=PATH, help="A directory for network outputs, which runs may share.")
    @click.option("--vocabulary", type=PATH, metavar="MODEL", help="Reuse its vocabulary, and encode only new images.")
    @wraps(command)
    def wrapper(
        config: str,
        data: Path | None,
        work: Path | None,
        device_name: str,
        workers: int | None,
        overrides: tuple[str, ...],
        scheduler: str | None,
        cache: Path | None,
        vocabulary: Path | None,
        **command_options: object,
    ) -> None:
        request = Request(config, data, work, device_name, workers, overrides, scheduler, cache, vocabulary)
        command(request, **command_options)

    return wrapper
