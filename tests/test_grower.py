"""`esper.Grower` in the user's own loop."""

import copy
import io
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_equal, planting, small_env, synthetic
from models import nonlinear
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassF1Score

import esper
from esper.controllers.simple import NoGrowth
from esper.env.episodes import play
from esper.growth.features import BASE_FEATURES, SITE_FEATURES, TASK_FEATURES


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


class Loop:
    """A user's loop, with every habit that a Grower must leave alone."""

    def __init__(self, steps=8, grows=True, noisy=True, wrap=lambda model: model, **options):
        model, train, val = nonlinear()
        if noisy:
            model.insert(1, nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.1)))
        self.model, self.steps, self.losses = wrap(model), steps, []
        order = torch.Generator().manual_seed(1)
        self.train, self.val = (DataLoader(TensorDataset(*d), 64, shuffle=noisy, generator=order) for d in (train, val))
        self.optimizer = torch.optim.AdamW(model.parameters(), 0.02)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, steps)
        options = {"optimizer": self.optimizer, "seed_lr": 0.03} | options
        self.grower = esper.Grower(self.model, loss, self.val, steps=steps, **options) if grows else None

    def minibatch(self, batch):
        (value := loss(self.model, batch)).backward()
        self.optimizer.step()
        return value

    def epoch(self):
        for batch in self.train:
            value = self.minibatch(batch)
            self.losses.append((value.item(), random.random(), np.random.rand()))  # noqa: NPY002
            self.optimizer.zero_grad()
            if self.grower:
                self.grower.update(value)
        self.scheduler.step()
        return self.grower and self.grower.step()

    def run(self):
        random.seed(0), np.random.seed(0)  # noqa: NPY002
        for _ in range(self.steps):
            self.epoch()
        return self


class OnlyPlants:
    def reset(self, observation):
        pass

    def act(self, observation):
        return esper.first_legal(observation, [(esper.Op.GERMINATE, True)], blueprint="mlp")


@pytest.mark.parametrize("controller", ["none", OnlyPlants()], ids=["none", "isolated seeds"])
def test_until_a_seed_is_blended_the_users_run_is_bit_for_bit_their_own(controller):
    plain, grown = Loop(grows=False).run(), Loop(controller=controller).run()
    assert grown.losses == plain.losses and all(module.training for module in grown.model.modules())
    assert_equal(grown.model.state_dict(), plain.model.state_dict())
    assert_equal(grown.optimizer.state_dict()["state"], plain.optimizer.state_dict()["state"])
    stages = [grown.grower.history[-1][f"stage/{site}"] for site in ("2", "input", "width")]
    assert stages == ["DORMANT" if controller == "none" else "TRAINING"] * 3


def test_a_step_leaves_gradients_and_modes_as_they_are():
    loop = Loop(controller="none")
    loop.model[1].eval()
    loop.minibatch(next(iter(loop.train)))
    gradients = [weight.grad.clone() for weight in loop.model.parameters()]
    with torch.inference_mode():
        loop.grower.step()
    assert_equal([weight.grad for weight in loop.model.parameters()], gradients)
    assert loop.model.training and not loop.model[1][0].training


def test_finish_leaves_the_best_model_in_place(tmp_path):
    loop = Loop(steps=12, controller="heuristic", metric=MulticlassF1Score(2)).run()
    result, (x, y) = loop.grower.finish(), nonlinear()[2]
    assert result.model is loop.model and result.seeds and result is loop.grower.finish()
    assert result.step == max(result.rows, key=lambda row: (row["score"], -row["loss"]))["step"]
    assert (
        result.quality == pytest.approx(MulticlassF1Score(2)(loop.model.eval()(x), y).item()) and result.quality > 0.7
    )
    assert result.loss == pytest.approx(loss(loop.model, (x, y)).item(), abs=1e-6)
    result.export(tmp_path / "grown.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "grown.pt2").module()(x), loop.model(x))
    with pytest.raises(esper.EsperError, match="has finished"):
        loop.grower.update()


def test_a_grower_trains_its_seeds_as_the_loop_engine_does():
    env = small_env(*synthetic(), "env.engine=loop", "env.host_grad_clip=null", "env.validation_examples=null")
    task, instance, schedule = env.setup.task, env.instances("train", [0])[0], planting("conv_light", "norm")
    episodes, host = play(env.start([instance]), schedule), task.build_host(instance)
    optimizer, val = task.build_optimizer(list(host.parameters())), list(task.eval_batches(instance, "monitor"))
    options = {"slots": ["block1", "block2", "block3"], "seed_lr": 0.003, "controller": schedule}
    grower = esper.Grower(host, loss, val, steps=10, **options)
    for step in range(10):
        for batch in task.train_batches(instance, step):
            loss(host, batch).backward()
            optimizer.step(), optimizer.zero_grad(), grower.update()
        grower.step()
    assert [row["loss"] for row in grower.rows] == pytest.approx(episodes.losses[0].tolist(), abs=1e-5)


def grown_losses(minibatch=None, **options):
    loop = Loop(noisy=False, controller=planting("mlp", "mlp"), **options)
    loop.minibatch = (lambda batch: minibatch(loop, batch)) if minibatch else loop.minibatch
    return [row["loss"] for row in loop.run().grower.history]


def test_accumulation_equals_one_larger_batch():
    def in_quarters(loop, batch):
        parts = [loss(loop.model, part) / 4 for part in zip(*(each.chunk(4) for each in batch), strict=True)]
        for part in parts:
            part.backward()
        loop.optimizer.step()
        return sum(parts)

    assert grown_losses(in_quarters) == pytest.approx(grown_losses(), abs=1e-4)


def test_a_grad_scaler_changes_nothing_and_an_overflow_harms_no_seed():
    def scaled(loop, batch):
        if not loop.losses:
            scaler.scale(loss(loop.model, batch) * 1e38).backward()
            scaler.step(loop.optimizer), scaler.update(), loop.optimizer.zero_grad(), loop.grower.update()
        scaler.scale(value := loss(loop.model, batch)).backward()
        scaler.step(loop.optimizer), scaler.update()
        return value

    scaler = torch.amp.GradScaler("cpu", growth_interval=9)
    assert grown_losses(scaled, scaler=scaler) == pytest.approx(grown_losses(), abs=1e-4)


def test_autocast():
    def in_bfloat16(loop, batch):
        with torch.autocast("cpu", torch.bfloat16):
            value = loss(loop.model, batch)
        value.backward(), loop.optimizer.step()
        return value

    assert 0 < abs(grown_losses(in_bfloat16)[-1] - grown_losses()[-1]) < 0.05


def test_a_model_that_was_compiled_before_it_grew_runs_its_seeds():
    assert grown_losses(wrap=lambda model: torch.compile(model, backend="eager")) == pytest.approx(grown_losses())


def test_seeds_follow_the_schedule():
    loop = Loop(noisy=False, controller=planting("mlp"))
    for _ in range(5):
        loop.epoch()
    loop.optimizer.param_groups[0]["lr"] = 0
    assert loop.epoch()["loss"] == loop.grower.history[-2]["loss"] and loop.grower.history[-1]["seeds"] == 1


@pytest.mark.parametrize("controller", ["none", planting("mlp")], ids=["none", "blended"])
def test_a_divergence_is_rolled_back_only_if_a_seed_took_part(controller):
    loop = Loop(controller=controller)
    for _ in range(3):
        loop.epoch()
    before = copy.deepcopy((loop.model.state_dict(), loop.optimizer.state_dict()["state"]))
    loop.model[0].weight.data.fill_(torch.nan)
    row = loop.epoch()
    assert row["rolled_back"] == (controller != "none") == np.isfinite(row["loss"])
    if row["rolled_back"]:
        assert_equal((loop.model.state_dict(), loop.optimizer.state_dict()["state"]), before)
    assert loop.grower.finish().loss < 1


@pytest.mark.parametrize("controller", ["heuristic", "tamiyo"])
@pytest.mark.parametrize("stop", [1, 5])
def test_a_resumed_loop_equals_an_unbroken_one(controller, stop):
    parts = lambda loop: (loop.grower, loop.model, loop.optimizer, loop.scheduler)
    unbroken, first, second = (Loop(steps=10, noisy=False, controller=controller) for _ in range(3))
    for _ in range(stop):
        first.epoch()
    torch.save([part.state_dict() for part in parts(first)], file := io.BytesIO())
    for part, state in zip(parts(second), torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        part.load_state_dict(state)
    for _ in range(10 - stop):
        second.epoch()
    assert second.grower.history == unbroken.run().grower.history and any(row["seeds"] for row in second.grower.history)
    assert_equal(second.grower.finish().model.state_dict(), unbroken.grower.finish().model.state_dict())


def test_a_controller_gets_copies_and_no_way_to_the_model_or_the_data():
    class Vandal(OnlyPlants):
        def act(self, observation):
            assert not any(isinstance(value, nn.Module | DataLoader) for value in vars(observation).values())
            action = super().act(observation)
            observation.state.alpha.fill_(1), observation.losses.zero_(), observation.masks.op.zero_()
            return action

    assert Loop(controller=Vandal()).run().grower.history == Loop(controller=OnlyPlants()).run().grower.history


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"val": nonlinear()[2]}, r"such as \[\(x, y\)\]"),
        ({"val": TensorDataset(*nonlinear()[2])}, "must yield batches"),
        ({"val": iter([nonlinear()[2]])}, "only once"),
        ({"val": []}, "is empty"),
        ({"loss": lambda model, batch: model(batch[0])}, "scalar"),
        ({"loss": lambda model, batch: model(batch)}, "fails on the first validation batch"),
        ({"stepz": 3}, "stepz is not a setting"),
        ({"model": nn.Sequential(nn.LazyLinear(4), nn.Linear(4, 2))}, "lazy"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(esper.EsperError, match=message):
        esper.Grower(**{"model": nonlinear()[0], "loss": loss, "val": [nonlinear()[2]], "steps": 3} | change)


def test_a_loop_that_forgets_update_is_told():
    with pytest.raises(esper.EsperError, match=r"Call `update\(\)`"):
        Loop(controller=planting("mlp")).grower.step()


def test_a_controller_of_your_own_gets_the_sensors_and_features_of_its_own_step():
    class Keeper(NoGrowth):
        def act(self, observation):
            kept.append(observation)
            return super().act(observation)

    kept, batch = [], (torch.randn(32, 8), torch.randint(2, (32,)))
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
    grower = esper.Grower(model, lambda m, b: F.cross_entropy(m(b[0]), b[1]), [batch], steps=4, controller=Keeper())
    for _ in range(3):
        grower.step()
    assert [each.features.base[0, BASE_FEATURES.index("progress")] for each in kept] == [0, 0.25, 0.5, 0.75]
    assert all(each.features.sites[0, 0, SITE_FEATURES.index("live_units")] > 0 for each in kept)


def test_each_interface_tells_the_controller_what_it_knows_of_the_task():
    class Keeper(NoGrowth):
        def reset(self, observation):
            read = dict(zip(TASK_FEATURES, observation.features.task[0].tolist(), strict=True))
            kept.append([10 ** read[name] for name in ("log_examples", "log_classes", "log_host_parameters")])

    kept, data = [], (torch.randn(100, 8), torch.arange(100) % 3)
    model, loss = (
        nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 3)),
        lambda m, b: F.cross_entropy(m(b[0]), b[1]),
    )
    for train in (data, DataLoader(TensorDataset(*data), 10)):
        esper.grow(model, train, data, steps=1, controller=Keeper(), compare=False, progress=False)
    for examples in (70, None):
        esper.Grower(model, loss, [data], steps=1, controller=Keeper(), train_examples=examples).finish()
    expected = [[100, 3, 51], [100, 3, 51], [70, 1, 51], [torch.nan, 1, 51]]
    torch.testing.assert_close(torch.tensor(kept), torch.tensor(expected), equal_nan=True)
    with pytest.raises(esper.EsperError, match="train_examples"):
        esper.Grower(model, loss, [data], steps=1, train_examples=0)
