"""`grow` reports the loss that the user would compute, or refuses before it trains."""

import copy
import logging
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import accuracy, assert_equal, grow
from hypothesis import given, settings
from hypothesis import strategies as st
from models import blobs, counting, gpt2, mlp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.text import Perplexity

import esper
from esper.user.averaging import totals, watch

X, Y = blobs(70)
WEIGHTS = torch.arange(70) % 4 / 2
WRAPPERS = {
    "none": lambda model: model,
    "parallel": nn.DataParallel,
    "compiled": lambda m: torch.compile(m, backend="eager"),
}


@dataclass
class Output:
    loss: torch.Tensor
    logits: torch.Tensor


# How a model hands over its logits, given its hidden features and its own loss; and how a user takes them out again.
OUTPUTS = {
    "tensor": (lambda logits, hidden, loss: logits, lambda out: out),
    "softmax": (lambda logits, hidden, loss: logits.softmax(-1), torch.log),
    "log softmax": (lambda logits, hidden, loss: logits.log_softmax(-1), lambda out: out),
    "sigmoid": (lambda logits, hidden, loss: logits.sigmoid(), None),
    "hidden first": (lambda logits, hidden, loss: (hidden, logits), None),
    "pooled first": (lambda logits, hidden, loss: [hidden.flatten(), logits], lambda out: out[1]),
    "dict": (lambda logits, hidden, loss: {"hidden": hidden, "logits": logits}, lambda out: out["logits"]),
    "own dict": (lambda logits, hidden, loss: {"loss": loss, "logits": logits}, lambda out: out["logits"]),
    "own tuple": (lambda logits, hidden, loss: (logits, loss), lambda out: out[0]),
    "own object": (lambda logits, hidden, loss: Output(loss, logits), lambda out: out.logits),
}


class Generated(nn.Module):
    def __init__(self, output, tokens):
        super().__init__()
        self.output = output
        self.stem = nn.Embedding(32, 8) if tokens else nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8))
        self.body, self.head = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Dropout(0.1)), nn.Linear(8, 3)

    def compute(self, x, mask, labels):
        hidden = self.body(self.stem(x if mask is None else x * mask))
        logits = self.head(hidden)
        loss = None if labels is None else F.cross_entropy(logits.flatten(0, -2), labels.flatten(), label_smoothing=0.2)
        return OUTPUTS[self.output][0](logits, hidden, loss)


class Named(Generated):
    def forward(self, x, mask=None, labels=None):
        return self.compute(x, mask, labels)


class AnyKeyword(Generated):
    def forward(self, x, **kwargs):
        return self.compute(x, kwargs.get("mask"), kwargs.get("labels"))


class Forwarding(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


@settings(max_examples=60)
@given(
    kind=st.sampled_from([Named, AnyKeyword]),
    output=st.sampled_from(list(OUTPUTS)),
    wrapper=st.sampled_from([*WRAPPERS.values(), Forwarding]),
    form=st.sampled_from(["tuple", "dict", "loader"]),
    frozen=st.sampled_from([None, "stem", "host"]),
    tokens=st.booleans(),
    masked=st.booleans(),
    ignored=st.sampled_from([0, 0.3, "batch"]),
    keep=st.booleans(),
)
def test_what_is_reported_is_true_of_the_model_that_comes_back(
    kind, output, wrapper, form, frozen, tokens, masked, ignored, keep, tmp_path_factory
):
    torch.manual_seed(0)
    x, y = (counting(70, 5), counting(70, 5) % 3) if tokens else (X, Y.clone())
    y[torch.rand(y.shape) < ignored if ignored != "batch" else slice(16, 32)] = -100
    inputs = {"x": x} | ({"mask": (torch.rand(x.shape) < 0.7).to(x.dtype)} if masked else {})
    data = inputs | {"labels": y}
    if form == "loader":
        data = DataLoader([{name: value[row] for name, value in data.items()} for row in range(70)], 16)
    elif form == "tuple" and (kind is Named or not masked):
        data = (*inputs.values(), y)
    model = wrapper(inner := kind(output, tokens))
    inner.stem.requires_grad_(frozen != "stem")
    before, steps = copy.deepcopy(model.state_dict()), []
    options = {"freeze_host": frozen == "host", "steps": 5, "on_step": steps.append, "seed_lr": 0.02}
    if OUTPUTS[output][1] is None:
        with pytest.raises(esper.EsperError, match="Pass `loss`"):
            grow(model, data, data, **options)
        assert not steps
        return
    result = grow(model, data, data, *["mlp"] * keep, **options)

    folder = tmp_path_factory.mktemp("saved")
    result.save(folder)
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        logits, rebuilt = (OUTPUTS[output][1](each(**inputs)) for each in (result.model, esper.rebuild(model, folder)))
    loss = F.cross_entropy(logits.flatten(0, -2), y.flatten(), label_smoothing=0.2 * output.startswith("own"))
    assert (result.loss, result.quality) == pytest.approx((loss.item(), accuracy(logits, y)), abs=1e-4)
    assert (len(result.plan) == 1 if keep else result.quality >= result.quality_before) and not result.rollbacks
    assert type(result.model).__name__ == type(model).__name__ and inner.training
    assert_equal(rebuilt, logits)
    assert_equal(model.state_dict(), before)


def lora(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))


@pytest.mark.parametrize("wrap", [WRAPPERS["parallel"], WRAPPERS["compiled"], lora, Forwarding])
def test_a_wrapped_causal_model_is_judged_by_its_own_loss(wrap):
    model, data = wrap(gpt2()[0]), {"input_ids": counting(), "labels": counting()}
    result = grow(model, data, data, "mlp", steps=4)
    with torch.compiler.set_stance("force_eager"):
        output = result.model(**data)
    assert result.loss == pytest.approx(output.loss.item(), abs=1e-5) and result.loss < result.loss_before
    assert result.quality == pytest.approx(accuracy(output.logits[:, :-1], counting()[:, 1:]))


def test_labels_that_are_the_inputs_are_refused_without_a_loss():
    model = nn.Sequential(nn.Embedding(32, 8), nn.Linear(8, 8), nn.Linear(8, 32))
    with pytest.raises(esper.EsperError, match="would learn to copy"):
        grow(model, (counting(), counting()), (counting(), counting()))


PADDED = counting(70) % 3 + 1 - (counting(70) % 3 + 1) * (torch.arange(12) > torch.arange(70)[:, None] // 6)
LOSSES = {
    "class weights": (lambda z, y: F.cross_entropy(z.mT, y, torch.tensor([1.0, 2, 5, 9])), 1),
    "padding": (lambda z, y: nn.CrossEntropyLoss(ignore_index=0)(z.mT, y), 1),
    "by hand": (lambda z, y: (F.cross_entropy(z.mT, y, reduction="none") * (y > 0)).sum() / (y > 0).sum(), 1),
    "with a penalty": (lambda z, y: 0.1 * torch.ones(9).sum() + F.cross_entropy(z.mT, y, ignore_index=0), 1),
    "sum": (lambda z, y: F.cross_entropy(z.mT, y, reduction="sum"), 70),
    "half a sum": (lambda z, y: (z[..., 0] - y).square().sum() / 2, 70),
    "stacked terms": (lambda z, y: torch.stack([F.cross_entropy(z.mT, y), z.square().mean()]).sum(), 1),
    "a sum of means": (lambda z, y: (z[..., 0] - y).square().mean(0).sum(), 1),
    "times a reciprocal": (lambda z, y: F.cross_entropy(z.mT, y, reduction="sum") * (1 / len(y)), 1),
    "mean": (lambda z, y: (z[..., 0] - y).abs().mean(), 1),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_average_over_uneven_batches_is_that_of_one_large_batch(name):
    (loss, examples), logits = LOSSES[name], torch.randn(70, 12, 4) * torch.arange(70)[:, None, None] / 20
    batches = zip(logits.split(32), PADDED.split(32), strict=True)
    summed, weight, *_ = np.sum([totals(*watch(lambda: loss(z, y), len(y)), len(y)) for z, y in batches], 0)
    assert summed / weight == pytest.approx(loss(logits, PADDED).item() / examples, rel=1e-5)


def test_a_summed_loss_is_stated_for_each_example():
    result = grow(mlp()[0], (X, Y), (X, Y), loss=nn.CrossEntropyLoss(reduction="sum"), steps=2)
    assert result.loss == pytest.approx(F.cross_entropy(result.model(X), Y).item()) and "mean per example" in str(
        result
    )


def weighted(logits, labels, weights):
    return (F.cross_entropy(logits, labels, reduction="none") * weights).sum() / weights.sum()


SOFT = F.one_hot(Y) * 0.7 + 0.1
NAMES = np.array(["ant", "mole", "zebra"])[Y]


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        ((X, SOFT), {}, lambda z: F.cross_entropy(z, SOFT)),
        ((X, F.one_hot(Y)), {}, lambda z: F.cross_entropy(z, Y)),
        ((X, Y, WEIGHTS), {}, lambda z: weighted(z, Y, WEIGHTS)),
        ({"input": X, "y": Y, "sample_weight": WEIGHTS}, {}, lambda z: weighted(z, Y, WEIGHTS)),
        (DataLoader(TensorDataset(X, Y, WEIGHTS), 16), {"loss": weighted}, lambda z: weighted(z, Y, WEIGHTS)),
        (
            (X, Y, WEIGHTS),
            {"loss": lambda z, y, weights=None: weighted(z, y, weights)},
            lambda z: weighted(z, Y, WEIGHTS),
        ),
        ((X, NAMES), {}, lambda z: F.cross_entropy(z, Y)),
        ((X, NAMES.astype(object)), {"loss": nn.CrossEntropyLoss()}, lambda z: F.cross_entropy(z, Y)),
        (DataLoader([*zip(X, NAMES.tolist(), strict=True)], 16), {}, lambda z: F.cross_entropy(z, Y)),
        (
            (X, F.one_hot(Y)),
            {"loss": F.binary_cross_entropy_with_logits},
            lambda z: F.binary_cross_entropy_with_logits(z, F.one_hot(Y).float()),
        ),
    ],
)
def test_soft_labels_sample_weights_and_text_labels(data, options, expected):
    result = grow(mlp()[0], data, data, steps=2, **options)
    assert result.loss == pytest.approx(expected(result.model(X)).item(), abs=1e-5) and result.step


def test_text_labels_are_listed_in_the_order_of_the_classes():
    assert grow(mlp()[0], (X, NAMES), (X, NAMES), steps=1).labels == ["ant", "mole", "zebra"]


def test_integer_features_are_converted_and_entries_left_out_are_announced(caplog):
    data = {"features": (3 * X).int(), "name": NAMES, "label": Y}
    with caplog.at_level(logging.WARNING):
        result = grow(mlp()[0], data, data, steps=2)
    assert result.loss == pytest.approx(F.cross_entropy(result.model(data["features"].float()), Y).item(), abs=1e-5)
    assert "does not take 'name'" in caplog.text and "converted" in caplog.text


def test_a_loss_that_would_broadcast_its_targets_is_refused():
    model = nn.Sequential(nn.Linear(12, 8), nn.ReLU(), nn.Linear(8, 1))
    with pytest.raises(esper.EsperError, match="Using a target size"):
        grow(model, (X, X[:, 0]), (X, X[:, 0]), loss=F.mse_loss)


def test_a_softmax_in_eval_mode_only():
    class Served(nn.Sequential):
        def forward(self, x):
            return super().forward(x) if self.training else super().forward(x).softmax(1)

    model = mlp()[0]
    served, plain = (grow(each, (X, Y), (X, Y), steps=2) for each in (Served(*model), model))
    assert served.loss == pytest.approx(plain.loss, abs=1e-5)


def test_a_model_that_takes_the_whole_dict_and_returns_its_loss():
    class Whole(nn.Sequential):
        def forward(self, sample):
            return F.cross_entropy(super().forward(sample["pixels"]), sample["label"])

    data = {"pixels": X, "label": Y}
    result = grow(Whole(*mlp()[0]), data, data, steps=2)
    assert result.loss == pytest.approx(result.model(data).item(), abs=1e-5) and result.metric == "accuracy"


def test_sample_weights_that_could_be_labels_after_an_optional_input_are_refused():
    with pytest.raises(esper.EsperError, match="ambiguous"):
        grow(Named("tensor", tokens=False), (X, Y, torch.ones(70)), (X, Y, torch.ones(70)))


def test_a_causal_models_metric_gets_the_labels_as_its_loss_shifted_them():
    data = {"input_ids": counting(), "labels": counting()}
    result = grow(gpt2()[0], data, data, steps=2, metric=Perplexity())
    assert result.step and result.quality == pytest.approx(result.model(**data).loss.exp().item(), rel=1e-4)
