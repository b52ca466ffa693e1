"""One kind of layer or loss a file. Importing a module registers its adapters."""

from kfac_layers.adapters import attention, conv, embedding, linear, losses, marked, norm, recurrent

__all__ = ["attention", "conv", "embedding", "linear", "losses", "marked", "norm", "recurrent"]
