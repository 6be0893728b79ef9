import io
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import MAP_BLUEPRINTS, command, read_metrics, small_config
from test_run import run_here

from esper.cli.application import grow_one
from esper.common.errors import EsperError
from esper.controllers.schedule import FixedSchedules, Planting
from esper.env.vector import GrowthEnv
from esper.growth.blueprints import BLUEPRINTS
from esper.tasks import cifar10
from esper.tasks.base import load_task

DRAW = np.random.default_rng(0)
LABELS = DRAW.integers(3, size=120)
PIXELS = (DRAW.integers(100, size=(120, 3, 8, 6)) + 50 * LABELS[:, None, None, None]).astype(np.uint8)
PROSE = (Path(__file__).parents[1] / "LICENSE").read_text() * 3 + "naïve café\n"


def custom(tmp_path, *overrides, **arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    return small_config("task=custom", f"task.data.path={tmp_path / 'data.npz'}", "env.batch_size=16", *overrides)


def grown(config):
    with GrowthEnv(config) as env:
        return grow_one(env, FixedSchedules([[Planting(step=0, slot=0, blueprint="norm")]]), progress=False)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return {
        channels: grown(custom(tmp_path_factory.mktemp("clean"), x=np.float32(PIXELS[:, :channels] / 255), y=LABELS))
        for channels in (1, 3)
    }


BY_CLASS = LABELS.argsort()
VARIANTS = {
    "uint8": (PIXELS, LABELS),
    "float64": (PIXELS / 255, LABELS),
    "big-endian": (PIXELS.astype(">f4"), LABELS.astype(">i2")),
    "channels last": (PIXELS.transpose(0, 2, 3, 1), LABELS),
    "no channel axis": (PIXELS[:, 0], LABELS),
    "one-based": (PIXELS, LABELS.astype(np.uint64) + 1),
    "gaps": (PIXELS, np.array([70, -1, 5])[LABELS]),
    "strings": (PIXELS, np.array(["zebra", "ant", "mole"])[LABELS]),
    "bytes": (PIXELS, np.array([b"z", b"a", b"m"])[LABELS]),
    "a column of floats": (PIXELS, LABELS[:, None].astype(float)),
    "sorted by class": (PIXELS[BY_CLASS], LABELS[BY_CLASS]),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_npz_as_users_save_it_gives_the_same_model(variant, clean, tmp_path):
    x, y = VARIANTS[variant]
    result = grown(custom(tmp_path, x=x, y=y))
    assert result.loss == pytest.approx(clean[1 if x.ndim == 3 else 3].loss, abs=1e-3)
    predicted = result.model(torch.from_numpy(x.astype(x.dtype.newbyteorder("=")))).argmax(1)
    assert (
        np.array(result.metadata["labels"])[predicted] == y.ravel().astype(str if y.dtype.kind == "S" else y.dtype)
    ).mean() > 0.9


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": PIXELS}, "named x and y"),
        ({"x": PIXELS, "y": LABELS[1:]}, "different lengths"),
        ({"x": PIXELS[:0], "y": LABELS[:0]}, "is empty"),
        ({"x": np.where(np.arange(120)[:, None] == 7, np.nan, 1.0), "y": LABELS}, "NaN.*row 7"),
        ({"x": PIXELS, "y": np.where(np.arange(120) == 9, np.nan, LABELS)}, "NaN.*row 9"),
        ({"x": PIXELS[..., :3], "y": LABELS}, "ambiguous"),
        ({"x": PIXELS, "y": np.eye(3)[LABELS]}, "one-hot"),
        ({"x": PIXELS, "y": 25 + 7 * (np.arange(120) % 40)}, "40 distinct whole numbers.*labels=classes"),
        ({"x": PIXELS, "y": np.arange(120).clip(max=29)}, "30 distinct whole numbers"),
        ({"x": PIXELS, "y": LABELS * 0}, "1 distinct labels"),
        ({"x": PIXELS, "y": LABELS.astype(object)}, "pickled"),
    ],
)
def test_a_bad_npz_is_named(tmp_path, arrays, message):
    with pytest.raises(EsperError, match=message):
        load_task(custom(tmp_path, **arrays))


def test_an_ambiguous_layout_can_be_settled(tmp_path):
    assert load_task(custom(tmp_path, "task.data.channels=last", x=PIXELS[..., :2], y=LABELS)).channels == 2


@pytest.mark.parametrize("whole", [False, True])
def test_a_quantity_is_scored_by_r_squared_and_predicted_in_its_own_units(whole, tmp_path):
    x = DRAW.normal(size=(300, 4))
    y = 500 + 80 * x[:, 0] + 20 * DRAW.normal(size=300)
    overrides, y = (["task.data.labels=quantity"], y.round().astype(int)) if whole else ([], y)
    with GrowthEnv(custom(tmp_path, *overrides, "env.batches_per_step=10", x=x, y=y)) as env:
        result = grow_one(env, FixedSchedules([[Planting(step=0, slot=0, blueprint="mlp")]]), progress=False)
        held_out, task = env.setup.task.splits(None).validation, env.setup.task
    targets = held_out.targets * task.metadata()["target_std"] + task.metadata()["target_mean"]
    assert set(targets.round().tolist()) <= set(y.round().tolist()) and result.metric == "100 × R²"
    explained = 1 - (result.model(held_out.inputs) - targets).square().mean() / targets.var(correction=0)
    assert result.quality == pytest.approx(100 * explained.item(), abs=1e-2) and result.quality > 80


def test_a_policy_trains_on_a_regression_with_a_host_of_ones_own(tmp_path):
    np.savez(tmp_path / "data.npz", x=(x := np.random.default_rng(0).normal(size=(1200, 12))), y=x[:, :3])
    run_here(
        tmp_path / "run",
        "task=custom",
        f"task.data.path={tmp_path / 'data.npz'}",
        "task.data.labels=quantity",
        *OWN_HOST,
    )
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["metric"] == "100 × R²" and 10 < summary["means"]["none"]["quality"] < 100


def test_many_classes_are_taken_as_such_if_they_are_numbered_or_the_user_says_so(tmp_path):
    assert len(load_task(custom(tmp_path, x=PIXELS, y=np.arange(120) % 24)).labels) == 24
    assert (
        len(load_task(custom(tmp_path, "task.data.labels=classes", x=PIXELS, y=np.arange(120) % 40 * 7)).labels) == 40
    )


def test_a_batch_with_every_label_ignored_does_not_trip_the_governor(tmp_path):
    labels = np.where(np.arange(120) % 3, -100, LABELS)
    config = custom(
        tmp_path,
        *OWN_HOST,
        "env.batch_size=2",
        "env.engine=loop",
        x=np.float32(PIXELS[:, 0, :2].reshape(-1, 12) / 255),
        y=labels,
    )
    assert not grown(config).rollbacks


OWN_HOST = ("+task.host._target_=models.small_mlp", "slots=one")
OWN_DATASET = ("task=custom", "+task.data.dataset._target_=models.blob_dataset")


def test_a_host_of_ones_own_gets_its_labels_unchanged(tmp_path):
    with pytest.raises(EsperError, match="labels include 3"):
        load_task(custom(tmp_path, *OWN_HOST, x=np.float32(PIXELS[:, 0, :2].reshape(-1, 12)), y=LABELS + 1))


def text_task(tmp_path, content):
    (tmp_path / "prose.txt").write_bytes(content)
    return load_task(small_config("task=text", f"task.data.path={tmp_path / 'prose.txt'}"))


def test_text_with_a_bom_or_crlf_is_the_same_text(tmp_path):
    plain = text_task(tmp_path, PROSE.encode()).splits(None).train
    assert (
        text_task(tmp_path, PROSE.replace("\n", "\r\n").encode("utf-8-sig"))
        .splits(None)
        .train.windows.equal(plain.windows)
    )
    inputs, targets = plain.take(torch.tensor([0]))
    assert inputs[0, 1:].equal(targets[0, :-1]) and bytes(inputs[0].tolist()) in PROSE.encode()
    for content, message in (
        (PROSE.encode("utf-16"), "not UTF-8"),
        (PROSE.encode("cp1252"), "not UTF-8"),
        (b"", "0 bytes"),
    ):
        with pytest.raises(EsperError, match=message):
            text_task(tmp_path, content)


@pytest.fixture
def cifar_archive(tmp_path):
    with tarfile.open(tmp_path / "cifar.tar.gz", "w:gz") as archive:
        for name in cifar10.FILES:
            records = np.repeat(np.array([[0, 10, 20, 30]] * 20, np.uint8), [1, 1024, 1024, 1024], axis=1)
            records[:, 0] = np.arange(20) % 10
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = records.size
            archive.addfile(member, io.BytesIO(records.tobytes()))
    return tmp_path / "cifar.tar.gz"


def test_cifar10_reads_the_archive_or_its_folder_and_refuses_a_truncated_one(cifar_archive):
    with tarfile.open(cifar_archive) as archive:
        archive.extractall(cifar_archive.parent, filter="data")
    for path in (cifar_archive, cifar_archive.parent):
        task = load_task(small_config("task=cifar10", f"task.data.path={path}"))
        assert task.metadata()["mean"] == [10, 20, 30] and task.splits(None).test.targets.tolist() == [*range(10)] * 2
    cifar_archive.write_bytes(cifar_archive.read_bytes()[:-200])
    with pytest.raises(EsperError, match="truncated"):
        load_task(small_config("task=cifar10", f"task.data.path={cifar_archive}"))


@pytest.mark.parametrize("task", ["text", "cifar10", "vectors", "blueprint", "dataset", "dataset and host"])
@pytest.mark.slow
def test_a_policy_trains_on_every_task(task, tmp_path, cifar_archive, caplog, request):
    request.addfinalizer(lambda: BLUEPRINTS.pop("pointwise", None))
    (tmp_path / "prose.txt").write_text(PROSE)
    np.savez(tmp_path / "data.npz", x=PIXELS.reshape(120, -1), y=LABELS)
    overrides, engine = {
        "text": (["task=text", f"task.data.path={tmp_path / 'prose.txt'}", "slots=five"], "loop"),
        "cifar10": (["task=cifar10", f"task.data.path={cifar_archive}"], "compiled"),
        "vectors": (["task=custom", f"task.data.path={tmp_path / 'data.npz'}", "slots=five"], "compiled"),
        "blueprint": (["imports=[my_blueprints]", "actions.blueprints=[pointwise]"], "compiled"),
        "dataset": (OWN_DATASET, "compiled"),
        "dataset and host": ([*OWN_DATASET, *OWN_HOST, "env.workers=2"], "compiled"),
    }[task]
    with caplog.at_level("INFO"):
        assert np.isfinite(run_here(tmp_path / "run", *overrides, "env.batch_size=8"))
    assert f"; {engine} engine" in caplog.text and ("Not compiled: " in caplog.text) == (engine == "loop")


def test_the_envs_of_a_mix_take_turns(tmp_path):
    entry = "debug=smoke task=mnist1d_vectors env.num_envs=8"
    run_here(tmp_path, "slots=one", f"mix=['{entry}']", "trainer.max_epochs=4")
    rows = read_metrics(tmp_path)
    assert [row["env_steps"] for row in rows] == [128, 192, 224, 288]  # after a warm-up of 32 and one of 64
    on_vectors = [sum(row.get(f"action/blueprint_{name}", 0) for name in MAP_BLUEPRINTS[1:]) == 0 for row in rows]
    assert on_vectors == [False, True, False, True]


@pytest.mark.slow
def test_apply_writes_a_model_that_takes_the_raw_data_without_esper(tmp_path):
    x, y = PIXELS.transpose(0, 2, 3, 1), np.array(["zebra", "ant", "mole"])[LABELS]
    np.savez(tmp_path / "data.npz", x=x, y=y)
    options = (
        "task=custom",
        "task.data.path=data.npz",
        "controller=fixed",
        "env.episode_length=8",
        "hydra.run.dir=out",
    )
    done = command("apply", *options, cwd=tmp_path)
    assert done.returncode == 0 and "conv_small" in done.stdout, done.stderr
    assert json.loads((tmp_path / "out/summary.json").read_text())["test_quality"] > 90
    assert "Growth timeline" in (tmp_path / "out/report.html").read_text()
    script = """if True:
        import json, sys, numpy, torch
        sys.modules["esper"] = None
        data, extra = numpy.load("data.npz"), {"esper.json": ""}
        model = torch.export.load("out/model.pt2", extra_files=extra).module()
        for x in (torch.tensor(data["x"]), torch.tensor(data["x"]).float()):
            print((numpy.array(json.loads(extra["esper.json"])["labels"])[model(x).argmax(1)] == data["y"]).mean())
    """
    loaded = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert [float(share) > 0.9 for share in loaded.stdout.split()] == [True, True], loaded.stderr
