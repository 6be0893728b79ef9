encoder_size: 64
lstm_size: 128
ignore_features: [] # for ablations
# A value is what a new Tamiyo always takes, where it is legal; null has it learn the head. See docs/results.md.
heads:
  blend: add
  dwell: 1
  seed_lr: 1
  alpha_target: 1
  tempo: 3
greedy: true # once trained, take each head's likeliest choice instead of sampling
