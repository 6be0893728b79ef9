"""Episodes, rewards, rollouts and the Gymnasium API, on top of an engine."""
