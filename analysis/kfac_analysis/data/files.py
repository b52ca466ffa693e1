"""Finding a published file in the user's data folder, or else downloading it into the cache."""

import hashlib
import os
import shutil
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

import torch
from filelock import FileLock

from kfac_analysis.atomic import replacing
from kfac_analysis.data.formats import open_uncompressed
from kfac_analysis.errors import InputError

DATA_VARIABLE = "KFAC_FAMILY_DATA"


@dataclass(frozen=True)
class DataFile:
    """A published file, which belongs at `path` inside a data folder."""

    path: str
    url: str
    checksum: str | None  # "algorithm:digest" of the uncompressed content, where one is known
    other_paths: tuple[str, ...] = ()
    packed_checksum: bool = False  # the publisher gives the checksum of the compressed file instead

    def load[Content](self, data_dir: Path | None, read: Callable[[Path], Content]) -> Content:
        """Return `read(file)`."""
        path = self.locate(data_dir, read)
        try:
            return read(path)
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}. Replace it with {self.url}") from error

    def locate(self, data_dir: Path | None, read: Callable[[Path], object]) -> Path:
        """Only a user who names no data folder gets a download. Without a checksum, `read` checks it."""
        folder = data_dir or os.environ.get(DATA_VARIABLE)
        return self._find(Path(folder).expanduser()) if folder else self._cached(read)

    def _find(self, folder: Path) -> Path:
        if folder.is_file():
            raise InputError(f"{folder} is a file. --data-dir and {DATA_VARIABLE} name the folder that holds the data.")
        for relative in (self.path, *self.other_paths):
            for place in (folder / relative, folder / Path(relative).name):
                # Some unpackers put a file into a folder of its own name.
                for path in (place, place / place.name):
                    if path.is_file():
                        return path
        raise InputError(f"{folder / self.path} is missing. Save {self.url} there.")

    def _cached(self, read: Callable[[Path], object]) -> Path:
        path = Path(torch.hub.get_dir(), "kfac-family") / self.path
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                if not path.exists():
                    self._download(path, read)
        return path

    def _download(self, path: Path, read: Callable[[Path], object]) -> None:
        print(f"Downloading {self.url}", file=sys.stderr)
        try:
            with replacing(path) as partial:
                with urlopen(self.url, timeout=30) as response, partial.open("wb") as file:
                    shutil.copyfileobj(response, file)
                if self.checksum:
                    _verify(partial, self.checksum, self.packed_checksum)
                else:
                    read(partial)
        except (OSError, HTTPException, EOFError, zlib.error, ValueError) as error:
            raise InputError(
                f"Could not download {self.url} ({error}). Save it as {path}, or as {self.path} "
                f"in a folder named by --data-dir or {DATA_VARIABLE}."
            ) from error


def _verify(path: Path, checksum: str, packed: bool = False) -> None:
    algorithm, expected = checksum.split(":")
    with path.open("rb") if packed else open_uncompressed(path) as file:
        found = hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()
    if found != expected:
        raise ValueError(f"its {algorithm} checksum is {found}, not {expected}")
