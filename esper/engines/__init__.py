"""Engines train and validate hosts with their seeds. They take no decisions."""
