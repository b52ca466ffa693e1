"""The comparison from products with vectors, for models of any size."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from math import log, sqrt

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.sparse.linalg import eigsh
from torch import Tensor

import kfac_family as kf
from kfac_analysis.comparison import figures
from kfac_analysis.comparison.candidates import Candidate
from kfac_analysis.comparison.direction import only_preconditions
from kfac_analysis.comparison.krylov import lanczos, noise
from kfac_analysis.comparison.site import FISHER, GGN, HESSIAN, Site
from kfac_analysis.comparison.stages import AS_IT_IS
from kfac_analysis.reporting.estimate import Array, Estimate, estimate
from kfac_analysis.reporting.report import Report
from kfac_analysis.reporting.table import Row, Table

LEVEL = 0.99
EIGENVALUE_TOLERANCE, EXTREME_STEPS = 1e-4, 120
ROUNDING = 100  # units in the last place that a product may lose
DEFLATED = 4  # directions that are summed exactly
SCALE_PROBES = 4  # for the default damping, which need not be precise
LANCZOS_STEPS, PROBES_PER_LANCZOS_RUN, GRID_POINTS = 20, 5, 121


class Sketch:
    """The exact matrices at a site, seen through random vectors of signs that are the same on every device."""

    def __init__(self, site: Site, probes: int, seed: int) -> None:
        self.site, self.probes, self.seed = site, probes, seed
        self.operators = site.operators()

    def times(self, name: str, vector: Tensor) -> Tensor:
        return (self.operators[GGN if name == FISHER else name] @ vector).double()

    def traces(self, forms: Callable[[Tensor], ArrayLike], probes: int | None = None) -> Array:
        """Unbiased samples of the traces of quadratic forms, one for each probe.

        A few large eigenvalues would cause most of the variance, so their directions are summed exactly.
        """
        leading = self._leading
        signs = (
            noise(self.site.gradient, self.site.size, self.seed, index).sign_()
            for index in range(probes or self.probes)
        )
        sampled = np.array([forms(torch.addmv(probe, leading.T, leading @ probe, alpha=-1)) for probe in signs])
        samples: Array = sampled + np.sum([np.asarray(forms(direction)) for direction in leading], axis=0)
        return samples

    @cached_property
    def _leading(self) -> Tensor:
        """Orthonormal rows, near the Hessian's dominant eigenvectors. Any others would be as unbiased."""
        size = self.site.size
        rows = noise(self.site.gradient, min(DEFLATED, size) * size, self.seed, 0, 1).view(-1, size)
        for _ in range(2):
            rows = torch.linalg.qr(self.times(HESSIAN, rows.T)).Q.T
        return rows.contiguous()

    def mean_eigenvalue(self, name: str) -> float:
        samples = self.traces(lambda probe: float(probe @ self.times(name, probe)), SCALE_PROBES)
        return float(np.abs(samples).mean()) / self.site.size


class MatrixFreeComparison:
    def __init__(self, sketch: Sketch, reference: str, damping: float, candidates: Sequence[Candidate]) -> None:
        self.sketch, self.damping, self.size = sketch, damping, sketch.site.size
        self.reference = GGN if reference == FISHER else reference
        self.inverses = {each.name: each.inverse for each in candidates if each.inverse and each.linear}
        self.candidates = candidates
        self.tensors: dict[str, Tensor] = {}

    def report(self, heading: str, settings: dict[str, object]) -> Report:
        references, methods = list(self._reference_rows()), list(self.method_rows())
        caveat = figures.MATRIX_OF_NOTE if any("matrix_of" in row for row in methods) else ""
        tables = {
            "references": Table("Exact matrices, undamped", references, _REFERENCES_NOTE),
            "methods": Table("Methods against R", methods, _METHODS_NOTE + caveat),
            "density": Table("Spectral density", list(self._density_rows())),
        }
        drawings = {
            "density": partial(figures.density, tables["density"], self.size),
            "errors": partial(figures.estimated_errors, figures.relabelled(tables["methods"])),
        }
        return Report(heading, settings, tables, drawings, ("density",), self.tensors)

    def _reference_forms(self, probe: Tensor) -> list[list[float]]:
        """For each matrix B: v'Bv, |Bv|^2, |Bv - Hv|^2 and |Hv|^2."""
        products = {name: self.sketch.times(name, probe) for name in self.sketch.operators}
        self.tensors = products | self.tensors
        hessian = products[HESSIAN]
        return [[float(probe @ own), *map(_squared, (own, own - hessian, hessian))] for own in products.values()]

    def _method_forms(self, probe: Tensor) -> list[list[float]]:
        """For each method's C: |Cv - Rv|^2, |Rv|^2, |Cv|^2 and v'CRv."""
        exact = self.sketch.times(self.reference, probe).add_(probe, alpha=self.damping)
        forms = []
        for name, inverse in self.inverses.items():
            product = inverse.undo(probe.to(self.sketch.site.dtype)).double()
            self.tensors.setdefault(f"{name}, {AS_IT_IS}", product)
            forms.append([*map(_squared, (product - exact, exact, product)), float(product @ exact)])
        return forms

    def _reference_rows(self) -> Iterator[Row]:
        for name, sums in zip(
            self.sketch.operators, self.sketch.traces(self._reference_forms).swapaxes(0, 1), strict=True
        ):
            largest, smallest = self._extremes[name]
            yield {
                "matrix": name,
                "largest": largest,
                "smallest": smallest,
                "trace": estimate(sums[:, 0], LEVEL, positive=name != HESSIAN or bool(sums[:, 0].min() > 0)),
                "norm": estimate(sums[:, 1], LEVEL, sqrt, positive=True),
                "from_hessian": estimate(sums[:, 2:], LEVEL, _root_of_ratio, positive=True),
            }

    def method_rows(self) -> Iterator[Row]:
        samples = self.sketch.traces(self._method_forms).swapaxes(0, 1) if self.inverses else ()
        sums = dict(zip(self.inverses, samples, strict=True))
        for candidate in self.candidates:
            row: Row = {"method": candidate.name}
            if candidate.damping is not None:
                row["damping"] = float(candidate.damping.total)
            if candidate.inverse and candidate.linear:
                row |= {} if only_preconditions(candidate.optimizer) else figures.MATRIX_OF
                lows, highs = zip(*(block.extremes() for block, _ in candidate.inverse.blocks), strict=True)
                row |= {
                    "frobenius": estimate(sums[candidate.name], LEVEL, _root_of_ratio, positive=True),
                    "frobenius_scaled": estimate(sums[candidate.name], LEVEL, _sine, positive=True),
                    "inverse_smallest": min(lows),
                    "inverse_largest": max(highs),
                }
            yield row

    @cached_property
    def _extremes(self) -> dict[str, tuple[Estimate, Estimate]]:
        return {
            name: (_indefinite_extremes if name == HESSIAN else _semidefinite_extremes)(operator, self._start(0))
            for name, operator in self.sketch.operators.items()
        }

    def _start(self, run: int) -> Tensor:
        return noise(self.sketch.site.gradient, self.size, self.sketch.seed, run).to(self.sketch.site.dtype)

    def _density_rows(self) -> Iterator[Row]:
        """Stochastic Lanczos quadrature, from Gaussian vectors, for the Hessian and the reference."""
        for name in dict.fromkeys((HESSIAN, self.reference)):
            operator, (largest, smallest) = self.sketch.operators[name], self._extremes[name]
            rules = []
            for run in range(max(3, self.sketch.probes // PROBES_PER_LANCZOS_RUN)):
                *_, ritz = lanczos(operator.__matmul__, self._start(run), LANCZOS_STEPS, keep_basis=False)
                rules.append((ritz.values, ritz.weights))
            width = (largest.high - smallest.low) / LANCZOS_STEPS or 1.0
            points = np.linspace(smallest.low - 2 * width, largest.high + 2 * width, GRID_POINTS)
            for point in np.union1d(points, largest.value * np.geomspace(1e-3, 0.99, GRID_POINTS // 2)).tolist():
                row: Row = (
                    {"matrix": name, "eigenvalue": point} | _spectrum_at(point, rules, width) | {"smoothing": width}
                )
                if not smallest.low <= point <= largest.high:
                    row["share_above"] = Estimate(*[float(point < smallest.low)] * 3)
                yield row


def _spectrum_at(point: float, rules: Sequence[tuple[Array, Array]], width: float) -> Row:
    """The density, smoothed by a Gaussian, and the share of the eigenvalues above the point."""
    densities, shares = [], []
    for nodes, weights in rules:
        densities.append(weights @ np.exp(-(((nodes - point) / width) ** 2) / 2) / (width * sqrt(2 * np.pi)))
        # The Chebyshev-Markov-Stieltjes inequalities: the truth is within one node's weight on either side.
        below = int(np.searchsorted(nodes, point, side="right"))
        shares.append([weights[first:].sum() for first in (below, below + 1, max(below - 1, 0))])
    share, least, most = (estimate(column, LEVEL, positive=True) for column in np.array(shares).T)
    return {
        "density": estimate(densities, LEVEL, positive=True),
        "share_above": Estimate(share.value, least.low, min(most.high, 1.0)),
    }


def _semidefinite_extremes(operator: kf.CurvatureOperator, start: Tensor) -> tuple[Estimate, Estimate]:
    """ARPACK's largest eigenvalue, with its residual as the bar. The smallest hides in a cluster near zero."""
    quotient = float(start @ (operator @ start) / (start @ start))
    if len(start) > 1 and quotient > 0:
        matrix, width = operator.to_scipy(), min(len(start), 12)
        _, vectors = eigsh(matrix, 1, which="LA", v0=start.cpu().numpy(), ncv=width, tol=EIGENVALUE_TOLERANCE)
        start = torch.from_numpy(vectors[:, 0])
    vector = start.to(operator.device, torch.float64)
    product = (operator @ (vector := vector / vector.norm())).double()
    top = float(vector @ product)
    rounding = ROUNDING * torch.finfo(operator.dtype).eps * top
    largest = Estimate(top, top - rounding, top + float((product - top * vector).norm()) + rounding)
    return largest, Estimate(0.0, 0.0, quotient + rounding)


def _indefinite_extremes(operator: kf.CurvatureOperator, start: Tensor) -> tuple[Estimate, Estimate]:
    """Lanczos's values at both ends, with the bound of Kuczynski and Wozniakowski (1992) for a Gaussian start.

    A residual will not do: it is small anywhere in the cluster near zero, however far negative eigenvalues reach.
    """
    (ritz,) = deque(lanczos(operator.__matmul__, start, EXTREME_STEPS, keep_basis=False), maxlen=1)
    bottom, top = ritz.values[[0, -1]].tolist()
    share = (log(1.648 * sqrt(len(start)) / (1 - LEVEL)) / (2 * EXTREME_STEPS - 1)) ** 2  # of the spectrum's width
    rounding = ROUNDING * torch.finfo(operator.dtype).eps * max(top, -bottom)
    margin = (top - bottom) * share / (1 - 2 * share) + rounding
    return Estimate(top, top - rounding, top + margin), Estimate(bottom, bottom - margin, bottom + rounding)


def _squared(vector: Tensor) -> float:
    return float(vector @ vector)


def _root_of_ratio(means: Array) -> float:
    return float(np.sqrt(means[0] / means[1])) if means[1] else np.nan


def _sine(means: Array) -> float:
    """Of the angle between two matrices, which is the relative error left after the best rescaling."""
    _, exact, own, overlap = means
    return float(np.sqrt(np.maximum(1 - overlap**2 / (exact * own), 0)))


_REFERENCES_NOTE = (
    f"Brackets are {LEVEL:.0%} intervals over the random vectors. The smallest eigenvalue of a semidefinite matrix "
    "is not searched for: it lies between 0 and a Rayleigh quotient."
)
_METHODS_NOTE = (
    "Errors are of P^-1 relative to R; _scaled is after the best multiple. The last two are eigenvalues of P."
)
