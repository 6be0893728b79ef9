"""What the `python -m esper.*` commands share."""
