"""Grows a model on each of torchrun's ranks, and saves what each ends with."""

import os
import sys

import torch
import torch.nn.functional as F
from lightning import Trainer
from models import Lit, nonlinear
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import esper

if __name__ == "__main__":
    datasets, module = [TensorDataset(*data) for data in nonlinear()[1:]], Lit()
    torch.manual_seed(rank := int(os.environ["RANK"]))
    options = {"seed_lr": 0.03, "controller": "heuristic"}
    if sys.argv[1] == "lightning":
        growth = esper.GrowthCallback(**options)
        trainer = Trainer(max_epochs=10, accelerator="cpu", devices=2, strategy="ddp", callbacks=[growth])
        trainer.fit(module, *(DataLoader(data, 32) for data in datasets))
        last, result = dict(module.named_parameters()), growth.result
    else:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(module)
        train, val = (DataLoader(data, 32, sampler=DistributedSampler(data)) for data in datasets)
        loss = lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        grower = esper.Grower(model, loss, val, steps=10, optimizer=optimizer, **options)
        for _ in range(10):
            for batch in train:
                (value := loss(model, batch)).backward()
                optimizer.step(), optimizer.zero_grad(), grower.update(value)
            grower.step()
        last, result = [seed and seed["weights"] for seed in grower.state_dict()["core"]["seeds"]], grower.finish()
    torch.save((last, result.model.state_dict(), result.history), f"rank{rank}.pt")
    torch.distributed.destroy_process_group()
