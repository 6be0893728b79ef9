max_epochs: 20 # rollouts, after one that warms the normalizers up
accelerator: cpu # for the policy; the hosts train on env.device
devices: 1 # DDP ranks on each machine
num_nodes: 1
