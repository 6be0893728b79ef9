function: esper.env.rewards.contribution
shaping: 0.1 # points of potential for each point that a fossil contributes
rent: 1.5 # points for doubling the host's parameters
flops_rent: 0.1 # points for doubling the episode's FLOPs
rollback_penalty: 10.0
settings: {} # keyword arguments for a function of your own
