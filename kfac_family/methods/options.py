"""The keywords that every method passes on to `SecondOrder` unchanged."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any, TypedDict

from kfac_family.optimizer import Parameters, SecondOrder
from kfac_layers.registry import UnknownNameError


class Common(TypedDict, total=False):
    total_steps: int | None
    weight_decay: float
    decoupled_weight_decay: bool
    params: Parameters | None
    strict: bool
    seed: int


def checked_keywords[**Arguments, Result](recipe: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Answer a misspelt keyword with the nearest valid one."""
    own = [name for name, spec in signature(recipe).parameters.items() if spec.kind != spec.VAR_KEYWORD][1:]
    known = {*own, *Common.__annotations__}

    @wraps(recipe)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        for name in kwargs.keys() - known:
            raise TypeError(str(UnknownNameError("setting", name, known - {"model"})))
        return recipe(*args, **kwargs)

    return checked


def composed[Method: SecondOrder](method: type[Method], *args: Any, **kwargs: Any) -> Method:
    """An instance of a method's class, from other parts than its default ones."""
    optimizer = method.__new__(method)
    SecondOrder.__init__(optimizer, *args, **kwargs)
    return optimizer
