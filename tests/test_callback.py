"""`esper.GrowthCallback`, and `esper.grow` on a LightningModule, with a real Trainer."""

import csv
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import accuracy, assert_equal, grow, planting
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import CSVLogger
from models import Lit, nonlinear
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import SumMetric

import esper
from esper.growth.grafts import grafts_of

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
X, Y = nonlinear()[2]


def growth(**options):
    return esper.GrowthCallback(**{"controller": planting("mlp", "mlp"), "seed_lr": 0.03} | options)


def fit(folder, *callbacks, module=None, resume=None, shuffle=True, **settings):
    train, val = (TensorDataset(*data) for data in nonlinear()[1:])
    module = module or Lit()
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1, "accelerator": "cpu"}
    trainer = Trainer(logger=CSVLogger(folder), callbacks=list(callbacks), **{"max_epochs": 8} | quiet | settings)
    trainer.fit(module, DataLoader(train, 64, shuffle=shuffle), DataLoader(val, 100), ckpt_path=resume)
    return module, trainer


def logged(trainer):
    with Path(trainer.logger.log_dir, "metrics.csv").open() as file:
        return [{name: value for name, value in row.items() if value} for row in csv.DictReader(file)]


@pytest.mark.parametrize("settings", [{}, {"accumulate_grad_batches": 3, "precision": "bf16-mixed"}])
def test_with_no_controller_the_users_logs_and_weights_are_bit_for_bit_their_own(settings, tmp_path):
    plain, alone = fit(tmp_path, **settings)
    module, trainer = fit(tmp_path, growth(controller="none"), **settings)
    rows = logged(trainer)
    assert [row for row in rows if "growth/loss" not in row] == logged(alone)
    assert_equal(module.state_dict(), plain.state_dict())
    ours, theirs = ([float(row[key]) for row in rows if key in row] for key in ("growth/loss", "val_loss"))
    assert len(ours) == 8 and ours == pytest.approx(theirs, abs=1e-6)


@pytest.mark.parametrize("settings", [{}, {"accumulate_grad_batches": 2, "precision": "bf16-mixed"}])
def test_a_module_grows(settings, tmp_path):
    module, trainer = fit(tmp_path, callback := growth(), **settings)
    result = callback.result
    assert type(result.model) is Lit and result.seeds and result.quality > 70
    assert result.quality == pytest.approx(accuracy(result.model(X), Y), abs=1.5 if settings else 1e-6)
    assert [float(row["growth/seeds"]) for row in logged(trainer) if "growth/seeds" in row] == [0, 0, 1, 2, 2, 2, 2, 2]
    assert result.history[-1]["loss"] == pytest.approx(
        F.cross_entropy(module.eval()(X), Y).item(), abs=0.01 if settings else 1e-6
    )
    result.export(tmp_path / "grown.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "grown.pt2").module()(X), result.model(X))


def test_each_checkpoint_holds_the_model_that_was_validated_and_resumes_exactly(tmp_path):
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    module, trainer = fit(tmp_path, unbroken := growth(), saver, Reseed(), shuffle=False)
    trainer.save_checkpoint(tmp_path / "epoch=8.ckpt")
    for epoch in (0, 2, 5, 8):
        path, row = tmp_path / f"epoch={epoch}.ckpt", unbroken.result.history[min(epoch, 7)]
        assert F.cross_entropy(esper.rebuild(Lit(), path)(X), Y).item() == pytest.approx(row["loss"], abs=1e-6)
        (validated,) = trainer.validate(module, DataLoader(TensorDataset(X, Y), 100), ckpt_path=path, verbose=False)
        assert validated["val_loss"] == pytest.approx(row["loss"], abs=1e-6)
        if epoch < 8:
            fit(tmp_path, resumed := growth(), Reseed(), resume=path, shuffle=False)
            assert resumed.result.history == unbroken.result.history
            assert_equal(resumed.result.model.state_dict(), unbroken.result.model.state_dict())
    with pytest.raises(RuntimeError, match="seed_0"):  # never the host alone, in silence
        Lit.load_from_checkpoint(tmp_path / "epoch=5.ckpt")
    finished, _ = fit(tmp_path, growth(), resume=tmp_path / "epoch=8.ckpt")
    assert F.cross_entropy(finished.eval()(X), Y).item() == pytest.approx(row["loss"], abs=1e-6)
    longer, _ = fit(tmp_path, more := growth(), module=module, resume=tmp_path / "epoch=8.ckpt", max_epochs=10)
    assert more.result.history[:8] == unbroken.result.history and len(more.result.history) == 10
    assert len(grafts_of(longer)) == 2


class Reseed(Callback):
    """Lightning's checkpoints hold no RNG state."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        torch.manual_seed(trainer.global_step)


def test_a_checkpoint_from_the_middle_of_an_epoch_resumes(tmp_path):
    fit(tmp_path, first := growth(), ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=28, save_top_k=-1))
    fit(tmp_path, resumed := growth(), resume=tmp_path / "step=28.ckpt")
    assert resumed.result.history[:3] == first.result.history[:3] and len(resumed.result.history) == 8
    assert resumed.result.quality == pytest.approx(first.result.quality, abs=8) and resumed.result.seeds


def test_a_module_with_only_a_training_step(tmp_path):
    class Bare(Lit):
        validation_step = Lit.__mro__[1].validation_step

    fit(tmp_path, callback := growth(), module=Bare(), max_epochs=2)
    expected = F.cross_entropy(callback.result.model(X), Y, label_smoothing=0.1)
    assert callback.result.loss == pytest.approx(expected.item(), abs=1e-6)


class Meter:
    def __init__(self):
        self.count = 0


class Tallying(Lit):
    """It keeps its tallies in many ways, runs the model twice, and logs a score that has a gradient but no loss."""

    def __init__(self):
        super().__init__()
        self.kept, self.total, self.meter = {"sizes": [], "metric": SumMetric()}, torch.zeros(()), Meter()

    def on_validation_epoch_start(self):
        self.fresh = []

    def validation_step(self, batch, batch_idx):
        self.kept["sizes"].append(len(batch[0])), self.kept["metric"].update(1), self.fresh.append(self(batch[0]))
        self.total += 1
        self.meter.count += 1
        self.logger.log_metrics({"seen": 1})
        self.log("val_dice", (self(batch[0]).softmax(1)[:, 1] * batch[1]).mean())


def test_a_modules_own_tallies_see_only_its_own_validation(tmp_path):
    module, _ = fit(tmp_path, callback := growth(), module=Tallying(), max_epochs=2, num_sanity_val_steps=0)
    assert module.kept["sizes"] == [100, 100, 56] * 2
    assert module.kept["metric"].compute() == module.total == module.meter.count == 6
    for result in (callback.result, grow(Tallying(), *nonlinear()[1:], steps=2)):
        assert result.loss == pytest.approx(F.cross_entropy(result.model(X), Y, label_smoothing=0.1).item(), abs=1e-6)


def test_weight_averaging_may_come_after_the_callback(tmp_path):
    module, _ = fit(tmp_path, callback := growth(), WeightAveraging(), max_epochs=4)
    assert len(grafts_of(module)) == 2 and len(callback.result.history) == 4


def test_ctrl_c_leaves_a_result(tmp_path):
    class Stop(Callback):
        def on_train_batch_end(self, trainer, *arguments):
            if trainer.global_step == 43:
                raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit):
        fit(tmp_path, callback := growth(), Stop())
    signal.signal(signal.SIGINT, handler)
    assert len(callback.result.history) == 5 and callback.result.quality == pytest.approx(
        accuracy(callback.result.model(X), Y)
    )


def test_grow_trains_a_module_by_its_own_step_and_optimizers(tmp_path):
    _, train, val = nonlinear()
    module = Lit()
    module.net[2].p = 0
    result = grow(module, DataLoader(TensorDataset(*train), 64), val, steps=3, controller="none")
    trained, _ = fit(tmp_path, module=module, max_epochs=result.step, shuffle=False)
    assert result.step and result.metric == "accuracy"
    assert_equal(result.model.state_dict(), trained.state_dict())


def test_grow_freezes_a_module_and_takes_another_optimizer():
    _, train, val = nonlinear()
    result = grow(module := Lit(), train, val, "mlp", freeze_host=True, optimizer=torch.optim.Adam)
    assert result.model.net[0].weight.equal(module.net[0].weight) and result.plan
    assert not result.model.net[4].weight.equal(module.net[4].weight) and "configure_optimizers" not in vars(
        result.model
    )


@pytest.mark.slow
@pytest.mark.parametrize("client", ["loop", "lightning"])
def test_two_ranks_end_with_equal_weights(client, tmp_path):
    script = Path(__file__).with_name("two_ranks.py")
    line = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    done = subprocess.run([*line, script, client], cwd=tmp_path, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    (last, best, history), other = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    assert_equal((last, best), other[:2])
    assert history == other[2] and any("seed_" in name for name in best)
    torch.save(best, tmp_path / "best.pt")
    model = esper.rebuild(Lit(), tmp_path / "best.pt")
    assert F.cross_entropy(model(X), Y).item() < 0.6
