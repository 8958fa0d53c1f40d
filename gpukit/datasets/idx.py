"""Reading MNIST's IDX files, as people really have them: gzipped or not, and under any of their usual names."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

MOST_DIGITS = 500_000
_SUBFOLDERS = ("", "raw", "MNIST/raw", "MNIST", "mnist")  # torchvision keeps them in MNIST/raw


def read_split(folder: Path, stem: str) -> tuple[Bytes, Bytes]:
    """The images and labels whose files start with `stem`: "train" or "t10k"."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Name the folder that holds MNIST's four files.")
    images_file, labels_file = _find(folder, f"{stem}-images", 3), _find(folder, f"{stem}-labels", 1)
    images, labels = _read(images_file, (28, 28)), _read(labels_file, ())
    if len(images) != len(labels):
        raise ValueError(f"{images_file} has {len(images):,} images, but {labels_file} has {len(labels):,} labels.")
    if labels.max(initial=0) > 9:
        raise ValueError(f"{labels_file} holds the label {labels.max()}, but MNIST's labels are 0 to 9.")
    return images, labels


def _find(folder: Path, stem: str, rank: int) -> Path:
    names = [f"{stem}{mark}idx{rank}-ubyte{ending}" for ending in ("", ".gz") for mark in "-."]
    # Some unpackers put each file in a folder of its own name.
    for inner in (*_SUBFOLDERS, *names):
        for name in names:
            if (path := folder / inner / name).is_file():
                return path
    raise FileNotFoundError(f"{folder} has no {names[0]} (with or without .gz). MNIST needs all four of its files.")


def _read(path: Path, item: tuple[int, ...]) -> Bytes:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"  # browsers sometimes unpack a download and keep its name
    rank = 1 + len(item)
    try:
        with gzip.open(path) if zipped else path.open("rb") as file:
            header = file.read(4 + 4 * rank)
            if len(header) < 4 + 4 * rank or header[:4] != bytes((0, 0, 8, rank)):
                raise ValueError(f"{path} is not a file of MNIST {'images' if item else 'labels'} (IDX format).")
            shape = struct.unpack(f">{rank}I", header[4:])
            if shape[1:] != item:
                raise ValueError(f"{path} holds images of {shape[1]}x{shape[2]} pixels, not 28x28.")
            if shape[0] > MOST_DIGITS:
                raise ValueError(f"{path} claims {shape[0]:,} digits; the limit is {MOST_DIGITS:,}.")
            data = file.read(math.prod(shape) + 1)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path} is damaged or cut short ({error}). Download it again.") from error
    if len(data) != math.prod(shape):
        raise ValueError(f"{path} is not the size that its {shape[0]:,} digits need. Download it again.")
    return np.frombuffer(data, np.uint8).reshape(shape)
