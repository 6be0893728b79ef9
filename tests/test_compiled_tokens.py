"""Embeddings, attention and a label for each token, in the compiled kernels."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from helpers import Synthetic, grow, small_config, synthetic
from hypothesis import given, settings
from hypothesis import strategies as st
from test_compiled import (
    Calling,
    assert_matches_autograd,
    assert_same_gradients,
    assert_same_history,
    batches,
    compiled,
)
from torch import nn

from esper.common.errors import EsperError
from esper.common.randomness import seeded
from esper.compiled.host import Examples, Readings, run_jobs
from esper.compiled.ops import Unsupported
from esper.controllers.schedule import FixedSchedules, Planting
from esper.env.episodes import play
from esper.env.vector import GrowthEnv
from esper.growth.sites import Mixing
from esper.tasks.base import Arrays, Splits
from esper.tasks.hosts import CausalTransformer
from esper.tasks.objectives import Classification

attend, counts = F.scaled_dot_product_attention, st.integers(1, 6)


def counting(examples, length=5):
    """Each sequence goes up in steps of its own size, modulo 11, and the labels are the next tokens."""
    tokens = (torch.randint(11, (examples, 1)) + torch.randint(3, (examples, 1)) * torch.arange(length + 1)) % 11
    return tokens[:, :-1], tokens[:, 1:].clone()


@given(st.lists(counts, min_size=1, max_size=2), counts, st.booleans(), st.sampled_from([None, 0.3, 30]), batches)
def test_attention(positions, width, causal, scale, examples):
    def attention(x):
        query, key, value = x[..., :width], x[..., 1:, width : 2 * width], x[..., 1:, 2 * width :]
        return attend(query, key, value, is_causal=causal, scale=scale)

    assert_matches_autograd(Calling(attention), (*positions[:-1], positions[-1] + 1, 2 * width + 3), examples)


def test_a_later_token_that_is_not_finite_reaches_no_earlier_one():
    host, x = Calling(lambda x: attend(x, x, x, is_causal=True)[:, :2]), torch.randn(4, 3, 2)
    batch, error = (x, host(x)), lambda host, batch: F.mse_loss(host(batch[0]), batch[1])
    host.unused = nn.Parameter(torch.zeros(1))
    ours, readings = compiled(host, error, batch), Readings(1, 0, 0)
    x[:, 2] = torch.nan
    run_jobs([ours.validation_job(Examples.of(batch), [], readings, 0)])
    assert readings.totals[0, 0].tolist() == pytest.approx([0, 0, 4], abs=1e-10)


POSITIONS = [
    lambda tokens, table: table.weight[: tokens.shape[1]],
    lambda tokens, table: table.weight[None, 1 : 1 + tokens.shape[1]],
    lambda tokens, table: table(torch.arange(tokens.shape[1], device=tokens.device)),
    lambda tokens, table: table(torch.arange(2, 2 + tokens.shape[1]).unsqueeze(0).expand_as(tokens)),
]
LOSSES = [Classification(), lambda host, batch: F.cross_entropy(host(batch[0]).transpose(1, 2), batch[1])]


@settings(max_examples=30)
@given(st.data(), counts, st.integers(1, 20), st.sampled_from([None, 0, -2]), st.booleans(), batches)
def test_embeddings_and_a_label_for_each_token(data, length, width, padding, tied, examples):
    positions, objective, dtype = (
        data.draw(st.sampled_from(each)) for each in (POSITIONS, LOSSES, [torch.int64, torch.int32, torch.uint8])
    )
    embedding, head = nn.Embedding(11, width, padding), nn.Linear(width, 11)
    head.weight = embedding.weight if tied else head.weight
    host = Calling(
        lambda x, embedding, table, head: head((embedding(x.long()) + positions(x, table)).tanh()),
        *(embedding, nn.Embedding(9, width), head),
    )
    tokens, labels = counting(examples, length)
    labels[1::3, length // 2 :] = -100
    assert_same_gradients(host, objective, (tokens.to(dtype), labels))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x, e: e((x + 1)[:, :]), "float32 examples"),
        (lambda x, e: e(x.to(torch.uint8).long()), "float32 examples"),
        (lambda x, e: F.embedding(x, e.weight, max_norm=1), "rescales"),
        (lambda x, e: F.embedding(x, e.weight, sparse=True), "sparse"),
        (lambda x, e: F.embedding(x, e.weight[:]), "neither a parameter nor a buffer"),
        (lambda x, e: e(x) + e(torch.arange(len(x)))[:, None], "a weight or a constant"),
        (lambda x, e: e(x) + F.embedding(torch.arange(5), e.weight, 0), "a weight or a constant"),
        (lambda x, e: attend(*[e(x)] * 3, dropout_p=0.1), "dropout"),
        (lambda x, e: attend(*[e(x)] * 3, e.weight[:5, :5]), "a mask"),
        (lambda x, e: attend(*[e(x).repeat(1, 70, 1)] * 3)[:, :5], "too many tokens"),
        (lambda x, e: e(x).transpose(0, 1), "off the first axis"),
    ],
)
def test_what_the_kernels_would_get_wrong_is_refused_by_name(function, reason):
    with pytest.raises(Unsupported, match=reason):
        compiled(Calling(function, nn.Embedding(11, 11)), Classification(), counting(8))


@pytest.mark.parametrize(("column", "token", "last"), [(0, 3, 2), (1, 11, 10), (1, -1, 10)])
def test_a_token_that_its_embedding_lacks_never_reaches_the_kernels(column, token, last):
    host = Calling(lambda x, a, b: a(x[:, 0]) + b(x[:, 1]) * x[:, 2:], nn.Embedding(3, 2), nn.Embedding(11, 2))
    batch = torch.tensor([[2, 10, -99], [0, 0, 99]]), torch.tensor([0, 1])
    job = partial(compiled(host, Classification(), batch).validation_job, probed=[], readings=Readings(1, 0, 0), env=0)
    job(Examples.of(batch))
    batch[0][1, column] = token
    with pytest.raises(EsperError, match=f"A token is {token}, but its embedding has tokens 0 to {last}\\."):
        job(Examples.of(batch))


class Counting(Synthetic):
    mixing = Mixing.CAUSAL

    def splits(self, instance):
        with seeded("counting"):
            return Splits(*(Arrays(*counting(count)) for count in (200, 50, 50)))

    def new_host(self, instance):
        return CausalTransformer(11, 8, 8, 2)


def test_a_transformer_with_every_seed_that_fits_it_equals_the_loop():
    overrides = (*synthetic(), "task.loader=test_compiled_tokens.Counting", "slots.names=[embedding,blocks.0,width]")
    pairs = ("self_attention", "short_conv"), ("lora", "self_attention"), ("norm", "mlp"), ("lora_large", "mlp_small")
    schedules = [
        [
            *(Planting(step=0, slot=n, blueprint=name, blend=("gate", "add")[n]) for n, name in enumerate(pair)),
            Planting(step=1, slot=2, blueprint="widen_small"),
        ]
        for pair in pairs
    ]
    runs = []
    for engine in ("compiled", "loop"):
        with GrowthEnv(small_config(*overrides, f"env.engine={engine}", "env.param_budget=99999")) as env:
            runs.append(play(env.start(env.instances("train", range(4))), FixedSchedules(schedules)))
    ours, theirs = runs
    assert ours.state.blended.all() and (ours.losses[:, -1] < ours.losses[:, 0] - 0.2).all()
    torch.testing.assert_close(ours.losses, theirs.losses, atol=1e-3, rtol=0)
    torch.testing.assert_close(ours.now.quality, theirs.now.quality, atol=0.5, rtol=0)
    for name in ("train_loss", "gradient_norm", "sensors"):
        torch.testing.assert_close(getattr(ours.now, name), getattr(theirs.now, name), atol=5e-3, rtol=5e-3)


def test_grow_on_padded_sequences_equals_its_loop():
    model, train, val = CausalTransformer(11, 5, 8, 1), counting(100), counting(50)
    train[1][::3, 2:] = val[1][:20, 1:] = -100
    options = {"slots": ["embedding", "blocks.0"], "compare": True}
    ours, theirs = (
        grow(model, train, val, "self_attention", "mlp_small", engine=engine, **options)
        for engine in ("compiled", "loop")
    )
    assert ours.rows[-1]["seeds"] == 2
    assert_same_history(ours, theirs)
