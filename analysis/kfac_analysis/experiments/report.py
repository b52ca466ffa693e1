"""An experiment's tables."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from textwrap import shorten
from typing import Any

from matplotlib.figure import Figure

import kfac_family as kf
from kfac_analysis.errors import InputError
from kfac_analysis.experiments import figures
from kfac_analysis.experiments.contests import Contest, contests
from kfac_analysis.experiments.findings import Finding, described, spread
from kfac_analysis.experiments.folder import ExperimentFolder
from kfac_analysis.experiments.trials import MEMORIES
from kfac_analysis.reporting.estimate import Estimate
from kfac_analysis.reporting.report import Report
from kfac_analysis.reporting.table import Row, Table
from kfac_analysis.training.naming import is_import_path
from kfac_analysis.training.result import LOSSES, Result

_DIGITS = 4
_SPREAD = "With several seeds: the median [least, greatest]."


def report_experiment(folder: str | Path) -> Report:
    """The tables and figures of the experiment in this folder, as far as it has run."""
    stored = ExperimentFolder.open(folder)
    findings = [Finding.of(pairing, stored) for pairing in stored.plan.pairings]
    outcome = stored.outcome()
    if not any(finding.trials or finding.runs for finding in findings):
        raise InputError(" ".join([f"No trial in {stored.path} has ended yet.", *outcome.damage]))
    raced, tuned = contests(findings, Finding.of_runs), contests(findings, Finding.of_trials)
    clock = "cpu_seconds" if all(pairing.settings.cpu_seconds for pairing in stored.plan.pairings) else "seconds"
    tables = {
        "summary": _summary(contests(findings, lambda finding: finding.of_runs() or finding.of_trials()), clock),
        "time-to-target": _time_to_target(raced, clock),
        "memory": _memory(findings),
        "divergences": _divergences(findings),
        "machines": _machines(findings),
        "trials": _trials(tuned),
        "curves": _curves(raced, clock),
    }
    drawings: dict[str, Callable[[], Figure]] = {}
    if any(finding.runs for finding in findings):
        axes = {"steps": "step", "epochs": "epoch", "seconds": clock}
        drawings |= {f"loss-{name}": partial(figures.losses, findings, raced, along) for name, along in axes.items()}
    for name, column in (("time-to-target", clock), ("memory", "peak_mb")):
        if tables[name].rows:
            drawings[name] = partial(figures.bars, findings, tables[name], column)
    for setting in ("lr", "damping"):
        if any(finding.tried(setting) for finding in findings):
            drawings[f"sensitivity-{setting}"] = partial(
                figures.sensitivity, findings, tuned, setting, stored.plan.select
            )
    heading = str(outcome)
    if earlier := dict.fromkeys(finding.pairing.method for finding in findings if _without_own_decay(finding)):
        heading += (
            f" Runs of {', '.join(earlier)} are in format 1, where weight_decay was the objective's L2 coefficient, "
            "and an imported class had no decay of its own: AdamW was Adam. Run the experiment again to update them."
        )
    if stale := dict.fromkeys(finding.pairing.method for finding in findings if _has_other_defaults(finding)):
        heading += (
            f" Runs of {', '.join(stale)} began with other defaults than today's, which are version "
            f"{kf.DEFAULTS_VERSION}. Run the experiment again to repeat them."
        )
    if edges := list(filter(None, map(_at_an_edge, findings))):
        heading += f" Widen search.lr before you compare, since a rate at its edge won for: {'; '.join(edges)}."
    return Report(heading, stored.plan.to_json(), tables, drawings, unprinted=("trials", "curves"))


def _results(finding: Finding) -> list[Result]:
    return [*finding.runs, *(result for _, result in finding.trials)]


def _without_own_decay(finding: Finding) -> bool:
    """Whether format 1 may have run something else than the name suggests. To be sure would take importing it."""
    settings = finding.pairing.settings
    at_risk = is_import_path(settings.method) or settings.options.get("decoupled_weight_decay")
    return bool(at_risk) and any(described(result).version == 1 for result in _results(finding))


def _has_other_defaults(finding: Finding) -> bool:
    return any(described(result).has_other_defaults for result in _results(finding))


def _names(finding: Finding, contest: Contest | None = None) -> Row:
    objective = {"objective": contest.objective} if contest and contest.objective else {}
    return {"problem": finding.pairing.problem} | objective | {"method": finding.pairing.method}


def _entrants(held: list[Contest]) -> list[tuple[Row, Finding]]:
    return [(_names(finding, contest), finding) for contest in held for finding in contest.rivals]


def _cell(values: Estimate | None) -> Estimate | float | None:
    return values.value if values and values.low == values.high else values


def _summary(held: list[Contest], clock: str) -> Table:
    rows, ends = [], ("step", "epoch", clock)
    for names, finding in _entrants(held):
        if finding.runs:
            row: Row = {"runs": len(finding.runs), "diverged": len(finding.runs) - len(finding.finished)}
            row |= {name: _cell(finding.final(name)) for name in LOSSES}
            row |= {name: value.value for name in ends if (value := finding.final(name))}
        else:
            lost = {run.folder: bool(run.divergence) for _, run in finding.trials}  # Points that coincide ran once.
            row = {"trials": len(lost), "diverged": sum(lost.values())}
            row |= {name: finding.best and finding.best[1].metrics[-1][name] for name in (*LOSSES, *ends)}
        rows.append(names | row | ({"tuned": _tuned(finding)} if finding.trials else {}))
    notes = {
        "runs": f"Of the runs that did not diverge. {_SPREAD}",
        "trials": "A row that counts trials shows its best trial.",
        "objective": "Training losses of different objectives cannot be compared.",
    }
    note = " ".join(text for column, text in notes.items() if any(column in row for row in rows))
    return Table("At the end of the budget", rows, note, _DIGITS)


def _tuned(finding: Finding) -> str:
    if finding.point:
        return _spelt(finding.point)
    pending = " so far" if len(finding.trials) < len(finding.pairing.points) else ""
    if not finding.best:
        return f"every trial diverged{pending}"
    return _spelt(finding.best[0]) + pending


def _at_an_edge(finding: Finding) -> str | None:
    """A winner at an end of the range may be beaten beyond it."""
    rates = [rate for rate, _ in finding.tried("lr")]
    edges = {rates[0]: "lowest", rates[-1]: "highest"} if len(set(rates)) > 2 else {}
    edge = edges.get((finding.point or finding.best[0]).get("lr", 0)) if finding.best else None
    return edge and f"{finding.pairing.method} on {finding.pairing.problem} (the {edge})"


def _spelt(point: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in point.items())


def _time_to_target(held: list[Contest], clock: str) -> Table:
    rows = []
    for contest in held:
        if (target := contest.target) is None:
            continue
        for names, finding in _entrants([contest]):
            row = {name: finding.at_target(target, name) for name in ("step", clock, "held_out_loss")}
            row["held_out_loss"] = reached = list(filter(math.isfinite, row["held_out_loss"]))
            cells = {name: _cell(spread(values)) for name, values in row.items()}
            rows.append(names | {"target": target, "reached": f"{len(reached)} of {len(finding.runs)}"} | cells)
    note = (
        "The target is a training loss: the file's, or else the one at which the middle method's worst seed ended. "
        f"Times are interpolated between evaluations, and inf is never. {_SPREAD}"
    )
    if any(contest.objective for contest in held):
        note += " Each objective has a target of its own."
    return Table("Time to the target", rows, note, _DIGITS)


def _memory(findings: list[Finding]) -> Table:
    rows = [
        _names(finding) | {f"{name}_mb": finding.memory[name] / 1e6 for name in MEMORIES}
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
    used = [described(result).environment for finding in findings for result in _results(finding)]
    columns = ("hardware", "threads", "torch", "kfac_family", "python")
    distinct = dict.fromkeys(tuple(environment.get(name) for name in columns) for environment in used)
    return Table("Machines", [dict(zip(columns, values, strict=True)) for values in distinct])


def _trials(held: list[Contest]) -> Table:
    rows = [
        names
        | _plain(point)
        | {name: None if result.divergence else result.metrics[-1][name] for name in LOSSES}
        | {"outcome": "diverged" if result.divergence else "best" if finding.won(point) else ""}
        | ({"reason": result.divergence} if result.divergence else {})
        for names, finding in _entrants(held)
        for point, result in {run.folder: (point, run) for point, run in finding.trials}.values()
    ]
    return Table("Tuning trials", rows)


def _plain(point: dict[str, Any]) -> Row:
    return {name: value if isinstance(value, int | float) else str(value) for name, value in point.items()}


def _curves(held: list[Contest], clock: str) -> Table:
    columns = ("step", "epoch", clock, *LOSSES)
    rows = [
        names | {"seed": run.settings.seed} | {name: row[name] for name in columns}
        for names, finding in _entrants(held)
        for run in finding.runs
        for row in run.metrics
    ]
    return Table("Every evaluation", rows)
