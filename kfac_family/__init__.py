"""Kronecker-factored second-order optimizers, and the parts that they are made of."""

from kfac_family.core.accumulator import Accumulator, Sums
from kfac_family.core.part import CheckpointError, Need, Part, saved
from kfac_family.core.registries import DAMPING, ESTIMATORS, METHODS, SOLVERS, STEP_RULES
from kfac_family.core.vectors import NumericalFailure, Vector, flatten, unflatten
from kfac_family.curvature.approximations.adam_eigenbasis import AdamEigenbasis
from kfac_family.curvature.approximations.bfgs import BFGS, LBFGS, HessianAction, PairFactor
from kfac_family.curvature.approximations.block_diagonal import KroneckerOperator
from kfac_family.curvature.approximations.block_factors import BlockFactors
from kfac_family.curvature.approximations.eigenbasis import CorrectedEigenbasis, Eigenbasis
from kfac_family.curvature.approximations.factors import Cholesky, Diagonal, Eigen, Factor, MomentFactor
from kfac_family.curvature.approximations.input_side import InputSide
from kfac_family.curvature.approximations.kl_eigenbasis import KLEigenbasis
from kfac_family.curvature.approximations.kronecker import Entrywise, Kronecker
from kfac_family.curvature.approximations.orthogonal import Orthogonalised, RootMeanSquare
from kfac_family.curvature.approximations.rule import Move, Rule
from kfac_family.curvature.approximations.secant_rule import SecantKronecker
from kfac_family.curvature.approximations.time_series import LongSeries, SymmetricSeries
from kfac_family.curvature.estimation.block import Block
from kfac_family.curvature.estimation.blocks import Blocks
from kfac_family.curvature.estimation.estimator import Estimator
from kfac_family.curvature.estimation.exact_factors import exact_factors
from kfac_family.curvature.estimation.fisher import Fisher
from kfac_family.curvature.estimation.fitting import ekfac, kfac
from kfac_family.curvature.estimation.interval import Interval
from kfac_family.curvature.estimation.moments import GradientMoments, InputMoments
from kfac_family.curvature.estimation.preconditioner import Preconditioner
from kfac_family.curvature.estimation.secant import Secant
from kfac_family.curvature.estimation.source import Source, Targets
from kfac_family.curvature.exact.jacobians import DenseJacobian
from kfac_family.curvature.exact.matrix_free import CurvatureOperator
from kfac_family.curvature.exact.operators import empirical_fisher, fisher, ggn, hessian
from kfac_family.curvature.exact.probes import Uniform
from kfac_family.damping.pairs import DoubleDamping, Powell, PowellLM, Repair, SecantPair, TowardsIdentity, Undamped
from kfac_family.damping.policies import Balanced, Constant, LevenbergMarquardt, Policy, Proposal, Relaxing, Scheduled
from kfac_family.damping.splits import Damping, Sizes, Split, SquareRoot, TraceRatio, Undivided
from kfac_family.engine.recipe import Recipe
from kfac_family.methods.ekfac import EKFAC
from kfac_family.methods.foof import FOOF
from kfac_family.methods.kbfgs import KBFGS, KBFGSL
from kfac_family.methods.kfac import KFAC
from kfac_family.methods.kl_shampoo import KLShampoo
from kfac_family.methods.muon import Muon
from kfac_family.methods.newton_cg import NewtonCG
from kfac_family.methods.shampoo import Shampoo
from kfac_family.methods.soap import SOAP
from kfac_family.objective.batch import as_chunks
from kfac_family.objective.evaluation import Evaluation
from kfac_family.objective.loss_terms import LossTerms
from kfac_family.objective.traceless import loss_and_gradient, undoing
from kfac_family.optimizer import SecondOrder
from kfac_family.steps.bounds import ChangeLimit, NormConstraint, TrustRegion
from kfac_family.steps.polyak import Polyak
from kfac_family.steps.rules import (
    Averaging,
    Backtracking,
    Grafting,
    Masking,
    Momentum,
    Nesterov,
    QuadraticModel,
    StepRule,
)
from kfac_family.steps.solvers import ConjugateGradient, Direct, Solver
from kfac_family.steps.step import Step
from kfac_layers import ADAPTERS, Columns, Layout, Piece, Rows, Sample, Use, adapter, mark_loss
from kfac_layers.outputs import Outputs
from kfac_layers.reductions.reading import as_mean, as_sum
from kfac_layers.terms.hessians import OutputHessian

__version__ = "0.1.0"

DEFAULTS_VERSION: int = 2
"""Rises whenever a default of a built-in method changes. Stored runs record it."""

__all__ = [
    "ADAPTERS",
    "BFGS",
    "DAMPING",
    "DEFAULTS_VERSION",
    "EKFAC",
    "ESTIMATORS",
    "FOOF",
    "KBFGS",
    "KBFGSL",
    "KFAC",
    "LBFGS",
    "METHODS",
    "SOAP",
    "SOLVERS",
    "STEP_RULES",
    "Accumulator",
    "AdamEigenbasis",
    "Averaging",
    "Backtracking",
    "Balanced",
    "Block",
    "BlockFactors",
    "Blocks",
    "ChangeLimit",
    "CheckpointError",
    "Cholesky",
    "Columns",
    "ConjugateGradient",
    "Constant",
    "CorrectedEigenbasis",
    "CurvatureOperator",
    "Damping",
    "DenseJacobian",
    "Diagonal",
    "Direct",
    "DoubleDamping",
    "Eigen",
    "Eigenbasis",
    "Entrywise",
    "Estimator",
    "Evaluation",
    "Factor",
    "Fisher",
    "GradientMoments",
    "Grafting",
    "HessianAction",
    "InputMoments",
    "InputSide",
    "Interval",
    "KLEigenbasis",
    "KLShampoo",
    "Kronecker",
    "KroneckerOperator",
    "Layout",
    "LevenbergMarquardt",
    "LongSeries",
    "LossTerms",
    "Masking",
    "MomentFactor",
    "Momentum",
    "Move",
    "Muon",
    "Need",
    "Nesterov",
    "NewtonCG",
    "NormConstraint",
    "NumericalFailure",
    "Orthogonalised",
    "OutputHessian",
    "Outputs",
    "PairFactor",
    "Part",
    "Piece",
    "Policy",
    "Polyak",
    "Powell",
    "PowellLM",
    "Preconditioner",
    "Proposal",
    "QuadraticModel",
    "Recipe",
    "Relaxing",
    "Repair",
    "RootMeanSquare",
    "Rows",
    "Rule",
    "Sample",
    "Scheduled",
    "Secant",
    "SecantKronecker",
    "SecantPair",
    "SecondOrder",
    "Shampoo",
    "Sizes",
    "Solver",
    "Source",
    "Split",
    "SquareRoot",
    "Step",
    "StepRule",
    "Sums",
    "SymmetricSeries",
    "Targets",
    "TowardsIdentity",
    "TraceRatio",
    "TrustRegion",
    "Undamped",
    "Undivided",
    "Uniform",
    "Use",
    "Vector",
    "adapter",
    "as_chunks",
    "as_mean",
    "as_sum",
    "ekfac",
    "empirical_fisher",
    "exact_factors",
    "fisher",
    "flatten",
    "ggn",
    "hessian",
    "kfac",
    "loss_and_gradient",
    "mark_loss",
    "saved",
    "undoing",
    "unflatten",
]
