"""What K-FAC, EKFAC and K-BFGS share by default: when they measure, their damping and their step rules."""

from kfac_family.curvature.estimation.interval import Interval
from kfac_family.damping.policies import Balanced
from kfac_family.steps.bounds import TrustRegion
from kfac_family.steps.polyak import Polyak
from kfac_family.steps.rules import Averaging, Masking, Nesterov, StepRule

# Curvature grows fast while a new network leaves its first plateau, so the gaps start at 1.
STATISTICS = Interval(12, ramp=8)
INVERSES = Interval(24, ramp=4)
DECAY = 0.8
DAMPING = Balanced()
MOMENTUM, AVERAGING = 0.7, 0.7
LENGTH = Polyak()


def default_steps(momentum: float, trust_region: float | StepRule | None, averaging: float) -> list[StepRule]:
    """Momentum, the rule for the length, averaging, and masking."""
    length = [] if trust_region is None else [trust_region]
    rules = [each if isinstance(each, StepRule) else TrustRegion(each) for each in length]
    return [Nesterov(momentum, debias=True), *rules, Averaging(averaging), Masking()]
