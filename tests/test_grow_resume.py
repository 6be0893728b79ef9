"""`grow(out=...)`, and Ctrl-C."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_equal, grow
from models import Lit, nonlinear
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassF1Score

import esper
from esper.user.out_folder import OutFolder


def call(kind, **options):
    model, train, val = nonlinear(rows=448)
    model.insert(1, nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0 if kind == "compiled" else 0.1)))
    loader = DataLoader(TensorDataset(*train), 48, shuffle=True)
    model, train, more = {
        "tensors": (model, train, {"scheduler": lambda optimizer, total: OneCycleLR(optimizer, 0.03, total)}),
        "stream": (model, loader, {"batches_per_step": 3, "scheduler": CosineAnnealingLR, "controller": "tamiyo"}),
        "compiled": (model, loader, {"batches_per_step": 3, "scheduler": CosineAnnealingLR, "engine": "compiled"}),
        "lightning": (Lit(plateau=True), loader, {}),
    }[kind]
    return grow(model, train, val, **{"steps": 6, "batch_size": 48, "seed_lr": 0.05} | more | options)


@pytest.mark.parametrize("kind", ["tensors", "stream", "compiled", pytest.param("lightning", marks=pytest.mark.slow)])
def test_a_run_resumed_from_any_checkpoint_equals_an_unbroken_one(kind, tmp_path, monkeypatch):
    copies, write = [], OutFolder.write

    def write_and_copy(folder, state):
        write(folder, state)
        copies.append(shutil.copytree(folder.path, tmp_path / str(len(copies))))

    unbroken = call(kind)
    with monkeypatch.context() as patch:
        patch.setattr(OutFolder, "write", write_and_copy)
        assert call(kind, out=tmp_path / "out").history == unbroken.history
    assert len(copies) > 7 or kind == "compiled"  # a twin that the grown run waits for has checkpoints of its own
    assert any(row["seeds"] and row["loss"] != row["ungrown_loss"] for row in unbroken.history)
    for folder in copies:
        rows = []
        resumed = call(kind, out=folder, on_step=rows.append)
        assert resumed.history == unbroken.history and resumed.summary() == unbroken.summary()
        assert rows == unbroken.history[6 - len(rows) :]
        assert_equal(resumed.model.state_dict(), unbroken.model.state_dict())
    assert not rows and unbroken.verdict in (folder / "report.html").read_text()


def test_a_twin_on_a_second_core_changes_nothing_and_survives_ctrl_c(tmp_path):
    def stop(row):
        if row["step"] == 5:
            raise KeyboardInterrupt

    in_turn = call("compiled")
    torch.set_num_threads(2)
    try:
        with pytest.raises(esper.GrowthInterrupted) as caught:
            call("compiled", on_step=stop, out=tmp_path)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    assert caught.value.result.history == in_turn.history[:5]


@pytest.mark.parametrize("kind", ["tensors", "lightning"])
def test_ctrl_c_keeps_the_best_model_so_far(kind, tmp_path, monkeypatch):
    def stop(row):
        if row["step"] == 4:
            raise KeyboardInterrupt

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(KeyboardInterrupt, match=r"esper\.rebuild") as caught:
        call(kind, on_step=stop, compare=False)
    result, (x, y) = caught.value.result, nonlinear(rows=448)[2]
    assert len(result.history) == 4 and result.quality >= result.quality_before
    rebuilt = esper.rebuild(result.model, caught.value.folder)
    assert result.loss == pytest.approx(F.cross_entropy(rebuilt(x), y).item(), abs=1e-6)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"steps": 3}, "another steps"),
        ({"model": nonlinear(width=5)[0]}, "another model"),
        ({"train": nonlinear()[2]}, "another train"),
        ({"optimizer": lambda weights: torch.optim.SGD(weights, 0.2)}, "another optimizer or scheduler"),
        ({"loss": lambda output, y: 2 * F.cross_entropy(output, y)}, "another loss"),
    ],
)
def test_another_call_is_refused_and_harms_nothing(change, named, tmp_path):
    same = dict(zip(("model", "train", "val"), nonlinear(), strict=True)) | {"steps": 2, "out": tmp_path}
    same |= {"optimizer": lambda weights: torch.optim.SGD(weights, 0.1), "loss": lambda z, y: F.cross_entropy(z, y)}
    grow(**same)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(esper.EsperError, match=named):
        grow(**same | change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "metrics",
    [
        [MulticlassF1Score(2, average=average) for average in ("micro", "macro")],
        [(lambda z, y, n=n: n * F.cross_entropy(z, y), "min") for n in (1, 2)],
    ],
)
def test_another_metric_of_the_same_name_is_refused(metrics, tmp_path):
    grow(*nonlinear(), steps=1, out=tmp_path, metric=metrics[0])
    with pytest.raises(esper.EsperError, match="another metric"):
        grow(*nonlinear(), steps=1, out=tmp_path, metric=metrics[1])


def test_a_damaged_checkpoint_or_a_folder_of_other_results_is_refused(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(esper.EsperError, match=r"already holds report\.html"):
        grow(*nonlinear(), out=tmp_path)
    (tmp_path / "checkpoint.pt").write_text("half")
    with pytest.raises(esper.EsperError, match="is damaged"):
        grow(*nonlinear(), out=tmp_path)
