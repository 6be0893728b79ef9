"""Fetch the data of `task=suite` into your cache, about 35 MB, with pip: `python -m esper.suite`."""

import argparse
from pkgutil import resolve_name

from esper.cli.launching import launch


def main() -> None:
    argparse.ArgumentParser("python -m esper.suite", description=__doc__).parse_args()
    resolve_name("esper.tasks.suite.data:fetch_all")()


if __name__ == "__main__":
    launch(main)
