import gzip
import hashlib
import random
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from helpers import small_config, small_env

from esper.common.errors import EsperError
from esper.tasks import fashion_mnist
from esper.tasks.base import Instance, load_task
from esper.tasks.mnist1d import VARIANTS


def test_the_mnist1d_family_keeps_eight_types_for_the_held_out_pool():
    task = small_env().setup.task
    pools = {
        pool: [task.instance(0, pool, index) for index in range(160)] for pool in ("train", "validation", "held_out")
    }
    assert [len({i.variant for i in instances}) for instances in pools.values()] == [32, 32, 40]
    assert not any(task.is_unseen(instance) for instance in pools["train"] + pools["validation"])
    assert sum(variant.unseen for variant in VARIANTS) == 8
    assert len({i.seed for instances in pools.values() for i in instances}) == 480
    assert len({i.draw for instances in pools.values() for i in instances}) == 2 + 4 + 4  # no two pools share data


def test_generating_mnist1d_leaves_the_global_rngs_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    states = lambda: (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())  # noqa: NPY002
    before = states()
    splits = load_task(small_config()).splits(Instance(0, variant=1, draw=7))
    assert states() == before
    assert [len(part) for part in vars(splits).values()] == [500, 1000, 1000]
    assert len(torch.cat([part.inputs for part in vars(splits).values()]).unique(dim=0)) == 2500


def test_minibatches_cover_the_training_set_before_repeating():
    task = load_task(small_config("env.batch_size=50", "env.batches_per_step=5"))
    instance = Instance(1, variant=1, draw=task.architectures()[0].draw)
    seen = torch.cat([inputs for step in range(4) for inputs, _ in task.train_batches(instance, step)])
    assert len(seen[:500].unique(dim=0)) == len(seen[500:].unique(dim=0)) == 500 and not seen[:500].equal(seen[500:])


@pytest.fixture
def idx_folder(tmp_path):
    folder, draw = tmp_path / "idx", np.random.default_rng(0)
    folder.mkdir()
    for name in fashion_mnist.SHA256:
        values = draw.integers(10, size=(60, 28, 28) if "images" in name else (60,), dtype=np.uint8)
        header = bytes([0, 0, 8, values.ndim]) + struct.pack(f">{values.ndim}I", *values.shape)
        (folder / f"{name}.gz").write_bytes(gzip.compress(header + values.tobytes()))
    return folder


def fashion(folder="null"):
    return load_task(small_config("task=fashion_mnist", f"task.data.path={folder}")).splits(None)


@pytest.mark.skipif(not fashion_mnist.DEBIAN_FOLDER.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_real_fashion_mnist_loads_and_matches_the_checksums():
    splits = fashion()
    assert [len(part) for part in vars(splits).values()] == [58_000, 2_000, 10_000]
    assert splits.test.targets.bincount().tolist() == [1000] * 10
    for name in fashion_mnist.SHA256:
        assert fashion_mnist._is_intact(name, (fashion_mnist.DEBIAN_FOLDER / f"{name}.gz").read_bytes())


def test_unpacked_idx_files_give_the_same_data(idx_folder):
    packed = fashion(idx_folder)
    for path in list(idx_folder.iterdir()):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    assert fashion(idx_folder).train.inputs.equal(packed.train.inputs)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "truncated"),
        (lambda path: path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes())[:500])), "truncated"),
        (lambda path: path.write_bytes(gzip.compress(b"<html>not found</html>")), "not an IDX file"),
    ],
)
def test_a_bad_data_file_is_named(idx_folder, damage, message):
    damage(idx_folder / "t10k-images-idx3-ubyte.gz")
    with pytest.raises(EsperError, match=f"t10k-images-idx3-ubyte.gz.*{message}"):
        fashion(idx_folder)


def test_the_download_is_checked_and_cached(idx_folder, tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=idx_folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(fashion_mnist, "DEBIAN_FOLDER", tmp_path / "absent")
    monkeypatch.setattr(fashion_mnist, "URL", f"http://127.0.0.1:{server.server_port}")
    with pytest.raises(EsperError, match="checksum"):
        fashion()
    assert not list((tmp_path / "cache").rglob("*.gz"))

    digests = {p.stem: hashlib.sha256(gzip.decompress(p.read_bytes())).hexdigest() for p in idx_folder.iterdir()}
    monkeypatch.setattr(fashion_mnist, "SHA256", {name: digests[name] for name in fashion_mnist.SHA256})
    assert fashion().test.inputs.equal(fashion(idx_folder).test.inputs)
    server.shutdown()
    server.server_close()
    assert len(fashion().test) == 60
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    with pytest.raises(EsperError, match="Could not download"):
        fashion()
