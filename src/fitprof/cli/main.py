"""`fitprof`: the commands. Each imports what it needs, so that help is instant."""

import os
import sys
from pathlib import Path
from typing import Any

import click

from fitprof import __version__
from fitprof.settings import SORT_COLUMNS

_PATH = click.Path(path_type=Path)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
_html = click.option(
    "--html",
    is_flag=False,
    flag_value="-",
    metavar="[FILE]",
    help="Write a page [default: stdout].",
)
_uri = click.option("--tracking-uri", help="MLflow's store [default: MLflow's, else ./mlflow.db].")


class _Commands(click.Group):
    """The group of commands. It turns bad input into one line and exit code 2."""

    def invoke(self, ctx: click.Context) -> Any:
        from fitprof.record.storage import InputError

        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (InputError, OSError) as error:
            from fitprof.render.terminal import emit, inert

            emit(f"fitprof: {inert(str(error))}", sys.stderr)
            ctx.exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="fitprof")
def main() -> None:
    """Reads fitprof's results, and tunes a script.

    A SOURCE is a run's folder, a profile.json or an MLflow run id.

    Exits with 0, with 1 for a regression, or with 2 for bad input.
    """


@main.command()
@click.argument("source")
@_json
@_uri
def show(source: str, as_json: bool, tracking_uri: str | None) -> None:
    """Print a run's full summary: all findings, tables and notes."""
    from fitprof.cli import runs

    runs.show(source, as_json, tracking_uri)


@main.command()
@click.argument("source")
@click.option("-o", "--output", type=_PATH, help="[default: report.html, beside a local SOURCE]")
@_uri
def report(source: str, output: Path | None, tracking_uri: str | None) -> None:
    """Build the HTML report of a run, of torch.profiler traces, or of a memory snapshot."""
    from fitprof.cli import runs

    runs.report(source, output, tracking_uri)


@main.command()
@click.argument("sources", nargs=-1)
@click.option("--experiment", help="Compare this MLflow experiment's runs, the oldest first.")
@click.option(
    "--fail-over", metavar="5%", help="Exit with 1 if steps are clearly that much slower."
)
@click.option(
    "--limit",
    multiple=True,
    metavar="METRIC=5%",
    help="Exit with 1 if a metric gets that much worse. For a fall, write val_accuracy=-1%.",
)
@click.option("--metric", multiple=True, help="Show this metric of yours beside the speed.")
@click.option(
    "--markdown",
    is_flag=False,
    flag_value="-",
    metavar="[FILE]",
    help="Write Markdown for a pull request [default: stdout].",
)
@_html
@_json
@_uri
def compare(sources: tuple[str, ...], **options: Any) -> None:
    """Compare two runs or torch traces, or rank more. The first SOURCE is the baseline.

    Give several runs per side as A1,A2 B1,B2.
    """
    from fitprof.cli import comparison

    sys.exit(comparison.run(list(sources), **options))


@main.command()
@click.argument("path", metavar="FILE_OR_FOLDER", type=_PATH)
@click.option("--sort-by", type=click.Choice(list(SORT_COLUMNS)), help="The operators' order.")
@click.option("--rows", type=click.IntRange(min=1), default=15, help="How many operators.")
@click.option("--job", is_flag=True, help="Show only the ranks together, and not each trace.")
@_json
def trace(path: Path, sort_by: str | None, rows: int, job: bool, as_json: bool) -> None:
    """Analyse any torch.profiler trace, or a folder with the traces of a job's ranks."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy starts a pool that nothing uses
    from fitprof.cli import traces

    traces.run(Path(os.path.expanduser(path)), sort_by, rows, as_json, job)


@main.command()
@click.argument("source", metavar="SNAPSHOT_OR_SOURCE")
@_html
@_json
@_uri
def memory(source: str, html: str | None, as_json: bool, tracking_uri: str | None) -> None:
    """Say who holds the GPU's memory, in a run or in any torch memory snapshot."""
    from fitprof.cli import memory

    memory.run(source, html, as_json, tracking_uri)


@main.command()
@click.argument("folder", type=_PATH)
@click.option("--tracking-uri", help="MLflow's store [default: the one that the run was for].")
@click.option("--experiment", help="The experiment, if a run has to be created.")
def upload(folder: Path, tracking_uri: str | None, experiment: str | None) -> None:
    """Send a run's folder to MLflow. Nothing that is already there is duplicated."""
    from fitprof.cli import runs

    runs.upload(Path(os.path.expanduser(folder)), tracking_uri, experiment)


@main.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--budget", default="10m", show_default=True, help="The time limit.")
@click.option(
    "--allow",
    multiple=True,
    type=click.Choice(["rounding", "batch"]),
    help="Also try what changes rounding, such as mixed precision, or larger batches.",
)
@_json
@click.option(
    "--output-dir", type=_PATH, default="fitprof_logs", show_default=True, help="Where results go."
)
@_uri
@click.option("--experiment", help="MLflow's experiment [default: fitprof].")
def tune(command: tuple[str, ...], **options: Any) -> None:
    """Try speed-ups on a training script, and print those that measurably help.

    For example: fitprof tune -- python train.py ARGS
    """
    from fitprof.cli import tuning

    sys.exit(tuning.run(command, **options))


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("source")
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
@_uri
def tensorboard(source: str, options: tuple[str, ...], tracking_uri: str | None) -> None:
    """Open TensorBoard on a run's traces. OPTIONS, such as --port, go to TensorBoard."""
    from fitprof.cli import runs

    sys.exit(runs.tensorboard(source, options, tracking_uri))
