format: 2
rules:
  start_step: 5
  patience: 1
  min_gain: 8.0
  max_live: 1
  hold: 2
  last_steps: 5
  first_slot: 1.0
  blueprints: [widen, input_conv, curve, short_conv, short_conv, mixer, mixer, conv_light, mlp_small, mlp_small, lora_large]
tuned_for:
  digest of imports: 4f53cda18c2b
  task.name: suite
  task.digest of loader: 79f91f98dde7
  task.data.path: null
  task.data.dataset: {}
  task.data.channels: null
  task.data.labels: null
  task.data.fold: 0
  task.host: {}
  task.sites: null
  task.optimizer.digest of target: be75d335171d
  task.optimizer.lr: 0.01
  task.optimizer.fused: true
  task.seed_lr: 0.01
  task.schedule: cosine
  task.warmup: 0.05
  task.judged_by: accuracy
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
  env.batches_per_step: 24
  env.batch_size: 64
  env.validation_examples: 256
  env.param_budget: null
  env.freeze_host: false
  env.host_grad_clip: 5.0
  actions.blend: null
  actions.dwell: null
  actions.seed_lr: null
  actions.alpha_target: null
  actions.tempo: null
  actions.blueprints: null
episodes: 34820
other_kinds:
  flat_1d:
    rules:
      start_step: 5
      patience: 1
      min_gain: 4.0
      max_live: 1
      hold: 2
      last_steps: 5
      first_slot: 1.0
      blueprints: [widen, input_conv, curve, short_conv, short_conv, mixer, mixer, conv_light, mlp_small, mlp_small, lora_large]
  flat_2d:
    rules:
      start_step: 5
      patience: 3
      min_gain: 0.25
      max_live: 1
      hold: 2
      last_steps: 5
      first_slot: 1.0
      blueprints: [widen, input_conv, curve, short_conv, short_conv, mixer, mixer, conv_light, mlp_small, mlp_small, lora_large]
  pooled_1d:
    rules:
      start_step: 5
      patience: 1
      min_gain: 4.0
      max_live: 1
      hold: 2
      last_steps: 5
      first_slot: 1.0
      blueprints: [widen, input_conv, curve, short_conv, short_conv, mixer, mixer, conv_light, mlp_small, mlp_small, lora_large]
  pooled_2d:
    rules:
      start_step: 5
      patience: 1
      min_gain: 8.0
      max_live: 1
      hold: 2
      last_steps: 5
      first_slot: 1.0
      blueprints: [widen, input_conv, curve, short_conv, short_conv, mixer, mixer, conv_light, mlp_small, mlp_small, lora_large]
  transformer:
    rules:
      start_step: 5
      patience: 1
      min_gain: 0.5
      max_live: 1
      hold: 2
      last_steps: 5
      first_slot: 1.0
      blueprints: [widen, input_conv, curve, short_conv, short_conv, mixer, mixer, conv_light, mlp_small, mlp_small, lora_large]
