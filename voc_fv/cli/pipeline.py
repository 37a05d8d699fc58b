"""The commands that take a config (run, check, sweep, each stage, clean), and the demo."""

import json
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from voc_fv.cli.options import PATH, add_request_options, device_option, json_option, workers_option
from voc_fv.workflow.request import Request

log = logging.getLogger(__name__)


def _run_and_print_results(request: Request) -> None:
    """Run every stale stage of `request`, and print the results table."""
    from voc_fv.evaluation.formatting import format_results_table
    from voc_fv.workflow.runner import run_pipeline

    with request.open_experiment() as experiment:
        click.echo(format_results_table(run_pipeline(experiment)))
        log.info("Model: %s   Report: %s", experiment.graph.model.path, experiment.work_directory / "report.html")


def _run_single_stage(request: Request, stage: str, store_all_descriptors: bool = False) -> None:
    """Run only `stage` of `request`. `store_all_descriptors` is the option `--all` of `extract`."""
    from voc_fv.workflow.runner import run_stage

    with request.open_experiment() as experiment:
        run_stage(experiment, stage, request.format_command, store_all_descriptors)


@click.command()
@click.option(
    "--work", "work_directory", type=PATH, default="work/demo", show_default=True, help="The directory for its files."
)
@device_option
@workers_option
def demo(work_directory: Path, device_name: str, workers: int | None) -> None:
    """Run the pipeline on a small synthetic data set, offline."""
    from voc_fv.datasets.demo import DEMO_NOTICE, write_demo_set

    data_root = write_demo_set(work_directory / "demo-images")
    _run_and_print_results(Request("demo", data_root, work_directory, device_name, workers))
    click.echo(f"\n{DEMO_NOTICE}")


@click.command()
@add_request_options
def run(request: Request) -> None:
    """Run every stage that is out of date, and print the APs.

    CONFIG is a YAML file, or the name of a shipped config such as quick or exp1.
    """
    _run_and_print_results(request)


@click.command()
@add_request_options
def check(request: Request) -> None:
    """List data problems, and estimate a run's resources."""
    from voc_fv.workflow.check import check_experiment

    config = request.read_config()
    with request.open_run_context(config) as context:
        report, can_run = check_experiment(request.config_name, config, context)
    click.echo(report)
    if not can_run:
        raise SystemExit(1)


@click.command()
@add_request_options
@click.argument("axes", nargs=-1, required=True, metavar="KEY=A,B,...")
@json_option
def sweep(request: Request, axes: tuple[str, ...], as_json: bool) -> None:
    """Rank every combination of some settings on train -> val.

    The test split is not used. Values are YAML: svm.c=1,10 'pooling.grids=[[1,1]],[[1,1],[3,1]]'

    With seed=0,1,2, the seeds are repeats. Rows that do not differ significantly from the best are marked.
    """
    from voc_fv.config import expand_sweep_grid
    from voc_fv.evaluation.sweep_summary import format_sweep_table
    from voc_fv.workflow.sweep import run_sweep

    trials = {}
    for trial_settings in expand_sweep_grid(axes):
        overrides = [f"{key}={value}" for key, value in trial_settings]
        trials[trial_settings] = request.read_config(*overrides)
    with request.open_run_context(*trials.values()) as context:
        records = run_sweep(request.config_name, trials, context)
    click.echo(json.dumps(records, indent=2) if as_json else format_sweep_table(records))


@click.command()
@add_request_options
@click.option("--all", "store_all_descriptors", is_flag=True, help="Also store every descriptor, for encode to read.")
def extract(request: Request, store_all_descriptors: bool) -> None:
    """Stage 1: sample descriptors from the training images."""
    _run_single_stage(request, "extract", store_all_descriptors)


def _create_stage_command(stage: str, help_text: str) -> click.Command:
    """Return the command that runs only `stage`."""

    @click.command(stage, help=help_text)
    @add_request_options
    def command(request: Request) -> None:
        _run_single_stage(request, stage)

    return command


@click.command("eval")
@partial(add_request_options, metavar="CONFIG|MODEL")
@json_option
def evaluate(request: Request, as_json: bool) -> None:
    """Stage 6: score the test images, and write the report.

    MODEL is a model.h5 or its work directory, and is evaluated on the labeled images of --data. For a MODEL, --work
    has no default, and no file is written without it.
    """
    from voc_fv.evaluation.formatting import format_results_table
    from voc_fv.workflow.runner import load_results, run_stage

    if model_path := request.saved_model_path:
        results = _evaluate_model_file(model_path, request)
    else:
        with request.open_experiment() as experiment:
            run_stage(experiment, "eval", request.format_command)
            results = load_results(experiment)
    click.echo(json.dumps(results, indent=2) if as_json else format_results_table(results))


def _evaluate_model_file(model_path: Path, request: Request) -> dict[str, Any]:
    """Validate the options of `request`, and return the results of the model at `model_path` on its data."""
    from voc_fv.workflow.saved_model import evaluate_saved_model

    if not request.data_path:
        raise click.UsageError("eval MODEL requires --data: the labeled images to evaluate the model on.")
    overrides_model = any(not override.startswith(("data.", "eval.")) for override in request.overrides)
    if request.scheduler or request.vocabulary_path or overrides_model:
        raise click.UsageError(
            "eval MODEL does not accept --scheduler or --vocabulary. Only data.* and eval.* can be set."
        )
    config = replace(request, config="demo").read_config()  # only its defaults for `data` and `eval` are used
    return evaluate_saved_model(model_path, config, request.device, request.workers, request.work_directory)


@click.command()
@add_request_options
@click.option("--force", is_flag=True, help="Delete them even if the run is not finished.")
def clean(request: Request, force: bool) -> None:
    """Delete a finished run's intermediate files. Its model and results remain."""
    from voc_fv.support.files import format_bytes
    from voc_fv.workflow.clean import clean_work_directory

    directory = request.resolved_work_directory
    log.info("Freed %s in %s", format_bytes(clean_work_directory(directory, force)), directory)


# `clean` accepts all options of `run`, so that the same command line can be reused. Its help omits the unused ones.
for option in clean.params:
    if isinstance(option, click.Option):
        option.hidden = option.name not in ("work", "force")


COMMANDS = [
    demo,
    check,
    run,
    sweep,
    extract,
    _create_stage_command("fit-pca", "Stage 2: fit the PCA to the sample."),
    _create_stage_command("fit-gmm", "Stage 3: fit the vocabulary to the sample."),
    _create_stage_command("encode", "Stage 4: encode each image as a vector."),
    _create_stage_command("windows", "Train the window classifier, if any, before train."),
    _create_stage_command("train", "Stage 5: train a classifier for each class."),
    evaluate,
    clean,
]
