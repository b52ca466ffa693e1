"""The commands `run`, `merge` and `report`. Each imports what it needs itself, which keeps `--help` quick."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from kfac_analysis.checks import refuse_a_file

if TYPE_CHECKING:
    from kfac_analysis.experiments.folder import Outcome


def run(
    experiment: Annotated[Path, Argument(help="A TOML file of problems, methods and a budget.")],
    out: Annotated[Path | None, Option(help="The folder for the results; by default runs/ and its name.")] = None,
    shard: Annotated[str, Option(metavar="I/N", help="Run the I-th of N parts of the work.")] = "1/1",
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N, in place of the file's.")] = None,
    data_dir: Annotated[Path | None, Option(help="As for train.")] = None,
) -> None:
    """Run problems against methods, with equal tuning. The same command continues an interrupted experiment."""
    from kfac_analysis.experiments.runner import run_experiment

    _say(outcome := run_experiment(experiment, out, shard=shard, device=device, data_dir=data_dir))
    if outcome.raised:
        raise typer.Exit(1)


def merge(
    shards: Annotated[list[Path], Argument(help="The folders of one experiment's shards.")],
    out: Annotated[Path, Option(help="The folder to gather them in; it may be one of them.")],
) -> None:
    """Gather the trials that ran in several folders."""
    from kfac_analysis.experiments.folder import ExperimentFolder
    from kfac_analysis.experiments.merging import merge_experiments

    _say(ExperimentFolder.open(merge_experiments(out, *shards)).outcome())


def report(
    folder: Annotated[Path, Argument(help="An experiment's folder.")],
    out: Annotated[Path | None, Option(help="The folder for tables and figures; by default report/ in it.")] = None,
) -> None:
    """Make an experiment's tables and figures."""
    from kfac_analysis.experiments.report import report_experiment

    refuse_a_file(out)
    made = report_experiment(folder)
    typer.echo(made)
    typer.echo(f"Saved in {made.save(out or folder / 'report')}")


def _say(outcome: "Outcome") -> None:
    typer.echo(f"{outcome.folder}: {outcome}")
    if outcome.remaining and not outcome.damage:
        typer.echo(
            "The rest belong to other shards, or need their trials first. "
            "When those have ended, merge any other folders into this one and run the experiment here again."
        )
    else:
        typer.echo(f'Next: kfac-family report "{outcome.folder}"')
