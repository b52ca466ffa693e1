"""K-FAC."""

from typing import Self, Unpack

from torch import nn

from kfac_family.core import settings
from kfac_family.core.registries import ESTIMATORS, METHODS
from kfac_family.curvature.approximations.eigenbasis import Eigenbasis
from kfac_family.curvature.approximations.kronecker import Kronecker
from kfac_family.curvature.approximations.rule import Rule
from kfac_family.curvature.approximations.time_series import LongSeries, SymmetricSeries
from kfac_family.curvature.estimation.estimator import MAX_WIDTH, Estimator
from kfac_family.curvature.estimation.fisher import Fisher
from kfac_family.curvature.estimation.interval import Interval
from kfac_family.damping.policies import Policy
from kfac_family.damping.splits import SquareRoot, TraceRatio
from kfac_family.methods.control import AVERAGING, DAMPING, DECAY, INVERSES, LENGTH, MOMENTUM, STATISTICS, default_steps
from kfac_family.methods.options import Common, checked_keywords, composed
from kfac_family.optimizer import SecondOrder
from kfac_family.steps.bounds import NormConstraint
from kfac_family.steps.rules import Momentum, StepRule

PAPER_INVERSES = Interval(20, first=20)

_SERIES = {"symmetric": SymmetricSeries, "long": LongSeries}


def _rules(split: str, time_series: str, published: bool = False) -> tuple[Rule, dict[str, Rule]]:
    settings.choice("split", split, ["by-rows", "trace-ratio", "square-root", "exact"])
    settings.choice("time_series", time_series, ["independent", *_SERIES])
    factored = SquareRoot() if split == "square-root" else TraceRatio(not published, split == "by-rows")
    by_kind: dict[str, Rule] = {"recurrent": _SERIES[time_series](factored)} if time_series in _SERIES else {}
    return Eigenbasis() if split == "exact" else Kronecker(split=factored), by_kind


@ESTIMATORS.register("kfac")
def kfac_estimator(
    fisher: str = "sampled",
    split: str = "by-rows",
    sharing: str = "expand",
    time_series: str = "independent",
    statistics: int | Interval = STATISTICS,
    inverses: int | Interval = INVERSES,
    decay: float = DECAY,
    subsample: int = 4,
    max_width: int = MAX_WIDTH,
    dense: bool = False,
) -> Estimator:
    """Fisher probes and Kronecker(Cholesky, Cholesky). The arguments are those of `KFAC`."""
    rule, by_kind = _rules(split, time_series)
    return Estimator(
        Fisher(fisher),
        rule,
        by_kind=by_kind,
        statistics=statistics,
        inverses=inverses,
        decay=decay,
        subsample=subsample,
        sharing=sharing,
        max_width=max_width,
        dense=dense,
    )


@METHODS.register("kfac")
class KFAC(SecondOrder):
    """Kronecker-factored approximate curvature: W <- W - lr (G + damping)^-1 M (A + damping)^-1.

    The defaults do not depend on the scale of the loss. See `SecondOrder` for the common keywords.

    Args:
        lr: Multiplies the step, after its length has been chosen.
        damping: Lambda, as a number or a policy. The default is relative to the typical eigenvalue.
        momentum: The decay of M, Nesterov's average of the gradient.
        trust_region: The rule for the step's length, such as `Polyak`; the fraction of a `TrustRegion`; or None.
        averaging: How close the weights keep to their own running average, from 0 to below 1. See `Averaging`.
        fisher: "sampled", "exact" or "empirical".
        split: How lambda enters: "trace-ratio", the same "by-rows", "square-root", or "exact" in the eigenbasis.
        sharing: "expand" or "reduce", for weights that act at several positions.
        time_series: For recurrent layers: "independent" steps, or the "symmetric" or "long" autoregression.
        statistics: When the factors are measured: every so many steps, or an `Interval`.
        inverses: When they are inverted.
        decay: Of the factors' averages.
        subsample: Large batches are measured on one example in this many, or fewer.
        max_width: A wider factor is split into diagonal blocks that hold no more numbers than one this wide.
        dense: Keep all other factors whole. By default those that would cost too much are split too.
    """

    @checked_keywords
    def __init__(
        self,
        model: nn.Module,
        lr: float = 1.0,
        damping: float | Policy = DAMPING,
        momentum: float = MOMENTUM,
        *,
        trust_region: float | StepRule | None = LENGTH,
        averaging: float = AVERAGING,
        fisher: str = "sampled",
        split: str = "by-rows",
        sharing: str = "expand",
        time_series: str = "independent",
        statistics: int | Interval = STATISTICS,
        inverses: int | Interval = INVERSES,
        decay: float = DECAY,
        subsample: int = 4,
        max_width: int = MAX_WIDTH,
        dense: bool = False,
        **common: Unpack[Common],
    ) -> None:
        estimator = kfac_estimator(
            fisher, split, sharing, time_series, statistics, inverses, decay, subsample, max_width, dense
        )
        steps = default_steps(momentum, trust_region, averaging)
        super().__init__(model, estimator, lr=lr, damping=damping, steps=steps, **common)

    @classmethod
    @checked_keywords
    def paper(
        cls,
        model: nn.Module,
        lr: float = 1.0,
        damping: float | Policy = 3.0,
        momentum: float = 0.9,
        *,
        norm_constraint: float | None = None,
        fisher: str = "sampled",
        split: str = "square-root",
        sharing: str = "expand",
        time_series: str = "independent",
        statistics: int | Interval = 1,
        inverses: int | Interval = PAPER_INVERSES,
        decay: float = 0.9,
        max_width: int = MAX_WIDTH,
        **common: Unpack[Common],
    ) -> Self:
        """K-FAC as Goldfarb, Ren and Bahamou (2020) ran it, with their settings for the MNIST autoencoder.

        `norm_constraint` is the bound of a `NormConstraint`, which they did not use.
        """
        rule, by_kind = _rules(split, time_series, published=True)
        estimator = Estimator(
            Fisher(fisher, noise="targets"),
            rule,
            by_kind=by_kind,
            statistics=statistics,
            inverses=inverses,
            decay=decay,
            start_with_mean=False,
            sharing=sharing,
            max_width=max_width,
        )
        steps = [Momentum(momentum), *([] if norm_constraint is None else [NormConstraint(norm_constraint)])]
        return composed(cls, model, estimator, lr=lr, damping=damping, steps=steps, **common)


METHODS.register("kfac-paper")(KFAC.paper)
