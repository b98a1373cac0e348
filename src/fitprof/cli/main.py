"""`fitprof`: the commands. Each imports what it needs, so that help is instant."""

import os
import re
import sys
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import click

from fitprof import __version__
from fitprof.settings import SORT_COLUMNS

_Command = Callable[..., None]
_PATH = click.Path(path_type=Path)
_COUNT = click.IntRange(min=1)
# The form of each one's value, and what it is without one.
_OPTIONAL_VALUES = dict.fromkeys(
    ("--checkpointing", "--master-weights"), (r"((true|false|yes|no|on|off),? ?)+", "yes")
) | {"--lora": (r"-?\d+", "16")}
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
    """Reads fitprof's results, follows a running job, plans a job, and tunes a script.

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
@click.option("--once", is_flag=True, help="Print it once, and exit.")
@_json
@_uri
def watch(source: str, once: bool, as_json: bool, tracking_uri: str | None) -> None:
    """Follow a running job: its last minute, its time left, and whether it hangs or has died."""
    from fitprof.cli import watching

    watching.run(source, once, as_json, tracking_uri)


@main.command()
@click.argument("source")
@click.option(
    "--steps",
    type=click.IntRange(1, 10**6),
    help="How many to trace [default: the job's `active`].",
)
@click.option("--stacks", is_flag=True, help="Print the stacks of all ranks and loader workers.")
@_uri
def capture(source: str, steps: int | None, stacks: bool, tracking_uri: str | None) -> None:
    """Have a running job sample and trace its next steps, and print the findings.

    You must be able to write to the run's folder.
    """
    from fitprof.cli import capturing

    capturing.run(source, steps, stacks, tracking_uri)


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


class _PlanCommand(click.Command):
    """It takes a model or a command, and options whose value may be left out before a model."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["command"], own = args[end + 1 :], []
        for word, following in pairwise([*args[:end], ""]):
            value, default = _OPTIONAL_VALUES.get(word, (".*", ""))
            own.append(word if re.fullmatch(value, following, re.I | re.S) else f"{word}={default}")
        return super().parse_args(ctx, own)


def _list(name: str, example: str, text: str) -> Callable[[_Command], _Command]:
    return click.option(name, multiple=True, metavar=example, help=text)


@main.command(cls=_PlanCommand)
@click.argument("model", required=False, metavar="MODEL | -- COMMAND")
@_list("--gpu", "H100,A100", "Names from the table of GPUs [default: H100].")
@_list("--devices", "8,16", "How many GPUs, over all nodes.")
@_list("--strategy", "ddp,zero3", "Or zero1, zero2, fsdp, fsdp2, hsdp, or Lightning's names.")
@_list("--precision", "bf16-mixed", "Lightning's names [default for a MODEL: bf16-mixed].")
@_list("--checkpointing", "[yes,no]", "Recompute each block's activations.")
@_list("--accumulation", "1,4", "The batches of an update.")
@_list("--tensor-parallel", "2,4|auto", "The GPUs that split each matmul.")
@_list("--pipeline-parallel", "2,4|auto", "The stages of a 1F1B pipeline.")
@_list("--master-weights", "[yes,no]", "Keep 16-bit weights, with a float32 copy.")
@_list("--quantize", "none,4bit,8bit", "Store the frozen weights so, as QLoRA does.")
@_list("--offload", "none,optimizer,all", "Keep that in the host's memory.")
@click.option("--global-batch", type=_COUNT, help="The samples of an update, on all GPUs.")
@click.option("--samples", metavar="50k", help="How many the whole job trains on.")
@click.option("--tokens", metavar="15T", help="The same, in tokens.")
@_list("--price-per-hour", "2.5|H100=2.5", "Of one GPU.")
@_list("--block", "CLASS", "The unit of sharding and checkpointing [default: the repeated one].")
@click.option("--sequence", type=_COUNT, help="A MODEL's tokens in a sample [default: 2048].")
@click.option("--batch", type=_COUNT, help="A MODEL's samples on one GPU [default: 1].")
@click.option("--lora", type=_COUNT, metavar="[RANK]", help="Train LoRA adapters [rank: 16].")
@click.option(
    "--optimizer",
    type=click.Choice(["adamw", "adamw_8bit", "paged_adamw_8bit", "paged_adamw_32bit", "sgd"]),
    help="A MODEL's optimizer [default: adamw].",
)
@_html
@_json
@click.pass_context
def plan(ctx: click.Context, /, model: str | None, **options: Any) -> None:
    """Predict a job's memory, time and cost, on GPUs that you need not have.

    MODEL is a Hugging Face name, folder or config.json, whose weights are not loaded. COMMAND
    runs a Lightning or Hugging Face script, whose own settings are the defaults. Lists give a row
    for each combination.

    \b
    fitprof plan --gpu H100 --devices 8 --strategy ddp,zero3 -- python train.py ARGS
    fitprof plan --gpu L4 --lora 16 --quantize 4bit --checkpointing MODEL
    """
    from fitprof.cli import planning

    sys.exit(planning.run(model, ctx.meta["command"], **options))


@main.command(context_settings={"ignore_unknown_options": True})
@click.argument("source")
@click.argument("options", nargs=-1, type=click.UNPROCESSED)
@_uri
def tensorboard(source: str, options: tuple[str, ...], tracking_uri: str | None) -> None:
    """Open TensorBoard on a run's traces. OPTIONS, such as --port, go to TensorBoard."""
    from fitprof.cli import runs

    sys.exit(runs.tensorboard(source, options, tracking_uri))
