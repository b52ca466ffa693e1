"""An experiment's tables."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from kfac_analysis.errors import InputError
from kfac_analysis.experiments import figures
from kfac_analysis.experiments.findings import Finding, by_problem, spread, target_of
from kfac_analysis.experiments.folder import ExperimentFolder
from kfac_analysis.reporting.estimate import Estimate
from kfac_analysis.reporting.report import Report
from kfac_analysis.reporting.table import Row, Table
from kfac_analysis.training.folder import RunFolder

_DIGITS = 4
_SPREAD = "With several seeds: the median [least, greatest]."


def report_experiment(folder: str | Path) -> Report:
    """The tables and figures of the experiment in this folder, as far as it has run."""
    stored = ExperimentFolder.open(folder)
    findings = [Finding.of(pairing, stored) for pairing in stored.plan.pairings]
    if not any(finding.trials or finding.runs for finding in findings):
        raise InputError(f"No trial in {stored.path} has ended yet.")
    clock = "cpu_seconds" if all(pairing.settings.cpu_seconds for pairing in stored.plan.pairings) else "seconds"
    tables = {
        "summary": _summary(findings, clock),
        "time-to-target": _time_to_target(findings, clock),
        "memory": _memory(findings),
        "machines": _machines(findings),
        "trials": _trials(findings),
        "curves": _curves(findings, clock),
    }
    drawings = {}
    if any(finding.runs for finding in findings):
        axes = {"steps": "step", "epochs": "epoch", "seconds": clock}
        drawings |= {f"loss-{name}": partial(figures.losses, findings, along) for name, along in axes.items()}
    for name, column in (("time-to-target", clock), ("memory", "peak_mb")):
        if tables[name].rows:
            drawings[name] = partial(figures.bars, tables[name], column)
    for setting in ("lr", "damping"):
        if any(isinstance(point.get(setting), float) for finding in findings for point, _ in finding.trials):
            drawings[f"sensitivity-{setting}"] = partial(figures.sensitivity, findings, setting, stored.plan.select)
    outcome = stored.outcome()
    heading = f"{outcome.total - outcome.remaining} of {outcome.total} runs have ended; {outcome.diverged} diverged."
    return Report(heading, stored.plan.to_json(), tables, drawings, unprinted=("trials", "curves"))


def _names(finding: Finding) -> Row:
    return {"problem": finding.pairing.problem, "method": finding.pairing.method}


def _cell(values: Estimate | None) -> Estimate | float | None:
    return values.value if values and values.low == values.high else values


def _summary(findings: list[Finding], clock: str) -> Table:
    rows = []
    for finding in findings:
        hopeless = finding.point is None and len(finding.trials) == len(finding.pairing.points)
        chosen = ", ".join(f"{name} {value}" for name, value in (finding.point or {}).items())
        medians = {name: value.value for name in ("step", "epoch", clock) if (value := finding.final(name))}
        rows.append(
            _names(finding)
            | {"runs": len(finding.runs), "diverged": len(finding.runs) - len(finding.finished)}
            | {name: _cell(finding.final(name)) for name in ("train_loss", "held_out_loss")}
            | medians
            | ({"tuned": "every trial diverged" if hopeless else chosen} if finding.pairing.points else {})
        )
    return Table("At the end of the budget", rows, f"Of the runs that did not diverge. {_SPREAD}", _DIGITS)


def _time_to_target(findings: list[Finding], clock: str) -> Table:
    rows = []
    for rivals in by_problem(findings).values():
        if (target := target_of(rivals)) is None:
            continue
        for finding in (finding for finding in rivals if finding.runs):
            row = {name: finding.at_target(target, name) for name in ("step", clock, "held_out_loss")}
            row["held_out_loss"] = reached = list(filter(math.isfinite, row["held_out_loss"]))
            cells = {name: _cell(spread(values)) for name, values in row.items()}
            rows.append(
                _names(finding) | {"target": target, "reached": f"{len(reached)} of {len(finding.runs)}"} | cells
            )
    note = (
        "The target is a training loss: the file's, or else the one at which the runner-up ended. "
        f"Times are interpolated between evaluations, and inf is never. {_SPREAD}"
    )
    return Table("Time to the target", rows, note, _DIGITS)


def _memory(findings: list[Finding]) -> Table:
    rows = [
        _names(finding) | {f"{name}_mb": finding.memory[name] / 1e6 for name in ("weights", "state", "peak")}
        for finding in findings
        if finding.memory
    ]
    note = "The peak is of all tensors in the first two steps, with the weights and the state, and without the data."
    return Table("Memory", rows, note)


def _machines(findings: list[Finding]) -> Table:
    results = [result for f in findings for result in (*f.runs, *(result for _, result in f.trials))]
    used = [RunFolder(result.folder, result.settings).environment() for result in results]
    columns = ("hardware", "threads", "torch", "kfac_family", "python")
    distinct = dict.fromkeys(tuple(environment.get(name) for name in columns) for environment in used)
    return Table("Machines", [dict(zip(columns, values, strict=True)) for values in distinct])


def _trials(findings: list[Finding]) -> Table:
    rows = [
        _names(finding)
        | _plain(point)
        | {name: result.metrics[-1][name] for name in ("train_loss", "held_out_loss")}
        | {"outcome": "diverged" if result.divergence else "best" if point == finding.point else ""}
        for finding in findings
        for point, result in finding.trials
    ]
    return Table("Tuning trials", rows)


def _plain(point: dict[str, Any]) -> Row:
    return {name: value if isinstance(value, int | float) else str(value) for name, value in point.items()}


def _curves(findings: list[Finding], clock: str) -> Table:
    columns = ("step", "epoch", clock, "train_loss", "held_out_loss")
    rows = [
        _names(finding) | {"seed": run.settings.seed} | {name: row[name] for name in columns}
        for finding in findings
        for run in finding.runs
        for row in run.metrics
    ]
    return Table("Every evaluation", rows)
