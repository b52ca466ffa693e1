"""Names for objects, so that experiment files and the command line can refer to them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, ValuesView
from difflib import get_close_matches
from importlib.metadata import entry_points


class UnknownNameError(KeyError, ValueError):
    """A name that is not among the valid ones."""

    def __init__(self, kind: str, name: object, known: Iterable[str]) -> None:
        names = sorted(known)
        nearest = get_close_matches(str(name).lower(), names, n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        super().__init__(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}.")

    def __str__(self) -> str:
        return str(self.args[0])


class Registry[Entry](Mapping[str, Entry]):
    """A mapping from names to one kind of object. Letter case is ignored, and `_` equals `-`.

    Other packages add to it with `@registry.register("name")`, or with an entry point in `group`.
    """

    def __init__(self, kind: str, group: str) -> None:
        self.kind, self.group = kind, group
        self._entries: dict[str, Entry] = {}
        self._searched = False

    def register[Registered](self, name: str) -> Callable[[Registered], Registered]:
        """Return a decorator that files its argument under `name`."""

        def add(entry: Registered) -> Registered:
            taken = self._entries.get(canonical(name), entry)
            # A notebook cell that runs twice redefines its own entry, which is no clash.
            if _origin(taken) != _origin(entry):
                raise ValueError(f"The {self.kind} name {name!r} is taken by {taken!r}.")
            self._entries[canonical(name)] = entry  # type: ignore[assignment]
            return entry

        return add

    def _all(self) -> dict[str, Entry]:
        if not self._searched:
            self._searched = True
            for point in entry_points(group=self.group):
                self.register(point.name)(point.load())
        return self._entries

    def __getitem__(self, name: str) -> Entry:
        if canonical(name) not in self._all():
            raise UnknownNameError(self.kind, name, self)
        return self._entries[canonical(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def values(self) -> ValuesView[Entry]:
        return self._all().values()  # each recorder asks, and the default looks up every name

    def __len__(self) -> int:
        return len(self._all())


def canonical(name: str) -> str:
    return str(name).strip().lower().replace("_", "-")


def _origin(entry: object) -> object:
    return getattr(entry, "__module__", None), getattr(entry, "__qualname__", id(entry))
