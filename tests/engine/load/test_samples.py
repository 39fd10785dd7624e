"""However samples were saved, they read alike or are refused with the reason."""

import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from opdrift import BadInput
from opdrift.engine.load.samples import Samples

X = np.arange(12 * 6, dtype="float32").reshape(12, 1, 2, 3)
IDS = np.arange(12 * 2).reshape(12, 2)


class Pair(torch.nn.Module):
    def forward(self, image, ids):
        return image.sum() + ids


ONE = torch.export.export(torch.nn.ReLU(), (torch.zeros(1, 2, 3),))
TWO = torch.export.export(Pair(), (torch.zeros(1, 2, 3), torch.zeros(2, dtype=torch.int64)))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def each_in_a_file(path):
    Path(path).mkdir()
    Path(path, ".DS_Store").write_text("junk")
    Path(path, "notes.md").write_text("junk")
    for index, sample in enumerate(X):
        with Path(path, f"frame{index}.NPY").open("wb") as file:
            np.save(file, sample)


def each_in_a_folder(path):
    for index in range(12):
        Path(path, str(index)).mkdir(parents=True)
        np.save(f"{path}/{index}/image.npy", X[index])
        np.save(f"{path}/{index}/ids.npy", IDS[index])


def each_input_in_a_file(path):
    Path(path).mkdir()
    np.save(f"{path}/image.npy", X)
    np.save(f"{path}/ids.npy", IDS)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("stacked.npy", lambda path: np.save(path, X)),
        ("batched.npy", lambda path: np.save(path, X[:, 0])),
        ("double.npy", lambda path: np.save(path, X.astype("float64"))),
        ("big_endian.npy", lambda path: np.save(path, X.astype(">f4"))),
        ("fortran.npy", lambda path: np.save(path, np.asfortranarray(X))),
        ("listed.npz", lambda path: np.savez_compressed(path, *X)),
        ("any_name.safetensors", lambda path: safetensors.numpy.save_file({"pixels": X}, path)),
        ("list.pt", lambda path: torch.save(list(torch.from_numpy(X)), path)),
        ("tuples.pt", lambda path: torch.save([(x,) for x in torch.from_numpy(X)], path)),
        ("folder", each_in_a_file),
    ],
)
def test_one_input(name, save):
    save(name)
    samples = list(Samples(ONE, Path(name)))
    assert np.array_equal(np.stack([sample[0] for sample in samples]), X)
    assert all(sample[0].dtype == torch.float32 and sample[0].is_contiguous() for sample in samples)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("named.npz", lambda path: np.savez(path, ids=IDS.astype("int32"), image=X)),
        ("ordered.npz", lambda path: np.savez(path, X, IDS)),
        ("named.safetensors", lambda path: safetensors.numpy.save_file({"ids": IDS, "image": X}, path)),
        ("tuple.pt", lambda path: torch.save((torch.from_numpy(X), torch.from_numpy(IDS)), path)),
        ("folders", each_in_a_folder),
        ("files", each_input_in_a_file),
    ],
)
def test_two_inputs(name, save):
    save(name)
    images, ids = zip(*Samples(TWO, Path(name)), strict=True)
    assert np.array_equal(np.stack(images), X)
    assert np.array_equal(np.stack(ids), IDS)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("program", "name", "save", "cause"),
    [
        (ONE, "a.npy", lambda path: np.save(path, np.zeros((1, 3, 2), "float32")), r"shape \[1, 3, 2\].*\[1, 2, 3\]"),
        (ONE, "a.npy", lambda path: np.save(path, X.astype("uint8")), "dtype uint8.*float32"),
        (ONE, "a.npy", lambda path: np.save(path, X[:0]), "holds no samples"),
        (ONE, "a.npy", lambda path: np.save(path, X * np.nan), "NaN"),
        (ONE, "a.npy", lambda path: np.save(path, np.array([Payload()])), "cannot be read"),
        (ONE, "a.npz", lambda path: Path(path).write_bytes(b"PK\3\4cut"), "cannot be read"),
        (ONE, "a.safetensors", lambda path: Path(path).touch(), "cannot be read"),
        (ONE, "a.pt", lambda path: torch.save(Payload(), path), "could run code"),
        (ONE, "a.pt", lambda path: torch.save(["text"], path), "holds a str"),
        (ONE, "a.xlsx", lambda path: Path(path).touch(), "not a kind of file"),
        (ONE, "a", lambda path: Path(path).mkdir(), "holds no samples"),
        (TWO, "a.npy", lambda path: np.save(path, X), "1 tensor.*takes 2"),
        (TWO, "a.npz", lambda path: np.savez(path, X, IDS[:5]), "12 of image, 5 of ids"),
        (TWO, "a.npz", lambda path: np.savez(path, left=X, right=IDS), "cannot be paired"),
    ],
)
def test_refusals_name_the_file_and_the_cause(program, name, save, cause):
    save(name)
    with pytest.raises(BadInput, match=f"^{name}.*{cause}"):
        Samples(program, Path(name)).count(calibrating=True)
    assert not Path("ran").exists()
