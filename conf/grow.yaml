# The defaults of esper.grow, Grower and GrowthCallback. They share the lifecycle in env/default.yaml, and the rent in
# reward/contribution.yaml.
steps: 25
batch_size: 64
lr: 0.001 # Adam's, for the host
seed_lr: 0.002
feature_slots: 3 # or as many as the host has; the input and the width come on top
# Beside a width slot the heuristic gets these only by name: see docs/seeds.md.
not_offered: [channel_attention, lora, lora_large, mlp_small, mlp, self_attention]
validation_examples: 2048 # at each step; the reported figures use all
