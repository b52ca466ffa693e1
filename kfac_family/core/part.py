"""What every part of an optimizer shares: it declares its state, and what it needs of the others."""

from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from enum import Flag, auto
from itertools import zip_longest
from typing import Any, ClassVar, Self

from torch import Tensor

from kfac_layers import UnknownNameError
from kfac_layers.signatures import signature

KIND = "__part__"
_PLAIN = frozenset({bool, int, float, str, type(None), Tensor})
_MUTABLE = frozenset({dict, list})
_NESTED = _MUTABLE | {tuple}


class Need(Flag):
    """What a part asks of a step, beyond the gradient."""

    NOTHING = 0
    REPLAY = auto()  # the closure evaluated again, at other weights
    CURVATURE = auto()  # Gauss-Newton products, or the Jacobian
    STATISTICS = auto()  # an estimator of the loss's curvature, for its mean eigenvalue or the remaining loss


class CheckpointError(ValueError):
    """A checkpoint that does not fit this optimizer."""


class _Saved:
    def __init__(self, name: str, initial: Any) -> None:
        self.name, self.initial = name, initial

    def __set_name__(self, owner: type, attribute: str) -> None:
        self.attribute = attribute

    def __get__(self, part: "Part | None", owner: type) -> Any:
        """Python asks only while the part has no value of its own."""
        if part is None:
            return self
        own = part.__dict__
        fetch = own.get("_fetch")
        value = own[self.attribute] = deepcopy(self.initial) if fetch is None else fetch(self.attribute)
        return value


def saved(name: str, initial: Any = None) -> Any:
    """Declare a part's state, in its class body: `average = kf.saved("average", {})`.

    Checkpoints hold it under `name`, whatever the attribute is called. Each part starts with its own copy of `initial`.
    """
    return _Saved(name, initial)


class Part:
    """A part's attributes are of three kinds.

    - State is declared with `saved`: tensors, numbers, text, other parts, and dicts, lists and tuples of them.
    - Caches are named in `transient`, and never saved. Nor are functions.
    - Any other attribute, such as a setting, is saved under its own name.

    All are put back after a failed step, provided that a tensor is replaced by a new one and never changed in place.

    Two keywords go in the class statement. `groupwise=True` says that the methods defined there treat each group of
    their tensors by itself, so that they may get several blocks at once. `saved_as` is the class's name in checkpoints.
    """

    needs = Need.NOTHING
    transient: ClassVar[tuple[str, ...]] = ()
    reports: ClassVar[tuple[str, ...]] = ()  # what it tells later parts, with `step.report`
    consults: ClassVar[Mapping[str, bool]] = {}  # the reports that it reads, and whether it cannot do without them

    state_names: ClassVar[dict[str, str]] = {}  # of each declared attribute, in checkpoints
    mixing_methods: ClassVar[frozenset[str]] = frozenset()  # those that replace a groupwise one and are not
    _edits_containers: ClassVar[bool] = True  # one that only replaces its dicts and lists is quicker to put back
    _groupwise: ClassVar[bool] = True
    _kind: ClassVar[str] = "Part"

    def __init_subclass__(cls, groupwise: bool = False, saved_as: str | None = None, **others: Any) -> None:
        super().__init_subclass__(**others)
        cls._groupwise, cls._kind = groupwise, saved_as or cls.__name__
        definer = {name: base for base in reversed(cls.__mro__) for name in vars(base)}
        members = ((name, member) for base in reversed(cls.__mro__) for name, member in vars(base).items())
        cls.state_names = {name: member.name for name, member in members if isinstance(member, _Saved)}
        trusted = [base for base in cls.__mro__ if vars(base).get("_groupwise")]
        methods = {name for base in trusted for name, member in vars(base).items() if callable(member)}
        mixing = {name for name in methods if definer[name] not in trusted and not name.startswith("__")}
        cls.mixing_methods = frozenset(mixing - {"describe"})

    def needs_at(self, index: int) -> Need:
        """What the step with this index needs; `needs` covers all steps."""
        return self.needs

    @classmethod
    def keywords(cls) -> list[str]:
        """The names of its settings."""
        names: list[str] = []
        for base in (base for base in cls.__mro__[:-1] if "__init__" in vars(base)):
            _, *specs = signature(vars(base)["__init__"]).parameters.values()
            names += [spec.name for spec in specs if not spec.kind.name.startswith("VAR")]
            if not any(spec.kind is spec.VAR_KEYWORD for spec in specs):  # or it passes others on to its parent
                break
        return list(dict.fromkeys(names))

    def replace(self, **changes: Any) -> Self:
        """A new part of this kind, with these settings changed."""
        keywords = self.keywords()
        for name in changes.keys() - keywords:
            raise TypeError(str(UnknownNameError(f"setting of {type(self).__name__}", name, keywords)))
        return type(self)(**{name: getattr(self, name) for name in keywords if name not in changes}, **changes)

    def state(self) -> dict[str, Any]:
        """Its settings and its state, as tensors and plain values."""
        settings, state = (
            {name: _encode(getattr(self, attribute), self, attribute) for attribute, name in names.items()}
            for names in (self._setting_names(), self.state_names)
        )
        return {KIND: type(self)._kind, "settings": settings, "state": state}

    def _setting_names(self) -> dict[str, str]:
        kept = (name for name in vars(self) if name not in self.transient and name not in self.state_names)
        return {name: name for name in kept if isinstance(value := vars(self)[name], Part) or not callable(value)}

    def load(self, state: dict[str, Any], place: Callable[[Tensor], Tensor]) -> None:
        """Take over a saved state. `place` copies a tensor to where this optimizer computes."""
        values = state["settings"] | state["state"]
        attributes = {name: attribute for attribute, name in (self._setting_names() | self.state_names).items()}
        for name, attribute in ({name: name for name in values} | attributes).items():
            setattr(self, attribute, _decode(values[name], getattr(self, attribute, None), place))

    def parts(self, idle: bool = False) -> list["Part"]:
        """This part and those inside it; with `idle`, even those that no step changes."""
        return _add_parts([self], self.__dict__.values(), idle)

    def with_state(self, fetch: Callable[[str], Any]) -> Self:
        """A copy that gets each piece of its declared state from `fetch`, when it first reads it."""
        twin = object.__new__(type(self))
        twin.__dict__ = own = vars(self) | {"_fetch": fetch}
        for attribute in self.state_names:
            own.pop(attribute, None)
        return twin

    def __repr__(self) -> str:
        settings = ((name, getattr(self, name)) for name in self._setting_names())
        shown = (f"{name}={value!r}" for name, value in settings if isinstance(value, Part | float | int | str))
        return f"{type(self).__name__}({', '.join(shown)})"


def snapshot(root: Part, idle: bool = False) -> Callable[[], None]:
    """Return a function that puts the part back as it is now. No tensor is copied."""
    copies = [(part, part.__dict__.copy()) for part in root.parts(idle)]
    for part, attributes in copies:
        for name, value in attributes.items() if part._edits_containers else ():
            if type(value) in _NESTED:
                attributes[name] = _copied(value)

    def restore() -> None:
        for part, attributes in copies:
            part.__dict__ = attributes

    return restore


def _add_parts(found: list[Part], values: Iterable[Any], idle: bool) -> list[Part]:
    for value in values:
        if (kind := type(value)) in _NESTED:
            if not _PLAIN.issuperset(map(type, inner := value.values() if kind is dict else value)):
                _add_parts(found, inner, idle)
        elif kind not in _PLAIN and isinstance(value, Part):
            found += value.parts(idle)
    return found


def _copied(value: Any) -> Any:
    """New containers around the same contents."""
    if (kind := type(value)) not in _NESTED:
        return value
    if not value or _MUTABLE.isdisjoint(map(type, value.values() if kind is dict else value)):
        return value if kind is tuple else value.copy()
    return {key: _copied(inner) for key, inner in value.items()} if kind is dict else kind(map(_copied, value))


def _encode(value: Any, part: Part, attribute: str) -> Any:
    if isinstance(value, Part):
        return value.state()
    if isinstance(value, dict):
        return {key: _encode(inner, part, attribute) for key, inner in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_encode(inner, part, attribute) for inner in value)
    if type(value) in _PLAIN or isinstance(value, Tensor):
        return value
    raise TypeError(
        f"{type(part).__name__}.{attribute} holds a {type(value).__name__}, which cannot be saved. "
        "Name it in `transient`."
    )


def _decode(stored: Any, current: Any, place: Callable[[Tensor], Tensor]) -> Any:
    kind = stored.get(KIND) if isinstance(stored, dict) else None
    if kind is not None or isinstance(current, Part):
        if kind != (ours := type(current)._kind if isinstance(current, Part) else "nothing"):
            raise CheckpointError(
                f"The checkpoint is from another method: it has {kind or 'nothing'} where this optimizer has {ours}."
                " Build it with the same parts, the damping policy among them."
            )
        current.load(stored, place)
        return current
    if isinstance(stored, dict):
        known = current if isinstance(current, dict) else {}
        extra = {key: None for key, inner in known.items() if isinstance(inner, Part)}
        return {key: _decode(inner, known.get(key), place) for key, inner in (extra | stored).items()}
    if isinstance(stored, list | tuple):
        parts = current if isinstance(current, list | tuple) and _add_parts([], current, False) else ()
        return type(stored)(_decode(inner, ours, place) for inner, ours in zip_longest(stored, parts))
    return place(stored) if isinstance(stored, Tensor) else stored
