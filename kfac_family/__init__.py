"""Kronecker-factored second-order optimizers, and the parts that they are made of."""

from kfac_family.curvature.adam_eigenbasis import AdamEigenbasis
from kfac_family.curvature.bfgs import BFGS, LBFGS, HessianAction, PairFactor
from kfac_family.curvature.eigenbasis import CorrectedEigenbasis, Eigenbasis
from kfac_family.curvature.estimator import Estimator
from kfac_family.curvature.factors import Cholesky, Diagonal, Eigen, MomentFactor
from kfac_family.curvature.fisher import Fisher
from kfac_family.curvature.interval import Interval
from kfac_family.curvature.kronecker import Entrywise, Kronecker
from kfac_family.curvature.matrix_free import CurvatureOperator
from kfac_family.curvature.moments import GradientMoments
from kfac_family.curvature.operators import empirical_fisher, fisher, ggn, hessian
from kfac_family.curvature.rule import Rule
from kfac_family.curvature.secant import Secant
from kfac_family.curvature.secant_rule import SecantKronecker
from kfac_family.curvature.source import Source
from kfac_family.curvature.time_series import LongSeries, SymmetricSeries
from kfac_family.damping.pairs import DoubleDamping, Powell, PowellLM, Repair, SecantPair, TowardsIdentity, Undamped
from kfac_family.damping.policies import Constant, LevenbergMarquardt, Policy, Relaxing, Scheduled
from kfac_family.damping.splits import Split, SquareRoot, TraceRatio, Undivided
from kfac_family.guard import NumericalFailure
from kfac_family.methods.ekfac import EKFAC
from kfac_family.methods.kbfgs import KBFGS, KBFGSL
from kfac_family.methods.kfac import KFAC
from kfac_family.methods.newton_cg import NewtonCG
from kfac_family.methods.shampoo import Shampoo
from kfac_family.methods.soap import SOAP
from kfac_family.optimizer import SecondOrder
from kfac_family.part import CheckpointError, Need, Part
from kfac_family.registries import DAMPING, ESTIMATORS, METHODS, SOLVERS, STEP_RULES
from kfac_family.step import Step
from kfac_family.steps.bounds import ChangeLimit, NormConstraint, TrustRegion
from kfac_family.steps.rules import Averaging, Backtracking, Grafting, Momentum, QuadraticModel, StepRule
from kfac_family.steps.solvers import ConjugateGradient, Direct, Solver
from kfac_layers import ADAPTERS, Columns, adapter, mark_loss
from kfac_layers.reduction import as_mean, as_sum

__version__ = "0.1.0"

DEFAULTS_VERSION: int = 1
"""Rises whenever a default of a built-in method changes. Stored runs record it."""

__all__ = [
    "ADAPTERS",
    "BFGS",
    "DAMPING",
    "DEFAULTS_VERSION",
    "EKFAC",
    "ESTIMATORS",
    "KBFGS",
    "KBFGSL",
    "KFAC",
    "LBFGS",
    "METHODS",
    "SOAP",
    "SOLVERS",
    "STEP_RULES",
    "AdamEigenbasis",
    "Averaging",
    "Backtracking",
    "ChangeLimit",
    "CheckpointError",
    "Cholesky",
    "Columns",
    "ConjugateGradient",
    "Constant",
    "CorrectedEigenbasis",
    "CurvatureOperator",
    "Diagonal",
    "Direct",
    "DoubleDamping",
    "Eigen",
    "Eigenbasis",
    "Entrywise",
    "Estimator",
    "Fisher",
    "GradientMoments",
    "Grafting",
    "HessianAction",
    "Interval",
    "Kronecker",
    "LevenbergMarquardt",
    "LongSeries",
    "MomentFactor",
    "Momentum",
    "Need",
    "NewtonCG",
    "NormConstraint",
    "NumericalFailure",
    "PairFactor",
    "Part",
    "Policy",
    "Powell",
    "PowellLM",
    "QuadraticModel",
    "Relaxing",
    "Repair",
    "Rule",
    "Scheduled",
    "Secant",
    "SecantKronecker",
    "SecantPair",
    "SecondOrder",
    "Shampoo",
    "Solver",
    "Source",
    "Split",
    "SquareRoot",
    "Step",
    "StepRule",
    "SymmetricSeries",
    "TowardsIdentity",
    "TraceRatio",
    "TrustRegion",
    "Undamped",
    "Undivided",
    "adapter",
    "as_mean",
    "as_sum",
    "empirical_fisher",
    "fisher",
    "ggn",
    "hessian",
    "mark_loss",
]
