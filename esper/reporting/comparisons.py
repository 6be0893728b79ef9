"""The figures of an evaluation."""

from html import escape
from typing import Any

from esper.reporting.charts import Figure, axis_titled, figure

Part = dict[str, Any]  # an evaluation, or its `seen` or `held_out`
_SHOWN_AT_FIRST = ("none", "fixed", "heuristic", "wider")  # a click on the legend shows the others


def figures(part: Part) -> list[Figure]:
    controls = {key: row for key, row in part["controllers"].items() if key != "policy"}
    found = [_leads(controls)] if controls else []
    if any("lead_by_data_set" in row for row in controls.values()):
        found.append(_leads_by_data_set(controls))
    if "relative_size" in part["controllers"]["policy"]:
        found.append(_quality_by_size(part))
    return found


def _leads(controls: dict[str, Any]) -> Figure:
    rows = controls.values()
    dots: dict[str, Any] = {"y": list(map(escape, controls)), "x": [row["lead"] for row in rows], "mode": "markers"}
    title = "The policy's lead in score"
    if all(row["lead_low"] is not None for row in rows):
        title += ", with 95 % intervals"
        dots["error_x"] = {
            "array": [row["lead_high"] - row["lead"] for row in rows],
            "arrayminus": [row["lead"] - row["lead_low"] for row in rows],
        }
    axes = {"xaxis": axis_titled("points", rangemode="tozero"), "yaxis": axis_titled("", autorange="reversed")}
    return figure(title, [dots], height=120 + 22 * max(len(rows), 6), **axes)


def _leads_by_data_set(controls: dict[str, Any]) -> Figure:
    first = next(iter(controls.values()))["lead_by_data_set"]
    names, shown = sorted(first, key=first.get, reverse=True), controls.keys() & _SHOWN_AT_FIRST or controls
    bars = [
        {
            "type": "bar",
            "x": list(map(escape, names)),
            "y": [row["lead_by_data_set"][name] for name in names],
            "name": f"over {escape(key)}",
            "visible": key in shown or "legendonly",
        }
        for key, row in controls.items()
    ]
    axes = {"xaxis": axis_titled("", type="category"), "yaxis": axis_titled("points")}
    return figure("The policy's lead in score on each data set", bars, height=380, showlegend=True, **axes)


def _quality_by_size(part: Part) -> Figure:
    def points(rows: list[dict[str, float]]) -> dict[str, list[float]]:
        return {"x": [row["relative_size"] for row in rows], "y": [row["quality"] for row in rows]}

    curve = {"name": "built at 1, 2 and 4 ×", "mode": "lines+markers", "line": {"color": "#888"}}
    lines: list[dict[str, Any]] = [points(part["widths"]) | curve] if "widths" in part else []
    for key, row in part["controllers"].items():
        marker = {"size": 15, "symbol": "star", "color": "#1b7837"} if key == "policy" else {"size": 9}
        lines.append(points([row]) | {"name": escape(key), "mode": "markers", "marker": marker})
    axes = {
        "xaxis": axis_titled("parameters, as a multiple of the host's", type="log"),
        "yaxis": axis_titled("quality"),
    }
    return figure("Quality against parameters", lines, height=400, showlegend=True, **axes)


def grown(shares: dict[str, dict[str, float]]) -> Figure:
    """`shares` is by kind of host, and then by blueprint."""
    blueprints = sorted({name for of_kind in shares.values() for name in of_kind})
    heat = {
        "type": "heatmap",
        "x": list(map(escape, blueprints)),
        "y": [escape(kind or "all hosts") for kind in shares],
        "z": [[of_kind.get(name, 0) for name in blueprints] for of_kind in shares.values()],
        "texttemplate": "%{z:.0%}",
        "colorscale": [[0, "#fff"], [1, "#1b7837"]],
        "zmin": 0,
        "zmax": 1,
        "showscale": False,
    }
    axes = {name: axis_titled("", type="category") for name in ("xaxis", "yaxis")}
    title = "What the policy grew: the share of each kind of host that ended with it"
    return figure(title, [heat], height=150 + 35 * len(shares), **axes)
