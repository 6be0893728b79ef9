"""Stages, ops, gates and action masks: pure functions of `[env, slot]` tensors."""
