"""The `vocfv` command. Each subcommand imports its dependencies when it runs, so that `--help` starts quickly."""

import atexit
import gc
import logging
import sys
import warnings
from typing import Any

import click

from voc_fv.cli import data, inference, pipeline
from voc_fv.errors import VocfvError

SIGINT_EXIT_CODE = 130  # 128 + SIGINT, as a shell reports it
FULL_COLLECTION_THRESHOLD = 1000


class _CommandGroup(click.Group):
    """A group that lists its commands in workflow order, and prints expected errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except VocfvError as error:
            raise click.ClickException(str(error)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            message = f"{error.filename}: {error.strerror}." if error.filename else str(error)
            raise click.ClickException(message) from None
        except MemoryError as error:
            raise click.ClickException(f"Out of memory: {error}. `vocfv check` estimates what a run needs.") from None
        except KeyboardInterrupt:
            click.echo("\nInterrupted. Completed work is saved, and the same command resumes.", err=True)
            sys.exit(SIGINT_EXIT_CODE)


class _StderrHandler(logging.Handler):
    """Prints log messages to standard error, with a prefix for warnings."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(prefix + record.getMessage(), err=True)


def _skip_final_garbage_collection() -> None:
    """Freeze all objects, so that the interpreter does not collect them at exit."""
    # Triton, which PyTorch imports, would report its frozen objects as leaks on standard error.
    if "triton" not in sys.modules:
        gc.freeze()


@click.group(cls=_CommandGroup, commands=[*pipeline.COMMANDS, *inference.COMMANDS, *data.COMMANDS])
@click.version_option(package_name="vocfv")
@click.help_option("-h", "--help")
def main() -> None:
    """Image classification with Fisher vectors.

    \b
    vocfv demo                           run an offline example
    vocfv run quick --data photos/       train on your own classes
    vocfv predict work/quick new.jpg     classify an image
    """
    # Full garbage collections, during imports and at exit, would take a quarter of a short command's time.
    gc.set_threshold(*gc.get_threshold()[:2], FULL_COLLECTION_THRESHOLD)
    atexit.register(_skip_final_garbage_collection)
    # Pillow's warnings, about corrupt metadata and about sizes within vocfv's own limit, do not name the file.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    log = logging.getLogger("voc_fv")
    log.setLevel(logging.INFO)
    log.handlers = [_StderrHandler()]
