format: 1
tuned_for: {task: mnist1d, slots: 3, episode_length: 25}
episodes: 5258
rules:
  seed_lr: 2
  start_step: 0
  patience: 0
  min_gain: 5.0
  max_live: 3
  hold: 2
  last_steps: 14
  first_slot: 0.5
  blueprints: [mixer, depthwise, bottleneck]
