"""Plotly figures, as plain dicts. Plotly reads some HTML in labels, so users' text is escaped on its way in."""

import math
from html import escape
from itertools import groupby
from statistics import fmean
from typing import Any

from plotly.colors import qualitative

from esper.reporting.metrics import Metric
from esper.reporting.run_folder import RunFolder

Figure = dict[str, Any]
_MAX_POINTS = 400  # a line's; longer runs are averaged in bins
_SMOOTHED_OVER = 8  # a smoothed curve's window is this fraction of the run
_STAGE_COLOURS = {
    "GERMINATED": "#fde9a9",
    "TRAINING": "#fbd163",
    "BLENDING": "#9ecae1",
    "HOLDING": "#b8a9dd",
    "FOSSILIZED": "#8fd19e",
}
_DASHES = ("solid", "dash", "dot", "dashdot")


def figure(title: str, data: list[Any], **layout: Any) -> Figure:
    for line in data:  # JSON has no NaN, and Plotly draws a gap for null
        if "y" in line:
            line["y"] = [None if isinstance(y, float) and not math.isfinite(y) else y for y in line["y"]]
    margin = {"l": 55, "r": 15, "t": 40, "b": 45}
    return {
        "data": data,
        "layout": {"title": {"text": escape(title), "font": {"size": 14}}, "margin": margin, "height": 280} | layout,
    }


def axis_titled(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": escape(title)}, "automargin": True, **more}


def running_mean(values: list[float], reach: int) -> list[float]:
    """Of each value and up to `reach` on either side."""
    return [float(f"{fmean(values[max(at - reach, 0) : at + reach + 1]):.4g}") for at in range(len(values))]


def curve(metric: Metric, runs: dict[str, RunFolder]) -> Figure | None:
    lines = []
    for number, (label, run) in enumerate(runs.items()):
        names = metric.members(dict.fromkeys(name for row in run.rows[:50] for name in row))
        if "*" in metric.name:  # most of a family, such as saturation, is flat at zero
            names = [name for name in names if any(row.get(name) for row in run.rows)] or names[:1]
        for index, name in enumerate(names):
            points = [(row["env_steps"], row[name]) for row in run.rows if name in row]
            size = -(-len(points) // _MAX_POINTS)
            bins = [points[start : start + size] for start in range(0, len(points), size)]
            parts = [label] * (len(runs) > 1) + [name.partition("/")[2]] * ("*" in metric.name)
            colour = qualitative.Dark24[(index if len(names) > 1 else number) % 24]
            line: dict[str, Any] = {
                "x": [each[-1][0] for each in bins],
                "y": [float(f"{sum(y for _, y in each) / len(each):.4g}") for each in bins],
                "name": escape(": ".join(parts)),
                "mode": "lines" if len(bins) > 3 else "lines+markers",
                "line": {"color": colour, "width": 1.6, "dash": _DASHES[number % 4 if len(names) > 1 else 0]},
            }
            if metric.name.startswith("episode/") and (reach := len(bins) // (2 * _SMOOTHED_OVER)):
                lines.append(line | {"opacity": 0.25, "showlegend": False, "hoverinfo": "skip"})
                line = line | {"y": running_mean(line["y"], reach)}
            lines.append(line)
    layout = {
        "xaxis": axis_titled("env_steps"),
        "showlegend": len({line["name"] for line in lines}) > 1,
        "legend": {"font": {"size": 10}},
    }
    return figure(metric.name, lines, **layout) if lines else None


def outcome_map(outcomes: list[dict[str, Any]]) -> Figure:
    cells = {(row["value"], row["context"]): row for row in outcomes if row["lever"] == "blueprint"}
    blueprints, slots = (sorted({key[axis] for key in cells}) for axis in (0, 1))
    grid = [[cells.get((blueprint, slot)) for blueprint in blueprints] for slot in slots]
    heat = {
        "type": "heatmap",
        "x": [escape(name) for name in blueprints],
        "y": [escape(name) for name in slots],
        "z": [[cell and cell["contribution"] for cell in row] for row in grid],
        "text": [[f"{cell['fossilized']}/{cell['germinated']}" if cell else "" for cell in row] for row in grid],
        "texttemplate": "%{text}",
        "colorscale": "RdBu",
        "reversescale": True,
        "zmid": 0,
    }
    title = "Mean contribution by blueprint and slot; cells show fossilized / germinated"
    return figure(title, [heat], yaxis=axis_titled("", type="category"), xaxis=axis_titled("", type="category"))


def timeline(episode: dict[str, Any]) -> Figure:
    """One episode's quality against its twin's, with each slot's seeds, stages and alpha beneath."""
    steps, slots = list(range(len(episode["quality"]))), episode["slots"]
    data = [
        {"x": steps, "y": episode["quality"], "name": "grown", "line": {"color": "#1b7837", "width": 2.5}},
        {"x": steps, "y": episode["twin"], "name": "ungrown twin", "line": {"color": "#888", "dash": "dash"}},
    ]
    data = [line for line in data if any(value is not None for value in line["y"])]
    data += [
        {
            "x": [None],
            "y": [None],
            "mode": "markers",
            "name": stage.lower(),
            "marker": {"color": colour, "symbol": "square", "size": 12},
        }
        for stage, colour in _STAGE_COLOURS.items()
    ]
    lane, shapes, notes = 0.45 / len(slots), [], []
    layout = {
        "yaxis": axis_titled(f"validation {episode.get('metric', 'quality')}", domain=[0.5, 1]),
        "xaxis": axis_titled("step", anchor=f"y{len(slots) + 1}"),
    }
    for index, slot in enumerate(slots):
        axis, top = f"y{index + 2}", 0.45 - index * lane
        layout[f"yaxis{index + 2}"] = axis_titled(
            slot["site"], domain=[max(top - 0.85 * lane, 0), top], range=[0, 1.1], tickvals=[0, 1]
        )
        line = {"color": "#222", "width": 1.5}
        data.append(
            {
                "x": steps,
                "y": slot["alpha"],
                "yaxis": axis,
                "name": "alpha",
                "mode": "lines",
                "line": line,
                "showlegend": not index,
            }
        )
        for stage, run in groupby(steps, slot["stage"].__getitem__):
            span = list(run)
            if stage in _STAGE_COLOURS:
                box = {
                    "x0": max(span[0] - 1, 0),
                    "x1": span[-1],
                    "y0": 0,
                    "y1": 1.1,
                    "fillcolor": _STAGE_COLOURS[stage],
                }
                shapes.append({"type": "rect", "yref": axis, "layer": "below", "line": {"width": 0}, **box})
            if stage == "GERMINATED":
                place = {"x": span[0] - 1, "y": 0.8, "yref": axis, "xanchor": "left", "showarrow": False}
                notes.append({"text": escape(slot["blueprint"][span[0]]), **place})
    return figure("Growth timeline", data, height=340 + 70 * len(slots), shapes=shapes, annotations=notes, **layout)


def losses(curves: dict[str, list[float | None]]) -> Figure:
    """One growth's learning curves, against its twin's."""
    lines = [
        {"y": curves[prefix + key], "name": f"{run}, {data}", "line": {"color": colour, "dash": dash}}
        for run, prefix, colour in (("grown", "", "#1b7837"), ("ungrown twin", "ungrown_", "#888"))
        for data, key, dash in (("validation", "loss", "solid"), ("training", "train_loss", "dot"))
        if any(value is not None for value in curves[prefix + key])
    ]
    return figure("Learning curves", lines, xaxis=axis_titled("step"), yaxis=axis_titled("loss"), showlegend=True)
