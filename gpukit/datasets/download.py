"""Fetching the full MNIST into a cache."""

import os
from pathlib import Path

MIRRORS = ("https://ossci-datasets.s3.amazonaws.com/mnist/", "https://storage.googleapis.com/cvdf-datasets/mnist/")
MD5 = {
    "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
}
_TIMEOUT_SECONDS = 30


def fetch_mnist(url: str | None) -> Path:
    """The cache folder, with the four files in it. A file appears there only whole and with the right checksum."""
    try:
        import pooch
        from tqdm.auto import tqdm
    except ImportError as error:
        raise ImportError("Downloading MNIST needs pooch and tqdm: pip install pooch tqdm") from error

    folder = Path(os.environ.get("GPUKIT_DATA") or pooch.os_cache("gpukit")).expanduser() / "mnist"
    for name, checksum in MD5.items():
        if (folder / name).is_file() and pooch.file_hash(folder / name, "md5") == checksum:
            continue
        failures = []
        for mirror in (url,) if url else MIRRORS:
            try:
                with tqdm(total=1, desc=name, unit="B", unit_scale=True) as bar:
                    downloader = pooch.HTTPDownloader(progressbar=bar, timeout=_TIMEOUT_SECONDS)
                    pooch.retrieve(
                        f"{mirror.rstrip('/')}/{name}", f"md5:{checksum}", name, folder, downloader=downloader
                    )
                break
            except (OSError, ValueError) as error:
                failures.append(f"\n  {mirror}: {error}")
        else:
            raise OSError(
                f"Could not download {name} into {folder}:{''.join(failures)}\n"
                "Nothing half-written was kept. Try again, or get the files another way and use mnist(folder=...)."
            )
    return folder
