"""The commands that apply a trained model to new images."""

from collections.abc import Callable
from pathlib import Path

import click

from voc_fv.cli.options import PATH, device_option, json_option, workers_option


def _add_inference_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the parameters `model_path`, `input_paths`, `skip_bad_images` and `workers` to `command`."""
    for decorate in (
        workers_option,
        click.option("--skip-bad-images", is_flag=True, help="Skip unreadable images, and count them."),
        click.argument("input_paths", type=PATH, nargs=-1, required=True, metavar="IMAGE_OR_DIR..."),
        click.argument("model_path", type=PATH, metavar="MODEL"),
    ):
        command = decorate(command)
    return command


@click.command()
@_add_inference_options
@device_option
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
def predict(
    model_path: Path,
    input_paths: tuple[Path, ...],
    skip_bad_images: bool,
    workers: int | None,
    device_name: str,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Classify images. MODEL is a model.h5, or its work directory."""
    from voc_fv.evaluation import predictions
    from voc_fv.workflow.inference import classify_images

    if as_json and as_csv:
        raise click.UsageError("Pass either --json or --csv, not both.")
    image_names, classes, decisions = classify_images(model_path, input_paths, skip_bad_images, device_name, workers)
    if as_json:
        click.echo(predictions.format_json(image_names, classes, decisions))
    elif as_csv:
        click.echo(predictions.format_csv(image_names, classes, decisions))
    else:
        click.echo(predictions.format_table(image_names, classes, decisions))


@click.command()
@_add_inference_options
@device_option
@click.option(
    "-o", "--output", "output_path", type=PATH, required=True, help="An .h5 or .npz file for `ids` and `vectors`."
)
def embed(
    model_path: Path,
    input_paths: tuple[Path, ...],
    skip_bad_images: bool,
    workers: int | None,
    device_name: str,
    output_path: Path,
) -> None:
    """Write the normalized vectors of images to a file."""
    from voc_fv.workflow.inference import embed_images

    embed_images(model_path, input_paths, output_path, skip_bad_images, device_name, workers)


@click.command()
@_add_inference_options
@click.option(
    "-o", "--output", "output_directory", type=PATH, required=True, metavar="DIR", help="The directory for the PNGs."
)
@click.option("--class", "class_name", metavar="NAME", help="The class to explain.  [default: each image's top class]")
def explain(
    model_path: Path,
    input_paths: tuple[Path, ...],
    skip_bad_images: bool,
    workers: int | None,
    output_directory: Path,
    class_name: str | None,
) -> None:
    """Draw the evidence for a class (red) and against it (blue)."""
    from voc_fv.evaluation.formatting import format_aligned_table
    from voc_fv.workflow.explain import explain_images
    from voc_fv.workflow.inference import format_path

    results = explain_images(model_path, input_paths, output_directory, class_name, skip_bad_images, workers)
    rows = [
        (format_path(result.image_path), format_path(result.overlay_path), result.class_name, f"{result.score:+.3f}")
        for result in results
    ]
    click.echo(format_aligned_table([("image", "picture", "class", "score"), *rows], left_column_count=3))


COMMANDS = [predict, explain, embed]
