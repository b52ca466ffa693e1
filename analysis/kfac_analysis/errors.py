"""The errors for what the user can put right."""

from pathlib import Path


class InputError(ValueError):
    """A setting, data file or folder that cannot be used. The message says which, and why."""


class DamageError(InputError):
    """A stored file that cannot be used. The `advice` is for the owner of a single run; an experiment goes on."""

    def __init__(self, path: Path, fault: str, advice: str = "") -> None:
        super().__init__(path, fault, advice)
        self.path, self.fault, self.advice = path, fault, advice

    def __str__(self) -> str:
        return f"{self.path} {self.fault}. {self.advice}".rstrip()
