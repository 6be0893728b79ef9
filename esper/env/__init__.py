"""Episodes: the lifecycle, the governor, observations and rewards on top of an engine."""
