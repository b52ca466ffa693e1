"""The tables of an experiment file. Each knows its place, so that an error can say where the mistake is."""

import tomllib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kfac_analysis.errors import InputError
from kfac_layers.registry import UnknownNameError, canonical

MAX_BYTES = 100_000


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
                raise node.error(str(UnknownNameError(kind, key, known)))
            if found.setdefault(spellings[canonical(key)], node) is not node:
                raise node.error(f"{spellings[canonical(key)]} is given twice.")
        return found

    def as_text(self) -> str:
        if not isinstance(self.value, str):
            raise self.error(f"Expected text in quotes, not {self.value!r}.")
        return self.value

    def as_count(self, least: int, most: int) -> int:
        if type(self.value) is not int or not least <= self.value <= most:
            raise self.error(f"Expected a whole number from {least} to {most:,}, not {self.value!r}.")
        return self.value

    def error(self, message: str) -> PlacedError:
        parts = [self.source, *self._line(), *([".".join(self.path)] if self.path else [])]
        return PlacedError(f"{', '.join(parts)}: {message}")

    @contextmanager
    def blamed(self, lead: str = "") -> Iterator[None]:
        """Give this place to a refusal that has none."""
        try:
            yield
        except PlacedError:
            raise
        except (InputError, UnknownNameError) as error:
            raise self.error(f"{lead}{error}") from error

    def _line(self) -> list[str]:
        """tomllib keeps no positions, so find the shortest start of the file that has this entry."""
        lines = self.text.split("\n") if self.path else []
        for number, line in enumerate(lines, 1):
            with suppress(tomllib.TOMLDecodeError, KeyError, TypeError):
                content: Any = tomllib.loads("\n".join(lines[:number])) if self.path[-1] in line else {}
                for key in self.path:
                    content = content[content.index(key) if isinstance(content, list) and key in content else key]
                return [f"line {number}"]
        return []
