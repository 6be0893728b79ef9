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
schedules:
- - {blend: gate, seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: multiply, seed_lr: 2, tempo: 5, step: 1, slot: 0, blueprint: depthwise}
- - {blend: gate, seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: multiply, seed_lr: 2, tempo: 5, step: 1, slot: 0, blueprint: depthwise}
  - {blend: multiply, dwell: 2, seed_lr: 0.5, step: 3, slot: 2, blueprint: norm}
- - {blend: gate, seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: multiply, seed_lr: 2, tempo: 5, step: 1, slot: 0, blueprint: depthwise}
  - {blend: multiply, dwell: 2, seed_lr: 2, step: 3, slot: 2, blueprint: bottleneck}
- - {seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: multiply, seed_lr: 2, tempo: 5, step: 1, slot: 0, blueprint: depthwise}
  - {blend: gate, dwell: 1.5, seed_lr: 2, step: 6, slot: 2, blueprint: depthwise}
- - {blend: gate, seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: multiply, seed_lr: 2, tempo: 5, step: 1, slot: 0, blueprint: depthwise}
  - {blend: multiply, dwell: 2, seed_lr: 0.5, step: 3, slot: 2, blueprint: conv_small}
- - {blend: gate, seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: multiply, seed_lr: 2, tempo: 5, step: 1, slot: 0, blueprint: depthwise}
  - {blend: multiply, dwell: 1.5, seed_lr: 2, tempo: 8, step: 3, slot: 2, blueprint: channel_attention}
- - {seed_lr: 2, step: 0, slot: 2, blueprint: mixer}
  - {blend: gate, dwell: 2, seed_lr: 2, step: 1, slot: 0, blueprint: depthwise}
  - {blend: multiply, seed_lr: 2, step: 3, slot: 1, blueprint: conv_small}
- - {blend: gate, seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: multiply, seed_lr: 2, tempo: 5, step: 1, slot: 0, blueprint: depthwise}
  - {dwell: 2, seed_lr: 0.5, step: 6, slot: 2, blueprint: conv_light}
- - {seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {seed_lr: 2, tempo: 5, step: 1, slot: 0, blueprint: conv_light}
  - {blend: multiply, seed_lr: 0.5, tempo: 8, step: 3, slot: 2, blueprint: norm}
- - {blend: gate, seed_lr: 2, tempo: 5, step: 0, slot: 1, blueprint: mixer}
  - {blend: multiply, seed_lr: 2, tempo: 5, step: 1, slot: 0, blueprint: depthwise}
  - {dwell: 1.5, seed_lr: 0.5, tempo: 8, step: 3, slot: 2, blueprint: mixer}
- - {blend: gate, seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: multiply, seed_lr: 2, tempo: 5, step: 1, slot: 0, blueprint: conv_small}
  - {blend: multiply, dwell: 2, seed_lr: 0.5, step: 3, slot: 2, blueprint: norm}
- - {blend: gate, seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: multiply, seed_lr: 2, tempo: 5, step: 1, slot: 0, blueprint: bottleneck}
  - {blend: multiply, dwell: 2, seed_lr: 0.5, step: 3, slot: 2, blueprint: norm}
- - {blend: gate, seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: multiply, seed_lr: 2, tempo: 5, step: 1, slot: 0, blueprint: conv_light}
  - {blend: multiply, dwell: 2, seed_lr: 0.5, step: 3, slot: 2, blueprint: channel_attention}
- - {blend: gate, seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: multiply, seed_lr: 2, tempo: 5, step: 1, slot: 0, blueprint: norm}
  - {blend: multiply, dwell: 2, seed_lr: 0.5, step: 3, slot: 2, blueprint: norm}
- - {blend: gate, seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: multiply, seed_lr: 2, tempo: 5, step: 1, slot: 0, blueprint: conv_small}
  - {blend: multiply, dwell: 1.5, seed_lr: 2, tempo: 8, step: 3, slot: 2, blueprint: channel_attention}
- []
