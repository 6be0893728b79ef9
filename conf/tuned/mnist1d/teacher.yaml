format: 1
tuned_for: {task: mnist1d, slots: 3, episode_length: 25}
episodes: 3456
by_traits:
  centred first:
  - {seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {step: 3, slot: 2, blueprint: conv_small}
  - {blend: multiply, dwell: 1.5, alpha_target: 0.7, tempo: 5, step: 6, slot: 0, blueprint: depthwise}
  centred none:
  - {blend: gate, seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {step: 3, slot: 2, blueprint: conv_small}
  - {blend: multiply, dwell: 1.5, alpha_target: 0.7, tempo: 5, step: 6, slot: 0, blueprint: depthwise}
  centred second_third:
  - {seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: gate, seed_lr: 2, step: 1, slot: 2, blueprint: norm}
  - {blend: multiply, dwell: 1.5, alpha_target: 0.7, tempo: 5, step: 3, slot: 0, blueprint: depthwise}
  centred third:
  - {seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: gate, dwell: 1.5, alpha_target: 0.7, tempo: 5, step: 1, slot: 0, blueprint: conv_heavy}
  - {blend: gate, seed_lr: 2, step: 1, slot: 2, blueprint: norm}
  noisy none:
  - {blend: gate, seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: gate, seed_lr: 0.5, step: 3, slot: 2, blueprint: norm}
  - {blend: multiply, dwell: 1.5, alpha_target: 0.7, tempo: 5, step: 6, slot: 0, blueprint: depthwise}
  noisy second:
  - {seed_lr: 2, step: 0, slot: 2, blueprint: mixer}
  - {blend: multiply, dwell: 1.5, alpha_target: 0.7, tempo: 5, step: 1, slot: 0, blueprint: conv_small}
  - {blend: multiply, step: 3, slot: 1, blueprint: depthwise}
  noisy second_third:
  - {seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: gate, seed_lr: 0.5, step: 1, slot: 2, blueprint: norm}
  - {blend: multiply, dwell: 1.5, alpha_target: 0.7, tempo: 5, step: 3, slot: 0, blueprint: depthwise}
  noisy third:
  - {seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: multiply, seed_lr: 2, step: 1, slot: 2, blueprint: norm}
  - {blend: multiply, dwell: 1.5, seed_lr: 2, alpha_target: 0.7, tempo: 5, step: 6, slot: 0, blueprint: depthwise}
  shuffled first:
  - {blend: gate, dwell: 1.5, seed_lr: 2, alpha_target: 0.7, tempo: 5, step: 0, slot: 0, blueprint: mixer}
  - {blend: gate, seed_lr: 2, step: 1, slot: 1, blueprint: norm}
  - {blend: multiply, step: 1, slot: 2, blueprint: bottleneck}
  shuffled none:
  - {blend: gate, seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: gate, seed_lr: 0.5, step: 0, slot: 2, blueprint: norm}
  - {blend: multiply, dwell: 1.5, seed_lr: 2, alpha_target: 0.7, tempo: 5, step: 3, slot: 0, blueprint: norm}
  shuffled second:
  - {blend: gate, dwell: 1.5, seed_lr: 2, alpha_target: 0.7, tempo: 5, step: 0, slot: 0, blueprint: mixer}
  - {blend: gate, seed_lr: 2, step: 1, slot: 1, blueprint: norm}
  - {seed_lr: 2, step: 1, slot: 2, blueprint: mixer}
  shuffled second_third:
  - {blend: gate, dwell: 1.5, seed_lr: 2, alpha_target: 0.7, tempo: 5, step: 0, slot: 0, blueprint: mixer}
  - {blend: gate, seed_lr: 2, step: 1, slot: 1, blueprint: norm}
  - {seed_lr: 0.5, step: 1, slot: 2, blueprint: bottleneck}
  standard first:
  - {seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: multiply, seed_lr: 2, step: 1, slot: 2, blueprint: norm}
  - {blend: multiply, dwell: 1.5, seed_lr: 2, alpha_target: 0.7, tempo: 5, step: 6, slot: 0, blueprint: depthwise}
  standard none:
  - {blend: gate, seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: gate, seed_lr: 2, step: 1, slot: 2, blueprint: norm}
  - {blend: multiply, dwell: 1.5, seed_lr: 2, alpha_target: 0.7, tempo: 5, step: 6, slot: 0, blueprint: depthwise}
  standard second:
  - {blend: gate, seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: gate, seed_lr: 2, step: 1, slot: 2, blueprint: norm}
  - {blend: multiply, dwell: 1.5, seed_lr: 2, alpha_target: 0.7, tempo: 5, step: 6, slot: 0, blueprint: depthwise}
  standard third:
  - {seed_lr: 2, step: 0, slot: 1, blueprint: mixer}
  - {blend: multiply, dwell: 1.5, alpha_target: 0.7, tempo: 5, step: 1, slot: 0, blueprint: conv_heavy}
  - {blend: multiply, seed_lr: 2, step: 1, slot: 2, blueprint: norm}
