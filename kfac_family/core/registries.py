"""The names by which experiment files and the command line refer to methods and to parts."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from kfac_layers import Registry

METHODS: Registry[Callable[..., Optimizer]] = Registry("method", "kfac_family.methods")
ESTIMATORS: Registry[Callable[..., Any]] = Registry("estimator", "kfac_family.estimators")
DAMPING: Registry[Callable[..., Any]] = Registry("damping policy", "kfac_family.damping")
STEP_RULES: Registry[Callable[..., Any]] = Registry("step rule", "kfac_family.step_rules")
SOLVERS: Registry[Callable[..., Any]] = Registry("solver", "kfac_family.solvers")
