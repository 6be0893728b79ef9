format: 2
rules:
  blend: multiply
  dwell: 1.5
  seed_lr: 0.5
  alpha_target: 0.7
  start_step: 5
  patience: 3
  min_gain: 0.5
  max_live: 1
  hold: 0
  last_steps: 14
  first_slot: 0.5
  at_once: [input]
  min_train_loss: 0.5
  max_gap: 0.1
  blueprints: [input_conv, input_conv, curve]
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
episodes: 34751
other_kinds:
  flat_1d:
    rules:
      seed_lr: 0.5
      tempo: 8
      start_step: 1
      patience: 0
      min_gain: 2.0
      max_live: 3
      hold: 0
      last_steps: 14
      first_slot: 0.5
      at_once: [width]
      min_train_loss: 0.5
      max_gap: 0.03
      blueprints: [input_conv, channel_attention, conv_small]
  flat_2d:
    rules:
      blend: multiply
      dwell: 1.5
      seed_lr: 2
      alpha_target: 0.5
      start_step: 1
      patience: 1
      min_gain: 5.0
      max_live: 2
      hold: 6
      last_steps: 8
      first_slot: 1.0
      min_train_loss: 0.5
      max_gap: 0.03
      blueprints: [conv_light, bottleneck, conv_heavy]
  pooled_1d:
    rules:
      seed_lr: 0.5
      alpha_target: 0.5
      tempo: 5
      start_step: 1
      patience: 1
      min_gain: 2.0
      max_live: 3
      hold: 2
      last_steps: 14
      first_slot: 0.5
      at_once: [width]
      min_train_loss: 0.5
      max_gap: 0.2
      blueprints: [conv_small, depthwise, bottleneck]
  pooled_2d:
    rules:
      blend: multiply
      seed_lr: 2
      alpha_target: 0.7
      start_step: 3
      patience: 0
      min_gain: 5.0
      max_live: 1
      hold: 2
      last_steps: 8
      first_slot: 0.0
      at_once: [input, width]
      min_train_loss: 0.3
      max_gap: 0.1
      blueprints: [conv_light, depthwise, conv_small]
  transformer:
    rules:
      blend: gate
      dwell: 2
      seed_lr: 0.5
      tempo: 5
      start_step: 1
      patience: 0
      min_gain: 2.0
      max_live: 1
      hold: 0
      last_steps: 14
      first_slot: 0.5
      min_train_loss: 0.15
      max_gap: 0.03
      blueprints: [short_conv, lora, lora_large]
