"""The published data sets. Each loader takes the user's data folder, or None."""

import sys
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from kfac_analysis.data.files import DataFile
from kfac_analysis.data.formats import cifar_records, read_idx, read_mat, read_tar
from kfac_analysis.errors import InputError


def _mnist_file(name: str, md5: str) -> DataFile:
    spellings = [f"{name}.gz", name, name.replace("-idx", ".idx"), name.replace("-idx", ".idx") + ".gz"]
    paths = [f"{folder}/{spelling}" for folder in ("mnist", "MNIST/raw", "MNIST") for spelling in spellings]
    url = f"https://ossci-datasets.s3.amazonaws.com/mnist/{name}.gz"
    return DataFile(paths[0], url, f"md5:{md5}", tuple(paths[1:]))


MNIST_IMAGES = (
    _mnist_file("train-images-idx3-ubyte", "6bbc9ace898e44ae57da46a324031adb"),
    _mnist_file("t10k-images-idx3-ubyte", "2646ac647ad5339dbf082846283269ea"),
)
MNIST_LABELS = (
    _mnist_file("train-labels-idx1-ubyte", "a25bea736e30d166cdddb491f175f624"),
    _mnist_file("t10k-labels-idx1-ubyte", "27ae3e4e09519cfbb04c329615203637"),
)
CURVES = DataFile("curves/digs3pts_1.mat", "https://www.cs.toronto.edu/~jmartens/digs3pts_1.mat", None)
FACES = DataFile("faces/newfaces_rot_single.mat", "https://www.cs.toronto.edu/~jmartens/newfaces_rot_single.mat", None)
# The address and checksum are those of scikit-learn's `fetch_olivetti_faces`.
OLIVETTI = DataFile(
    "olivetti/olivettifaces.mat",
    "https://ndownloader.figshare.com/files/5976027",
    "sha256:b612fb967f2dc77c9c62d3e1266e0c73d5fca46a4b8906c18e454d41af987794",
)
SHAKESPEARE = DataFile(
    "shakespeare/input.txt",
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
    "sha256:86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
)
CIFAR10 = DataFile(
    "cifar10/cifar-10-binary.tar.gz",
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "md5:c32a1d4ab5d03f1284b67883e8d87530",
    (
        "cifar10/cifar-10-binary.tar",
        "cifar10/data_batch_1.bin",
        *(f"{folder}cifar-10-batches-bin/data_batch_1.bin" for folder in ("", "cifar10/", "cifar-10-binary/")),
    ),
    packed_checksum=True,
)

_CIFAR_FILES = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
_MIN_CHARACTERS = 1000


def mnist_images(data_dir: Path | None) -> list[Tensor]:
    """The training and test images, (n, 28, 28), between 0 and 1."""
    return [file.load(data_dir, lambda path: read_idx(path, (28, 28))) / 255 for file in MNIST_IMAGES]


def labelled_mnist(data_dir: Path | None) -> list[tuple[Tensor, Tensor]]:
    """The training and test images, each with their digits."""
    splits = []
    for images, file in zip(mnist_images(data_dir), MNIST_LABELS, strict=True):
        splits.append((images, file.load(data_dir, partial(_read_digits, count=len(images)))))
    return splits


def _read_digits(path: Path, count: int) -> Tensor:
    labels = read_idx(path, ()).long()
    if len(labels) != count or labels.max() > 9:
        raise ValueError(f"it does not hold a digit for each of the {count:,} images")
    return labels


def curves(data_dir: Path | None) -> list[Tensor]:
    """The training and test images of CURVES, (n, 784)."""

    def read(path: Path) -> list[Tensor]:
        splits = read_mat(path, {"bdata": (None, 784), "bdatatest": (None, 784)})
        if any(images.min() < 0 or images.max() > 1 for images in splits):
            raise ValueError("its pixels are not between 0 and 1")
        return [images.contiguous() for images in splits]

    return CURVES.load(data_dir, read)


def faces(data_dir: Path | None) -> list[Tensor]:
    """The training and test images of FACES, (n, 625)."""
    (columns,) = FACES.load(data_dir, lambda path: read_mat(path, {"newfaces_single": (625, 165_600)}))
    return split_faces(columns.T)


def split_faces(images: Tensor) -> list[Tensor]:
    return [images[:103_500], images[-41_400:]]


def olivetti(data_dir: Path | None) -> Tensor:
    """Ten upright portraits of each of 40 people, (400, 64, 64)."""
    (columns,) = OLIVETTI.load(data_dir, lambda path: read_mat(path, {"faces": (4096, 400)}))
    return columns.T.reshape(400, 64, 64).mT


def cifar10(data_dir: Path | None) -> list[tuple[Tensor, Tensor]]:
    """The training and test images, (n, 3, 32, 32) bytes, each with their classes. The archive may be unpacked."""
    read_archive = partial(read_tar, names=_CIFAR_FILES)
    place = CIFAR10.locate(data_dir, read_archive)
    if place.suffix == ".bin":
        place = place.parent
        contents = {name: (place / name).read_bytes() for name in _CIFAR_FILES if (place / name).is_file()}
    else:
        contents = CIFAR10.load(data_dir, read_archive)
    advice = f"Take it from the binary version, {CIFAR10.url}"
    records = []
    for name in _CIFAR_FILES:
        if name in contents:
            try:
                records.append(cifar_records(contents.pop(name)))
            except ValueError as error:
                raise InputError(f"{place / name} is damaged: {error}. {advice}") from error
        elif name in (_CIFAR_FILES[0], _CIFAR_FILES[-1]):
            raise InputError(f"{place} holds no {name}. {advice}")
    train, test = torch.cat(records[:-1]), records[-1]
    if (len(train), len(test)) != (50_000, 10_000):
        print(
            f"{place} holds {len(train):,} training and {len(test):,} test images, where CIFAR-10 has 50,000 and "
            "10,000. Its losses cannot be compared with published ones.",
            file=sys.stderr,
        )
    return [(rows[:, 1:].unflatten(1, (3, 32, 32)), rows[:, 0].long()) for rows in (train, test)]


def shakespeare_text(data_dir: Path | None) -> str:
    def read(path: Path) -> str:
        text = path.read_text(encoding="utf-8-sig")
        if len(text) < _MIN_CHARACTERS:
            raise ValueError(f"it has {len(text)} characters, and {_MIN_CHARACTERS} are the least")
        return text

    return SHAKESPEARE.load(data_dir, read)


def shakespeare(data_dir: Path | None) -> Tensor:
    """The text, as indices into its sorted alphabet."""
    text = shakespeare_text(data_dir)
    index = {character: i for i, character in enumerate(sorted(set(text)))}
    return torch.tensor([index[character] for character in text])
