import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import yaml
from helpers import command, grow
from test_evaluation import call
from test_run import run_here

from esper.analysis.arena import Arena, Played
from esper.analysis.controls import find_tuned, tune
from esper.analysis.evaluation import _checkpoints, compared, evaluate, grown_by_kind, lead_by_kind
from esper.analysis.journal import Journal
from esper.analysis.statistics import Units, paired_lead
from esper.callbacks.reward_normalization import RewardNormalization
from esper.common.errors import EsperError
from esper.compiled.library import cache_file
from esper.config.loading import compose, load_config, validate
from esper.config.schema import ApplyConfig, EvaluateConfig, TuneConfig
from esper.config.stored import inert
from esper.controllers.loading import SHIPPED_POLICY
from esper.controllers.policy_files import read_checkpoint
from esper.controllers.schedule import FixedSchedules, Planting
from esper.env.episodes import play
from esper.env.vector import GrowthEnv
from esper.growth.catalog import count_parameters
from esper.growth.plan import PlannedSeed
from esper.growth.sites import Role
from esper.tasks import cache
from esper.tasks.base import Arrays, Instance
from esper.tasks.hosts import mlp
from esper.tasks.suite import sources
from esper.tasks.suite.data import DATA_SETS, DataSet
from esper.tasks.suite.hosts import KINDS, Shape
from esper.tasks.suite.task import TRAIN_ROWS, Host, Suite, UntunedCnns, UntunedOnFeatures

BY_NAME = {each.name: each for each in DATA_SETS}
TINY = ("task=suite", "env.episode_length=6", "env.batches_per_step=1", "env.batch_size=16", "env.workers=1")
TINY += ("actions.blueprints=[widen,curve,short_conv]", "env.validation_examples=32")


def made_up(data_set):
    draw = torch.Generator().manual_seed(0)
    if data_set.hosts == ("transformer",):
        tokens = torch.randint(9, (500, 7), generator=draw)
        return Arrays(tokens[:, :-1], tokens[:, 1:])
    shape = {"mlp": (5,), "flat_1d": (1, 8), "flat_2d": (1, 4, 4)}[data_set.hosts[-1]]
    x = torch.randn(600, *shape, generator=draw)
    first = x.flatten(1)[:, 0]
    return Arrays(x, first if data_set.is_regression else (first > 0).long())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache") / "esper"


@pytest.fixture
def data(folder, monkeypatch):
    monkeypatch.setattr(cache, "user_cache_path", lambda name: folder)
    for each in DATA_SETS:
        if not each.path.exists():
            replace(each, read=lambda: made_up(each)).fetch()


def test_splits_share_no_input_and_are_scaled_by_the_training_rows_alone(data):
    x = torch.arange(100.0).repeat(2)[:, None] ** 2
    data_set = DataSet("repeats", 0, lambda: Arrays(x, 3 * x[:, 0]), is_regression=True)
    data_set.fetch()
    train, validation, test = data_set.load(torch.device("cpu"))
    assert [len(train), len(validation), len(test)] == [60, 20, 20]
    assert len(torch.cat([train.inputs, validation.inputs, test.inputs]).unique()) == 100
    for values in (train.inputs, train.targets):
        assert (values.mean().item(), values.std().item()) == pytest.approx((0, 1), abs=1e-5)
    assert abs(test.inputs.mean()) > 1e-3


def test_missing_data_or_a_misplaced_setting_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "user_cache_path", lambda name: tmp_path)
    with pytest.raises(EsperError, match="make suite"):
        Suite(load_config("task=suite"))
    with pytest.raises(EsperError, match="only task=suite has folds"):
        load_config("task.data.fold=1")
    for many in ("suite", "puzzles"):
        with pytest.raises(EsperError, match="grows one model"):
            validate(ApplyConfig, compose("apply", f"task={many}"))
    (tmp_path / "cookie").write_text("another text")
    monkeypatch.setattr(sources, "FORTUNES", tmp_path)
    with pytest.raises(EsperError, match="differs from the file"):
        sources.fortunes()


@pytest.mark.parametrize("fold", [0, 1, 2])
def test_a_fold_is_kept_out_of_training_and_validation_and_only_reported_on(data, fold):
    task = Suite(load_config("task=suite", f"task.data.fold={fold}"))
    drawn = {
        pool: Counter(task.data_set_of(task.instance(0, pool, index)) for index in range(340))
        for pool in ("train", "validation", "held_out")
    }
    assert drawn["train"].keys() == drawn["validation"].keys() == {each.name for each in DATA_SETS if each.fold != fold}
    assert drawn["held_out"] == dict.fromkeys(BY_NAME, 20)


def test_every_host_has_a_tuned_rate_and_its_share_of_the_rows(data):
    task = Suite(load_config("task=suite"))
    for each in DATA_SETS:
        for kind in each.hosts:
            for depth in KINDS[kind].depths:
                for rows in range(len(TRAIN_ROWS)):
                    low, between, high = (
                        task.rate_scale(Instance(0, rows, 0, Host(each, kind, depth, width).architecture))
                        for width in (8, 12, 16)
                    )
                    assert 0.049 < min(low, high) <= between + 1e-9 and between <= max(low, high) + 1e-9 < 36.5
    letter = Host(BY_NAME["letter"], "mlp", 2, 8).architecture
    scarce, other, full = (task.splits(Instance(0, *draw, letter)).train for draw in ((0, 0), (0, 1), (2, 0)))
    assert (len(scarce), len(full)) == (300, 360) and set(scarce.rows.tolist()) != set(other.rows.tolist())


def test_the_suite_as_users_train_has_one_rate_and_slots_on_features_alone(data):
    task = UntunedOnFeatures(load_config("task=suite"))
    for instance in task.architectures():
        assert task.rate_scale(instance) == 1
        assert [site.role for site in task.find_sites(instance)] == [Role.FEATURES] * 3


def test_the_cnns_alone_are_of_every_kind_and_keep_out_of_the_fold(data):
    task = UntunedCnns(load_config("task=suite", "task.data.fold=1"))
    instances = [task.instance(0, "train", index) for index in range(60)]
    assert set(map(task.kind_of, instances)) == {"pooled_1d", "flat_1d", "pooled_2d", "flat_2d"}
    assert set(map(task.fold_of, instances)) == {0, 2} and len(set(instances)) == 60


def test_a_host_is_resized_to_the_nearest_number_of_parameters():
    shape = Shape("mlp", 2, 8, (5,), 2)  # w² + 9w + 2 parameters
    assert [shape.parameters, shape.resized(2 * 138).width, shape.resized(1).width] == [138, 13, 1]
    for kind, inputs in (("flat_2d", (1, 14, 14)), ("pooled_1d", (1, 40)), ("transformer", (16,))):
        wider = Shape(kind, 2, 16, inputs, 10).resized(2 * Shape(kind, 2, 16, inputs, 10).parameters)
        assert count_parameters(wider.build()) / replace(wider, width=16).parameters == pytest.approx(2, abs=0.25)


def test_a_host_built_wider_pays_the_rent_of_its_extra_size_and_cost(data, tmp_path):
    config = validate(EvaluateConfig, compose("evaluate", *TINY, "controls=[none,wider,width_sweep]"))
    instance = Instance(0, 0, 0, Host(BY_NAME["diamonds"], "mlp", 2, 8).architecture)
    with GrowthEnv(config) as env:
        arena = Arena(config, env, [instance], "validation", Journal.begin(tmp_path / "journal", {}))
        results = arena.compare([SHIPPED_POLICY], [None])
    none, wider, sweep = (results[key][0, 0] for key in ("none", "wider", "width_sweep"))
    # At width w it has w² + 8w + 1 parameters, and w² + 6w products an example.
    assert wider.added_params == 274 - 129  # 13 wide
    assert (wider.quality - wider.score).item() == pytest.approx(1.5 * 145 / 129 + 0.1 * (247 / 112 - 1), abs=1e-4)
    assert sweep.score >= max(none.score, wider.score) and sweep.flops > 6 * none.flops


def test_each_data_sets_rewards_are_scaled_by_its_own_deviation(data):
    hosts = [Host(BY_NAME[name], "mlp", 2, 8) for name in ("letter", "magic", "ring")]
    env = GrowthEnv(load_config(*TINY, "env.group_size=1"))
    env.start([Instance(0, 0, 0, host.architecture) for host in hosts for _ in ("learner", "twin")])
    trainer, module = Mock(datamodule=Mock(env=env)), Mock(total=lambda sums: sums, metrics={})
    scaler, resumed = RewardNormalization(), RewardNormalization()
    rollout = Mock(reward=torch.tensor([[-10.0, 10], [-3, 3], [-0.1, 0.1]]))
    scaler.on_train_batch_start(trainer, module, rollout, 0)
    overall = ((100 + 9 + 0.01) / 3) ** 0.5
    assert rollout.reward[:, 1].tolist() == pytest.approx([1, 1, 0.1 / (overall / 4)])
    resumed.load_state_dict(scaler.state_dict())
    rollout.reward = torch.tensor([[-10.0, 10], [-4, 4], [0, 0]])
    resumed.on_train_batch_start(trainer, module, rollout, 1)
    assert rollout.reward[1, 1].item() == pytest.approx(4 / 12.5**0.5)


def test_an_optional_seed_goes_only_where_it_fits(data):
    hosts = [Host(BY_NAME["letter"], "mlp", 2, 8), Host(BY_NAME["fortunes"], "transformer", 1, 8)]
    instances, seed = (
        [Instance(0, 0, 0, host.architecture) for host in hosts],
        Planting(step=0, slot=1, blueprint="curve"),
    )
    with GrowthEnv(load_config(*TINY)) as env:
        episodes = play(env.start(instances), FixedSchedules([[seed.model_copy(update={"optional": True})]]))
        assert [[each.site for each in episodes.plan(number)] for number in (0, 1)] == [["input"], []]
        with pytest.raises(EsperError, match=r"plants curve at 'blocks\.0'"):
            play(env.start(instances), FixedSchedules([[seed]]))


def test_scores_average_over_data_sets_and_over_the_policies_that_count():
    def played(*rows):
        return Played(*[torch.tensor(rows)] * 7)

    results = {"policy": played([1.0, 3, 5, 10], [7.0, 7, 7, 20]), "none": played([0.0, 0, 0, 0])}
    counts = torch.tensor([[True, True, True, True], [False, False, False, True]])
    row = compared(results, Units(["a", "a", "a", "b"], counts))["controllers"]["none"]
    assert row["lead_by_data_set"] == {"a": 3, "b": 15} and row["lead"] == 9
    assert row["lead_low"] is row["lead_high"] is None
    assert paired_lead(torch.tensor([[2.0, torch.nan], [torch.nan, 4]]).repeat(1, 5)) == (3, 2, 4)


def test_the_lead_on_a_kind_of_host_averages_over_its_data_sets():
    gaps = torch.tensor([[1.0, 3, 8, 5]])
    assert lead_by_kind(gaps, ["a", "a", "b", "b"], ["mlp", "mlp", "mlp", "flat_1d"]) == {"flat_1d": 5, "mlp": 5}


def test_what_was_grown_is_counted_for_each_kind_of_host():
    widen, curve = PlannedSeed(site="width", blueprint="widen"), PlannedSeed(site="input", blueprint="curve")
    plans = [[[widen, curve], [], []], [[widen], [curve], [widen]]]
    assert grown_by_kind(plans, ["mlp", "mlp", "flat_1d"]) == {
        "flat_1d": {"nothing": 0.5, "widen": 0.5},
        "mlp": {"curve": 0.5, "nothing": 0.25, "widen": 0.5},
    }


def test_the_suites_policies_are_evaluated_by_default_and_are_what_the_experiment_trains():
    def found(*overrides):
        return _checkpoints(validate(EvaluateConfig, compose("evaluate", *overrides)))

    assert found() == found("task=suite", "checkpoint=tamiyo") == [SHIPPED_POLICY]
    policies = found("task=suite")
    for fold, path in zip(range(3), policies, strict=True):
        assert found("task=suite", f"task.data.fold={fold}") == [path]
        stored = read_checkpoint(path)["esper"]["config"]
        wanted = inert(load_config("experiment=suite", f"task.data.fold={fold}").model_dump(mode="json"))
        assert all(stored[section] == wanted[section] for section in ("task", "env", "reward", "ppo", "trainer"))


@pytest.mark.parametrize("fold", range(3))
def test_a_folds_shipped_schedules_had_as_many_episodes_as_its_policy_and_none_of_its_hosts(fold):
    config = load_config("experiment=suite", f"task.data.fold={fold}")
    tuned = find_tuned(config, "fixed", None)
    assert tuned.tuned_for["task.data.fold"] == fold
    assert tuned.episodes >= (config.trainer.max_epochs + 1) * config.env.num_envs
    assert ("transformer" in tuned.other_kinds) == (BY_NAME["fortunes"].fold != fold)


@pytest.mark.slow
def test_each_policy_meets_the_controls_of_its_own_fold(data, few_candidates, tmp_path):
    for fold in (0, 2):
        settings = *TINY, f"task.data.fold={fold}", "env.num_envs=16"
        run_here(tmp_path / str(fold), *settings, "trainer.max_epochs=1")
        call(tune, TuneConfig, tmp_path / f"tuned/{fold}", *settings, "episodes=64", "control=fixed")
    call(tune, TuneConfig, tmp_path / "tuned/2", *settings, "episodes=64", "control=plateau")
    kinds = [yaml.safe_load((tmp_path / f"tuned/{n}/fixed.yaml").read_text())["other_kinds"] for n in (0, 2)]
    assert "transformer" in kinds[0] and "transformer" not in kinds[1] and "flat_2d" in kinds[1]

    checkpoints = f"checkpoint={tmp_path}"
    options = f"tuned_dir={tmp_path / 'tuned'}", "instances=17", "controls=[fixed,matched,largest,plateau,width_sweep]"
    call(evaluate, EvaluateConfig, tmp_path / "out", checkpoints, *options, "env.workers=1")
    evaluation = json.loads((tmp_path / "out/evaluation.json").read_text())
    unseen = evaluation["held_out"]["controllers"]["fixed"]["lead_by_data_set"]
    assert unseen.keys() == {each.name for each in DATA_SETS if each.fold != 1}
    assert evaluation["seen"]["controllers"]["matched"]["lead_by_data_set"].keys() == BY_NAME.keys()
    assert [point["relative_size"] for point in evaluation["widths"]] == pytest.approx([1, 2, 4], rel=0.1)
    page = (tmp_path / "out/report.html").read_text()
    assert [page.count(title) for title in ("on each data set", "built at 1, 2 and 4", "policy grew")] == [3, 3, 1]


@pytest.mark.slow
@pytest.mark.skipif(not (sources.FORTUNES / "cookie").exists(), reason="needs Debian's fortunes")
def test_the_real_data_is_fetched_and_can_be_learned(tmp_path, monkeypatch):
    done = command("suite", cwd=tmp_path, env={"XDG_CACHE_HOME": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    monkeypatch.setattr(cache, "user_cache_path", lambda name: tmp_path / name)
    least = {"letter": 80, "splice": 88, "italy_power": 92, "diamonds": 97, "mnist": 88, "optdigits": 94}
    hosts = [Host(BY_NAME[name], "mlp", 2, 64) for name in least]
    with GrowthEnv(load_config("task=suite", "slots=one", "env.workers=1")) as env:
        episodes = env.start([Instance(0, 2, 0, host.architecture) for host in hosts])
        while not episodes.done:
            episodes.step(torch.zeros(len(hosts), 8, dtype=torch.long))
    assert (episodes.now.quality > torch.tensor(list(least.values()))).all(), episodes.now.quality


@pytest.mark.slow
def test_the_experiment_trains_a_policy_for_each_fold_which_grow_gives_the_width_and_the_input(data, tmp_path):
    settings = "experiment=suite", *(each for each in TINY if each != "task=suite"), "trainer.max_epochs=1"
    (DATA_SETS[0].path.parents[1] / "kernels").symlink_to(cache_file().parent)  # or the run compiles them again
    cache_home = {"XDG_CACHE_HOME": str(DATA_SETS[0].path.parents[2])}
    done = command("run", *settings, "debug=smoke", "logger=none", "hydra.sweep.dir=all", cwd=tmp_path, env=cache_home)
    assert done.returncode == 0, done.stderr
    policies = sorted(tmp_path.glob("all/*/policy.safetensors"))
    assert [read_checkpoint(path)["esper"]["config"]["task"]["data"]["fold"] for path in policies] == [0, 1, 2]

    rows, model = (torch.randn(64, 4), torch.arange(64) % 2), mlp(4, 2)
    roles = [
        {site.role for site in grow(model, rows, rows, controller=policy, compare=False).sites}
        for policy in (policies[0], Path(__file__).parent / "fixtures/run_v1/checkpoints/last.ckpt")
    ]
    assert roles == [set(Role), {Role.FEATURES}]
