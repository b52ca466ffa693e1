"""Readers for the formats that the data sets are published in. A damaged file raises ValueError."""

import gzip
import math
import struct
import tarfile
import zlib
from collections.abc import Container
from io import BufferedIOBase
from pathlib import Path, PurePosixPath

import numpy as np
import torch
from torch import Tensor

_GZIP_MAGIC = b"\x1f\x8b"
_MAX_IDX_BYTES = 2**30
_CIFAR_RECORD = 1 + 3 * 32 * 32


def open_uncompressed(path: Path) -> BufferedIOBase:
    # The content decides, not the name: browsers unpack a download and keep its `.gz`.
    with path.open("rb") as file:
        gzipped = file.read(2) == _GZIP_MAGIC
    return gzip.open(path) if gzipped else path.open("rb")


def read_idx(path: Path, item_shape: tuple[int, ...]) -> Tensor:
    """Read an IDX file of unsigned bytes, gzipped or not, whose items have the given shape."""
    rank = 1 + len(item_shape)
    try:
        with open_uncompressed(path) as file:
            magic, count, *shape = struct.unpack(f">{1 + rank}I", file.read(4 + 4 * rank))
            if magic != 0x800 + rank or tuple(shape) != item_shape:
                raise ValueError(f"it is not an IDX file of bytes with shape {('n', *item_shape)}")
            size = count * math.prod(item_shape)
            if not 0 < size <= _MAX_IDX_BYTES:
                raise ValueError(f"its header announces {size:,} bytes, and 1 byte to 1 GiB are accepted")
            # The extra byte reaches the end of the stream, where gzip verifies its CRC.
            content = bytearray(file.read(size + 1))
    except (struct.error, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"it is cut short or corrupt: {error}") from error
    if len(content) != size:
        raise ValueError(f"it does not hold the {count:,} items that its header announces")
    return torch.frombuffer(content, dtype=torch.uint8).view(count, *item_shape)


def read_tar(path: Path, names: Container[str]) -> dict[str, bytes]:
    """Read the files of these names from any folder of a tar archive, gzipped or not."""
    contents = {}
    try:
        with open_uncompressed(path) as file, tarfile.open(fileobj=file, mode="r:") as archive:
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in names and member.isfile() and (content := archive.extractfile(member)):
                    contents[name] = content.read()
            file.read()  # gzip verifies its CRC at the end of the stream
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"it is cut short, corrupt or no tar archive: {error}") from error
    return contents


def cifar_records(content: bytes) -> Tensor:
    """The rows of a binary file of CIFAR-10: a label, and then 3 x 32 x 32 bytes."""
    if not content or len(content) % _CIFAR_RECORD:
        raise ValueError(
            f"it is cut short or not of the binary version, as its {len(content):,} bytes "
            f"are no whole number of images of {_CIFAR_RECORD:,} bytes"
        )
    records = torch.frombuffer(bytearray(content), dtype=torch.uint8).view(-1, _CIFAR_RECORD)
    if records[:, 0].max() > 9:
        raise ValueError("its labels are not from 0 to 9")
    return records


def read_mat(path: Path, shapes: dict[str, tuple[int | None, int]]) -> list[Tensor]:
    """Read the named matrices of a MATLAB file as float32. `None` in a shape allows any size."""
    from scipy.io import loadmat  # Slow to import, and most problems do without.

    try:
        variables = loadmat(path, variable_names=list(shapes))
    except Exception as error:  # SciPy raises half a dozen unrelated types for a damaged file.
        raise ValueError(f"it cannot be read as a MATLAB file: {error}") from error
    matrices = []
    for name, (rows, columns) in shapes.items():
        if name not in variables:
            raise ValueError(f"it has no variable {name!r}")
        matrix = np.asarray(variables[name], dtype=np.float32)
        if matrix.shape != (rows or len(matrix), columns) or not matrix.size:
            raise ValueError(f"{name!r} has shape {matrix.shape}, not {rows or 'n'} x {columns}")
        if not np.isfinite(matrix).all():
            raise ValueError(f"{name!r} holds NaN or infinity")
        matrices.append(torch.from_numpy(matrix))
    return matrices
