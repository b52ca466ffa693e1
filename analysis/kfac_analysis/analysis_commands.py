"""The commands `compare` and `study`. Each imports what it needs itself, which keeps `--help` quick."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from kfac_analysis.checks import refuse_a_file
from kfac_analysis.comparison import defaults
from kfac_analysis.convergence.defaults import SEEDS, STEPS
from kfac_analysis.training.settings import DEFAULT_METHOD

if TYPE_CHECKING:
    from kfac_analysis.reporting.report import Report

Dtype = Annotated[str, Option(help="float32 or float64.")]
Out = Annotated[Path | None, Option(help="The folder for tables and figures; by default a new one under runs/.")]


def compare(
    problem: Annotated[str, Argument(help="From `kfac-family list`, or module:function.")] = "small-autoencoder",
    methods: Annotated[str, Option(help="Names, with commas between them.")] = ",".join(defaults.DEFAULT_METHODS),
    reference: Annotated[str | None, Option(help="hessian, ggn, fisher or empirical; by default ggn.")] = None,
    damping: Annotated[float | None, Option(help="By default a tenth of the reference's mean eigenvalue.")] = None,
    examples: Annotated[int, Option(help="The exact matrices are of this many.")] = defaults.EXAMPLES,
    batch_size: Annotated[int | None, Option(help="For the methods' statistics; by default a quarter.")] = None,
    steps: Annotated[int, Option(help="Steps, each undone, that give them those.")] = defaults.STEPS,
    after: Annotated[int, Option(help="First train for this many steps.")] = 0,
    trained_with: Annotated[str, Option(help="The method for that, which then joins in.")] = DEFAULT_METHOD,
    matrix_free: Annotated[bool, Option("--matrix-free", help="Estimate from products, at any size.")] = False,
    probes: Annotated[int, Option(help="Random vectors for that.")] = defaults.PROBES,
    max_gib: Annotated[float, Option(help="The memory limit for dense work.")] = defaults.MAX_BYTES / 2**30,
    seed: Annotated[int, Option(help="For the weights, the batches and the methods.")] = 0,
    devices: Annotated[str, Option("--devices", "--device", help="One, or several as in cpu,cuda.")] = "cpu",
    dtype: Dtype = "float32",
    data_dir: Annotated[Path | None, Option(help="As for train.")] = None,
    out: Out = None,
) -> None:
    """Measure how far each method's approximation is from the exact curvature."""
    from kfac_analysis.comparison.problem import compare_problem

    refuse_a_file(out)
    report = compare_problem(
        problem,
        [name.strip() for name in methods.split(",") if name.strip()],
        examples=examples,
        batch_size=batch_size,
        after=after,
        trained_with=trained_with,
        devices=devices,
        dtype=dtype.lower(),
        data_dir=data_dir,
        seed=seed,
        reference=reference and reference.lower(),
        damping=damping,
        steps=steps,
        matrix_free=matrix_free,
        probes=probes,
        max_bytes=max_gib * 2**30,
    )
    _show(report, out, "compare")


def study(
    steps: Annotated[int, Option(help="The most steps in one run.")] = STEPS,
    seeds: Annotated[int, Option(help="Runs of each method on each problem.")] = SEEDS,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
    dtype: Dtype = "float64",
    out: Out = None,
) -> None:
    """Fit each method's rate of convergence on least-squares problems, in a few minutes."""
    from kfac_analysis.convergence.sweeps import convergence_study

    refuse_a_file(out)
    _show(convergence_study(steps=steps, seeds=seeds, device=device.lower(), dtype=dtype.lower()), out, "study")


def _show(report: "Report", out: Path | None, stem: str) -> None:
    typer.echo(report)
    folder = report.save(out or Path("runs", time.strftime(f"{stem}-%Y%m%d-%H%M%S")))
    typer.echo(f"Saved in {folder}")
