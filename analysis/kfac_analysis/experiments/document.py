"""The tables of an experiment file. Each knows its place, so that an error can say where the mistake is."""

import json
import tomllib
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kfac_analysis.errors import InputError
from kfac_layers import UnknownNameError, canonical

MAX_BYTES = 100_000
_HINTS = {
    "trials": "It belongs under [tuning].",
    "seeds": "It belongs at the top of the file, above every [table], or with a problem or a method.",
    "learning-rate": "Did you mean 'lr'?",
    "eps": "Write damping, or options.eps.",
    "betas": "A method's own keywords are written options.betas.",
}


class PlacedError(InputError):
    """A mistake whose message begins with its place."""


@dataclass(frozen=True)
class Node:
    """A value, the keys that lead to it, and the name and text of its file."""

    value: Any
    path: tuple[str, ...] = ()
    source: str = "The experiment"
    text: str = ""

    @classmethod
    def read(cls, file: Path) -> "Node":
        if file.stat().st_size > MAX_BYTES:
            raise InputError(f"{file} is larger than an experiment file may be, {MAX_BYTES:,} bytes.")
        try:
            text = file.read_text(encoding="utf-8-sig")
            return cls(tomllib.loads(text), (), str(file), text)
        except UnicodeDecodeError as error:
            raise InputError(f"{file} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from error
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{file} is not valid TOML: {error}.") from error

    @classmethod
    def of(cls, tables: Mapping[str, Any]) -> "Node":
        """The same content from Python, where a tuple serves as a list."""
        try:
            return cls(json.loads(json.dumps(dict(tables))))
        except TypeError as error:
            raise InputError(f"An experiment is plain data ({error}). Name an object by its import path.") from error

    def child(self, key: str, value: Any) -> "Node":
        return Node(value, (*self.path, key), self.source, self.text)

    def items(self) -> dict[str, "Node"]:
        """The entries of a table, under their keys as they were typed."""
        if not isinstance(self.value, Mapping):
            raise self.error(f"Expected a table, not {self.value!r}.")
        return {str(key): self.child(str(key), value) for key, value in self.value.items()}

    def entries(self, known: Collection[str], kind: str = "key") -> dict[str, "Node"]:
        """The entries of a table, under the known spellings of their keys."""
        spellings, found = {canonical(name): name for name in known}, dict[str, Node]()
        for key, node in self.items().items():
            if canonical(key) not in spellings:
                if hint := _HINTS.get(canonical(key)):
                    raise node.error(f"Unknown {kind} {key!r} here. {hint}")
                raise node.error(str(UnknownNameError(kind, key, known)))
            if found.setdefault(spellings[canonical(key)], node) is not node:
                raise node.error(f"{spellings[canonical(key)]} is given twice.")
        return found

    def as_text(self) -> str:
        if not isinstance(self.value, str):
            raise self.error(f"Expected text in quotes, not {self.value!r}.")
        return self.value

    def as_choice(self, kind: str, known: Collection[str]) -> str:
        for name in known:
            if canonical(name) == canonical(self.as_text()):
                return name
        raise self.error(str(UnknownNameError(kind, self.value, known)))

    def as_count(self, least: int, most: int) -> int:
        if type(self.value) is not int or not least <= self.value <= most:
            raise self.error(f"Expected a whole number from {least} to {most:,}, not {self.value!r}.")
        return self.value

    def error(self, message: str) -> PlacedError:
        parts = [self.source, *self._line(), *([".".join(self.path)] if self.path else [])]
        return PlacedError(f"{', '.join(parts)}: {message}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Give this place to a refusal that has none."""
        try:
            yield
        except PlacedError:
            raise
        except (InputError, UnknownNameError) as error:
            raise self.error(str(error)) from error

    def _line(self) -> list[str]:
        """tomllib keeps no positions, so find the shortest start of the file that has this entry."""
        if not (self.path and self.text):
            return []
        lines = self.text.split("\n")
        number = bisect_left(range(len(lines) + 1), True, key=lambda count: _has(_start_of(lines, count), self.path))
        return [f"line {number}"] if number <= len(lines) else []


def _start_of(lines: list[str], count: int) -> dict[str, Any]:
    """The content of the first lines, and of the rest of a value that they leave open."""
    for end in range(count, len(lines)):
        with suppress(tomllib.TOMLDecodeError):
            return tomllib.loads("\n".join(lines[:end]))
    return tomllib.loads("\n".join(lines))


def _has(content: object, path: tuple[str, ...]) -> bool:
    """Whatever is inside a list counts as being where the list begins."""
    return not (path and isinstance(content, dict)) or (path[0] in content and _has(content[path[0]], path[1:]))
