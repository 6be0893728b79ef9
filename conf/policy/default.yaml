encoder_size: 64
lstm_size: 128
ignore_features: [] # for ablations
heads: # a value is what a new Tamiyo always takes, where it is legal; null has it learn the head
  blend: null
  dwell: null
  seed_lr: null
  alpha_target: null
  tempo: null
greedy: true # once trained, take each head's likeliest choice instead of sampling
