import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
import yaml
from helpers import SMALL, small_config, small_env
from scipy import stats
from test_run import run_here

from esper.analysis import arena, lever_tests
from esper.analysis.controls import find_tuned, tune
from esper.analysis.evaluation import evaluate
from esper.analysis.journal import JOURNALS
from esper.analysis.lever_tests import SENSORS, friedman, levers
from esper.analysis.outcomes import run_episodes
from esper.analysis.setting import setting_of
from esper.analysis.statistics import Lead, Units, paired_lead
from esper.analysis.summary import summarize
from esper.common.errors import EsperError
from esper.common.signals import Interrupted
from esper.config.job import Job
from esper.config.loading import compose, load_config, validate
from esper.config.schema import EvaluateConfig, LeversConfig, TuneConfig
from esper.config.stored import inert
from esper.controllers.heuristic import Heuristics
from esper.controllers.loading import SHIPPED_POLICY
from esper.controllers.policy_files import read_checkpoint
from esper.controllers.tamiyo import PolicyController
from esper.env.vector import GrowthEnv
from esper.growth.blueprints import BLUEPRINTS
from esper.reporting.page import write_report

FIXTURES = Path(__file__).parent / "fixtures"


def call(function, schema, folder, *overrides):
    function(validate(schema, compose(function.__name__, *overrides)), Job(folder, list(overrides)))


def test_the_interval_matches_theory_and_widens_with_the_policy_seeds():
    gaps = torch.randn(400, generator=torch.Generator().manual_seed(0)) + 1
    lead = paired_lead(gaps)
    assert (lead.low, lead.high) == pytest.approx(stats.norm.interval(0.95, gaps.mean(), stats.sem(gaps)), abs=0.01)
    across_seeds = paired_lead(gaps + torch.tensor([[-1.0], [0], [1]]))
    assert across_seeds.mean == pytest.approx(lead.mean) and across_seeds.high - across_seeds.low > 1


def test_intervals_of_few_units_cover_as_often_as_they_claim():
    samples = torch.randn(300, 10, generator=torch.Generator().manual_seed(0))
    assert 0.92 < np.mean([lead.low < 0 < lead.high for lead in map(paired_lead, samples)]) < 0.98
    assert str(paired_lead(torch.arange(9.0))) == "+4.00"


def test_instances_that_share_generated_data_are_resampled_together():
    env = small_env()
    labels = [env.setup.task.unit_of(each) for each in env.instances("validation", range(128))]
    units = Units(labels)
    luck = torch.randn(16, generator=torch.Generator().manual_seed(0))
    gaps = luck[[units.labels.index(label) for label in labels]]
    assert len(units.labels) == 16 and units.lead(gaps) == pytest.approx(paired_lead(luck))


@pytest.mark.parametrize("quality", ["accuracy", "loss"])
def test_a_runs_summary_reads_no_test_data(monkeypatch, quality):
    env, asked = small_env(f"task.judged_by={quality}"), set()
    rows = env.setup.task.eval_rows
    monkeypatch.setattr(env.setup.task, "eval_rows", lambda instance, split: asked.add(split) or rows(instance, split))
    summary = summarize(env, env.controller("random"), 4)
    assert asked == {"monitor", "validation"} and summary["lead"]["none"]["score"]["low"] is None


def test_format_1_summaries_and_evaluations_are_still_reported(tmp_path):
    write_report([FIXTURES / "run_v1", FIXTURES / "evaluation_v1"], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    summary = json.loads((FIXTURES / "run_v1/summary.json").read_text())
    lead = json.loads((FIXTURES / "evaluation_v1/evaluation.json").read_text())["controllers"]["none"]
    assert "Test data, 2 fresh" in page and f"<td>{summary['test']['random']['score']:.2f}</td>" in page
    assert str(Lead(lead["lead"], lead["lead_low"], lead["lead_high"])) in page


def test_a_folder_without_a_finished_run_is_refused(tmp_path):
    with pytest.raises(EsperError, match=r"No run in .* has finished"):
        call(evaluate, EvaluateConfig, tmp_path / "out", f"checkpoint={tmp_path}")


def test_a_stopped_evaluation_resumes_to_the_same_end_and_repeats_nothing(tmp_path, monkeypatch, capsys):
    def evaluated(folder, *overrides, stop_after=None):
        """How many controllers were run, and the result without its timings."""
        runs = []

        def counted(*arguments):
            if len(runs) == stop_after:
                raise Interrupted(signal.SIGTERM)
            runs.append(arguments)
            return run_episodes(*arguments)

        monkeypatch.setattr(arena, "run_episodes", counted)
        call(evaluate, EvaluateConfig, folder, *SMALL, "instances=4", "controls=[none,static]", *overrides)
        result = json.loads((folder / "evaluation.json").read_text(), object_hook=lambda row: row | {"seconds": None})
        return len(runs), result

    runs, whole = evaluated(tmp_path / "whole")
    assert runs == 3 and whole["controllers"]["static"]["added_params"] > 0
    with pytest.raises(Interrupted):
        evaluated(tmp_path, stop_after=2)
    resume = f"resume={tmp_path / JOURNALS['evaluate']}"
    assert capsys.readouterr().err.splitlines()[-1].endswith(resume)
    assert evaluated(tmp_path, resume) == (1, whole)

    runs, more = evaluated(tmp_path, resume, "controls=[random,none]")
    assert runs == 1 and more["controllers"]["none"] == whole["controllers"]["none"]
    for change in ("seed=1", "instances=5", "pool=validation", "reward.rent=7", "policy.greedy=false"):
        with pytest.raises(EsperError, match=f"another {change.partition('=')[0]}. Give"):
            evaluated(tmp_path, resume, change)


def test_a_format_1_journal_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(arena, "run_episodes", None)  # all is in the journal
    path = shutil.copy(FIXTURES / "journals_v1" / "evaluation.jsonl", tmp_path)
    call(evaluate, EvaluateConfig, tmp_path, *SMALL, "instances=4", "controls=[none,static]", f"resume={path}")
    assert json.loads((tmp_path / "evaluation.json").read_text())["controllers"]["static"][
        "added_params"
    ] == pytest.approx(663, abs=0.5)


def test_no_instance_counts_as_seen_by_a_policy_from_another_task(tmp_path):
    call(evaluate, EvaluateConfig, tmp_path, *SMALL, "instances=10", "controls=[none]")
    assert "seen" not in json.loads((tmp_path / "evaluation.json").read_text())


@pytest.mark.slow
def test_evaluation_of_two_checkpoints_against_freshly_tuned_controls(few_candidates, tmp_path):
    for seed in (0, 1):
        run_here(tmp_path / str(seed), f"seed={seed}", "slots=one", "trainer.max_epochs=1")
    for control in ("fixed", "heuristic"):
        call(
            tune,
            TuneConfig,
            tmp_path / "tuned",
            f"control={control}",
            "episodes=64",
            "slots=one",
            "debug=smoke",
            "env.num_envs=16",
        )
    schedules = yaml.safe_load((tmp_path / "tuned/fixed.yaml").read_text())["schedules"]
    assert [] in schedules

    checkpoints = ",".join(str(tmp_path / f"{seed}/checkpoints/last.ckpt") for seed in (0, 1))
    options = (f"checkpoint=[{checkpoints}]", f"tuned_dir={tmp_path / 'tuned'}", "instances=10", "env.workers=1")
    call(evaluate, EvaluateConfig, tmp_path / "out", *options)  # the slots and the length come from the checkpoint
    evaluation = json.loads((tmp_path / "out/evaluation.json").read_text())
    rows = evaluation["controllers"]
    assert list(rows) == ["policy", "none", "random", "plateau", "heuristic", "fixed", "largest", "static", "search"]
    for row in rows.values():
        assert row["lead"] == pytest.approx(rows["policy"]["score"] - row["score"], abs=1e-4)
    assert rows["policy"]["probability_of_improvement"] == 0.5
    assert rows["none"]["score"] == rows["none"]["quality"] and rows["largest"]["added_params"] == 792
    assert rows["static"]["added_params"] == rows["policy"]["added_params"]
    assert rows["search"]["flops"] > len(schedules) * rows["none"]["flops"]
    assert evaluation["seen"]["instances"] + evaluation["held_out"]["instances"] == 10


def test_test_data_reaches_no_decision(monkeypatch):
    env = small_env()
    instances, splits = env.instances("held_out", range(4)), env.setup.task.splits
    honest, plans = run_episodes(env, env.controller("tamiyo"), instances, "test")

    def spoiled(instance):
        parts = splits(instance)
        parts.test.targets = parts.test.targets * 0
        return parts

    monkeypatch.setattr(env.setup.task, "splits", spoiled)
    again, same_plans = run_episodes(env, env.controller("tamiyo"), instances, "test")
    assert same_plans == plans and again.validation_score.equal(honest.validation_score)
    assert not again.quality.equal(honest.quality)


def test_the_shipped_controls_had_as_many_episodes_as_the_reference_policy():
    config = load_config("experiment=reference")
    for control in ("fixed", "heuristic", "plateau"):
        assert find_tuned(config, control, None).episodes >= (config.trainer.max_epochs + 1) * config.env.num_envs
    assert len(find_tuned(config, "fixed", None).schedules) == 16
    assert find_tuned(load_config("slots=one"), "fixed", None) is None


def test_the_shipped_policy_is_small_and_comes_from_its_experiment():
    assert SHIPPED_POLICY.stat().st_size < 2e6
    # Its `mix` is stored as a digest, which shows that it was this experiment's.
    stored, config = read_checkpoint(SHIPPED_POLICY)["esper"]["config"], load_config("experiment=shipped")
    assert stored["digest of mix"] == inert({"mix": config.mix})["digest of mix"]
    assert stored["task"]["name"] == "suite" and stored["task"]["data"]["fold"] is None


@pytest.mark.parametrize(
    "change", ["reward.rent=3", "actions=minimal", "env.batches_per_step=6", "task.optimizer.lr=0.1"]
)
def test_a_tuned_control_serves_only_the_setting_that_it_was_tuned_for(change):
    assert find_tuned(load_config(change), "fixed", None) is None
    assert find_tuned(load_config("env.num_envs=8", "reward=sparse", "seed=4"), "fixed", None)


def test_a_tuned_control_knows_its_data_by_content(tmp_path):
    for name, text in (("a", "one " * 400), ("b", "one " * 400), ("c", "two " * 400)):
        (tmp_path / name).write_text(text)
    a, b, c = (
        setting_of(load_config("task=text", f"task.data.path={tmp_path / n}").model_dump(mode="json")) for n in "abc"
    )
    assert a == b != c


def test_a_version_1_tuned_control_takes_its_setting_from_its_folder(tmp_path):
    folder = FIXTURES / "tuned_v1"
    assert find_tuned(load_config("debug=smoke", "reward.rent=3"), "heuristic", folder).rules
    assert find_tuned(load_config("debug=smoke"), "heuristic", folder) is None
    shutil.copy(folder / "heuristic.yaml", tmp_path)
    assert find_tuned(load_config("env.episode_length=8"), "heuristic", tmp_path).rules


def test_a_policy_whose_blueprints_are_not_registered_is_refused(tmp_path):
    with patch.dict(BLUEPRINTS, mine=replace(BLUEPRINTS["norm"], name="mine")):
        run_here(tmp_path, "trainer.max_epochs=1")
    with pytest.raises(EsperError, match=r"not registered: mine.*imports="):
        call(evaluate, EvaluateConfig, tmp_path / "out", f"checkpoint={tmp_path / 'policy.safetensors'}")


def test_friedman_tells_an_effect_from_noise():
    draw = np.random.default_rng(0)
    luck = 10 * draw.normal(size=30)
    assert friedman([luck + shift + draw.normal(size=30) for shift in (0, 1, 2)]) < 1e-3
    assert friedman([luck + draw.normal(size=30) for _ in range(3)]) > 0.05
    assert friedman([luck] * 3) == 1


@pytest.mark.slow
def test_levers_puts_every_head_through_its_filters(tmp_path):
    call(levers, LeversConfig, tmp_path, *SMALL, "instances=20", "env.batches_per_step=2", "env.episode_length=8")
    results = json.loads((tmp_path / "levers.json").read_text())["levers"]
    assert results.keys() == SENSORS.keys()
    assert results["seed_lr"]["shows_at_step"] == results["isolation"]["shows_at_step"] == 1
    assert results["blueprint"]["p"] < 0.05 and len(set(results["slot"]["scores"].values())) == 3


def test_a_levers_p_value_is_corrected_for_the_number_of_levers(tmp_path, monkeypatch):
    def trials(*shifts):
        return {
            n: lever_tests._Trial(np.arange(6.0) * (1 + shift), np.zeros((1, 6)), np.arange(6) == 0)
            for n, shift in enumerate(shifts)
        }

    same = dict(zip(("wait", "hold", "fossilize"), trials(0, 0, 0).values(), strict=True))
    monkeypatch.setattr(lever_tests, "_trials", lambda config: {"slot": trials(0, 1, 2), "op": same})
    call(levers, LeversConfig, tmp_path)
    results = json.loads((tmp_path / "levers.json").read_text())["levers"]
    # Five instances rank three values alike and one ties, so Friedman's statistic is 10, on two degrees of freedom.
    assert results["slot"]["p"] == pytest.approx(2 * np.exp(-10 / 2)) and results["slot"]["verdict"] == "unseen"
    assert (results["op"]["p"], results["op"]["verdict"]) == (1, "noise")


def test_the_shipped_policy_is_an_envs_default_unless_the_host_is_frozen_or_a_blueprint_is_new(monkeypatch):
    assert isinstance(small_env().controller(None), PolicyController)
    assert isinstance(small_env("task=mnist1d_vectors").controller(None), PolicyController)
    assert isinstance(small_env("env.freeze_host=true").controller(None), Heuristics)
    monkeypatch.setitem(BLUEPRINTS, "mine", replace(BLUEPRINTS["norm"], name="mine"))
    assert isinstance(GrowthEnv(small_config()).controller(None), Heuristics)
