import gzip
import hashlib
import io
import os
import pickle
import sys
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.interpolate import CubicSpline
from scipy.io import savemat

from cli.samples import idx_bytes
from kfac_analysis import InputError
from kfac_analysis.data import files, generated, pretrained, published
from kfac_analysis.data.formats import read_idx

IMAGES = np.random.default_rng(1).integers(0, 256, (5, 28, 28))
RAW = idx_bytes(IMAGES)
PACKED = gzip.compress(RAW)
TRAIN_IMAGES = published.MNIST_IMAGES[0]
read_images = partial(read_idx, item_shape=(28, 28))


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mnist/train-images-idx3-ubyte.gz", PACKED),
        ("mnist/train-images-idx3-ubyte.gz", RAW),
        ("mnist/train-images.idx3-ubyte", RAW),
        ("MNIST/raw/train-images-idx3-ubyte", RAW),
        ("train-images-idx3-ubyte.gz", PACKED),
        ("train-images-idx3-ubyte/train-images-idx3-ubyte", RAW),
    ],
    ids=["published", "unpacked-by-a-browser", "dotted", "torchvision", "loose", "nested"],
)
def test_idx_is_read_wherever_users_keep_it(tmp_path, name, content):
    put(tmp_path / name, content)
    assert np.array_equal(TRAIN_IMAGES.load(tmp_path, read_images), IMAGES)


DAMAGED = {
    "empty": b"",
    "html": b"<html>Not found</html>",
    "short": RAW[:-1],
    "long": RAW + b"\0",
    "short-gzip": PACKED[:-20],
    "flipped-bit": PACKED[:500] + bytes([PACKED[500] ^ 1]) + PACKED[501:],
    "labels": idx_bytes(np.zeros(50)),
    "huge-header": RAW[:4] + b"\xff" * 4 + RAW[8:],
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_damaged_idx_is_named(tmp_path, damage):
    put(tmp_path / TRAIN_IMAGES.path, DAMAGED[damage])
    with pytest.raises(InputError, match=r"train-images-idx3-ubyte\.gz is damaged.*Replace it with https"):
        TRAIN_IMAGES.load(tmp_path, read_images)


def test_labels_must_match_the_images(small_mnist):
    put(small_mnist / "mnist/t10k-labels-idx1-ubyte.gz", idx_bytes(np.zeros(5)))
    with pytest.raises(InputError, match=r"t10k-labels.*each of the 6 images") as caught:
        published.labelled_mnist(small_mnist)
    assert str(caught.value).startswith(str(small_mnist))


def test_a_file_is_no_data_folder(small_mnist):
    with pytest.raises(InputError, match=r"ubyte\.gz is a file\. --data-dir"):
        published.mnist_images(small_mnist / TRAIN_IMAGES.path)


def test_a_named_folder_beats_the_variable_and_is_never_downloaded_into(monkeypatch, small_mnist, tmp_path):
    monkeypatch.setenv("KFAC_FAMILY_DATA", str(small_mnist))
    assert [len(images) for images in published.mnist_images(None)] == [20, 6]
    with pytest.raises(InputError, match=r"elsewhere.mnist.train-images-idx3-ubyte\.gz is missing\. Save https"):
        published.mnist_images(tmp_path / "elsewhere")


def test_curves_is_read_from_its_matlab_file(tmp_path):
    train, test = np.random.default_rng(0).random((2, 3, 784))
    savemat(tmp_path / "digs3pts_1.mat", {"bdata": train, "bdatatest": test}, do_compression=True)
    np.testing.assert_allclose(torch.stack(published.curves(tmp_path)), [train, test], rtol=1e-6)


@pytest.mark.slow
def test_faces_is_split_as_published(tmp_path):
    columns = np.broadcast_to(np.arange(165_600, dtype=np.float32), (625, 165_600))
    savemat(tmp_path / "newfaces_rot_single.mat", {"newfaces_single": columns}, do_compression=True)
    train, test = published.faces(tmp_path)
    assert torch.equal(train[:, 624], torch.arange(103_500.0))
    assert torch.equal(test[:, 0], torch.arange(124_200.0, 165_600.0))


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({}, "no variable 'bdata'"),
        ({"bdata": np.zeros((784, 3))}, "not n x 784"),
        ({"bdata": np.full((3, 784), np.nan)}, "NaN"),
        ({"bdata": np.full((3, 784), 255)}, "between 0 and 1"),
    ],
)
def test_a_wrong_matlab_file_is_named(tmp_path, variables, cause):
    savemat(tmp_path / "digs3pts_1.mat", {"bdatatest": np.zeros((2, 784)), **variables})
    with pytest.raises(InputError, match=rf"digs3pts_1\.mat is damaged.*{cause}"):
        published.curves(tmp_path)


@pytest.mark.parametrize("kept", [0, 100, 140, 5000])
def test_a_cut_matlab_file_is_named(tmp_path, kept):
    path = tmp_path / "digs3pts_1.mat"
    savemat(path, {"bdata": np.zeros((3, 784)), "bdatatest": np.zeros((3, 784))})
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"digs3pts_1\.mat is damaged"):
        published.curves(tmp_path)


def test_text_saved_on_windows_reads_the_same(tmp_path):
    put(tmp_path / "shakespeare/input.txt", ("ba\r\n" * 400).encode("utf-8-sig"))
    assert published.shakespeare(tmp_path).tolist() == [2, 1, 0] * 400


PICTURES = np.random.default_rng(2).integers(0, 256, (12, 3, 32, 32), dtype=np.uint8)
RECORDS = [bytes([index % 10]) + picture.tobytes() for index, picture in enumerate(PICTURES)]
BATCHES = {f"data_batch_{n + 1}.bin": RECORDS[2 * n] + RECORDS[2 * n + 1] for n in range(5)}
BATCHES["test_batch.bin"] = RECORDS[10] + RECORDS[11]


def tar_bytes(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in reversed(members.items()):
            header = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return buffer.getvalue()


TAR = tar_bytes(BATCHES | {"readme.html": b"<html>"})
ARCHIVE = gzip.compress(TAR)


def assert_is_the_cifar_written_here(splits):
    (train, classes), (test, test_classes) = splits
    assert np.array_equal(train, PICTURES[:10])
    assert np.array_equal(test, PICTURES[10:])
    assert (classes.tolist(), test_classes.tolist()) == (list(range(10)), [0, 1])


@pytest.mark.parametrize(
    "layout",
    [
        {"cifar10/cifar-10-binary.tar.gz": ARCHIVE},
        {"cifar-10-binary.tar": TAR},
        *(
            {folder + name: content for name, content in BATCHES.items()}
            for folder in ("", "cifar10/", "cifar-10-batches-bin/", "cifar10/cifar-10-batches-bin/")
        ),
    ],
    ids=lambda layout: next(iter(layout)),
)
def test_cifar_is_read_packed_or_unpacked(tmp_path, layout):
    for name, content in layout.items():
        put(tmp_path / name, content)
    assert_is_the_cifar_written_here(published.cifar10(tmp_path))


def test_a_part_of_cifar_is_read_with_a_note(tmp_path, capsys):
    for name in ("data_batch_1.bin", "data_batch_3.bin", "test_batch.bin"):
        put(tmp_path / name, BATCHES[name])
    assert published.cifar10(tmp_path)[0][1].tolist() == [0, 1, 4, 5]
    assert "holds 4 training and 2 test images, where CIFAR-10 has 50,000" in capsys.readouterr().err


WRONG_CIFAR = {
    "empty": ("test_batch.bin", b"", r"test_batch\.bin is damaged: it is cut short"),
    "cut": ("data_batch_2.bin", RECORDS[0][:-1], r"data_batch_2\.bin is damaged: it is cut short"),
    "labels": ("data_batch_2.bin", b"\x0a" + RECORDS[0][1:], "labels are not from 0 to 9"),
    "pickle": ("data_batch_1.bin", pickle.dumps(PICTURES), "not of the binary version"),
    "cut-archive": ("cifar-10-binary.tar.gz", ARCHIVE[:-20], r"tar\.gz is damaged: it is cut short"),
    "cut-tar": ("cifar10/cifar-10-binary.tar", TAR[:10_000], "tar is damaged: it is cut short"),
    "crc": ("cifar-10-binary.tar.gz", ARCHIVE[:-8] + bytes(8), "CRC check failed"),
    "html": ("cifar-10-binary.tar.gz", b"<html>Not found</html>", "no tar archive"),
    "python-version": ("cifar-10-binary.tar.gz", tar_bytes({"data_batch_1": b"."}), "no data_batch_1.bin.*binary"),
    "no-test": ("cifar-10-binary.tar.gz", tar_bytes({"data_batch_1.bin": RECORDS[0]}), "holds no test_batch.bin"),
}


@pytest.mark.parametrize("fault", WRONG_CIFAR)
def test_a_wrong_cifar_file_is_named(tmp_path, fault):
    wrong, damaged, cause = WRONG_CIFAR[fault]
    for name, content in (BATCHES | {wrong: damaged}).items():
        put(tmp_path / name, content)
    with pytest.raises(InputError, match=cause):
        published.cifar10(tmp_path)


def test_a_pretrained_network_names_the_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install 'kfac-family\[transformers\]'"):
        pretrained.network("some/model")


def test_pickled_weights_are_refused(tmp_path):
    transformers = pytest.importorskip("transformers")
    network = transformers.ResNetModel(transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1]))
    network.config.save_pretrained(tmp_path)
    torch.save(network.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"Could not load .*model\.safetensors"):
        pretrained.network(str(tmp_path))


def test_a_tokenizer_without_its_vocabulary_is_refused(tmp_path):
    pytest.importorskip("transformers").BertConfig().save_pretrained(tmp_path)
    with pytest.raises(InputError, match="vocab"):
        pretrained.tokens(str(tmp_path), ["a line"], 4)


@pytest.fixture
def served(monkeypatch, tmp_path):
    """The training images, published on loopback from the file `tmp_path / "images.gz"`."""
    monkeypatch.delenv("KFAC_FAMILY_DATA", raising=False)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/images.gz"
        yield replace(TRAIN_IMAGES, url=url, checksum=f"md5:{hashlib.md5(RAW).hexdigest()}")
        server.shutdown()


def test_cifar_is_downloaded_and_checked_as_it_is_packed(monkeypatch, served, tmp_path):
    put(tmp_path / "images.gz", ARCHIVE)
    checksum = f"md5:{hashlib.md5(ARCHIVE).hexdigest()}"
    monkeypatch.setattr(published, "CIFAR10", replace(published.CIFAR10, url=served.url, checksum=checksum))
    assert_is_the_cifar_written_here(published.cifar10(None))


def test_a_download_is_cached(served, tmp_path):
    put(tmp_path / "images.gz", PACKED)
    assert np.array_equal(served.load(None, read_images), IMAGES)
    (tmp_path / "images.gz").unlink()
    assert np.array_equal(served.load(None, read_images), IMAGES)


@pytest.mark.parametrize(
    ("content", "checked", "cause"),
    [
        (None, True, "404"),
        (idx_bytes(255 - IMAGES), True, "md5 checksum"),
        (PACKED[:-20], True, "ended before"),
        (b"<html>Please log in</html>", False, "not an IDX file"),
    ],
    ids=["absent", "other-images", "cut", "no-checksum"],
)
def test_a_bad_download_is_not_kept(served, tmp_path, content, checked, cause):
    if content:
        put(tmp_path / "images.gz", content)
    with pytest.raises(InputError, match=rf"Could not download.*{cause}.*Save it as .*train-images"):
        (served if checked else replace(served, checksum=None)).load(None, read_images)
    assert [path for path in (tmp_path / "kfac-family/mnist").iterdir() if path.suffix != ".lock"] == []


@pytest.mark.parametrize("file", [*published.MNIST_IMAGES, *published.MNIST_LABELS, published.SHAKESPEARE])
def test_checksums_are_those_of_the_real_files(file):
    path = Path(os.environ.get("KFAC_FAMILY_DATA", ""), file.path)
    if not path.exists():
        pytest.skip(f"KFAC_FAMILY_DATA has no {file.path}")
    with pytest.raises(ValueError, match=f"checksum is {file.checksum.split(':')[1]}, not wrong"):
        files._verify(path, file.checksum.split(":")[0] + ":wrong")


def test_generated_curves_follow_scipys_spline():
    random = np.random.default_rng(0)
    xs, ys = np.sort(random.uniform(2, 22, (20, 3))) + np.array([0, 2, 4]), random.uniform(2, 26, (20, 3))
    centres = np.stack(np.meshgrid(np.arange(28) + 0.5, np.arange(28) + 0.5), axis=-1).reshape(784, 1, 2)
    for image, x, y in zip(generated.curves(20).numpy(), xs, ys, strict=True):
        spline = CubicSpline([0, 1, 2], np.stack([x, y], axis=1), bc_type="natural")(np.linspace(0, 2, 400))
        distance = np.linalg.norm(centres - spline, axis=-1).min(axis=1)
        assert image[distance > 1.8].max() == 0
        assert image[distance < 0.4].min() > 0.2
        assert image.max() <= 1


def test_generated_faces_are_standardised_and_stay_with_their_portrait():
    images = generated.faces(torch.tensor([0.0, 255.0])[:, None, None].expand(2, 64, 64), copies=3)
    expected = torch.tensor([-1.0, 1.0]).repeat_interleave(3)[:, None].expand(6, 625)
    torch.testing.assert_close(images, expected, atol=1e-3, rtol=0)


def test_adding_targets_sum_one_marked_value_from_each_half():
    sequences, sums = generated.adding(30, length=10)
    for sequence, total in zip(sequences, sums, strict=True):
        first, second = sequence[:, 1].nonzero()[:, 0]
        assert first < 5 <= second
        assert total == sequence[first, 0] + sequence[second, 0]
