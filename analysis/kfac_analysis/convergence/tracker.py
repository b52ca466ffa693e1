"""Records what an optimizer does during any run."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from types import TracebackType
from typing import Any, Self

import torch

import kfac_family as kf
from kfac_analysis.checks import count
from kfac_analysis.comparison.compare import Options, measure
from kfac_analysis.comparison.defaults import MAX_BYTES, PROBES
from kfac_analysis.comparison.figures import MATRIX_OF_NOTE
from kfac_analysis.comparison.inverse import BlockInverse, in_float64
from kfac_analysis.comparison.layers import layer_names
from kfac_analysis.comparison.site import Closures
from kfac_analysis.convergence import figures
from kfac_analysis.reporting.report import Report
from kfac_analysis.reporting.table import Row, Table

# The diagnostics that count secant pairs.
_STAGES = {
    "pairs_damped_s": "s moved towards Hy",
    "pairs_damped_y": "y moved towards s",
    "pairs_skipped": "output pair skipped",
    "input_pairs_skipped": "input pair skipped",
}


class Tracker:
    """Watches an optimizer's steps until it is closed. The run is the same with it as without.

        with ka.Tracker(opt, closure=probe_batch, every=10) as tracker:
            train()
        print(tracker.report())

    Each step's diagnostics and secant pairs are recorded. After each `every`-th, so are the eigenvalue bounds of
    the preconditioner and, given a `closure`, the measures of `compare` on it; the other keywords are `compare`'s.
    """

    def __init__(
        self,
        optimizer: kf.SecondOrder,
        closure: Closures | None = None,
        *,
        every: int = 10,
        reference: str | None = None,
        damping: float | None = None,
        matrix_free: bool = False,
        probes: int = PROBES,
        max_bytes: float = MAX_BYTES,
    ) -> None:
        if not isinstance(optimizer, kf.SecondOrder):
            raise TypeError(f"The tracked optimizer must be an instance of SecondOrder, not {optimizer!r}.")
        self.optimizer, self.every = optimizer, count("every", every)
        self._options = Options(reference, damping, matrix_free, probes, max_bytes)
        self._chunks = None if closure is None else list(kf.as_chunks(closure))
        if self._chunks:
            self._options.check_size(optimizer.wrapped.parameters.values(), 0)
        self._rows: dict[str, list[Row]] = {"steps": [], "measures": [], "bounds": [], "pairs": []}
        self._before: dict[kf.Layout, Any] = {}
        self._earlier_events = self._events()
        self._hooks = [optimizer.register_step_pre_hook(self._pre), optimizer.register_step_post_hook(self._post)]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _blocks(self) -> dict[str, kf.Block]:
        blocks = list(self.optimizer.preconditioner.blocks) if self.optimizer.preconditioner else []
        return dict(zip(layer_names([block.layout for block in blocks]), blocks, strict=True))

    def _events(self) -> Counter[str]:
        return sum((Counter(block.events) for block in self._blocks().values()), Counter())

    def _pre(self, *_: Any) -> None:
        # Tensors of state are replaced and never changed, so a reference keeps the old H.
        self._before = {block.layout: block.rule.secant_state() for block in self._blocks().values()}

    def _post(self, *_: Any) -> None:
        diagnostics, step = self.optimizer.diagnostics, self.optimizer.recipe.steps
        self._rows["steps"].append({"step": step} | diagnostics)
        if diagnostics["skipped"]:
            return
        blocks = self._blocks()
        with torch.no_grad():
            self._rows["pairs"] += [
                {"step": step, "layer": name} | row for name, block in blocks.items() for row in self._pairs(block)
            ]
        self._before = {}
        if step % self.every:
            return
        bounds = list(self._bounds(list(blocks)))
        self._rows["bounds"] += [{"step": step} | row for row in bounds]
        row: Row = {"step": step}
        if bounds and len(bounds) == sum(block.factorised for block in blocks.values()):  # or P is no matrix
            row |= {
                "inverse_smallest": min(each["smallest"] for each in bounds),
                "inverse_largest": max(each["largest"] for each in bounds),
            }
        # SOAP's first step only sets its basis.
        if self._chunks and all(each["largest"] for each in bounds):
            row |= measure(self.optimizer, self._chunks, self._options)
        self._rows["measures"].append(row)

    def _bounds(self, names: list[str]) -> Iterator[Row]:
        if self.optimizer.preconditioner is not None:
            device = self.optimizer.wrapped.like().device
            for name, block in zip(names, in_float64(self.optimizer.preconditioner).blocks, strict=True):
                if block.factorised and (inverse := BlockInverse(block.rule, device)).is_linear():
                    smallest, largest = inverse.extremes()
                    yield {"layer": name, "smallest": smallest, "largest": largest}

    def _pairs(self, block: kf.Block) -> Iterator[Row]:
        """y'Hy / s'y and s's / s'y, whose bounds limit how much one update can change H."""
        pairs, _ = block.rule.secant_state()
        earlier, inverse_times = self._before.get(block.layout, ((), torch.clone))  # a new block starts from H = I
        if not pairs or pairs is earlier:
            return
        ratios = []
        for s, y in pairs:
            ratios += [y.mT @ inverse_times(y) / (s.mT @ y), s.mT @ s / (s.mT @ y)]
        names = ("measured_yHy/sy", "measured_ss/sy", "repaired_yHy/sy", "repaired_ss/sy")
        for group, values in enumerate(torch.cat(ratios, dim=2)[:, 0].tolist()):
            yield {"group": group} | dict(zip(names, values, strict=True))

    def _stage_rows(self) -> Iterator[Row]:
        steps = self._rows["steps"]

        def total(name: str) -> int:
            return round(sum(row.get(name, 0) for row in steps))

        counts = {
            stage: (total(name), total("pairs")) for name, stage in _STAGES.items() if any(name in row for row in steps)
        }
        shortened = sum(row["step_scale"] < 1 for row in steps)
        of_steps = {"step shortened": shortened, "step rejected": total("rejected"), "step skipped": total("skipped")}
        counts |= {stage: (fired, len(steps)) for stage, fired in of_steps.items()}
        for stage, (fired, occasions) in counts.items():
            yield {"stage": stage, "fired": fired, "of": occasions} | (
                {"share": fired / occasions} if occasions else {}
            )
        for event, fired in (self._events() - self._earlier_events).items():
            yield {"stage": f"factorisation {event}", "fired": fired}

    def report(self) -> Report:
        """What has been recorded so far."""
        tables = {
            "measures": Table(
                "After every so many steps",
                list(self._rows["measures"]),
                "inverse_ are eigenvalues of the preconditioner, before any solver. The other columns are those of "
                "compare." + MATRIX_OF_NOTE * any("matrix_of" in row for row in self._rows["measures"]),
            ),
            "stages": Table("How often each damping stage fired", list(self._stage_rows())),
            "bounds": Table("Eigenvalue bounds of each block of the preconditioner", list(self._rows["bounds"])),
            "pairs": Table("Secant pairs, against the H that they update", list(self._rows["pairs"])),
            "steps": Table("The optimizer's diagnostics", list(self._rows["steps"])),
        }
        drawings = (
            {"history": partial(figures.history, tables["steps"], tables["measures"])} if self._rows["steps"] else {}
        )
        if self._rows["pairs"]:
            drawings["pairs"] = partial(figures.pairs, tables["pairs"])
        method, steps = type(self.optimizer).__name__, len(self._rows["steps"])
        about = {"method": method, "steps": steps, "every": self.every}
        return Report(f"{method}, over {steps:,} steps.", about, tables, drawings, ("bounds", "pairs", "steps"))
