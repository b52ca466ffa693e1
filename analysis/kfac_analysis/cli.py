"""The `kfac-family` command. Each command imports what it needs itself, which keeps `--help` quick."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option

from kfac_analysis import analysis_commands, experiment_commands
from kfac_analysis.errors import InputError
from kfac_analysis.training.settings import DEFAULT_EPOCHS, DEFAULT_METHOD, DEFAULT_PROBLEM, DEMO_SECONDS

DIVERGED, REFUSED, INTERRUPTED = 1, 2, 130

app = typer.Typer(
    help="Train and compare Kronecker-factored second-order optimizers.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        from kfac_family import __version__

        typer.echo(f"kfac-family {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, Option("--version", help="Show the version and exit.", callback=_show_version)] = False,
) -> None:
    """Declares the options that come before a command."""


@app.command()
def train(
    problem: Annotated[str, Argument(help="A problem from `kfac-family list`, or module:function.")] = DEFAULT_PROBLEM,
    method: Annotated[str, Option(help="A method from `kfac-family list`, or an import path.")] = DEFAULT_METHOD,
    epochs: Annotated[
        int | None, Option(help=f"Stop after this many epochs; {DEFAULT_EPOCHS} if no limit is given.")
    ] = None,
    steps: Annotated[int | None, Option(help="Stop after this many steps.")] = None,
    seconds: Annotated[float | None, Option(help="Stop after this much training time.")] = None,
    cpu_seconds: Annotated[float | None, Option(help="Likewise, added up over the threads.")] = None,
    batch_size: Annotated[int | None, Option(help="By default the problem's.")] = None,
    lr: Annotated[float | None, Option(help="Learning rate; by default the method's.")] = None,
    damping: Annotated[float | None, Option(help="By default the method's.")] = None,
    momentum: Annotated[float | None, Option(help="By default the method's.")] = None,
    weight_decay: Annotated[float | None, Option(help="The objective's L2 penalty; by default the problem's.")] = None,
    option: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Another keyword for the method; repeatable.")
    ] = None,
    evaluate_every: Annotated[int | None, Option(help="In steps; by default each epoch.")] = None,
    seed: Annotated[int, Option(help="For the weights, the data order and the method.")] = 0,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
    dtype: Annotated[str, Option(help="float32 or float64.")] = "float32",
    data_dir: Annotated[
        Path | None, Option(help="Where the data is; by default $KFAC_FAMILY_DATA, or else a download.")
    ] = None,
    out: Annotated[Path | None, Option(help="The run's folder; by default one under runs/.")] = None,
) -> None:
    """Train one problem with one method. The same command continues an interrupted run."""
    with _one_line_errors(interrupted="Interrupted. The same command continues the run."):
        from kfac_analysis.training import run
        from kfac_analysis.training.progress import describe

        result = run.train(
            problem,
            method,
            out=out,
            data_dir=data_dir,
            epochs=epochs,
            steps=steps,
            seconds=seconds,
            cpu_seconds=cpu_seconds,
            batch_size=batch_size,
            evaluate_every=evaluate_every,
            lr=lr,
            damping=damping,
            momentum=momentum,
            weight_decay=weight_decay,
            options=dict(map(_keyword, option or [])),
            seed=seed,
            device=device.lower(),
            dtype=dtype.lower(),
        )
    if result.divergence:
        _exit(DIVERGED, f"Diverged {result.divergence.rstrip('.')}. The run is kept in {result.folder}")
    typer.echo(f"Finished at {describe(result.metrics[-1])}\nMetrics and plots: {result.folder}")


@app.command("list")
def list_names() -> None:
    """List the problems and the methods."""
    from inspect import getdoc

    from kfac_analysis.problems import PROBLEMS
    from kfac_analysis.training.methods import METHODS

    for heading, registry in (("Problems", PROBLEMS), ("Methods", METHODS)):
        typer.echo(f"{heading}:")
        for name in sorted(registry):
            summary = (getdoc(registry[name]) or "").partition("\n")[0]
            typer.echo(f"  {name:<29} {summary.rstrip('.')}")


@app.command()
def demo(
    seconds: Annotated[float, Option(help="Training time for each method.")] = DEMO_SECONDS,
    out: Annotated[Path, Option(help="Each race gets a new folder in here.")] = Path("runs"),
) -> None:
    """Race K-BFGS, K-FAC and Adam on generated data, in about a minute."""
    with _one_line_errors(interrupted="Interrupted."):
        from kfac_analysis.training.demo import demo as race

        race(seconds, out)


def _keyword(text: str) -> tuple[str, Any]:
    """Read NAME=VALUE. The value is a number, true, false, none, a JSON list, or else text."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not equals:
        raise InputError(f"--option takes NAME=VALUE, not {text!r}.")
    name = name.replace("-", "_")
    for parse in (int, float, json.loads):
        with suppress(ValueError):
            return name, parse(value)
    return name, {"true": True, "false": False, "none": None}.get(value.lower(), value)


@contextmanager
def _one_line_errors(interrupted: str) -> Iterator[None]:
    from kfac_layers import UnknownNameError

    try:
        yield
    except (InputError, UnknownNameError, OSError) as error:
        _exit(REFUSED, f"Error: {error}")
    except KeyboardInterrupt:
        _exit(INTERRUPTED, interrupted)


def _exit(status: int, message: str) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(status)


app.command()(_one_line_errors("Interrupted. The same command continues the experiment.")(experiment_commands.run))
for _command in (
    experiment_commands.merge,
    experiment_commands.report,
    analysis_commands.compare,
    analysis_commands.study,
):
    app.command()(_one_line_errors(interrupted="Interrupted.")(_command))
