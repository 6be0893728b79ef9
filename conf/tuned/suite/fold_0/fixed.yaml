format: 2
schedules:
- - {blend: multiply, dwell: 1.5, seed_lr: 2, tempo: 8, step: 1, slot: 1, blueprint: input_conv, optional: true}
- - {blend: multiply, dwell: 1.5, seed_lr: 2, tempo: 8, step: 0, slot: 1, blueprint: input_conv, optional: true}
  - {dwell: 2, step: 1, slot: 0, blueprint: norm, optional: true}
- - {blend: multiply, dwell: 1.5, seed_lr: 2, tempo: 8, step: 1, slot: 1, blueprint: input_conv, optional: true}
  - {blend: multiply, dwell: 2, seed_lr: 0.5, step: 11, slot: 0, blueprint: lora, optional: true}
- - {blend: multiply, dwell: 1.5, seed_lr: 2, tempo: 8, step: 3, slot: 1, blueprint: curve, optional: true}
  - {dwell: 2, tempo: 5, step: 11, slot: 0, blueprint: norm, optional: true}
- - {blend: multiply, dwell: 1.5, seed_lr: 2, alpha_target: 0.5, step: 0, slot: 1, blueprint: input_conv, optional: true}
  - {tempo: 8, step: 3, slot: 2, blueprint: widen_small, optional: true}
- - {blend: multiply, dwell: 1.5, tempo: 5, step: 0, slot: 1, blueprint: curve, optional: true}
  - {blend: multiply, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 11, slot: 0, blueprint: lora, optional: true}
- - {blend: multiply, dwell: 1.5, seed_lr: 0.5, tempo: 8, step: 0, slot: 1, blueprint: norm, optional: true}
  - {dwell: 2, step: 1, slot: 0, blueprint: norm, optional: true}
- - {dwell: 2, step: 1, slot: 0, blueprint: norm, optional: true}
- - {blend: multiply, dwell: 1.5, seed_lr: 2, tempo: 8, step: 0, slot: 1, blueprint: input_conv, optional: true}
  - {dwell: 2, step: 1, slot: 0, blueprint: norm, optional: true}
  - {blend: multiply, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 3, slot: 2, blueprint: widen_small, optional: true}
- - {blend: multiply, dwell: 1.5, seed_lr: 0.5, step: 1, slot: 0, blueprint: lora, optional: true}
- - {blend: multiply, dwell: 1.5, tempo: 5, step: 0, slot: 1, blueprint: norm, optional: true}
  - {blend: multiply, dwell: 2, seed_lr: 0.5, tempo: 5, step: 1, slot: 0, blueprint: lora, optional: true}
- - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.5, tempo: 8, step: 0, slot: 1, blueprint: lora, optional: true}
  - {dwell: 2, step: 1, slot: 0, blueprint: norm, optional: true}
- - {blend: multiply, dwell: 2, seed_lr: 0.5, step: 0, slot: 0, blueprint: lora, optional: true}
  - {blend: multiply, dwell: 1.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 1, blueprint: input_conv, optional: true}
  - {blend: gate, alpha_target: 0.5, step: 1, slot: 2, blueprint: widen_small, optional: true}
- - {blend: multiply, dwell: 1.5, tempo: 5, step: 0, slot: 1, blueprint: lora, optional: true}
  - {blend: multiply, dwell: 2, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 11, slot: 0, blueprint: lora, optional: true}
- - {dwell: 2, step: 0, slot: 0, blueprint: lora_large, optional: true}
  - {blend: multiply, dwell: 1.5, seed_lr: 2, tempo: 8, step: 0, slot: 1, blueprint: input_conv, optional: true}
- []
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
    schedules:
    - - {seed_lr: 0.5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 3, slot: 0, blueprint: norm, optional: true}
    - - {seed_lr: 0.5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 3, slot: 0, blueprint: norm, optional: true}
      - {blend: multiply, alpha_target: 0.7, step: 6, slot: 1, blueprint: depthwise, optional: true}
    - - {seed_lr: 0.5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 3, slot: 0, blueprint: norm, optional: true}
      - {blend: gate, alpha_target: 0.7, step: 6, slot: 1, blueprint: channel_attention, optional: true}
    - - {seed_lr: 0.5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 3, slot: 0, blueprint: norm, optional: true}
      - {blend: gate, alpha_target: 0.7, step: 3, slot: 1, blueprint: norm, optional: true}
    - - {seed_lr: 0.5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 3, slot: 0, blueprint: norm, optional: true}
      - {blend: multiply, alpha_target: 0.7, step: 6, slot: 1, blueprint: curve, optional: true}
    - - {seed_lr: 0.5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 3, slot: 0, blueprint: norm, optional: true}
      - {blend: gate, seed_lr: 2, alpha_target: 0.7, step: 11, slot: 1, blueprint: conv_small, optional: true}
    - - {seed_lr: 0.5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 2, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 1, slot: 0, blueprint: depthwise, optional: true}
      - {blend: gate, alpha_target: 0.7, step: 6, slot: 1, blueprint: channel_attention, optional: true}
    - - {seed_lr: 0.5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 3, slot: 0, blueprint: norm, optional: true}
      - {blend: gate, alpha_target: 0.7, step: 6, slot: 1, blueprint: conv_light, optional: true}
    - - {seed_lr: 0.5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: gate, alpha_target: 0.7, step: 6, slot: 1, blueprint: channel_attention, optional: true}
    - - {seed_lr: 0.5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, step: 3, slot: 0, blueprint: channel_attention, optional: true}
      - {blend: gate, alpha_target: 0.7, step: 6, slot: 1, blueprint: channel_attention, optional: true}
    - - {blend: gate, seed_lr: 0.5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {dwell: 1.5, alpha_target: 0.7, tempo: 8, step: 3, slot: 0, blueprint: channel_attention, optional: true}
      - {alpha_target: 0.7, tempo: 8, step: 6, slot: 1, blueprint: depthwise, optional: true}
    - - {seed_lr: 0.5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 3, slot: 0, blueprint: bottleneck, optional: true}
      - {blend: gate, alpha_target: 0.7, step: 6, slot: 1, blueprint: channel_attention, optional: true}
    - - {seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 0, slot: 2, blueprint: widen, optional: true}
      - {blend: multiply, alpha_target: 0.7, step: 3, slot: 1, blueprint: norm, optional: true}
      - {dwell: 1.5, seed_lr: 0.5, alpha_target: 0.5, tempo: 8, step: 6, slot: 0, blueprint: norm, optional: true}
    - - {seed_lr: 0.5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 3, slot: 0, blueprint: norm, optional: true}
      - {blend: gate, alpha_target: 0.7, step: 6, slot: 1, blueprint: conv_heavy, optional: true}
    - - {seed_lr: 0.5, tempo: 8, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {dwell: 1.5, tempo: 8, step: 1, slot: 0, blueprint: depthwise, optional: true}
      - {blend: gate, step: 3, slot: 1, blueprint: bottleneck, optional: true}
    - []
  flat_2d:
    schedules:
    - - {blend: multiply, seed_lr: 0.5, alpha_target: 0.5, tempo: 8, step: 6, slot: 1, blueprint: norm, optional: true}
    - - {blend: gate, seed_lr: 2, alpha_target: 0.5, step: 3, slot: 0, blueprint: norm, optional: true}
      - {blend: multiply, seed_lr: 0.5, alpha_target: 0.5, tempo: 8, step: 6, slot: 1, blueprint: norm, optional: true}
    - - {blend: multiply, dwell: 1.5, seed_lr: 2, step: 1, slot: 0, blueprint: norm, optional: true}
      - {blend: gate, seed_lr: 0.5, tempo: 8, step: 6, slot: 1, blueprint: curve, optional: true}
    - - {blend: gate, seed_lr: 2, alpha_target: 0.5, step: 3, slot: 0, blueprint: channel_attention, optional: true}
      - {blend: multiply, seed_lr: 0.5, alpha_target: 0.5, tempo: 8, step: 6, slot: 1, blueprint: norm, optional: true}
    - - {blend: gate, seed_lr: 2, alpha_target: 0.5, step: 3, slot: 0, blueprint: channel_attention, optional: true}
      - {blend: multiply, seed_lr: 0.5, alpha_target: 0.5, tempo: 8, step: 6, slot: 1, blueprint: curve, optional: true}
    - - {dwell: 1.5, alpha_target: 0.5, tempo: 5, step: 6, slot: 0, blueprint: norm, optional: true}
      - {blend: multiply, seed_lr: 0.5, alpha_target: 0.5, tempo: 8, step: 6, slot: 1, blueprint: bottleneck, optional: true}
    - - {blend: gate, seed_lr: 2, alpha_target: 0.5, step: 3, slot: 0, blueprint: channel_attention, optional: true}
      - {blend: multiply, seed_lr: 0.5, alpha_target: 0.5, tempo: 8, step: 6, slot: 1, blueprint: channel_attention, optional: true}
    - - {blend: gate, seed_lr: 2, alpha_target: 0.5, step: 3, slot: 0, blueprint: depthwise, optional: true}
      - {blend: multiply, seed_lr: 0.5, alpha_target: 0.5, tempo: 8, step: 6, slot: 1, blueprint: norm, optional: true}
    - - {seed_lr: 2, alpha_target: 0.5, step: 1, slot: 0, blueprint: depthwise, optional: true}
      - {blend: gate, seed_lr: 2, alpha_target: 0.5, tempo: 8, step: 3, slot: 1, blueprint: curve, optional: true}
    - - {blend: gate, dwell: 2, seed_lr: 2, alpha_target: 0.5, step: 6, slot: 1, blueprint: conv_light, optional: true}
      - {blend: multiply, dwell: 2, alpha_target: 0.5, step: 11, slot: 0, blueprint: norm, optional: true}
    - - {blend: gate, seed_lr: 2, alpha_target: 0.5, step: 3, slot: 0, blueprint: channel_attention, optional: true}
      - {blend: multiply, seed_lr: 0.5, alpha_target: 0.5, tempo: 8, step: 6, slot: 1, blueprint: conv_light, optional: true}
    - - {blend: gate, seed_lr: 2, alpha_target: 0.5, step: 3, slot: 0, blueprint: channel_attention, optional: true}
      - {blend: multiply, seed_lr: 0.5, alpha_target: 0.5, tempo: 8, step: 6, slot: 1, blueprint: depthwise, optional: true}
    - - {blend: gate, seed_lr: 2, alpha_target: 0.5, step: 3, slot: 0, blueprint: channel_attention, optional: true}
      - {blend: multiply, seed_lr: 0.5, alpha_target: 0.5, tempo: 8, step: 3, slot: 1, blueprint: conv_small, optional: true}
    - - {blend: gate, seed_lr: 2, alpha_target: 0.5, step: 3, slot: 0, blueprint: channel_attention, optional: true}
      - {blend: multiply, seed_lr: 0.5, alpha_target: 0.5, tempo: 8, step: 6, slot: 1, blueprint: bottleneck, optional: true}
    - - {blend: gate, seed_lr: 2, alpha_target: 0.5, step: 3, slot: 0, blueprint: channel_attention, optional: true}
      - {blend: multiply, seed_lr: 0.5, alpha_target: 0.5, tempo: 8, step: 6, slot: 1, blueprint: input_conv, optional: true}
    - []
  pooled_1d:
    schedules:
    - - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 2, seed_lr: 0.5, tempo: 8, step: 6, slot: 0, blueprint: channel_attention, optional: true}
      - {step: 11, slot: 1, blueprint: conv_heavy, optional: true}
    - - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 2, seed_lr: 0.5, tempo: 8, step: 6, slot: 0, blueprint: norm, optional: true}
      - {step: 11, slot: 1, blueprint: depthwise, optional: true}
    - - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: gate, dwell: 2, seed_lr: 2, tempo: 8, step: 6, slot: 0, blueprint: depthwise, optional: true}
      - {step: 11, slot: 1, blueprint: depthwise, optional: true}
    - - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {step: 11, slot: 1, blueprint: depthwise, optional: true}
    - - {blend: gate, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: gate, tempo: 8, step: 1, slot: 1, blueprint: conv_small, optional: true}
      - {seed_lr: 0.5, tempo: 8, step: 11, slot: 0, blueprint: channel_attention, optional: true}
    - - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 2, seed_lr: 2, tempo: 8, step: 6, slot: 0, blueprint: bottleneck, optional: true}
      - {step: 11, slot: 1, blueprint: depthwise, optional: true}
    - - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 2, seed_lr: 0.5, tempo: 8, step: 6, slot: 0, blueprint: channel_attention, optional: true}
      - {step: 11, slot: 1, blueprint: depthwise, optional: true}
    - - {blend: multiply, dwell: 1.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_large, optional: true}
      - {dwell: 1.5, seed_lr: 2, alpha_target: 0.7, tempo: 5, step: 1, slot: 1, blueprint: depthwise, optional: true}
      - {dwell: 2, seed_lr: 0.5, tempo: 8, step: 11, slot: 0, blueprint: norm, optional: true}
    - - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: gate, dwell: 2, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 6, slot: 0, blueprint: conv_small, optional: true}
      - {blend: gate, step: 11, slot: 1, blueprint: depthwise, optional: true}
    - - {blend: gate, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: gate, dwell: 1.5, seed_lr: 2, step: 1, slot: 1, blueprint: bottleneck, optional: true}
      - {blend: multiply, dwell: 2, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 6, slot: 0, blueprint: channel_attention, optional: true}
    - - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, seed_lr: 0.5, tempo: 8, step: 3, slot: 0, blueprint: conv_light, optional: true}
      - {blend: gate, alpha_target: 0.5, step: 11, slot: 1, blueprint: curve, optional: true}
    - - {blend: multiply, dwell: 1.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_large, optional: true}
      - {alpha_target: 0.7, tempo: 8, step: 1, slot: 1, blueprint: depthwise, optional: true}
    - - {blend: gate, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, tempo: 8, step: 1, slot: 1, blueprint: curve, optional: true}
      - {blend: gate, tempo: 8, step: 11, slot: 0, blueprint: conv_small, optional: true}
    - - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 2, seed_lr: 0.5, tempo: 8, step: 6, slot: 0, blueprint: channel_attention, optional: true}
      - {blend: multiply, step: 11, slot: 1, blueprint: norm, optional: true}
    - - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: gate, seed_lr: 2, alpha_target: 0.7, step: 1, slot: 1, blueprint: conv_small, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 3, slot: 0, blueprint: conv_light, optional: true}
    - []
  pooled_2d:
    schedules:
    - - {blend: gate, dwell: 1.5, seed_lr: 2, alpha_target: 0.7, step: 0, slot: 1, blueprint: depthwise, optional: true}
      - {blend: gate, alpha_target: 0.7, step: 1, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 2, alpha_target: 0.5, tempo: 8, step: 6, slot: 0, blueprint: channel_attention, optional: true}
    - - {blend: multiply, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 2, alpha_target: 0.5, tempo: 8, step: 1, slot: 0, blueprint: depthwise, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.5, tempo: 8, step: 6, slot: 1, blueprint: norm, optional: true}
    - - {seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 2, alpha_target: 0.5, tempo: 8, step: 1, slot: 0, blueprint: depthwise, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 6, slot: 1, blueprint: bottleneck, optional: true}
    - - {blend: gate, alpha_target: 0.7, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 1, slot: 1, blueprint: conv_heavy, optional: true}
      - {blend: gate, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.5, step: 6, slot: 0, blueprint: norm, optional: true}
    - - {blend: multiply, alpha_target: 0.7, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: gate, dwell: 2, seed_lr: 2, tempo: 8, step: 1, slot: 1, blueprint: depthwise, optional: true}
      - {blend: multiply, dwell: 1.5, alpha_target: 0.5, tempo: 5, step: 6, slot: 0, blueprint: norm, optional: true}
    - - {seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen, optional: true}
      - {blend: multiply, dwell: 2, alpha_target: 0.5, tempo: 8, step: 1, slot: 0, blueprint: norm, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 6, slot: 1, blueprint: norm, optional: true}
    - - {blend: multiply, dwell: 2, alpha_target: 0.5, tempo: 8, step: 1, slot: 0, blueprint: depthwise, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 6, slot: 1, blueprint: norm, optional: true}
    - - {blend: multiply, dwell: 2, seed_lr: 2, tempo: 8, step: 1, slot: 2, blueprint: widen_small, optional: true}
      - {blend: gate, dwell: 2, alpha_target: 0.5, tempo: 5, step: 11, slot: 0, blueprint: bottleneck, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 2, alpha_target: 0.7, tempo: 8, step: 11, slot: 1, blueprint: norm, optional: true}
    - - {blend: gate, dwell: 1.5, alpha_target: 0.5, tempo: 8, step: 3, slot: 0, blueprint: conv_small, optional: true}
      - {blend: gate, alpha_target: 0.7, tempo: 5, step: 3, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 6, slot: 1, blueprint: curve, optional: true}
    - - {seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 6, slot: 1, blueprint: norm, optional: true}
    - - {seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen, optional: true}
      - {blend: multiply, dwell: 2, alpha_target: 0.5, tempo: 8, step: 1, slot: 0, blueprint: depthwise, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 6, slot: 1, blueprint: conv_small, optional: true}
    - - {seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen, optional: true}
      - {blend: multiply, dwell: 2, alpha_target: 0.5, tempo: 8, step: 6, slot: 0, blueprint: channel_attention, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 6, slot: 1, blueprint: norm, optional: true}
    - - {seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen, optional: true}
      - {blend: multiply, dwell: 2, alpha_target: 0.5, tempo: 8, step: 1, slot: 0, blueprint: depthwise, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 6, slot: 1, blueprint: norm, optional: true}
    - - {seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen, optional: true}
      - {blend: multiply, dwell: 2, alpha_target: 0.5, step: 1, slot: 0, blueprint: conv_small, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 6, slot: 1, blueprint: bottleneck, optional: true}
    - - {seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen, optional: true}
      - {blend: multiply, dwell: 2, alpha_target: 0.5, tempo: 5, step: 3, slot: 0, blueprint: conv_small, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 8, step: 6, slot: 1, blueprint: norm, optional: true}
    - []
  transformer:
    schedules:
    - - {seed_lr: 2, alpha_target: 0.7, tempo: 8, step: 0, slot: 0, blueprint: short_conv, optional: true}
      - {seed_lr: 2, tempo: 5, step: 1, slot: 1, blueprint: short_conv, optional: true}
    - - {seed_lr: 2, alpha_target: 0.7, tempo: 8, step: 0, slot: 0, blueprint: short_conv, optional: true}
      - {seed_lr: 2, tempo: 5, step: 1, slot: 1, blueprint: lora, optional: true}
    - - {seed_lr: 2, alpha_target: 0.7, tempo: 8, step: 0, slot: 0, blueprint: short_conv, optional: true}
      - {seed_lr: 2, tempo: 5, step: 3, slot: 1, blueprint: norm, optional: true}
    - - {seed_lr: 2, alpha_target: 0.7, tempo: 8, step: 0, slot: 0, blueprint: short_conv, optional: true}
    - - {seed_lr: 2, alpha_target: 0.7, tempo: 8, step: 0, slot: 0, blueprint: short_conv, optional: true}
      - {seed_lr: 2, tempo: 5, step: 1, slot: 1, blueprint: lora_large, optional: true}
    - - {blend: gate, seed_lr: 2, alpha_target: 0.7, tempo: 5, step: 0, slot: 0, blueprint: short_conv, optional: true}
      - {blend: gate, dwell: 2, alpha_target: 0.7, tempo: 5, step: 3, slot: 2, blueprint: widen_small, optional: true}
      - {dwell: 1.5, seed_lr: 0.5, tempo: 8, step: 6, slot: 1, blueprint: norm, optional: true}
    - - {seed_lr: 2, alpha_target: 0.7, tempo: 8, step: 0, slot: 0, blueprint: short_conv, optional: true}
      - {blend: multiply, dwell: 1.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {seed_lr: 2, tempo: 5, step: 1, slot: 1, blueprint: lora, optional: true}
    - - {blend: gate, step: 0, slot: 0, blueprint: short_conv, optional: true}
      - {blend: multiply, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.5, tempo: 8, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {blend: gate, dwell: 2, seed_lr: 0.5, alpha_target: 0.5, tempo: 5, step: 1, slot: 1, blueprint: short_conv, optional: true}
    - - {dwell: 2, seed_lr: 2, alpha_target: 0.7, tempo: 5, step: 0, slot: 0, blueprint: short_conv, optional: true}
      - {blend: multiply, dwell: 1.5, alpha_target: 0.5, tempo: 5, step: 1, slot: 1, blueprint: mlp, optional: true}
      - {blend: gate, step: 1, slot: 2, blueprint: widen_small, optional: true}
    - - {seed_lr: 2, alpha_target: 0.7, tempo: 8, step: 0, slot: 0, blueprint: short_conv, optional: true}
      - {seed_lr: 2, tempo: 5, step: 1, slot: 1, blueprint: mlp_small, optional: true}
    - - {seed_lr: 2, alpha_target: 0.7, step: 0, slot: 0, blueprint: short_conv, optional: true}
      - {blend: gate, dwell: 1.5, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {seed_lr: 2, tempo: 5, step: 1, slot: 1, blueprint: mlp_small, optional: true}
    - - {seed_lr: 2, alpha_target: 0.7, tempo: 8, step: 0, slot: 0, blueprint: short_conv, optional: true}
      - {seed_lr: 2, tempo: 5, step: 1, slot: 1, blueprint: mlp, optional: true}
    - - {seed_lr: 2, alpha_target: 0.7, tempo: 8, step: 0, slot: 0, blueprint: short_conv, optional: true}
      - {seed_lr: 2, tempo: 5, step: 1, slot: 1, blueprint: self_attention, optional: true}
    - - {seed_lr: 2, step: 0, slot: 1, blueprint: short_conv, optional: true}
      - {dwell: 1.5, tempo: 5, step: 0, slot: 2, blueprint: widen_small, optional: true}
      - {dwell: 2, seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 3, slot: 0, blueprint: lora_large, optional: true}
    - - {seed_lr: 0.5, alpha_target: 0.7, tempo: 5, step: 1, slot: 0, blueprint: short_conv, optional: true}
      - {dwell: 1.5, alpha_target: 0.5, tempo: 8, step: 1, slot: 2, blueprint: widen_small, optional: true}
      - {blend: multiply, seed_lr: 2, tempo: 8, step: 3, slot: 1, blueprint: lora_large, optional: true}
    - []
