"""The bytecode is read alike, whichever instructions this Python compiles an expression to."""

import sys

import pytest

from kfac_layers.reductions.expressions import Place, place


class Probe:
    """Stands for a tensor, and keeps the place of each operation on it."""

    def __init__(self):
        self.places = []

    def _note(self, result):
        frame = sys._getframe(2)
        self.places.append(place(frame.f_code, frame.f_lasti))
        return result

    def __len__(self):
        return self._note(4)

    def size(self, dim):
        return self._note(4)

    @property
    def shape(self):
        return self._note((4, 3))

    def _scaled(self, other):
        return self._note(1.0)

    __mul__ = __rmul__ = __truediv__ = __itruediv__ = _scaled


LITERAL, DIVISOR, UNKNOWN = Place(by_literal=True), Place(in_divisor=True), Place()
PLACES = {
    "x.shape[0]": Place(subscript=0),
    "x.shape[-1]": Place(subscript=-1),
    "x.shape[-2]": Place(subscript=-2),
    "x.shape[n - 2]": UNKNOWN,
    "k = x.shape[-1]": Place(subscript=-1, stored_in="k"),
    "k = x.shape[:1]": UNKNOWN,
    "k = len(x); n + k": Place(stored_in="k"),
    "k = x.size(dim=0)": Place(stored_in="k"),
    "k = len(x); lambda: k": Place(stored_in="k"),
    "1 / len(x)": DIVISOR,
    "1 / (2 * len(x))": DIVISOR,
    "1 / (len(x) * -1)": DIVISOR,
    "1 / x.shape[-1]": Place(subscript=-1, in_divisor=True),
    "len(x) / 2": UNKNOWN,
    "0.5 * x": LITERAL,
    "2 * x": LITERAL,
    "-1 * x": LITERAL,
    "x * -1": LITERAL,
    "1 / 2 * x": LITERAL,
    "(lambda: 0.5 * x)()": LITERAL,
    "[0.5 * each for each in [x]]": LITERAL,
    "0.5 * x if n else 0": LITERAL,
    "0.5 * x + 1": LITERAL,
    "1 / n * x": UNKNOWN,
    "0.5 * n * x": UNKNOWN,
    "print(x * (1 / n if n else 1), n, n, n, n)": UNKNOWN,
    "x / n": Place(divided_by="n"),
    "k = 1; x / k": Place(divided_by="k"),
    "x /= n": Place(stored_in="x", divided_by="n"),
    "(lambda: x / n)()": Place(divided_by="n"),
    "x / (n + 1)": UNKNOWN,
    "print(x / (3 if n else n), n, n, n, n)": UNKNOWN,
}


@pytest.mark.parametrize("statement", PLACES)
def test_place_of_an_operation(statement):
    scope, probe = {"print": lambda *values: None}, Probe()
    exec(f"def run(x, n):\n    {statement}", scope)
    for _ in range(100):  # Python specialises the instructions of code that has run often
        scope["run"](probe, 2)
    assert set(probe.places) == {PLACES[statement]}
