"""Everything that decides a run's numbers."""

import json
import math
import sys
from dataclasses import dataclass, field, fields
from typing import Any

from kfac_analysis.errors import InputError

DEFAULT_PROBLEM = "generated-curves-autoencoder"
DEFAULT_METHOD = "kfac"
DEFAULT_EPOCHS = 10
DEMO_SECONDS = 15.0

BUDGETS = ("epochs", "steps", "seconds", "cpu_seconds")
DTYPES = ("float32", "float64")
SCHEDULES = ("constant", "linear", "cosine")
# With the problem, these decide which function of the weights the training loss is.
OBJECTIVE = ("l2", "examples", "evaluate_on")

_COUNTS = ("epochs", "steps", "batch_size", "examples", "evaluate_every", "evaluations", "evaluate_on", "warmup")
_METHOD_KEYWORDS = ("lr", "damping", "momentum", "weight_decay", "seed")


@dataclass(frozen=True)
class Settings:
    """A run's settings. `None` leaves the choice to the problem or the method.

    Attributes:
        epochs: The run ends when the first of `epochs`, `steps`, `seconds` and `cpu_seconds` is spent.
        examples: Train on this many examples only, the first ones.
        evaluate_every: Steps between evaluations; by default an epoch. Both ends are always evaluated.
        evaluations: Instead, this many in all, closer together at the start.
        evaluate_on: Evaluations read this many examples of each split, always the same ones.
        evaluate_from: With `evaluate_every`, none falls between the start and this step.
        stop_at: The run ends early at the first evaluation that finds the training loss this low.
        warmup: The learning rate rises from 0 over this many steps.
        schedule: The learning rate stays "constant", or falls to 0 with the budget: "linear" or "cosine".
        curvature_share: Each step takes its gradient from all the data, and its curvature from this share.
        weight_decay: The method's own, whatever that means to it. It is no part of the training loss.
        l2: The objective has `l2 / 2` times the squares of the weights; by default the problem's `weight_decay`.
        options: Further keywords for the method. A table with the key `part`, here or as `damping`, is a part.
    """

    problem: str = DEFAULT_PROBLEM
    method: str = DEFAULT_METHOD
    epochs: int | None = None
    steps: int | None = None
    seconds: float | None = None
    cpu_seconds: float | None = None
    batch_size: int | None = None
    examples: int | None = None
    evaluate_every: int | None = None
    evaluations: int | None = None
    evaluate_on: int | None = None
    evaluate_from: int | None = None
    stop_at: float | None = None
    warmup: int | None = None
    schedule: str = "constant"
    curvature_share: float | None = None
    lr: float | None = None
    damping: float | dict[str, Any] | None = None
    momentum: float | None = None
    weight_decay: float | None = None
    l2: float | None = None
    options: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    device: str = "cpu"
    dtype: str = "float32"

    def __post_init__(self) -> None:
        self._check("stop_at", float, -sys.float_info.max, math.inf, "a finite number")
        for name in (*_COUNTS, "evaluate_from"):
            self._check(name, int, 1, math.inf, "a whole number from 1 up")
        for name in ("lr", "weight_decay", "l2", *([] if isinstance(self.damping, dict) else ["damping"])):
            self._check(name, float, 0, math.inf, "a finite number from 0 up")
        for name in ("seconds", "cpu_seconds"):
            self._check(name, float, math.ulp(0), math.inf, "a finite number above 0")
        self._check("curvature_share", float, math.ulp(0), math.nextafter(1, 2), "above 0 and at most 1")
        self._check("momentum", float, 0, 1, "at least 0 and below 1")
        self._check("seed", int, 0, 2**32, "a whole number from 0 to 2**32 - 1")
        if self.dtype not in DTYPES:
            raise InputError(f"dtype must be float32 or float64, not {self.dtype!r}.")
        if self.schedule not in SCHEDULES:
            raise InputError(f"schedule must be one of {', '.join(SCHEDULES)}, not {self.schedule!r}.")
        if self.evaluations and (self.evaluate_every or self.evaluate_from):
            raise InputError("evaluations says when to evaluate, and so do evaluate_every and evaluate_from. Choose.")
        if not (isinstance(self.problem, str) and isinstance(self.method, str) and isinstance(self.options, dict)):
            raise InputError("problem and method must be names, and options a dictionary.")
        if clashes := [name for name in _METHOD_KEYWORDS if name in self.options]:
            raise InputError(f"{clashes[0]} is a setting of its own, not one of the method's options.")
        try:
            json.dumps([self.options, self.damping], allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"options are stored as JSON ({error}). To pass objects, register a method that builds them."
            ) from error

    @classmethod
    def from_json(cls, stored: dict[str, Any], version: int) -> "Settings":
        if version == 1:  # where a method had no weight decay of its own
            stored = stored | {"l2": stored["weight_decay"], "weight_decay": None}
        return cls(**{each.name: stored[each.name] for each in fields(cls)})

    def _check(self, name: str, kind: type[int | float], low: float, below: float, wanted: str) -> None:
        value = getattr(self, name)
        if value is not None and (
            isinstance(value, bool) or not (isinstance(value, int | kind) and low <= value < below)
        ):
            raise InputError(f"{name} must be {wanted}, not {value!r}.")

    def method_keywords(self) -> dict[str, Any]:
        chosen = {name: getattr(self, name) for name in _METHOD_KEYWORDS}
        return {name: value for name, value in chosen.items() if value is not None} | self.options

    def spent(self, *used: float) -> float:
        """The share of the budget that is used up, given the use of each of `BUDGETS`; the run ends at 1."""
        limits = (getattr(self, name) for name in BUDGETS)
        return max((amount / limit for amount, limit in zip(used, limits, strict=True) if limit), default=0.0)

    def rate_factor(self, steps: int, spent: float) -> float:
        """What the warm-up and the schedule leave of the learning rate, after so many steps."""
        spent = min(spent, 1.0)
        left = {"constant": 1.0, "linear": 1 - spent, "cosine": (1 + math.cos(math.pi * spent)) / 2}[self.schedule]
        return left * min(1.0, (steps + 1) / (self.warmup or 1))
