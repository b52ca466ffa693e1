"""What every part of an optimizer shares: declared needs, and state that saves itself."""

from collections.abc import Callable
from enum import Flag, auto
from itertools import zip_longest
from typing import Any, ClassVar, Self

from torch import Tensor

_PLAIN = frozenset({bool, int, float, str, type(None), Tensor})
_MUTABLE = frozenset({dict, list})


class Need(Flag):
    """What a part asks of a step, beyond the gradient."""

    NOTHING = 0
    REPLAY = auto()  # the closure evaluated again, at other weights
    CURVATURE = auto()  # Gauss-Newton products
    STATISTICS = auto()  # an estimator of the loss's curvature, for its mean eigenvalue or the loss's headroom


class CheckpointError(ValueError):
    """A checkpoint that does not fit this optimizer."""


class Part:
    """A part's attributes are its state: tensors, numbers, text, other parts, and lists and dicts of them.

    They are saved, loaded and rolled back with no further code, provided that a tensor is replaced by a new
    one and never changed in place. Functions are not saved, nor are the attributes named in `transient`.
    """

    needs = Need.NOTHING
    transient: ClassVar[tuple[str, ...]] = ()

    def needs_at(self, index: int) -> Need:
        """What the step with this index needs; `needs` covers all steps."""
        return self.needs

    def state(self) -> dict[str, Any]:
        kind = type(self).__name__
        return {"__part__": kind} | {
            name: _encode(getattr(self, name), f"{kind}.{name}") for name in self._saved_names()
        }

    def _saved_names(self) -> list[str]:
        kept = {name: value for name, value in vars(self).items() if name not in self.transient}
        return [name for name, value in kept.items() if isinstance(value, Part) or not callable(value)]

    def load(self, state: dict[str, Any], place: Callable[[Tensor], Tensor]) -> None:
        """Take over a saved state. `place` copies a tensor to where this optimizer computes."""
        for name in dict.fromkeys([*self._saved_names(), *state]):
            if name != "__part__":
                setattr(self, name, _decode(state[name], getattr(self, name, None), place))

    def parts(self, idle: bool = False) -> list["Part"]:
        """This part and those inside it; with `idle`, even those that no step changes."""
        found = [self]
        for value in vars(self).values():
            if (kind := type(value)) in _PLAIN:
                continue
            for inner in value.values() if kind is dict else value if kind is list else (value,):
                if type(inner) is not Tensor and isinstance(inner, Part):
                    found += inner.parts(idle)
        return found

    def __copy__(self) -> Self:
        # Each step copies a rule for each stack, and the default way goes through pickle's protocol.
        twin = object.__new__(type(self))
        twin.__dict__ = vars(self).copy()
        return twin

    def __repr__(self) -> str:
        shown = (
            f"{name}={value!r}" for name, value in vars(self).items() if isinstance(value, Part | float | int | str)
        )
        return f"{type(self).__name__}({', '.join(shown)})"


def is_built_in(definition: Callable[..., Any]) -> bool:
    """Whether a class or a function is this library's own."""
    return definition.__module__.startswith("kfac_family.")


def snapshot(root: Part, idle: bool = False) -> Callable[[], None]:
    """Return a function that puts the part back as it is now. No tensor is copied."""
    saved = [(part, vars(part).copy()) for part in root.parts(idle)]
    for _, attributes in saved:
        for name, value in attributes.items():
            if type(value) in _MUTABLE:
                attributes[name] = value.copy()

    def restore() -> None:
        for part, attributes in saved:
            part.__dict__ = attributes

    return restore


def _encode(value: Any, where: str) -> Any:
    if isinstance(value, Part):
        return value.state()
    if isinstance(value, dict):
        return {key: _encode(inner, where) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_encode(inner, where) for inner in value)
    if type(value) in _PLAIN or isinstance(value, Tensor):
        return value
    raise TypeError(f"{where} holds a {type(value).__name__}, which cannot be saved. Name it in `transient`.")


def _decode(saved: Any, current: Any, place: Callable[[Tensor], Tensor]) -> Any:
    name = saved.get("__part__") if isinstance(saved, dict) else None
    if name is not None or isinstance(current, Part):
        if name != type(current).__name__:
            ours = type(current).__name__ if isinstance(current, Part) else "nothing"
            raise CheckpointError(
                f"The checkpoint is from another method: it has {name or 'nothing'} where this optimizer has {ours}."
                " Build it with the same parts, the damping policy among them."
            )
        current.load(saved, place)
        return current
    if isinstance(saved, dict):
        known = current if isinstance(current, dict) else {}
        extra = {key: None for key, inner in known.items() if isinstance(inner, Part)}
        return {key: _decode(inner, known.get(key), place) for key, inner in (extra | saved).items()}
    if isinstance(saved, list | tuple):
        if isinstance(current, list) and any(isinstance(inner, Part) for inner in current):
            return [_decode(inner, ours, place) for inner, ours in zip_longest(saved, current)]
        return type(saved)(_decode(inner, None, place) for inner in saved)
    return place(saved) if isinstance(saved, Tensor) else saved
