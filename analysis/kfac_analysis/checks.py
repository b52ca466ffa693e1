"""Checks of input, with the error that the command line reports in one line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kfac_analysis.errors import InputError


@contextmanager
def checking() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from None


def refuse_a_file(out: Path | None) -> None:
    """Before the work, not after it."""
    for path in (out, *out.parents) if out else ():
        if path.expanduser().is_file():
            raise InputError(f"--out needs a folder, but {path} is a file.")
