import shlex
import signal

import numpy as np
import pytest
import torch
import yaml
from filelock import FileLock
from helpers import SMALL, command, small_env
from test_evaluation import FIXTURES, call

from esper.analysis import search
from esper.analysis.controls import tune
from esper.analysis.journal import JOURNALS, Journal
from esper.analysis.outcomes import Outcomes, run_episodes
from esper.common.errors import EsperError
from esper.common.signals import Interrupted
from esper.config.schema import TuneConfig

JOURNAL = JOURNALS["tune"]
TUNING = (*SMALL, "env.num_envs=16", "env.episode_length=6", "slots=one", "episodes=64")


def searcher(env, control, folder):
    space = search.SPACES[control](env, env.instances("train", [0]))
    return search.Search(env, space, search.training_instances(env), Journal.begin(folder / JOURNAL, {}))


@pytest.mark.slow
def test_the_search_finds_a_planted_optimum_in_noise(monkeypatch, tmp_path):
    draw, worth = np.random.default_rng(0), {(0, "norm"): 2, (2, "depthwise"): 3}

    def scores(env, controller, instances, split):
        assert split == "validation" and not any(map(env.setup.task.is_unseen, instances))
        value = [
            sum(worth.get((s.slot, s.blueprint), -1) for s in seeds) + i.seed % 20
            for seeds, i in zip(controller.schedules, instances, strict=True)
        ]
        return Outcomes(*[torch.tensor(value + draw.normal(size=len(value)))] * 5), []

    monkeypatch.setattr(search, "run_episodes", scores)
    searching = searcher(small_env("env.num_envs=64"), "fixed", tmp_path)
    ranked, spent = searching.ranked(2000), searching.spent
    assert {(seed.slot, seed.blueprint) for seed in ranked[0]} == set(worth) and 2000 <= spent < 2200


def test_a_repeated_episode_gets_the_score_that_playing_it_again_would(tmp_path):
    env = small_env("env.num_envs=6", "env.episode_length=20")
    searching = searcher(env, "plateau", tmp_path)
    eager, patient = (searching.space.decode({"min_gain": gain, "patience": 1}) for gain in (80, -80))
    rules, instances = [eager, patient, eager, eager, eager, patient], env.instances("train", [0, 0, 0, 1, 1, 0])
    played = run_episodes(env, searching.space.controller(rules), instances, "validation")[0].score
    assert searching._scores(rules, instances).tolist() == played.tolist() and len(played.unique()) == 3


def stop_after(calls, monkeypatch):
    """The returned list gets the number of episodes in each call."""
    played = []

    def counted(env, controller, instances, split):
        if len(played) == calls:
            raise Interrupted(signal.SIGTERM)
        played.append(len(instances))
        return run_episodes(env, controller, instances, split)

    monkeypatch.setattr(search, "run_episodes", counted)
    return played


@pytest.mark.slow
def test_a_stopped_search_resumes_to_the_same_end_and_repeats_nothing(tmp_path, monkeypatch, capsys):
    whole = stop_after(None, monkeypatch)
    call(tune, TuneConfig, tmp_path / "whole", *TUNING)

    folder, parts = tmp_path / "in parts", []
    (folder / ".hydra").mkdir(parents=True)  # which marks a run folder
    resuming = f'resume="{folder / JOURNAL}"'
    for calls, start in ((1, ()), (4, (resuming,))):  # while it explores, and then in the race
        parts.append(stop_after(calls, monkeypatch))
        with pytest.raises(Interrupted):
            call(tune, TuneConfig, folder, *TUNING, *start)
        with (folder / JOURNAL).open("a") as file:
            file.write("[41.5,3")  # as a kill may leave it
    assert parts[0] + parts[1] == whole[:5]

    python, _, module, *arguments = shlex.split(capsys.readouterr().err.splitlines()[-1])
    done = command("tune", *arguments, cwd=tmp_path)
    assert (python, module, done.returncode) == ("python", "esper.tune", 0), done.stderr
    for name in ("fixed.yaml", JOURNAL):
        assert (folder / name).read_text() == (tmp_path / "whole" / name).read_text()


def test_a_race_gives_each_runner_its_own_total(tmp_path):
    for envs in (2, 7):  # fewer than the runners, and not a multiple of them
        env = small_env(f"env.num_envs={envs}", "env.group_size=1", "env.episode_length=20")
        searching, instances = searcher(env, "plateau", tmp_path), env.instances("train", range(3))
        runners = [searching.space.decode({"min_gain": gain, "patience": 1}) for gain in (80, -80, 1)]
        alone = [run_episodes(env, searching.space.controller([each]), instances, "validation")[0] for each in runners]
        totals = [each.score.double().sum().item() for each in alone]
        assert searching._race(runners, instances) == totals and totals[0] != totals[1] and searching.spent == 9


@pytest.mark.parametrize(("lines", "left"), [(55, 0), (54, 2), (50, 8)])
def test_a_format_1_journal_resumes_and_then_resumes_again(lines, left, tmp_path, monkeypatch):
    stored, path = FIXTURES / "journals_v1", tmp_path / "search.jsonl"
    path.write_text("".join((stored / path.name).read_text().splitlines(keepends=True)[:lines]))
    for expected in (left, 0):
        played = stop_after(None, monkeypatch)
        call(tune, TuneConfig, tmp_path, *TUNING, "env.episode_length=16", "control=plateau", f"resume={path}")
        found, original = (yaml.safe_load((folder / "plateau.yaml").read_text()) for folder in (tmp_path, stored))
        assert sum(played) == expected and found["episodes"] == original["episodes"]
        assert left or found["rules"] == original["rules"]


def test_only_the_same_search_can_be_resumed(tmp_path, monkeypatch):
    stop_after(0, monkeypatch)
    with pytest.raises(Interrupted):
        call(tune, TuneConfig, tmp_path, *TUNING, "control=plateau")
    kept = (path := tmp_path / JOURNAL).read_bytes()
    with pytest.raises(EsperError, match=r"another reward\.rent, control\. Give"):
        call(tune, TuneConfig, tmp_path, *TUNING, "reward.rent=7", f"resume={path}")
    for folder in (tmp_path, tmp_path / "elsewhere"):
        with FileLock(f"{path}.lock"), pytest.raises(EsperError, match="Another run"):
            call(tune, TuneConfig, folder, *TUNING, "control=plateau", f"resume={path}")
    with pytest.raises(EsperError, match="not a file"):
        call(tune, TuneConfig, tmp_path, *TUNING, f"resume={tmp_path}/typo/search.jsonl")
    assert path.read_bytes() == kept and not (tmp_path / "typo").exists()

    for content in (b"\x80\n", b"", b"[]\n"):
        path.write_bytes(content)
        with pytest.raises(EsperError, match="cannot be read"):
            Journal.resume(path)
    path.write_bytes(kept.replace(b'"format":2', b'"format":3'))
    with pytest.raises(EsperError, match="newer Esper"):
        Journal.resume(path)
