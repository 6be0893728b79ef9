max_epochs: 20 # rollouts, after one that warms the normalizers up
accelerator: cpu # for the policy; the hosts train on env.device
