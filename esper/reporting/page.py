"""`report.html`: one file that opens offline."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment
from plotly.offline import get_plotlyjs

from esper.common.files import write_atomically
from esper.reporting import charts, comparisons
from esper.reporting.metrics import METRICS, SECTIONS
from esper.reporting.run_folder import RunFolder, find_runs


def write_report(folders: Sequence[Path], path: Path) -> None:
    write_page(find_runs(folders), path)


def write_page(found: Sequence[RunFolder], path: Path) -> None:
    keys = dict.fromkeys(key for run in found for key in run.overrides)
    differing = [key for key in keys if len({run.overrides.get(key) for run in found}) > 1]
    runs = {}
    for run in found:
        label = " ".join(f"{key}={run.overrides[key]}" for key in differing if key in run.overrides) or run.path.name
        runs[label if label not in runs else f"{label} ({run.path.parent.name}/{run.path.name})"] = run
    curves = {
        section: [(m, figure) for m in METRICS if m.section == section and (figure := charts.curve(m, runs))]
        for section in SECTIONS
    }
    template = Environment(autoescape=True).from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    page = template.render(
        runs=runs, differing=differing, curves=curves, charts=charts, comparisons=comparisons, plotly=get_plotlyjs()
    )
    write_atomically(path, page.encode())
