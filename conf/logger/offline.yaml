mode: offline # nothing leaves the machine; `wandb sync` can upload it later
project: esper
entity: null
save_checkpoint: false # log the last checkpoint as an artifact
