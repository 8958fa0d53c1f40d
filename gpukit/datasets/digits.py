"""MNIST: the 5,000 digits that ship with gpukit, or all 70,000 from a folder or a download."""

import os
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gpukit.datasets import download, idx

if TYPE_CHECKING:
    from torch.utils.data import TensorDataset

_STEMS = {"train": "train", "test": "t10k"}


def mnist(
    full: bool = False, *, folder: str | os.PathLike[str] | None = None, url: str | None = None
) -> tuple["TensorDataset", "TensorDataset"]:
    """Return `(train, test)`, on the CPU: float32 images `[n, 1, 28, 28]` from 0 to 1, and int64 labels.

    By default these are the 4,000 and 1,000 digits that ship with gpukit. `full=True` gives all 60,000 and 10,000,
    downloaded once (from `url`, if given) and cached. `folder` reads MNIST's four files from there instead.
    """
    if folder is not None and url is not None:
        raise ValueError("give either folder or url, not both")
    if folder is None and not full and url is None:
        with (resources.files(__package__) / "mnist-5000.npz").open("rb") as file, np.load(file) as packed:
            train, test = (_dataset(packed[f"{split}_images"], packed[f"{split}_labels"]) for split in _STEMS)
        return train, test
    source = download.fetch_mnist(url) if folder is None else Path(folder).expanduser()
    train, test = (_dataset(*idx.read_split(source, stem)) for stem in _STEMS.values())
    return train, test


def _dataset(images: idx.Bytes, labels: idx.Bytes) -> "TensorDataset":
    import torch
    from torch.utils.data import TensorDataset

    pixels = images[:, None].astype(np.float32) / np.float32(255)
    return TensorDataset(torch.from_numpy(pixels), torch.from_numpy(labels.astype(np.int64)))
