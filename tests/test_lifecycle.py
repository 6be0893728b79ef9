from dataclasses import replace
from itertools import product

import pytest
import torch
from helpers import small_config
from hypothesis import given
from hypothesis import strategies as st

from esper.controllers.sampling import Logits, decide, sampled
from esper.lifecycle.actions import HEADS, Op
from esper.lifecycle.masks import legal_actions
from esper.lifecycle.state import SlotState, Stage, stage_one_hot
from esper.lifecycle.transitions import RAMPS, transition

CONFIG = small_config()
GATES = CONFIG.env.lifecycle
S = Stage
# Every move that one step may make.
MOVES = {
    S.DORMANT: {S.DORMANT, S.GERMINATED},
    S.GERMINATED: {S.TRAINING},
    S.TRAINING: {S.TRAINING, S.BLENDING, S.PRUNED},
    S.BLENDING: {S.BLENDING, S.HOLDING, S.PRUNED},
    S.HOLDING: {S.HOLDING, S.BLENDING, S.FOSSILIZED},
    S.FOSSILIZED: {S.FOSSILIZED},
    S.PRUNED: {S.EMBARGOED},
    S.EMBARGOED: {S.EMBARGOED, S.RESETTING},
    S.RESETTING: {S.DORMANT},
}
EFFECT = {
    Op.GERMINATE: {S.GERMINATED},
    Op.ADVANCE: {S.BLENDING},
    Op.SET_ALPHA_TARGET: {S.BLENDING},
    Op.FOSSILIZE: {S.FOSSILIZED},
    Op.PRUNE: {S.PRUNED, S.BLENDING},
}


def masks_of(state, heads=CONFIG.actions):
    return legal_actions(state, torch.ones(*state.stage.shape, 4, dtype=torch.bool), GATES, heads)


def walk(actions):
    state, states = SlotState.empty(1, 1), []
    for row in actions:
        chosen = torch.tensor([[*row, *[0] * (len(HEADS) - len(row))]])
        assert masks_of(state).allows(chosen).all()
        state = transition(state, chosen, GATES)
        state = replace(state, healthy=state.active, measured=state.blended)
        states.append((Stage(state.stage.item()), round(state.alpha.item(), 3)))
    return states


def test_a_seed_blends_in_is_retargeted_fades_out_and_frees_its_slot():
    wait, to_one, to_half = [Op.WAIT], [0, 0, 0, 0, 0, 2], [0, 0, 0, 0, 0, 0]
    actions = [[Op.GERMINATE], wait, [Op.ADVANCE, *to_one], wait, wait, [Op.SET_ALPHA_TARGET, *to_half], wait, wait]
    assert walk([*actions, [Op.PRUNE], *[wait] * 6]) == [
        (S.GERMINATED, 0), (S.TRAINING, 0), (S.BLENDING, 0.333), (S.BLENDING, 0.667), (S.HOLDING, 1),
        (S.BLENDING, 0.833), (S.BLENDING, 0.667), (S.HOLDING, 0.5), (S.BLENDING, 0.333), (S.BLENDING, 0.167),
        (S.PRUNED, 0), (S.EMBARGOED, 0), (S.EMBARGOED, 0), (S.RESETTING, 0), (S.DORMANT, 0),
    ]  # fmt: skip


@given(st.integers(0, 2**31), st.sampled_from(list(RAMPS)), st.sampled_from([{}, {"tempo": 3}, {"alpha_target": 1}]))
def test_any_legal_sequence_succeeds_and_keeps_the_invariants(seed, ramp, fixed):
    draw = torch.Generator().manual_seed(seed)
    state, heads = SlotState.empty(16, 3), CONFIG.actions.model_copy(update=fixed)
    for _ in range(40):
        masks = masks_of(state, heads)
        logits = Logits(*(3 * torch.randn(mask.shape, generator=draw) for mask in vars(masks).values()))
        chosen = decide(logits, masks, sampled(torch.rand(16, len(HEADS), generator=draw))).action
        assert masks.allows(chosen).all()
        new = transition(state, chosen, GATES.model_copy(update={"ramp": ramp}))
        for before, after in zip(state.stage.flatten().tolist(), new.stage.flatten().tolist(), strict=True):
            assert after in MOVES[before]
        for env, (op, slot, *_) in enumerate(chosen.tolist()):
            assert op == Op.WAIT or new.stage[env, slot].item() in EFFECT[op]
        assert ((new.alpha >= 0) & (new.alpha <= 1)).all()
        assert new.blended.equal(torch.isin(new.stage, torch.tensor([S.BLENDING, S.HOLDING, S.FOSSILIZED])))
        assert new.active.equal(new.blueprint >= 0)
        assert (new.alpha == state.alpha)[new.stage == S.FOSSILIZED].all()
        assert not (state.unstable & ~new.fading & (new.stage == S.BLENDING) & (new.age == 1) & (new.tempo == 3)).any()
        coin = torch.rand(3, 16, 3, generator=draw)
        state = replace(
            new, healthy=new.active & (coin[0] < 0.8), unstable=new.active & (coin[1] < 0.3), measured=new.blended
        )


@pytest.mark.parametrize(("dwell", "first_legal_age"), [(1, 1), (1.5, 2), (2, 3)])
def test_advance_waits_for_the_dwell_and_for_healthy_gradients(dwell, first_legal_age):
    for age, healthy in product(range(1, 5), (False, True)):
        state = SlotState.empty(1, 1, S.TRAINING)
        state.age[:], state.dwell[:], state.healthy[:] = age, dwell, healthy
        assert masks_of(state).op[0, Op.ADVANCE] == (healthy and age >= first_legal_age)


def test_fossilizing_needs_a_measured_contribution():
    assert not masks_of(SlotState.empty(1, 1, S.HOLDING)).op[0, Op.FOSSILIZE]


def test_heads_that_an_op_does_not_read_may_hold_anything():
    masks = masks_of(SlotState.empty(3, 1))
    actions = torch.tensor(
        [[Op.WAIT, *[99] * 7], [Op.GERMINATE, 0, 0, 0, 0, 0, -5, 99], [Op.GERMINATE, 0, 4, *[0] * 5]]
    )
    assert masks.allows(actions).tolist() == [True, True, False]


def test_five_is_not_a_stage():
    assert stage_one_hot(torch.tensor([S.HOLDING])).nonzero().tolist() == [[0, 5]]
    with pytest.raises(ValueError, match="Not a stage"):
        stage_one_hot(torch.tensor([5]))
