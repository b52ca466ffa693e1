"""When periodic work is done."""

from kfac_family.core import settings
from kfac_family.core.part import Part


class Interval(Part):
    """Due on each of the `first` steps, then on every `every`-th (never again, if that is None).

    With `ramp`, the gap starts at 1 and doubles whenever the run has become `ramp` gaps long, until it is `every`.
    """

    def __init__(self, every: int | None = 1, first: int = 0, ramp: int | None = None) -> None:
        self.every = None if every is None else settings.count("every", every)
        self.first = settings.count("first", first, 0)
        self.ramp = None if ramp is None else settings.count("ramp", ramp)

    @classmethod
    def of(cls, name: str, value: "int | Interval") -> "Interval":
        return value if isinstance(value, Interval) else cls(settings.count(name, value))

    def due(self, index: int) -> bool:
        if index < self.first or self.every is None:
            return index < self.first
        gap = self.every if self.ramp is None else min(self.every, 1 << max(0, (index // self.ramp).bit_length() - 1))
        return index % gap == 0
