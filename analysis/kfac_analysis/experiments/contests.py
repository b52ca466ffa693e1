"""The methods that may be compared: those whose training loss is the same function of the weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress

from kfac_analysis.experiments.findings import Finding
from kfac_analysis.training.description import Description
from kfac_analysis.training.settings import OBJECTIVE

type Objective = tuple[float, float, float]  # the values of `OBJECTIVE`; infinite for all the examples


@dataclass(frozen=True)
class Contest:
    problem: str
    objective: str  # in words, if the problem has several
    rivals: list[Finding]
    asked: float | str | None  # the file's target, if it is meant for this objective

    @property
    def title(self) -> str:
        return title_of(self.problem, self.objective)

    @property
    def target(self) -> float | None:
        """The file's, or else the middle method's final loss in its worst seed, so that half of them reach it."""
        if isinstance(self.asked, int | float):
            return self.asked
        finals = (rival.final("train_loss") for rival in self.rivals if self.asked in (None, rival.pairing.method))
        losses = sorted(loss.value if self.asked else loss.high for loss in finals if loss)
        return losses[len(losses) // 2] if losses else None


def title_of(problem: str, objective: str | None) -> str:
    return f"{problem} ({objective})" if objective else problem


def contests(findings: list[Finding], sample: Callable[[Finding], Description | None]) -> list[Contest]:
    """By problem, and by the objective of each finding's `sample`. Findings without one are left out."""
    problems: dict[str, dict[Objective, list[Finding]]] = {}
    for finding in findings:
        if described := sample(finding):
            problems.setdefault(finding.pairing.problem, {}).setdefault(_objective(described), []).append(finding)
    found = []
    for problem, groups in problems.items():
        varies = [len(set(values)) > 1 for values in zip(*groups, strict=True)]
        # A number can be meant for one objective only. Where several claim it, that which departs least has it.
        claims = [rivals for rivals in groups.values() if isinstance(_asked(rivals, findings), int | float)]
        owner = min(claims, key=lambda rivals: (min(map(_departures, rivals)), -len(rivals)), default=None)
        for objective, rivals in groups.items():
            words = compress(map(_spelt, OBJECTIVE, objective), varies)
            asked = _asked(rivals, findings) if owner is None or owner is rivals else None
            found.append(Contest(problem, ", ".join(words), rivals, asked))
    return found


def _objective(described: Description) -> Objective:
    """The same however it was asked for: a limit that the data does not reach is none."""
    settings, (train, held_out) = described.settings, described.sizes
    examples, sample = min(settings.examples or math.inf, train), settings.evaluate_on or math.inf
    whole = sample >= max(examples, held_out)
    return settings.l2 or 0.0, examples if examples < train else math.inf, math.inf if whole else sample


def _asked(rivals: list[Finding], findings: list[Finding]) -> float | str | None:
    target = next((rival.pairing.target for rival in rivals if rival.pairing.target is not None), None)
    if isinstance(target, str) and all(rival.pairing.method != target for rival in rivals):
        named = (each for each in findings if each.pairing.problem == rivals[0].pairing.problem)
        # Until that method has runs, it is not known which objective it sets the target of.
        return None if any(each.runs for each in named if each.pairing.method == target) else target
    return target


def _departures(finding: Finding) -> int:
    return sum(getattr(finding.pairing.settings, name) is not None for name in OBJECTIVE)


def _spelt(name: str, value: float) -> str:
    return f"{name} = {'all' if value == math.inf else format(value, '.12g')}"
