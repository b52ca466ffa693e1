"""`compare`: one call from a model and a closure to tables and figures."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, nn
from torch.optim import Optimizer

import kfac_family as kf
from kfac_analysis.checks import count, positive
from kfac_analysis.comparison.candidates import Candidate, Methods, Protocol, labelled, own_damping, prepare, ready
from kfac_analysis.comparison.defaults import DEFAULT_METHODS, MAX_BYTES, PROBES, RELATIVE_DAMPING, STEPS
from kfac_analysis.comparison.dense import DenseComparison, DenseReferences, Measured, refuse_oversized
from kfac_analysis.comparison.matrix_free import MatrixFreeComparison, Sketch
from kfac_analysis.comparison.measures import Target
from kfac_analysis.comparison.site import GGN, HESSIAN, REFERENCES, Closure, Closures, Site, visiting
from kfac_analysis.errors import InputError
from kfac_analysis.reporting.report import Report
from kfac_analysis.reporting.table import Row
from kfac_layers import UnknownNameError


def compare(
    model: nn.Module | kf.SecondOrder,
    closure: Closures,
    methods: Methods | None = None,
    *,
    reference: str | None = None,
    damping: float | None = None,
    steps: int = STEPS,
    batches: Iterable[Closure] | None = None,
    matrix_free: bool = False,
    probes: int = PROBES,
    max_bytes: float = MAX_BYTES,
    seed: int = 0,
) -> Report:
    """Measure each method's approximation against the exact curvature of the loss that `closure` returns.

    The model, its gradients, any optimizer and the random streams are left exactly as they were. The work is done
    on the model's device.

    Args:
        model: The model, or an optimizer of this library in mid-training, which then joins the methods.
        closure: Returns the loss; or a sequence of closures for the chunks of one batch.
        methods: Registered names, functions `model -> optimizer` and optimizers, as a list or under labels.
        reference: "hessian", "ggn", "fisher" or "empirical"; by default "ggn" if the loss is recognised.
        damping: Lambda, for the reference and for the methods that are built here. By default that of the first
            optimizer given, or else a tenth of the reference's mean eigenvalue.
        steps: A method that has not trained takes this many real steps, each of which is undone.
        batches: Closures over mini-batches for those steps, in place of the whole batch.
        matrix_free: Estimate from products with vectors, with error bars, instead of forming matrices.
        probes: The number of random vectors for that.
        max_bytes: Dense work that needs more memory is refused.
        seed: For the methods that are given by name, and for the probes.
    """
    protocol = Protocol(steps, [] if batches is None else list(kf.as_chunks(batches)), seed)
    with _arranged(
        model, closure, methods, Options(reference, damping, matrix_free, probes, max_bytes), protocol
    ) as it:
        site = it.site
        about: dict[str, object] = {
            "parameters": site.size,
            "loss": site.loss,
            "reference": it.reference,
            "damping": it.damping,
            "device": str(site.gradient.device),
            "dtype": str(site.dtype).removeprefix("torch."),
            "steps": steps,
            "seed": seed,
        }
        heading = (
            f"{site.size:,} parameters, {about['dtype']} on {about['device']}, at loss {site.loss:.4g}. Curvature is "
            f"that of the closure's loss. The reference is R = {it.reference} + {it.damping:.3g} I, and P is a "
            "method's approximate inverse."
        )
        if it.reference == HESSIAN and not matrix_free:
            heading += " For steps and condition numbers the Hessian's eigenvalues count by their magnitude."
        if isinstance(it.exact, Sketch):
            comparison = MatrixFreeComparison(it.exact, it.reference, it.damping, it.candidates)
            return comparison.report(heading, about | {"probes": probes})
        return DenseComparison(site, it.exact, it.reference, it.damping, it.candidates).report(heading, about)


@dataclass(frozen=True)
class Options:
    reference: str | None = None
    damping: float | None = None
    matrix_free: bool = False
    probes: int = PROBES
    max_bytes: float = MAX_BYTES

    def __post_init__(self) -> None:
        if self.reference not in (None, *REFERENCES):
            raise InputError(str(UnknownNameError("reference", self.reference, REFERENCES)))
        if self.damping is not None:
            positive("damping", self.damping)
        count("probes", self.probes, 4)
        positive("max_bytes", self.max_bytes)

    def check_size(self, parameters: Iterable[Tensor], methods: int) -> None:
        if not self.matrix_free:
            refuse_oversized(sum(each.numel() for each in parameters if each.requires_grad), methods, self.max_bytes)


def measure(optimizer: kf.SecondOrder, closure: Closures, options: Options) -> Row:
    """The loss, and the row of the table of methods, for an optimizer in mid-training."""
    with _arranged(optimizer, closure, (), options, Protocol(STEPS, [], 0)) as it:
        if isinstance(it.exact, Sketch):
            (row,) = MatrixFreeComparison(it.exact, it.reference, it.damping, it.candidates).method_rows()
        else:
            target = Target(it.exact[it.reference], it.damping, it.site.gradient)
            row = Measured(it.candidates[0], it.site, target).row
        return {"loss": it.site.loss} | {name: cell for name, cell in row.items() if name not in ("method", "damping")}


@dataclass(frozen=True)
class _Arrangement:
    site: Site
    exact: DenseReferences | Sketch
    reference: str
    damping: float
    candidates: list[Candidate]


@contextmanager
def _arranged(
    model: nn.Module | kf.SecondOrder, closure: Closures, methods: Methods | None, options: Options, protocol: Protocol
) -> Iterator[_Arrangement]:
    if isinstance(model, kf.SecondOrder):
        named = labelled(() if methods is None else methods)
        if not any(method is model for method in named.values()):
            named = {f"{type(model).__name__} (live)": model} | named
        model = model.wrapped.model
    elif isinstance(model, Optimizer):
        raise TypeError(f"{type(model).__name__} does not know its model: write compare(model, closure, [optimizer]).")
    elif not isinstance(model, nn.Module):
        raise TypeError(f"The first argument is the model itself, not {type(model).__name__}.")
    else:
        named = labelled(DEFAULT_METHODS if methods is None else methods)
    given = {name: method for name, method in named.items() if isinstance(method, Optimizer)}
    shared = {id(parameter) for parameter in model.parameters()}
    for name, optimizer in given.items():
        shared &= {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if not shared:
            raise InputError(f"{name} trains none of the parameters under comparison. Is it this model's optimizer?")
    options.check_size((each for each in model.parameters() if id(each) in shared), len(named))

    with visiting(model, closure, shared) as site:
        reference = options.reference or (HESSIAN if site.flaw else GGN)
        if reference != HESSIAN and site.flaw:
            raise InputError(site.flaw)
        given = {name: ready(optimizer, site, protocol) for name, optimizer in given.items()}
        exact = Sketch(site, options.probes, protocol.seed) if options.matrix_free else DenseReferences(site)
        own = next((float(damping.total) for damping in map(own_damping, given.values()) if damping), None)
        damping = options.damping or own or RELATIVE_DAMPING * exact.mean_eigenvalue(reference)
        if not damping > 0:
            raise InputError(f"The {reference} matrix is zero or not finite here, so it sets no scale. Give damping=.")
        candidates = [prepare(name, method, site, damping, protocol) for name, method in (named | given).items()]
        yield _Arrangement(site, exact, reference, damping, candidates)
