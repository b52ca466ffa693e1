"""From a run's settings to its optimizer."""

from collections.abc import Callable
from inspect import Parameter, isclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

import kfac_family as kf
from kfac_analysis.errors import InputError
from kfac_analysis.training.baselines import PASSED_TO
from kfac_analysis.training.naming import imported, is_built_in, is_import_path, keywords_of, spelt_for
from kfac_analysis.training.penalty import Penalty
from kfac_analysis.training.settings import Settings
from kfac_family import METHODS as METHODS
from kfac_layers import UnknownNameError, canonical, signature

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
    """A method, and how its authors fed it data. A `builder` stands in for the one that the settings name."""

    def __init__(self, settings: Settings, builder: Callable[..., Optimizer] | None = None) -> None:
        self._settings, self._builder = settings, builder or builder_of(settings.method)
        self._foreign = isclass(self._builder) and not issubclass(self._builder, kf.SecondOrder)
        newton = settings.method == "newton-cg-paper"
        self.curvature_share = settings.curvature_share or (NEWTON_SHARE if newton else None)
        # One pass over the training set initialises the factors.
        self.warm_start = settings.method.endswith("-paper") and not newton
        # Some optimizers need a closure, as L-BFGS does, and others refuse one.
        self.needs_closure = False

    def build(self, model: nn.Module) -> tuple[Optimizer, Penalty]:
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
        known = isinstance(optimizer, kf.SecondOrder) or self._builder in PASSED_TO
        return optimizer, Penalty(self._settings.l2 or 0.0, model, optimizer, known)

    def follows_our_defaults(self, model: Callable[[], nn.Module]) -> bool:
        """Whether it gives one of this library's optimizers. Of a function, only calling it tells."""
        if isclass(self._builder) or self._builder in PASSED_TO:
            return isclass(self._builder) and not self._foreign
        return isinstance(self.build(model())[0], kf.SecondOrder)

    def differs_from_format_1(self, model: nn.Module) -> bool:
        """There an imported class ran without weight decay, and any other method got the L2 coefficient as its own."""
        _, penalty = self.build(model)
        ours = self._builder in PASSED_TO or is_built_in(getattr(self._builder, "func", self._builder))
        same_l2 = self._foreign or not self._settings.l2 or (ours and penalty.coupled)
        return penalty.has_own_decay or not same_l2

    def _keywords(self) -> dict[str, Any]:
        keywords, (accepted, takes_others) = self._settings.method_keywords(), keywords_of(self._builder)
        if self._foreign or not (takes_others or "seed" in accepted):  # Every run has one, given or not.
            del keywords["seed"]
        decay = signature(self._builder).parameters.get("weight_decay")
        # A function of any keywords may count on this one.
        if decay.default is Parameter.empty if decay else takes_others and not self._foreign:
            keywords.setdefault("weight_decay", 0.0)
        if not (takes_others or "weight_decay" in accepted) and keywords.pop("weight_decay", None):
            raise ValueError("it has no weight_decay of its own. For an L2 term in the objective, give l2.")
        takes_eps = "damping" not in accepted and ("eps" in accepted or takes_others)
        if self._foreign and takes_eps and "damping" in keywords:
            keywords["eps"] = keywords.pop("damping")
        return keywords
