format: 2
tuned_for:
  digest of imports: 4f53cda18c2b
  task.name: mnist1d
  task.digest of loader: d8ffcd7dafb4
  task.data.path: null
  task.data.dataset: {}
  task.data.channels: null
  task.data.labels: null
  task.host: {}
  task.sites: [block2, block1, block3, block2.conv, block3.conv]
  task.optimizer.digest of target: be75d335171d
  task.optimizer.lr: 0.01
  task.optimizer.fused: true
  task.seed_lr: 0.01
  slots.count: 3
  slots.names: null
  slots.at_most: false
  reward.rent: 1.5
  reward.flops_rent: 0.1
  env.seed_grad_clip: 5.0
  env.isolation: full
  env.output_penalty: 0.15
  env.governor_factor: 3.0
  env.lifecycle.min_stay: 2
  env.lifecycle.min_gradient_health: 0.5
  env.lifecycle.vanishing_norm: 1.0e-07
  env.lifecycle.exploding_norm: 100000.0
  env.lifecycle.unstable_fit: -0.25
  env.lifecycle.fade_steps: 3
  env.lifecycle.embargo_steps: 2
  env.lifecycle.ramp: linear
  env.episode_length: 25
  env.batches_per_step: 12
  env.batch_size: 64
  env.validation_examples: 256
  env.param_budget: null
  env.freeze_host: false
  env.host_grad_clip: 5.0
  actions.blueprints: null
  actions.blend: null
  actions.dwell: null
  actions.seed_lr: null
  actions.alpha_target: null
  actions.tempo: null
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
