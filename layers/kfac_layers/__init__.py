"""What the model did in one evaluation: each use of a parameter, and each term of the loss."""

from kfac_layers import adapters
from kfac_layers.adapters import losses
from kfac_layers.adapters.marked import mark_loss
from kfac_layers.layout import Layout, Piece
from kfac_layers.recorder import ADAPTERS, Recorder, adapter
from kfac_layers.registry import Registry, UnknownNameError, canonical
from kfac_layers.rows import Rows, Sample
from kfac_layers.signatures import signature
from kfac_layers.terms.block_hessian import NoHessian
from kfac_layers.use import Columns, Use

__all__ = [
    "ADAPTERS",
    "Columns",
    "Layout",
    "NoHessian",
    "Piece",
    "Recorder",
    "Registry",
    "Rows",
    "Sample",
    "UnknownNameError",
    "Use",
    "adapter",
    "adapters",
    "canonical",
    "losses",
    "mark_loss",
    "signature",
]
