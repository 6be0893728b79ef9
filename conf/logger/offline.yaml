mode: offline # nothing leaves the machine; `wandb sync` can upload it later
project: esper
entity: null
