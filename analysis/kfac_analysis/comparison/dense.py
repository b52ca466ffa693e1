"""The comparison with dense matrices."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from kfac_analysis.comparison import figures
from kfac_analysis.comparison.candidates import Candidate
from kfac_analysis.comparison.direction import direction
from kfac_analysis.comparison.factors import factor_rows
from kfac_analysis.comparison.layers import MAX_PRODUCTS, Layer, exact_layers
from kfac_analysis.comparison.measures import Target, condition, damped, distance
from kfac_analysis.comparison.site import EMPIRICAL, FISHER, GGN, HESSIAN, Site
from kfac_analysis.comparison.stages import AS_IT_IS, BEST_KRONECKER, EXACT_FACTORS, common_stages, method_stages
from kfac_analysis.errors import InputError
from kfac_analysis.reporting.report import Report
from kfac_analysis.reporting.table import Row, Table

# The most float64 matrices of full size that are alive at once.
COMMON_MATRICES, MATRICES_PER_METHOD = 17, 2
IDENTITY, WHOLE_MODEL, EVERY_METHOD = "identity", "all", "all"


class TooLargeError(InputError, MemoryError):
    """Dense matrices that would not fit the limit."""


def refuse_oversized(size: int, methods: int, max_bytes: float) -> None:
    if (needed := 8 * size**2 * (COMMON_MATRICES + MATRICES_PER_METHOD * methods)) > max_bytes:
        raise TooLargeError(
            f"A dense comparison of {size:,} parameters needs about {needed / 2**30:,.1f} GiB, over the limit of "
            f"{max_bytes / 2**30:.3g} GiB. Estimate it from products with matrix_free=True (--matrix-free), freeze "
            "some layers, or raise max_bytes (--max-gib)."
        )


class DenseReferences:
    """The exact matrices at a site, each made when it is first needed."""

    def __init__(self, site: Site) -> None:
        self._operators = site.operators()
        self._matrices: dict[str, Tensor] = {}
        self.names = list(self._operators)

    def __getitem__(self, name: str) -> Tensor:
        name = GGN if name == FISHER else name
        if name not in self._matrices:
            matrix = self._operators.pop(name).to_dense(max_bytes=2**62).double()
            self._matrices[name] = (matrix + matrix.T).div_(2)
        return self._matrices[name]

    def mean_eigenvalue(self, name: str) -> float:
        return float(self[name].diagonal().abs().mean())


class Measured:
    """One method against the target."""

    def __init__(self, candidate: Candidate, site: Site, target: Target) -> None:
        self.name, self.candidate = candidate.name, candidate
        self.curvature: Tensor | None = None  # P^-1
        self.spectrum: Tensor | None = None  # of the preconditioned matrix
        self.row: Row = {} if candidate.damping is None else {"damping": float(candidate.damping.total)}
        self.direction = direction(candidate, site)
        if (inverse := self.direction.matrix) is not None:
            self.curvature = torch.linalg.inv_ex(inverse).inverse
        elif candidate.inverse is not None and candidate.linear:
            inverse, self.curvature = candidate.inverse.to_dense()
        self.label = (
            figures.MATRIX_OF if inverse is not self.direction.matrix and not self.direction.preconditioned else {}
        )
        if inverse is not None and self.curvature is not None:
            if not inverse.isfinite().all():
                raise InputError(f"The preconditioner of {self.name} holds inf or nan.")
            self.spectrum = target.preconditioned(inverse)
            self.row |= self.label | target.errors(self.curvature) | {"condition": condition(self.spectrum)}
            # The other measures take symmetry for granted, and a new rule may have lost it.
            if (asymmetry := distance(inverse.T, inverse)) > torch.finfo(site.dtype).eps ** 0.5:
                self.row["asymmetry"] = asymmetry
        self.row |= target.judge(self.direction.vector)


class DenseComparison:
    def __init__(
        self, site: Site, references: DenseReferences, reference: str, damping: float, candidates: Sequence[Candidate]
    ) -> None:
        self.site, self.reference, self.damping = site, reference, damping
        self.references = {name: references[name] for name in references.names}
        self.matrix = references[reference]
        self.target = Target(self.matrix, damping, site.gradient)
        self.layers = exact_layers(site)
        self.methods = [Measured(candidate, site, self.target) for candidate in candidates]
        self.curvatures = {each.name: each.curvature for each in self.methods if each.curvature is not None}
        self.labels = {each.name: each.label for each in self.methods}
        self.common = common_stages(self.references, self.layers)
        self.tensors = self.references | self.common

    def report(self, heading: str, settings: dict[str, object]) -> Report:
        stages = self._labelled(self._stage_rows())
        references = list(self._reference_rows())
        caveat = figures.MATRIX_OF_NOTE if any(self.labels.values()) else ""
        tables = {
            "references": Table(
                "Exact matrices, undamped", [row for row in references if row["layer"] == WHOLE_MODEL], _REFERENCES_NOTE
            ),
            "methods": Table("Methods against R", list(self._method_rows()), _METHODS_NOTE + caveat),
            "stages": Table(
                "The error taken apart", [_without_layer(row) for row in stages if "step" in row], _STAGES_NOTE
            ),
            "layers": Table("Each layer's block against R's", self._labelled(self._layer_rows())),
            "factors": Table("Factors against the exact ones", self._factor_rows(), self._factors_note()),
            "distances": Table("Frobenius error against each damped reference", self._labelled(self._distance_rows())),
            "references-by-layer": Table(
                "Exact blocks, undamped", [row for row in references if row["layer"] != WHOLE_MODEL]
            ),
            "stages-by-layer": Table("The error taken apart, by layer", [row for row in stages if "step" not in row]),
            "spectra": Table("Eigenvalues, descending", self._labelled(self._spectrum_rows(), "matrix")),
        }
        shown = self.references | {name: self.common[name] for name in (BEST_KRONECKER, EXACT_FACTORS)}
        drawn = {name: figures.relabelled(table) for name, table in tables.items()}
        curvatures = {figures.legend_name(name, self.labels[name]): matrix for name, matrix in self.curvatures.items()}
        drawings = {
            "matrices": partial(figures.heat_maps, shown, curvatures, self.target.matrix, self.damping, self.layers),
            "spectra": partial(figures.spectra, drawn["spectra"]),
            "layers": partial(figures.errors_by_layer, drawn["layers"], drawn["stages-by-layer"]),
            "stages": partial(figures.stages, drawn["stages"]),
        }
        own = {f"{name}, {AS_IT_IS}": curvature for name, curvature in self.curvatures.items()}
        unprinted = ("distances", "references-by-layer", "stages-by-layer", "spectra")
        return Report(heading, settings, tables, drawings, unprinted, self.tensors | own)

    def _labelled(self, rows: Iterable[Row], key: str = "method") -> list[Row]:
        return [row | self.labels.get(row[key], {}) for row in rows]

    def _parts(self, *matrices: Tensor) -> Iterator[tuple[str, Sequence[Tensor]]]:
        yield WHOLE_MODEL, matrices
        for layer in self.layers:
            yield layer.name, [layer.block_of(matrix) for matrix in matrices]

    @cached_property
    def _eigenvalues(self) -> dict[str, Tensor]:
        return {
            name: self.target.eigenvalues if matrix is self.matrix else torch.linalg.eigvalsh(matrix)
            for name, matrix in self.references.items()
        }

    def _reference_rows(self) -> Iterator[Row]:
        for name, matrix in self.references.items():
            for layer, (block, hessian) in self._parts(matrix, self.references[HESSIAN]):
                values = self._eigenvalues[name] if block is matrix else torch.linalg.eigvalsh(block)
                yield {
                    "matrix": name,
                    "layer": layer,
                    "largest": float(values[-1]),
                    "smallest": float(values[0]),
                    "trace": float(block.trace()),
                    "norm": float(block.norm()),
                    "from_hessian": distance(block, hessian),
                }

    def _method_rows(self) -> Iterator[Row]:
        target = self.target
        identity = torch.diag(target.model_eigenvalues.mean().expand(self.site.size))
        plain = target.errors(identity) | {"condition": condition(target.model_eigenvalues)}
        yield from ({"method": each.name} | each.row for each in self.methods)
        yield {"method": IDENTITY} | plain | target.judge(self.site.gradient / identity.diagonal())

    def _layer_rows(self) -> list[Row]:
        rows: dict[str, list[Row]] = {name: [] for name in self.curvatures}
        for layer in self.layers if rows else ():
            target = Target(layer.block_of(self.matrix), self.damping, self.site.gradient[layer.index])
            for name, curvature in self.curvatures.items():
                block = layer.block_of(curvature)
                row = {"method": name, "layer": layer.name} | target.errors(block)
                if (inverse := torch.linalg.inv_ex(block).inverse).isfinite().all():
                    row |= {"condition": condition(target.preconditioned(inverse))}
                    row |= target.judge(inverse @ target.gradient)
                rows[name].append(row)
        return [row for own in rows.values() for row in own]

    def _stage_rows(self) -> Iterator[Row]:
        """A row for each stage, which has a `step`, and then one for each of its layers."""
        previous = None
        for stage, matrix in self.common.items():
            yield from self._stage(EVERY_METHOD, stage, current := damped(matrix, self.damping), previous)
            previous = current
        source = self.references.get(GGN, self.references[HESSIAN])
        for each in (each for each in self.methods if each.curvature is not None):
            name, before = each.name, previous
            between = method_stages(each.candidate, self.site, self.layers, source, self.damping)
            for stage, matrix in between if each.direction.matrix is None else ():  # they know nothing of a solver
                yield from self._stage(name, stage, matrix, before)
                before = matrix
            if before is not previous and before is not None:
                self.tensors[f"{name}, {stage}"] = before
            yield from self._stage(name, AS_IT_IS, self.curvatures[name], before)

    def _stage(self, method: str, stage: str, matrix: Tensor, previous: Tensor | None) -> Iterator[Row]:
        target = self.target
        for layer, (block, exact) in self._parts(matrix, target.matrix):
            row: Row = {"method": method, "stage": stage, "layer": layer}
            if block is matrix:
                row["step"] = 0.0 if previous is None else float(torch.dist(matrix, previous) / exact.norm())
            row["frobenius"] = distance(block, exact)
            if block is matrix and matrix.isfinite().all():
                row["spectral"] = target.spectral_error(matrix)
                root, failed = torch.linalg.cholesky_ex(matrix)
                if not failed:
                    step = torch.cholesky_solve(self.site.gradient[:, None], root)[:, 0]
                    row["best_decrease"] = target.judge(step)["best_decrease"]
            yield row

    def _factor_rows(self) -> list[Row]:
        return [
            row if each.direction.preconditioned else row | figures.MATRIX_OF
            for each in self.methods
            if each.candidate.linear
            for row in factor_rows(each.candidate, self.layers)
        ]

    def _factors_note(self) -> str:
        note = (
            "Relative Frobenius errors of each undamped factor and of its damped inverse. The exact G sums, over rows, "
            "the Gauss-Newton matrix at the layer's outputs; for secant methods, the Hessian there."
        )
        if estimated := [layer.name for layer in self.layers if "estimated" in layer.factors]:
            note += (
                f" For {', '.join(estimated)} it would take over {MAX_PRODUCTS} products, and is an unbiased estimate."
            )
        return note

    def _distance_rows(self) -> Iterator[Row]:
        names = [HESSIAN, GGN, FISHER, EMPIRICAL] if GGN in self.references else [HESSIAN]
        exact = [self.references[GGN if name == FISHER else name] for name in names]
        for method, curvature in self.curvatures.items():
            for layer, (block, *references) in self._parts(curvature, *exact):
                errors = (distance(block, damped(reference, self.damping)) for reference in references)
                yield {"method": method, "layer": layer} | dict(zip(names, errors, strict=True))

    def _spectrum_rows(self) -> Iterator[Row]:
        spectra = {(figures.EXACT, name): values for name, values in self._eigenvalues.items()}
        for name, curvature in self.curvatures.items():
            if curvature.isfinite().all():
                blocks = (layer.block_of(curvature) for layer in _joined(self.layers, curvature))
                spectra[figures.APPROXIMATE, name] = torch.cat(list(map(torch.linalg.eigvalsh, blocks)))
        spectra[figures.APPROXIMATE, figures.TARGET] = self.target.model_eigenvalues
        spectra |= {
            (figures.PRECONDITIONED, each.name): each.spectrum for each in self.methods if each.spectrum is not None
        }
        for (kind, name), values in spectra.items():
            for rank, value in enumerate(values.sort(descending=True).values.tolist(), 1):
                yield {"kind": kind, "matrix": name, "rank": rank, "eigenvalue": value}


def _joined(layers: Sequence[Layer], matrix: Tensor) -> Sequence[Layer]:
    """The layers, or one that holds them all if the matrix has entries between them."""
    inside = sum(int(layer.block_of(matrix).count_nonzero()) for layer in layers)
    whole = Layer(WHOLE_MODEL, torch.arange(len(matrix), device=matrix.device), {})
    return layers if inside == matrix.count_nonzero() else [whole]


def _without_layer(row: Row) -> Row:
    return {name: cell for name, cell in row.items() if name != "layer"}


_REFERENCES_NOTE = "The exact Fisher equals ggn. norm and from_hessian are Frobenius's; from_hessian is relative."
_METHODS_NOTE = (
    "Errors are of P^-1 relative to R; _scaled is after the best multiple. condition is that of P R. angle, in "
    "degrees, is to the damped Newton step. decrease is the share of the quadratic model's possible fall that the "
    "step -P g gets, and best_decrease that share at the best length. identity is gradient descent."
)
_STAGES_NOTE = (
    "step is the distance from the stage before, relative to R. Each method continues from the exact factors."
)
