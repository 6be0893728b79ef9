"""The compiled kernels against autograd, and the engine and `grow` against their loops."""

import itertools
import logging
import os
import random
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Synthetic, accuracy, command, grow, small_config, synthetic
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import esper
from esper.common.errors import EsperError
from esper.compiled import design as designs
from esper.compiled import library
from esper.compiled.checking import check_host, check_size
from esper.compiled.design import Design
from esper.compiled.format import Function, Kind
from esper.compiled.host import CompiledHost, Examples, Readings, run_jobs
from esper.compiled.ops import Unsupported
from esper.compiled.weights import Weights, scheduled
from esper.controllers.schedule import FixedSchedules, Planting
from esper.env.episodes import play
from esper.env.vector import GrowthEnv
from esper.growth.blueprints import BLUEPRINTS
from esper.tasks.base import Arrays, Instance, Splits
from esper.tasks.hosts import CausalTransformer, mlp, pooled_cnn
from esper.tasks.objectives import Classification, Regression

RULES = small_config().growth


class NoSlots:
    sites = ()


class Calling(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def cross_entropy(host, batch):
    return F.cross_entropy(host(batch[0]), batch[1])


def squared_error(host, batch):
    return F.mse_loss(host(batch[0]).flatten(1), batch[1])


def compiled(host, objective, batch, clip=None, optimizer=None):
    design = Design(host, objective, batch, NoSlots(), RULES)
    return CompiledHost(design, Weights(design.layout, host, optimizer), clip)


def assert_matches_autograd(layer, shape, examples):
    """A weight before the layer shows its input's gradient."""
    before = Calling(lambda x, holder: x * holder.weight, nn.LayerNorm(shape))
    host, inputs = nn.Sequential(before, layer), torch.randn(examples, *shape)
    for weight in host.parameters():
        nn.init.uniform_(weight, -1, 1).data.div_(
            max(weight[0].numel() if weight is not before.layers[0].weight else 1, 1) ** 0.5
        )
    with torch.no_grad():
        batch = inputs, torch.randn_like(host(inputs).flatten(1))
    return assert_same_gradients(host, squared_error, batch)


def assert_same_gradients(host, objective, batch):
    """With both betas 0, Adam's first moment is the gradient."""
    ours, readings = compiled(host, objective, batch), Readings(1, 0, 1)
    still = scheduled([torch.optim.Adam(host.parameters(), 0, (0.0, 0.0)).defaults], [1])
    run_jobs([ours.training_job(Examples.of(batch), [still], readings, 0)])
    (loss := objective(host, batch)).backward()
    assert readings.minibatches[0, 0, 0] == pytest.approx(loss.item(), rel=2e-5)
    state, places = torch.from_numpy(ours.weights[0].state), ours.design.layout.places
    for name, weight in host.named_parameters():
        expected = torch.zeros_like(weight) if weight.grad is None else weight.grad
        tolerance = 2e-4 * expected.abs().max().item() + 2e-6
        torch.testing.assert_close(state[1, places[name]].view_as(weight), expected, atol=tolerance, rtol=0, msg=name)
    for name, buffer in host.named_buffers():
        torch.testing.assert_close(
            state[0, places[name]] if name in places else torch.tensor(ours.weights[0].counts[name]), buffer
        )
    run_jobs([ours.validation_job(Examples.of(batch), [], readings, 0)])
    summed, _, answers = readings.totals[0, 0]
    assert summed / answers == pytest.approx(objective(host.eval(), batch).item(), rel=2e-5)
    return ours.design.plan((), True, len(batch[0])).program.ops


sizes, batches = st.integers(1, 9), st.sampled_from([4, 16, 17, 40, 70])


@given(st.lists(sizes, min_size=1, max_size=3), st.integers(1, 40), st.booleans(), batches)
def test_linear_layers(shape, outputs, bias, examples):
    assert_matches_autograd(nn.Linear(shape[-1], outputs, bias), tuple(shape), examples)


@settings(max_examples=50)
@given(st.data(), st.integers(1, 3), st.integers(1, 3), batches)
def test_convolutions(data, rank, groups, examples):
    each = lambda low, high: data.draw(st.tuples(*[st.integers(low, high)] * rank))
    kernel, gap, padding = each(1, 5 - rank), each(1, 2), data.draw(st.sampled_from(["same", "valid", each(0, 2)]))
    mode = data.draw(st.sampled_from(["zeros", "zeros", "reflect", "circular", "replicate"]))
    positions = [
        max(3, (size - 1) * step + more) for size, step, more in zip(kernel, gap, each(1, 40 // rank**2), strict=True)
    ]
    inputs, outputs = (groups * data.draw(st.integers(1, 6)) for _ in range(2))
    stride = 1 if padding == "same" else each(1, 3)
    layer = getattr(nn, f"Conv{rank}d")(
        inputs, outputs, kernel, stride, padding, gap, groups, data.draw(st.booleans()), mode
    )
    assert_matches_autograd(layer, (inputs, *positions), examples)


@settings(max_examples=50)
@given(st.data(), st.integers(1, 2), sizes, batches)
def test_pools(data, rank, channels, examples):
    kernel, stride, ceil = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 3)), data.draw(st.booleans())
    padding, outputs = data.draw(st.integers(0, kernel // 2)), data.draw(st.integers(1, 4))
    make = lambda name, *arguments: getattr(nn, f"{name}Pool{rank}d")(*arguments)
    layers = [
        make("Max", kernel, stride, padding, 1, False, ceil),
        make("AdaptiveAvg", outputs),
        make("AdaptiveMax", outputs),
    ]
    layers += [make("Avg", kernel, stride, padding, ceil, counts_padding) for counts_padding in (True, False)]
    layers += [Calling(partial(reduce, dim=-1)) for reduce in (torch.sum, torch.mean, torch.amax)]
    shape = (channels, *(data.draw(st.integers(3, 9)) for _ in range(rank)))
    assert_matches_autograd(data.draw(st.sampled_from(layers)), shape, examples)


@pytest.mark.parametrize(
    "make",
    [
        lambda shape, affine: getattr(nn, f"BatchNorm{max(len(shape) - 1, 1)}d")(shape[0], momentum=0.3, affine=affine),
        lambda shape, affine: getattr(nn, f"BatchNorm{max(len(shape) - 1, 1)}d")(shape[0], affine=affine).eval(),
        lambda shape, affine: nn.GroupNorm(2, shape[0], affine=affine),
        lambda shape, affine: nn.LayerNorm(shape[-1], elementwise_affine=affine),
        lambda shape, affine: nn.RMSNorm(shape, elementwise_affine=affine),
        lambda shape, affine: nn.Sequential(
            nn.Unflatten(1, (2, -1)), nn.Flatten(2), nn.InstanceNorm1d(2, affine=affine)
        ),
    ],
)
@settings(max_examples=6)
@given(st.sampled_from([8, 10]), st.lists(st.integers(4, 6), max_size=2), st.booleans(), batches)
def test_norms(make, channels, positions, affine, examples):
    shape = (channels, *positions)
    assert_matches_autograd(nn.Sequential(Calling(lambda x: x + 3), make(shape, affine)), shape, examples)


FUNCTIONS = [
    *(F.relu, F.relu6, F.leaky_relu, F.hardtanh, F.elu, F.selu, F.gelu, F.silu, F.mish, F.hardswish, F.softplus),
    *(
        torch.sigmoid,
        torch.tanh,
        torch.sin,
        torch.cos,
        partial(F.gelu, approximate="tanh"),
        partial(F.softplus, beta=2),
    ),
    lambda x: (x / 8).exp() - (x.square() + 1).sqrt(),
    lambda x: (1 - x) / (x**2 + 2) * -x,
    lambda x: torch.addcmul(x, x.tanh(), x[:, :1], value=0.5).sub(x.mean(1, keepdim=True), alpha=2),
    lambda x: torch.cat([x.relu(), F.pad(x, (1, 2)).flip(-1)[..., 1:-2] * x], 1),
    lambda x: x.chunk(2, 1)[0].transpose(1, -1).reshape(len(x), -1)[:, [0, 0]],
    lambda x: x.movedim(0, -1)[1:].flip(0).movedim(-1, 0),
    lambda x: F.relu(F.leaky_relu(x + x, 0.3, inplace=True).clone().add_(x), inplace=True) + x,
]


@pytest.mark.parametrize("function", FUNCTIONS)
@settings(max_examples=3)
@given(st.lists(st.integers(2, 6), min_size=1, max_size=3), st.sampled_from([0.1, 3, 12]), batches)
def test_elementwise_ops_and_views(function, shape, scale, examples):
    assert_matches_autograd(Calling(lambda x: function(x * scale)), tuple(shape), examples)


def test_the_cases_above_reach_every_primitive():
    layers = [*map(Calling, FUNCTIONS), nn.Linear(4, 4), nn.MaxPool1d(2), nn.LayerNorm(4), nn.BatchNorm1d(4)]
    ops = [op for layer in layers for op in assert_matches_autograd(layer, (4, 4), 4)]
    ops += [*assert_same_gradients(CausalTransformer(5, 3, 4, 1), Classification(), torch.randint(5, (2, 4, 3)))]
    assert {op["kind"] for op in ops} == set(Kind) - {Kind.BLEND, Kind.RELEASE, Kind.LEAK, Kind.TAP}  # the seeds' own
    assert {op["variant"] for op in ops if op["kind"] == Kind.MAP} == set(Function)


@given(
    st.sampled_from([torch.optim.Adam, torch.optim.AdamW]), st.sampled_from([None, 0.05]), st.integers(2, 12), batches
)
def test_cross_entropy_clipping_and_adam_with_groups_and_a_schedule(kind, clip, classes, examples):
    host, factors = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, classes)), [0.2, 1, 0.5]
    host[0].bias.requires_grad_(False)
    host.unused = nn.Parameter(torch.ones(3))
    groups = [
        {"params": [host[0].weight, host.unused], "betas": (0.5, 0.9)},
        {"params": host[2].parameters(), "lr": 0.03},
    ]
    optimizer, batch = (
        kind(groups, 0.01, weight_decay=0.1),
        (torch.randn(3 * examples, 5), torch.randint(classes, (3 * examples,))),
    )
    batch[1][1::4] = -100
    ours, readings = compiled(host, cross_entropy, batch, clip, optimizer), Readings(1, 0, 3)
    run_jobs([ours.training_job(Examples.of(batch, 3), [scheduled(optimizer.param_groups, factors)], readings, 0)])
    expected = []
    for factor, *part in zip(factors, *(each.chunk(3) for each in batch), strict=True):
        for group, lr in zip(optimizer.param_groups, (0.01, 0.03), strict=True):
            group["lr"] = lr * factor
        (loss := cross_entropy(host, part)).backward()
        norm = nn.utils.clip_grad_norm_(host.parameters(), clip or torch.inf)
        expected.append([loss.item(), norm.item(), accuracy(host(part[0]), part[1]) / 100])
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(torch.from_numpy(readings.minibatches[0]), torch.tensor(expected), atol=1e-5, rtol=1e-4)
    run_jobs([ours.validation_job(Examples.of(batch), [], readings, 0)])
    assert readings.totals[0, 0, 1:].tolist() == [(host(batch[0]).argmax(1) == batch[1]).sum(), (batch[1] >= 0).sum()]
    theirs = {name: value.clone() for name, value in host.state_dict().items()}
    ours.write(0, host)
    torch.testing.assert_close(host.state_dict(), theirs, atol=2e-5, rtol=0)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.count()
        return super().forward(x)

    def count(self):
        self.calls += 1


class Asking(nn.Module):
    def __init__(self, helper, method):
        super().__init__()
        self.helper, self.method = helper, method

    def forward(self, x):
        return -x if getattr(self.helper, self.method)() > 99 else x


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, gradient: -gradient)


def hooked():
    layer = nn.Identity()
    layer.register_forward_hook(lambda *_: None)
    return layer


def catches_it(x):
    try:
        return x.softmax(1)
    except Exception:
        return x


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (nn.Dropout(), "dropout"),
        (nn.Softmax(1), "calls `softmax`"),
        (Calling(catches_it), "calls `softmax`"),
        (Calling(lambda x: x if x.max() > 0 else -x), "calls `max`"),
        (Calling(lambda x: x - x.mean(0)), "across the examples"),
        (Calling(lambda x: x.flip(0)), "off the first axis"),
        (Calling(lambda x: x[0].expand(len(x), -1).relu()), "off the first axis"),
        (Calling(lambda x: x.long().float()), "float32 examples"),
        (Calling(lambda x: x * torch.arange(4)), "a constant"),
        (Calling(lambda x: x + x.detach()), "detached"),
        (Calling(lambda x: x + torch.randn_like(x)), "calls `randn_like`"),
        (Calling(lambda x: x * random.random()), "random numbers"),
        (Calling(lambda x: (x[:, :2].relu_(), x)[1]), "in place"),
        (Calling(lambda x: (print(end=""), x + 1)[1]), "store or print"),
        (Calling(lambda x: x.view(16, 4)), "fails on a batch of 3"),
        (Calling(lambda x: x / len(x)), "another loss or gradient"),
        (Calling(Reversed.apply), "without gradients"),
        (Counting(4, 4), "its own attributes"),
        (Asking(itertools.count(), "__next__"), "its own attributes"),
        (Asking(np.random.default_rng(0), "random"), "its own attributes"),
        (Calling(lambda x, draw=random.Random(0): x * (draw.random() < 2)), "random numbers"),  # noqa: B008
        (hooked(), "hook on 1"),
        (nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), "calls `weight_norm`"),
        (nn.BatchNorm1d(4, track_running_stats=False), "statistics in eval mode"),
    ],
)
def test_what_the_kernels_would_get_wrong_is_refused_by_name(layer, reason):
    host, batch = nn.Sequential(nn.Linear(4, 4), layer), (torch.randn(16, 4), torch.randint(4, (16,)))
    with pytest.raises(Unsupported, match=reason):
        check_host(compiled(host, cross_entropy, batch).design, host, batch)


def test_an_example_of_another_shape_never_reaches_the_kernels():
    ours = compiled(nn.Linear(4, 2), cross_entropy, (torch.randn(8, 4), labels := torch.randint(2, (8,))))
    with pytest.raises(esper.EsperError, match="another shape"):
        ours.validation_job(Examples.of((torch.randn(8, 3), labels)), [], Readings(1, 0, 0), 0)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 12), nn.GELU(), nn.Linear(12, width))

    def forward(self, x):
        return x + self.inner(x)


class Mixed(Synthetic):
    """An MLP, a residual one, and a 1-D and a 2-D CNN, side by side."""

    hosts_differ = True
    shapes = ((24,), (24,), (2, 12), (1, 4, 6))

    def architectures(self):
        return [Instance(0, architecture=number) for number in range(4)]

    def instance(self, seed, pool, index):
        return replace(super().instance(seed, pool, index), architecture=index % 4)

    def splits(self, instance):
        parts, shape = vars(super().splits(instance)).values(), self.shapes[instance.architecture]
        return Splits(
            *(Arrays(part.inputs.flatten(1)[:, :24].reshape(-1, *shape), self.targets(part)) for part in parts)
        )

    def targets(self, part):
        return part.targets

    def new_host(self, instance):
        if instance.architecture == 1:
            return nn.Sequential(nn.Linear(24, 8), Residual(8), nn.Tanh(), nn.Linear(8, 4))
        shape = self.shapes[instance.architecture]
        return mlp(24, 4, 9) if len(shape) == 1 else pooled_cnn(shape[0], 4, (3, 5), rank=len(shape) - 1)


class MixedRegression(Mixed):
    objective = Regression()

    def targets(self, part):
        return part.inputs.flatten(1)[:, :4].sin()


@pytest.mark.parametrize(("task", "isolation"), [("Mixed", "partial"), ("MixedRegression", "full")])
def test_different_hosts_with_input_and_width_seeds_equal_the_loop(task, isolation, monkeypatch):
    monkeypatch.setattr(designs, "_READ_AT_ONCE", 24 * 40)  # so that a step's examples come in several loads
    overrides = (*synthetic(), f"task.loader=test_compiled.{task}", "slots.names=[input,width]", "env.batch_size=20")
    sizes, runs = ("widen_small", "widen", "widen_large"), []
    for engine, workers in (("compiled", 3), ("loop", 1)):
        more = f"env.engine={engine}", f"env.workers={workers}", f"env.isolation={isolation}", "env.episode_length=8"
        plantings = [
            [Planting(step=0, slot=0, blueprint="curve", blend="gate"), Planting(step=1, slot=1, blueprint=size)]
            for size in sizes
        ]
        with GrowthEnv(small_config(*overrides, *more)) as env:
            episodes = play(env.start(env.instances("train", range(4))), FixedSchedules(plantings))
            inputs = [env.setup.task.example_batch(instance)[0] for instance in episodes.instances]
            runs.append((episodes, [episodes.deliver(number)(x) for number, x in enumerate(inputs)]))
    (ours, our_outputs), (theirs, their_outputs) = runs
    assert ours.state.blended.all() and len(ours.added_parameters.unique()) == 4
    torch.testing.assert_close(ours.losses, theirs.losses, atol=1e-3, rtol=0)
    torch.testing.assert_close(our_outputs, their_outputs, atol=1e-2, rtol=0)
    for name in ("train_loss", "gradient_norm", "sensors"):
        torch.testing.assert_close(getattr(ours.now, name), getattr(theirs.now, name), atol=5e-3, rtol=5e-3)


class PartlyUnsupported(Mixed):
    """The second host has a softmax, and is also the one regression and the one with a learning rate of its own."""

    def new_host(self, instance):
        if instance.architecture == 1:
            return nn.Sequential(nn.Linear(24, 8), nn.ReLU(), nn.Linear(8, 8), nn.Softmax(1), nn.Linear(8, 1))
        return super().new_host(instance)

    def splits(self, instance):
        parts = vars(super().splits(instance)).values()
        return Splits(*(Arrays(p.inputs, p.inputs[:, 0]) if instance.architecture == 1 else p for p in parts))

    def objective_of(self, instance):
        return Regression() if instance.architecture == 1 else self.objective

    def rate_scale(self, instance):
        return 0.5 if instance.architecture < 2 else 1


def test_auto_gives_each_host_the_engine_that_can_take_it(caplog):
    overrides = (*synthetic(), "task.loader=test_compiled.PartlyUnsupported", "slots.names=[width]", "env.workers=1")
    schedule, runs = FixedSchedules([[Planting(step=0, slot=0, blueprint="widen")]]), []
    for engine in ("auto", "loop"):
        with caplog.at_level(logging.INFO), GrowthEnv(small_config(*overrides, f"env.engine={engine}")) as env:
            episodes = play(env.start(env.instances("train", range(6))), schedule)
            data = env.setup.task.splits(episodes.instances[5]).validation
            error = (episodes.deliver(5)(data.inputs)[:, 0] - data.targets).square().mean()
            explained = 100 - 100 * error / data.targets.var(correction=0)
            assert episodes.now.quality[5].item() == pytest.approx(explained.item(), abs=0.01)
            runs.append(episodes)
    assert caplog.text.count("Some hosts train on the loop engine") == 1 and "softmax" in caplog.text
    assert runs[0].engine._names == ["compiled", "loop", "compiled", "compiled", "compiled", "loop"]
    torch.testing.assert_close(runs[0].losses, runs[1].losses, atol=2e-3, rtol=0)
    with pytest.raises(EsperError, match=r"env\.engine=compiled cannot be used.*softmax"):
        GrowthEnv(small_config(*overrides, "env.engine=compiled"))


def test_a_host_with_a_hook_on_a_weight_goes_to_the_loop(monkeypatch):
    def masked(*_):
        host = pooled_cnn(2, 4)
        host.head.weight.register_hook(torch.zeros_like)
        return host

    monkeypatch.setattr(Synthetic, "new_host", masked)
    choice = GrowthEnv(small_config(*synthetic())).setup.choice
    assert choice.name == "loop" and choice.why.count("hook on its gradient") == 2


def test_auto_leaves_a_large_host_to_torch(caplog, monkeypatch):
    assert GrowthEnv(small_config(*synthetic())).setup.choice.name == "compiled"
    monkeypatch.setattr(Synthetic, "new_host", lambda *_: pooled_cnn(2, 4, (256, 512, 8)))
    with caplog.at_level(logging.INFO):
        assert GrowthEnv(small_config(*synthetic(), "actions.blueprints=[norm]")).setup.choice.name == "fused"
    assert "Not compiled: torch's own kernels are faster" in caplog.text


def test_auto_counts_the_lanes_that_a_small_batch_leaves_empty_and_the_weights_of_an_embedding():
    check_size(nn.Linear(1, 1), 20e6, batch_size=16, cores_each=1)
    with pytest.raises(Unsupported, match="faster"):
        check_size(nn.Linear(1, 1), 20e6 / 8, batch_size=1, cores_each=1)
    with pytest.raises(Unsupported, match="faster"):
        check_size(nn.Embedding(50_000, 64, device="meta"), 0, batch_size=16, cores_each=1)


def rows(count):
    x = torch.randn(count, 6)
    return x, (x[:, 0] * x[:, 1] > 0).long()


def one_cycle(optimizer, total):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.003, total_steps=total)  # it cycles a beta too


CALLS = {
    "tensors": lambda: (mlp(6, 2), rows(100), rows(50), {}),
    "loaders with a short last batch, AdamW and a scheduler": lambda: (
        nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.BatchNorm1d(9), nn.Linear(9, 9), nn.SiLU(), nn.Linear(9, 2)),
        *(DataLoader(TensorDataset(*rows(count)), 24, shuffle=True) for count in (100, 50)),
        {"optimizer": torch.optim.AdamW, "scheduler": one_cycle, "batches_per_step": 7},
    ),
    "a regression with a loss of its own": lambda: (
        mlp(6, 1),
        *((x := torch.randn(count, 6), x[:, 0] * x[:, 1]) for count in (100, 50)),
        {"loss": lambda output, y: F.mse_loss(output.squeeze(-1), y)},
    ),
    "a frozen host and a metric": lambda: (
        mlp(6, 2),
        rows(100),
        rows(50),
        {"freeze_host": True, "metric": (lambda output, y: (output.argmax(1) == y).float().mean(), "max")},
    ),
}


def assert_same_history(ours, theirs):
    for our_row, their_row in zip(ours.rows, theirs.rows, strict=True):
        close = {
            key: pytest.approx(value, rel=1e-4, abs=1e-4) for key, value in their_row.items() if type(value) is float
        }
        assert our_row == their_row | close


@pytest.mark.parametrize("call", CALLS)
def test_grow_equals_its_loop(call):
    model, train, val, options = CALLS[call]()
    options |= {
        "slots": [next(name for name, each in model.named_modules() if type(each) is nn.Linear), "input"],
        "compare": True,
    }
    ours, theirs = (
        grow(model, train, val, "mlp", "curve", engine=engine, **options) for engine in ("compiled", "loop")
    )
    assert ours.rows[-1]["seeds"] == 2
    assert_same_history(ours, theirs)
    weights = [{k: v for k, v in each.model.state_dict().items() if "extra_state" not in k} for each in (ours, theirs)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("label", [-1, 2])
def test_a_label_that_the_head_lacks_is_an_error_even_with_a_loss_of_ones_own(label):
    x, y = rows(200)
    y[150] = label
    with pytest.raises(esper.EsperError, match=f"A label is {label}, but the model has classes 0 to 1"):
        grow(mlp(6, 2), (x, y), rows(32), steps=1, batches_per_step=None, loss=nn.CrossEntropyLoss())


class Images(torch.utils.data.Dataset):
    def __init__(self, size, noise=0):
        self.size, self.noise, self.pixels = size, noise, torch.randn(40, 1, 8, 8, generator=torch.Generator())

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.pixels[index, :, : self.size, : self.size] + self.noise * torch.randn(1), index % 2


def resized_by_on_step():
    train, val = Images(6), Images(6)

    def enlarge(row):
        train.size = val.size = 8

    return train, val, {"on_step": enlarge, "compare": False}


ODD_DATA = {
    "validation at another size": lambda: (Images(6), Images(8), {}),
    "random validation": lambda: (Images(6), Images(6, noise=1), {}),
    "resized by on_step": resized_by_on_step,
    "weights in validation only": lambda: (Images(8), (Images(8).pixels, torch.arange(40) % 2, torch.arange(40.0)), {}),
}


@pytest.mark.parametrize("case", ODD_DATA)
def test_data_that_varies_gives_what_the_loop_gives(case, caplog):
    def at_most_64(x):
        assert len(x) <= 64
        return x

    pooled = nn.Conv2d(1, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model, results = nn.Sequential(*pooled, nn.Linear(4, 4), nn.Tanh(), Calling(at_most_64), nn.Linear(4, 2)), []
    for engine in ("auto", "loop"):
        train, val, options = ODD_DATA[case]()
        with caplog.at_level(logging.INFO):
            results.append(grow(model, train, val, "mlp", slots=["4"], steps=3, engine=engine, **options))
    assert "Training on the compiled engine" in caplog.text
    assert_same_history(*results)


def masking(weights):
    weights[0].register_hook(torch.zeros_like)
    return torch.optim.Adam(weights)


def clamping(weights):
    optimizer = torch.optim.Adam(weights)
    step = optimizer.step
    optimizer.step = lambda: (step(), weights[0].data.clamp_(-0.1, 0.1))
    return optimizer


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"optimizer": partial(torch.optim.SGD, lr=0.1)}, "the optimizer is SGD"),
        ({"optimizer": masking}, "a hook on its gradient"),
        ({"optimizer": clamping}, "`step` has been replaced"),
        ({"loss": nn.CrossEntropyLoss(label_smoothing=0.1)}, "label_smoothing"),
        ({"loss": lambda output, y: 2 * F.cross_entropy(output, y)}, "cannot be compiled"),
        ({"loss": lambda output, y: F.cross_entropy(output, 1 - y)}, "cannot be compiled"),
    ],
)
def test_grow_says_why_it_stays_in_torch(options, reason, caplog):
    with caplog.at_level(logging.INFO):
        grow(mlp(6, 2), rows(32), rows(32), steps=1, **options)
    assert "Training in PyTorch" in caplog.text and reason in caplog.text
    with pytest.raises(esper.EsperError, match=reason):
        grow(mlp(6, 2), rows(32), rows(32), steps=1, engine="compiled", **options)


def test_grow_goes_on_in_torch_with_a_seed_that_has_no_compiled_form(monkeypatch, caplog):
    soft = replace(
        BLUEPRINTS["mlp"], name="soft", build=lambda site: nn.Sequential(nn.Softmax(1), BLUEPRINTS["mlp"].build(site))
    )
    monkeypatch.setitem(BLUEPRINTS, "soft", soft)
    model, train, val = mlp(6, 2), rows(100), rows(50)
    with caplog.at_level(logging.INFO):
        ours, theirs = (grow(model, train, val, "mlp", "soft", engine=engine) for engine in ("auto", "loop"))
    assert "Training on the compiled" in caplog.text and "blueprint soft cannot be compiled" in caplog.text
    assert_same_history(ours, theirs)


def test_a_damaged_or_unwritable_cache_only_costs_time(tmp_path, monkeypatch, capsys):
    path, compilations = tmp_path / "kernels" / "code.o", []
    monkeypatch.setattr(library, "cache_file", lambda: path)
    monkeypatch.setattr(library, "_compile", lambda: compilations.append(1) or b"machine code")

    def compiles():
        compilations.clear()
        assert library._machine_code() == b"machine code"
        assert ("compiling" in capsys.readouterr().err) == bool(compilations)
        return bool(compilations)

    assert compiles() and not compiles()
    for damage in (lambda stored: stored[:-1] + b"?", lambda stored: stored[:20], lambda stored: b""):
        path.write_bytes(damage(path.read_bytes()))
        assert compiles() and not compiles()
    path = path / "below a file" / "code.o"  # which even root cannot write
    assert compiles() and compiles()


@pytest.mark.slow
def test_the_first_use_needs_no_c_compiler_and_the_second_no_numba(tmp_path):
    environment = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PATH": "", "PYTHONPROFILEIMPORTTIME": "1"}
    first, second = (
        command("run", "debug=smoke", *synthetic(), "logger=none", cwd=tmp_path, env=environment) for _ in range(2)
    )
    assert first.returncode == second.returncode == 0
    assert [("is compiling" in run.stderr, " numba.core" in run.stderr) for run in (first, second)] == [
        (True, True),
        (False, False),
    ]


@pytest.mark.slow
def test_the_kernels_for_the_other_width_of_register_are_right_too(tmp_path):
    script = (
        "import sys, pytest, esper.compiled.format as format; format.IS_WIDE = not format.IS_WIDE; "
        f"sys.exit(pytest.main([{__file__!r}, '-k', 'test_convolutions or test_linear']))"
    )
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert list(tmp_path.glob("esper/kernels/*.o"))
