import functools
import gzip
import hashlib
import http.server
import struct
import threading

import pytest
import torch

from gpukit.datasets import download, mnist


def idx(*shape, fill=3):
    return (
        bytes((0, 0, 8, len(shape)))
        + struct.pack(f">{len(shape)}I", *shape)
        + bytes([fill]) * torch.Size(shape).numel()
    )


FILES = {
    "train-images-idx3-ubyte": idx(3, 28, 28, fill=255),
    "train-labels-idx1-ubyte": idx(3),
    "t10k-images-idx3-ubyte": idx(2, 28, 28, fill=0),
    "t10k-labels-idx1-ubyte": idx(2),
}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def assert_the_sample(splits):
    train, test = splits
    assert train.tensors[0].equal(torch.ones(3, 1, 28, 28))
    assert (train.tensors[1].tolist(), test.tensors[1].tolist()) == ([3, 3, 3], [3, 3])


def test_the_shipped_digits_are_shuffled_balanced_and_split():
    train, test = mnist()
    for (images, labels), each in ((train.tensors, 400), (test.tensors, 100)):
        assert (images.shape, images.dtype, labels.dtype) == ((each * 10, 1, 28, 28), torch.float32, torch.int64)
        assert (images.min(), images.max()) == (0, 1)
        assert labels.bincount().tolist() == [each] * 10
        assert len(labels[:64].unique()) == 10
    every = torch.cat([train.tensors[0], test.tensors[0]])
    assert len({image.numpy().tobytes() for image in every}) == 5000
    means = torch.stack([train.tensors[0][train.tensors[1] == digit].mean(0) for digit in range(10)])
    nearest = torch.cdist(test.tensors[0].flatten(1), means.flatten(1)).argmin(1)
    assert (nearest == test.tensors[1]).float().mean() > 0.75, "labels do not go with their images"


@pytest.mark.parametrize(
    ("rename", "pack"),
    [
        (lambda name: name, bytes),
        (lambda name: f"{name}.gz", gzip.compress),
        (lambda name: f"{name}.gz", bytes),
        (lambda name: name.replace("-idx", ".idx"), bytes),
        (lambda name: f"MNIST/raw/{name}", bytes),
        (lambda name: f"{name}/{name}", bytes),
    ],
)
def test_folders_as_people_have_them(tmp_path, rename, pack):
    folder = write(tmp_path / "mes données", {rename(name): pack(data) for name, data in FILES.items()})
    assert_the_sample(mnist(folder=str(folder)))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("train-images-idx3-ubyte", b"<html>Not found</html>", "not a file of MNIST images"),
        ("train-images-idx3-ubyte", idx(3, 28, 28)[:-1], "not the size"),
        ("train-images-idx3-ubyte", gzip.compress(idx(3, 28, 28))[:-12], "cut short"),
        ("train-images-idx3-ubyte", idx(3, 8, 8), "8x8 pixels"),
        ("train-labels-idx1-ubyte", b"\0\0\x08\x01\xff\xff\xff\xff", "the limit is 500,000"),
        ("train-labels-idx1-ubyte", idx(2), "3 images, but"),
        ("train-labels-idx1-ubyte", idx(3, fill=26), "the label 26"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, name, data, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        mnist(folder=write(tmp_path, FILES | {name: data}))
    assert name in str(caught.value)


def test_a_missing_file_or_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="has no train-images"):
        mnist(folder=tmp_path)
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        mnist(folder=tmp_path / "nowhere")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A loopback mirror of the sample. `server.fault` spoils its last file."""
    served = {f"{name}.gz": gzip.compress(data) for name, data in FILES.items()}

    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            data = served[self.path[1:]]
            fault = self.server.fault if "t10k-labels" in self.path else None
            self.send_response(404 if fault == "missing" else 200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write({"cut": data[:5], "altered": data[::-1]}.get(fault, data))

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.asked, server.fault, server.cache = [], None, tmp_path / "mnist"
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(download, "MIRRORS", (server.url,))
        monkeypatch.setattr(download, "MD5", {name: hashlib.md5(data).hexdigest() for name, data in served.items()})
        monkeypatch.setenv("GPUKIT_DATA", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=functools.partial(server.serve_forever, 0.01)).start()
        yield server
        server.shutdown()


def test_a_download_shows_progress_and_is_cached(server, capsys):
    assert_the_sample(mnist(full=True))
    assert "train-images-idx3-ubyte.gz: 100%" in capsys.readouterr().err
    assert_the_sample(mnist(full=True))
    assert len(server.asked) == 4
    (server.cache / "t10k-labels-idx1-ubyte.gz").write_bytes(b"damaged")
    assert_the_sample(mnist(url=server.url))
    assert len(server.asked) == 5


@pytest.mark.parametrize(("fault", "cause"), [("missing", "404"), ("cut", "IncompleteRead"), ("altered", "MD5")])
def test_a_failed_download_says_so_and_leaves_nothing_half_written(server, fault, cause):
    server.fault = fault
    with pytest.raises(OSError, match=f"(?s)Could not download t10k-labels.*{cause}"):
        mnist(full=True)
    assert sorted(file.name for file in server.cache.iterdir()) == sorted(list(download.MD5)[:3])
    server.fault = None
    assert_the_sample(mnist(full=True))
