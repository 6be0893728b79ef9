encoder_size: 64
lstm_size: 128
ignore_features: [] # for ablations
greedy: true # once trained, take each head's likeliest choice instead of sampling
