"""One HTML report of a run, or of several side by side: `python -m esper.report DIR...`."""

import argparse
from pathlib import Path

from esper.cli.launching import launch
from esper.reporting.page import write_report


def main() -> None:
    parser = argparse.ArgumentParser("python -m esper.report", description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="runs, sweeps or evaluations")
    parser.add_argument("-o", "--output", type=Path, help="default: report.html in DIR, or comparison.html for several")
    arguments = parser.parse_args()
    path = arguments.output or arguments.folders[0] / (
        "report.html" if len(arguments.folders) == 1 else "comparison.html"
    )
    write_report(arguments.folders, path)
    print(f"Wrote {path}")


if __name__ == "__main__":
    launch(main)
