"""Numbers with error bars."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

type Array = NDArray[np.float64]


class Estimate(NamedTuple):
    """A value, and the ends of an interval around it."""

    value: float
    low: float
    high: float


def estimate(
    samples: ArrayLike, level: float, statistic: Callable[[Any], float] = float, *, positive: bool = False
) -> Estimate:
    """A function of the samples' mean over their first axis, with Student's interval on the jackknife's error.

    Sums of squares are skewed, so the interval of a `positive` quantity is taken on a logarithmic scale, and with
    fewer degrees of freedom: enough to keep its level for a constant plus the square of a single Gaussian.
    """
    values = np.asarray(samples, dtype=np.float64)
    count, value = len(values), float(statistic(values.mean(0)))
    if count < 2:
        return Estimate(value, np.nan, np.nan)
    without_one = np.array([statistic(mean) for mean in (values.sum(0) - values) / (count - 1)])
    logarithmic = positive and value > 0 and (without_one > 0).all()
    spread = (np.log(without_one) if logarithmic else without_one).std()
    freedom = min(count - 1, max(4, count / 8)) if positive else count - 1
    margin = float(stdtrit(freedom, (1 + level) / 2) * spread * (count - 1) ** 0.5)
    if logarithmic:
        return Estimate(value, value * float(np.exp(-margin)), value * float(np.exp(margin)))
    return Estimate(value, max(value - margin, 0.0) if positive else value - margin, value + margin)
