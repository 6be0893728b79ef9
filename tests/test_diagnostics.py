import json
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import command, read_metrics, scripted, small_env
from test_run import run_here

from esper.analysis.lives import count_outcomes, outcome_table
from esper.dashboard import build_workspace
from esper.env.episodes import Moment
from esper.lifecycle.actions import Op
from esper.reporting import charts
from esper.reporting.findings import diagnose
from esper.reporting.metrics import METRICS, SECTIONS, definition, markdown
from esper.reporting.run_folder import RunFolder, read_rows

HEALTHY = read_rows(Path(__file__).parent / "fixtures" / "default_metrics.csv")  # from `python -m esper.run`
MARKUP = "<img src=x onerror=alert(1)></script><b>x</b>"


def wandb_records(job):
    (folder,) = job.glob("wandb/offline-run-*")
    printed = subprocess.run(
        [sys.executable, "-m", "wandb", "leet", "inspect", "--json", folder],
        capture_output=True,
        text=True,
        check=True,
        env=os.environ | {"WANDB_ERROR_REPORTING": "false"},
    )
    return [json.loads(line) for line in printed.stdout.splitlines()]


def history(records):
    return [record["history"]["item"] for record in records if "history" in record]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """Three jobs, of which the middle one fails."""
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "home").mkdir()
    cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    options = (
        "debug=smoke",
        "actions.blueprints=[mixer,norm],[nothing],[conv_small]",
        "hydra.sweep.dir=jobs",
        "logger.save_checkpoint=true",
    )
    done = command("run", "-m", *options, cwd=folder, env={"HOME": str(folder / "home"), "XDG_CACHE_HOME": cache})
    assert done.returncode != 0 and "no blueprint named 'nothing'" in done.stderr
    assert not [path for path in (folder / "home").rglob("*") if path.is_file()]
    return folder / "jobs"


@pytest.mark.slow
def test_each_job_of_a_sweep_is_a_wandb_run_with_its_own_exit_code(sweep):
    jobs = [wandb_records(sweep / str(number)) for number in range(3)]
    assert [next(r["exit"].get("exit_code", 0) for r in records if "exit" in r) for records in jobs] == [0, 1, 0]
    runs = [next(record["run"] for record in records if "run" in record) for records in jobs]
    assert {run["run_group"] for run in runs} == {"jobs"} and len({run["run_id"] for run in runs}) == 3
    assert "[conv_small]" in runs[2]["display_name"]
    assert any(record.get("artifact", {}).get("type") == "model" for record in jobs[0])
    assert "outcomes/blueprint" in json.dumps(jobs[0]) and "return_histogram" in json.dumps(jobs[0])


@pytest.mark.slow
def test_wandb_holds_the_values_of_metrics_csv_and_every_panel_has_data(sweep):
    logged, rows = history(wandb_records(sweep / "0")), read_metrics(sweep / "0")
    assert [{name: theirs[name] for name in ours} for ours, theirs in zip(rows, logged, strict=True)] == rows
    pytest.importorskip("wandb_workspaces")
    workspace, names = build_workspace("team", "esper"), set().union(*logged)
    assert tuple(section.name for section in workspace.sections) == SECTIONS
    for panel in (panel for section in workspace.sections for panel in section.panels):
        assert (
            any(re.match(panel.metric_regex, name) for name in names) if panel.metric_regex else set(panel.y) <= names
        ), panel.title


@pytest.mark.slow
def test_every_metric_is_defined_and_documented(sweep):
    names = set().union(*read_metrics(sweep / "0")) - {"env_steps", "rollout"}
    assert {definition(name) for name in names} == set(METRICS)
    assert markdown() in (Path(__file__).parents[1] / "docs" / "metrics.md").read_text()


def test_outcomes_count_each_seed_once():
    env = small_env("env.episode_length=14")
    episodes = env.start(env.instances("train", [0]))
    script = {slot: (Op.GERMINATE, slot, {"blueprint": "conv_light"}) for slot in range(3)}
    script |= {3: (Op.ADVANCE, 0, {"tempo": 5}), 4: (Op.ADVANCE, 1, {"tempo": 5}), 5: (Op.PRUNE, 2, {})}
    scripted(
        episodes,
        script | {9: (Op.FOSSILIZE, 0, {}), 10: (Op.PRUNE, 1, {}), 12: (Op.GERMINATE, 2, {"blueprint": "norm"})},
    )
    table = {
        (r["lever"], r["value"], r["context"]): r
        for r in outcome_table(count_outcomes(Moment.stack(episodes.history, 1), episodes.catalogs))
    }
    counts = {key: (row["germinated"], row["fossilized"], row["pruned"]) for key, row in table.items()}
    assert counts["blend", "add", ""] == (4, 1, 2) and counts["tempo", "5", "conv_light"] == (2, 1, 1)
    assert (
        counts["blueprint", "norm", "block3"] == (1, 0, 0)
        and table["blueprint", "norm", "block3"]["contribution"] is None
    )
    assert table["blueprint", "conv_light", "block1"]["contribution"] == episodes.ledger.contribution[0, 0].item()


def test_a_healthy_run_raises_no_alarm_at_any_point():
    assert len(HEALTHY) == 20
    assert [finding for length in range(21) for finding in diagnose(HEALTHY[:length], 64)] == []


@pytest.mark.parametrize(
    ("name", "rollouts", "value", "words"),
    [
        ("entropy/tempo", range(20), 1.0, "tempo head is still at full entropy"),
        ("entropy/blend", range(3, 20), 0.001, "blend head collapsed early"),
        ("action/op_wait", range(17, 20), 1.0, "only waits"),
        ("value/v_return_correlation", range(20), 0.05, "correlation is low"),
        ("value/bellman_error", [18], 30.0, "spiked to 30.0"),
        ("saturation/alpha_lower", range(15, 20), 0.2, "alpha is at its lower bound in 20%"),
        ("normalizer/count", [18, 19], 5.0, "stopped updating"),
    ],
)
def test_each_finding_is_provoked(name, rollouts, value, words):
    (finding,) = diagnose([row | {name: value} if n in rollouts else row for n, row in enumerate(HEALTHY)], 64)
    assert words in finding.text and finding.setting


def test_a_falling_correlation_is_found():
    rows = [row | {"value/v_return_correlation": 0.8 if n < 15 else 0.3} for n, row in enumerate(HEALTHY)]
    assert ["fell from 0.80 to 0.30" in finding.text for finding in diagnose(rows, 64)] == [True]


def test_findings_reach_the_terminal_and_the_report_of_a_real_run(tmp_path, capsys):
    run_here(tmp_path, "env.param_budget=0", "trainer.max_epochs=3")
    assert "The policy only waits" in capsys.readouterr().out
    assert "The policy only waits" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_the_live_view_fits_80_by_24(tmp_path):
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    printed = command(
        "run", "debug=smoke", "slots=five", "logger=none", "trainer.max_epochs=8", cwd=tmp_path, env=terminal
    ).stdout
    frames = [re.sub(r"\x1b\[[\d;?]*\w", "", frame) for frame in printed.split("\x1b[2K") if "bellman_error" in frame]
    assert frames and all(len(frame.splitlines()) <= 24 and max(map(len, frame.splitlines())) <= 80 for frame in frames)
    assert all(word in frames[-1] for word in ("no growth", "left", "return_skewness", "tempo", "block1"))


@pytest.mark.slow
def test_online_mode_without_a_key_fails_at_once(tmp_path):
    environment = {
        "HOME": str(tmp_path),
        "NETRC": str(tmp_path / "none"),
        "WANDB_API_KEY": "",
        "WANDB_BASE_URL": "http://127.0.0.1:9",
    }
    done = command("run", "debug=smoke", "logger=online", cwd=tmp_path, env=environment)
    assert done.returncode and "wandb login" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_wandb_server_that_fails_in_mid_run_does_not_end_the_training(tmp_path):
    refused = []

    class StandIn(BaseHTTPRequestHandler):
        """Lets a run start, and refuses everything once it has."""

        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            started = "file_stream" in self.path or (tmp_path / "run/metrics.csv").exists()
            refused.append(started)
            bucket = {"id": "1", "name": "run", "project": {"name": "esper", "entity": {"name": "team"}}}
            body = json.dumps(
                {"data": {"viewer": {"id": "1", "entity": "team"}, "upsertBucket": {"bucket": bucket}}}
            ).encode()
            self.send_response(403 if started else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "WANDB_API_KEY": "0" * 40,
            "WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}",
            "no_proxy": "127.0.0.1",
        }
        done = command("run", "debug=smoke", "logger=online", "hydra.run.dir=run", cwd=tmp_path, env=environment)
        server.shutdown()
    assert done.returncode == 0 and len(read_metrics(tmp_path / "run")) == 2, done.stderr
    assert set(refused) == {False, True}


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Chromium")
@pytest.mark.slow
def test_the_report_draws_in_a_browser_offline_and_shows_users_text_as_text(sweep, tmp_path):
    from selenium import webdriver

    jobs = Path(shutil.copytree(sweep, tmp_path / "jobs", ignore=shutil.ignore_patterns("wandb")))
    (jobs / "0/.hydra/overrides.yaml").write_text(json.dumps([f"logger.project={MARKUP}"]))
    (jobs / "2/summary.json").unlink()  # unfinished, and cut off in mid-row
    with (jobs / "2/metrics.csv").open("a") as file:
        file.write("128,3,1e")
    assert command("report", jobs, cwd=tmp_path).returncode == 0

    options = webdriver.ChromeOptions()
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get((jobs / "report.html").as_uri())
        count = lambda selector: browser.execute_script(
            "return document.querySelectorAll(arguments[0]).length", selector
        )
        assert count(".chart:has(.trace, .hm)") == count(".chart") > 40
        assert count("img, b") == 0 and count(".shapelayer path, .layer-below path") > 0
        assert MARKUP in browser.find_element("tag name", "h2").text and "Unfinished" in browser.page_source
        assert MARKUP in browser.execute_script(
            "return [...document.querySelectorAll('.legendtext')].map(e => e.textContent).join()"
        )
        assert [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"] == []
        events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
        urls = [event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"]
        assert urls and not [url for url in urls if url.startswith(("http", "ws"))]


def test_the_learning_curve_is_smoothed_over_its_raw_values(tmp_path):
    rows = [{"env_steps": step, "episode/gain": step + 30 * (step % 3 - 1)} for step in range(20)]
    run = RunFolder(tmp_path, {}, rows, {}, {}, {})
    raw, smooth = charts.curve(definition("episode/gain"), {"run": run})["data"]
    assert raw["y"] == [row["episode/gain"] for row in rows] and smooth["y"][1:-1] == list(range(1, 19))
