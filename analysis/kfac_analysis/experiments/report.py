"""An experiment's tables."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Any

from matplotlib.figure import Figure

from kfac_analysis.errors import InputError
from kfac_analysis.experiments import figures
from kfac_analysis.experiments.findings import Finding, by_problem, spread, target_of
from kfac_analysis.experiments.folder import ExperimentFolder
from kfac_analysis.reporting.estimate import Estimate
from kfac_analysis.reporting.report import Report
from kfac_analysis.reporting.table import Row, Table
from kfac_analysis.training.folder import RunFolder
from kfac_analysis.training.result import LOSSES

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
        "divergences": _divergences(findings),
        "machines": _machines(findings),
        "trials": _trials(findings),
        "curves": _curves(findings, clock),
    }
    drawings: dict[str, Callable[[], Figure]] = {}
    if any(finding.runs for finding in findings):
        axes = {"steps": "step", "epochs": "epoch", "seconds": clock}
        drawings |= {f"loss-{name}": partial(figures.losses, findings, along) for name, along in axes.items()}
    for name, column in (("time-to-target", clock), ("memory", "peak_mb")):
        if tables[name].rows:
            drawings[name] = partial(figures.bars, findings, tables[name], column)
    for setting in ("lr", "damping"):
        if any(finding.tried(setting) for finding in findings):
            drawings[f"sensitivity-{setting}"] = partial(figures.sensitivity, findings, setting, stored.plan.select)
    heading = str(stored.outcome())
    if edges := list(filter(None, map(_at_an_edge, findings))):
        heading += f" Widen search.lr before you compare, since a rate at its edge won for: {'; '.join(edges)}."
    return Report(heading, stored.plan.to_json(), tables, drawings, unprinted=("trials", "curves"))


def _names(finding: Finding) -> Row:
    return {"problem": finding.pairing.problem, "method": finding.pairing.method}


def _cell(values: Estimate | None) -> Estimate | float | None:
    return values.value if values and values.low == values.high else values


def _summary(findings: list[Finding], clock: str) -> Table:
    rows, ends = [], ("step", "epoch", clock)
    for finding in findings:
        if finding.runs:
            row: Row = {"runs": len(finding.runs), "diverged": len(finding.runs) - len(finding.finished)}
            row |= {name: _cell(finding.final(name)) for name in LOSSES}
            row |= {name: value.value for name in ends if (value := finding.final(name))}
        elif finding.trials:
            lost = {run.folder: bool(run.divergence) for _, run in finding.trials}  # Points that coincide ran once.
            row = {"trials": len(lost), "diverged": sum(lost.values())}
            row |= {name: finding.best and finding.best[1].metrics[-1][name] for name in (*LOSSES, *ends)}
        else:
            continue
        rows.append(_names(finding) | row | ({"tuned": _tuned(finding)} if finding.trials else {}))
    notes = {
        "runs": f"Of the runs that did not diverge. {_SPREAD}",
        "trials": "A row that counts trials shows its best trial.",
    }
    note = " ".join(text for column, text in notes.items() if any(column in row for row in rows))
    return Table("At the end of the budget", rows, note, _DIGITS)


def _tuned(finding: Finding) -> str:
    pending = " so far" if len(finding.trials) < len(finding.pairing.points) else ""
    if not finding.best:
        return f"every trial diverged{pending}"
    return _spelt(finding.best[0]) + pending


def _at_an_edge(finding: Finding) -> str | None:
    """A winner at an end of the range may be beaten beyond it."""
    rates = [rate for rate, _ in finding.tried("lr")]
    edges = {rates[0]: "lowest", rates[-1]: "highest"} if len(set(rates)) > 2 else {}
    edge = edges.get(finding.best[0].get("lr", 0)) if finding.best else None
    return edge and f"{finding.pairing.method} on {finding.pairing.problem} (the {edge})"


def _spelt(point: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in point.items())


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
        "The target is a training loss: the file's, or else the one at which the middle method's worst seed ended. "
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


def _divergences(findings: list[Finding]) -> Table:
    """Trials are expected to diverge, so only those that raised an exception are listed."""
    rows = []
    for finding in findings:
        runs = [(f"seed {run.settings.seed}", run) for run in finding.runs if run.divergence]
        runs += [(_spelt(point), run) for point, run in finding.trials if run.raised]
        rows += [_names(finding) | {"run": which, "reason": shorten(str(run.divergence), 100)} for which, run in runs]
    return Table("Runs that diverged", rows)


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
        | {name: None if result.divergence else result.metrics[-1][name] for name in LOSSES}
        | {"outcome": "diverged" if result.divergence else "best" if (point, result) == finding.best else ""}
        | ({"reason": result.divergence} if result.divergence else {})
        for finding in findings
        for point, result in {run.folder: (point, run) for point, run in finding.trials}.values()
    ]
    return Table("Tuning trials", rows)


def _plain(point: dict[str, Any]) -> Row:
    return {name: value if isinstance(value, int | float) else str(value) for name, value in point.items()}


def _curves(findings: list[Finding], clock: str) -> Table:
    columns = ("step", "epoch", clock, *LOSSES)
    rows = [
        _names(finding) | {"seed": run.settings.seed} | {name: row[name] for name in columns}
        for finding in findings
        for run in finding.runs
        for row in run.metrics
    ]
    return Table("Every evaluation", rows)
