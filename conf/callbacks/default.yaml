# Set one to null to turn it off.
reward_normalization:
  _target_: esper.callbacks.reward_normalization.RewardNormalization
saturation:
  _target_: esper.callbacks.saturation.ClampingSaturation
  warn_above: 0.1
value_metrics:
  _target_: esper.callbacks.value_metrics.ValueMetrics
wandb:
  _target_: esper.callbacks.wandb_emission.WandbEmission
