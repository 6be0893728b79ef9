"""Controllers take the growth decisions."""
