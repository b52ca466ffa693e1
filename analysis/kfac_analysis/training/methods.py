"""From a run's settings to its optimizer."""

from collections.abc import Callable
from inspect import Parameter, isclass, signature
from typing import Any

from torch import nn
from torch.optim import Optimizer

import kfac_family as kf
from kfac_analysis.errors import InputError
from kfac_analysis.training.naming import imported, is_import_path, keywords_of, spelt_for
from kfac_analysis.training.settings import Settings
from kfac_family import METHODS as METHODS
from kfac_layers.registry import UnknownNameError, canonical

NEWTON_SHARE = 0.05
# Not in the registry, where every entry can be built from a model alone.
COMPOSED = "second-order"


def builder_of(method: str) -> Callable[..., Optimizer]:
    """The registered method of this name, or what this import path leads to."""
    if canonical(method) == COMPOSED:
        return kf.SecondOrder
    if not (is_import_path(method) or method in METHODS):
        raise UnknownNameError("method", method, [*METHODS, COMPOSED])
    builder = imported(method) if is_import_path(method) else METHODS[method]
    if isclass(builder) and not issubclass(builder, Optimizer):
        raise InputError(f"{method} is not a torch.optim.Optimizer.")
    return builder


class Method:
    """A method, and how its authors fed it data."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._builder = settings, builder_of(settings.method)
        # Other libraries mean different things by `weight_decay`, so the trainer adds the objective's L2 term.
        self._foreign = isclass(self._builder) and not issubclass(self._builder, kf.SecondOrder)
        self.outside_decay = settings.weight_decay if self._foreign else None
        newton = settings.method == "newton-cg-paper"
        self.curvature_share = settings.curvature_share or (NEWTON_SHARE if newton else None)
        # One pass over the training set initialises the factors.
        self.warm_start = settings.method.endswith("-paper") and not newton
        # Some optimizers need a closure, as L-BFGS does, and others refuse one.
        self.needs_closure = False

    def build(self, model: nn.Module) -> Optimizer:
        name = self._settings.method
        try:
            takes_model = not self._foreign or list(signature(self._builder).parameters)[:1] == ["model"]
            keywords = spelt_for(self._builder, self._keywords())
            optimizer = self._builder(model if takes_model else model.parameters(), **keywords)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{name} refuses these settings: {error}") from error
        if not isinstance(optimizer, Optimizer):
            raise InputError(f"{name} gives a {type(optimizer).__name__}, not a torch.optim.Optimizer.")
        closure = signature(optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is Parameter.empty
        if self.curvature_share and not isinstance(optimizer, kf.SecondOrder):
            raise InputError(f"{name} measures no curvature, so it takes no curvature_share.")
        return optimizer

    def _keywords(self) -> dict[str, Any]:
        keywords, (accepted, takes_others) = self._settings.method_keywords(), keywords_of(self._builder)
        if self._foreign:
            del keywords["seed"]
            keywords["weight_decay"] = 0.0
            if "damping" in keywords and "damping" not in accepted and ("eps" in accepted or takes_others):
                keywords["eps"] = keywords.pop("damping")
        if self._foreign or not takes_others:  # Every run has these two, whether the user gave them or not.
            if "seed" not in accepted:
                keywords.pop("seed", None)
            if "weight_decay" not in accepted and not keywords.get("weight_decay"):
                keywords.pop("weight_decay", None)
        return keywords
