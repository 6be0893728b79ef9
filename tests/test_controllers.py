import pytest
import torch
from helpers import small_config, small_env

from esper.common.errors import EsperError
from esper.config.loading import build
from esper.controllers.schedule import FixedSchedules, Planting
from esper.env.episodes import Moment, play
from esper.lifecycle.state import Stage

LONG = ("env.episode_length=25", "env.batches_per_step=2")


def history(name, *overrides, env_overrides=()):
    env = small_env(*LONG, *env_overrides)
    episodes = env.start(env.instances("train", range(4)))
    controller = build("controller", small_config(f"controller={name}", *overrides).controller)
    controller.reset(episodes.observe())
    while not episodes.done:
        episodes.step(controller.act(episodes.observe()))
        assert episodes.last_success.all()
    return episodes, Moment.stack(episodes.history, 1).state


@pytest.mark.parametrize("name", ["none", "random", "heuristic", "fixed"])
@pytest.mark.parametrize("limits", [(), ("actions=minimal", "env.param_budget=300")], ids=["free", "limited"])
def test_every_controller_acts_legally_within_the_budget(name, limits):
    episodes, state = history(name, env_overrides=limits)
    assert state.active.any() == (name != "none")
    used = torch.stack(
        [
            episodes.prices.seed_parameters(*pair)
            for pair in zip(state.blueprint.unbind(1), state.blend.unbind(1), strict=True)
        ],
        1,
    ).sum(-1)
    assert used.max() <= episodes.facts.budget.min()
    assert not limits or set(state.tempo[state.blended & ~state.fading].tolist()) <= {5}


def test_the_heuristic_waits_for_a_plateau_and_rotates():
    assert not history("heuristic", "controller.min_gain=-100", "controller.patience=1")[1].active.any()
    rules = ("controller.min_gain=100", "controller.patience=3", "controller.start_step=5", "controller.max_live=1")
    _, state = history("heuristic", *rules, "controller.first_slot=1")
    assert state.live.sum(-1).max() == 1
    assert (state.stage[0] == Stage.GERMINATED).nonzero().tolist()[0] == [6, 2]
    assert (state.stage[0] == Stage.GERMINATED).nonzero().tolist()[1][1] == 1


@pytest.mark.parametrize(("gate", "shut", "open_"), [("min_train_loss", 2, 0.01), ("max_gap", -1, 1)])
def test_the_heuristic_can_hold_back_by_the_training_loss_or_the_gap(gate, shut, open_):
    assert not history("heuristic", f"controller.{gate}={shut}")[1].active.any()
    assert history("heuristic", f"controller.{gate}={open_}")[1].stage.equal(history("heuristic")[1].stage)


def test_the_heuristic_keeps_a_seed_only_if_it_covers_its_rent():
    _, dear = history("heuristic", env_overrides=("reward.rent=1e6",))
    assert (dear.stage == Stage.PRUNED).any() and not (dear.stage == Stage.FOSSILIZED).any()
    assert (history("heuristic", env_overrides=("reward.rent=0",))[1].stage == Stage.FOSSILIZED).any()


def test_a_schedule_is_followed_to_the_step():
    env = small_env()
    schedule = FixedSchedules([[Planting(step=2, slot=-1, blueprint="norm", tempo=3, hold=1)]])
    stages = Moment.stack(play(env.start(env.instances("train", [0])), schedule).history, 1).state.stage
    assert stages[0, :, 2].tolist() == [1, 1, 1, 2, 3, 4, 4, 6, 6, 7, 7]
    with pytest.raises(EsperError, match="slot 3"):
        FixedSchedules([[Planting(step=0, slot=3, blueprint="norm")]]).reset(env.episodes.observe())
