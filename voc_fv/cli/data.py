"""The commands that download data, score, compare and tabulate results, and describe stage files."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from voc_fv.cli.options import PATH, json_option

if TYPE_CHECKING:
    from voc_fv.classifiers.ranking import Metric

METRIC = click.Choice(["voc07", "area"])


@click.command()
@click.argument("name", type=click.Choice(["voc2007", "voc2012"]))
@click.argument("directory", type=PATH)
@click.option("--mirror", metavar="URL_OR_DIR", help="An alternative source of the archives.")
def download(name: str, directory: Path, mirror: str | None) -> None:
    """Download Pascal VOC into DIRECTORY, and print its path."""
    from voc_fv.datasets.download import download_dataset

    click.echo(download_dataset(name, directory, mirror))


@click.command()
@click.argument("results_directory", type=PATH, metavar="RESULTS_DIR")
@click.option("--data", "data_root", type=PATH, required=True, help="The data set. For VOC, the class lists suffice.")
@click.option("--split", "split_name", help="A split, or all for every labeled image.  [default: test, or the run's]")
@click.option("--metric", type=METRIC, help="[default: area for VOC 2010 and later, else voc07]")
@json_option
def score(
    results_directory: Path, data_root: Path, split_name: str | None, metric: "Metric | None", as_json: bool
) -> None:
    """Compute the APs of result files in the devkit's format."""
    from voc_fv.evaluation.formatting import format_results_table
    from voc_fv.workflow.score import score_files

    results = score_files(results_directory, data_root, split_name, metric)
    click.echo(json.dumps(results, indent=2) if as_json else format_results_table(results))


@click.command()
@click.argument("work_directories", type=PATH, nargs=-1, required=True, metavar="WORK WORK...")
@click.option("--format", "output_format", type=click.Choice(["text", "markdown", "latex", "json"]), default="text")
@json_option
@click.option("--metric", type=METRIC, help="[default: the metric of the runs]")
@click.option("--by-name", is_flag=True, help="Pair the test items by name instead of by content.")
def compare(
    work_directories: tuple[Path, ...], output_format: str, as_json: bool, metric: "Metric | None", by_name: bool
) -> None:
    """Compare runs that have the same test images.

    Prints each run's difference from the first, overall and by class, with a paired 95% confidence interval.
    """
    from voc_fv.evaluation.comparison import format_comparison_table
    from voc_fv.workflow.compare import compare_runs

    if len(work_directories) < 2:
        raise click.UsageError(f"compare needs at least two work directories; got {len(work_directories)}.")
    if as_json and output_format not in ("text", "json"):
        raise click.UsageError(f"Pass either --json or --format {output_format}, not both.")
    records = compare_runs(work_directories, metric, by_name)
    if as_json or output_format == "json":
        click.echo(json.dumps(records, indent=2))
    else:
        click.echo(format_comparison_table(records, output_format))


@click.command()
@click.argument("path", type=PATH, metavar="FILE")
def info(path: Path) -> None:
    """Show the datasets, settings and inputs of a stage file."""
    from voc_fv.workflow.file_info import describe_file

    click.echo(describe_file(path))


@click.command()
@click.argument("name", type=click.Choice(["1", "2", "scenes"]))
@click.option(
    "--work", "work_root", type=PATH, default="work", show_default=True, help="The parent of the work directories."
)
@click.option("--format", "output_format", type=click.Choice(["text", "markdown", "csv", "latex"]), default="text")
def table(name: str, work_root: Path, output_format: str) -> None:
    """Print a table of the paper, or the table for 15 Scenes."""
    from voc_fv.evaluation.paper_tables import format_paper_table

    click.echo(format_paper_table(name, work_root, output_format))


COMMANDS = [download, score, compare, table, info]
