"""Reading a policy from a checkpoint or a safetensors file. Neither can hold or name code."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from esper.common.archives import read_archive
from esper.common.errors import EsperError
from esper.common.files import write_atomically
from esper.common.randomness import seeded
from esper.controllers.tamiyo import PolicySpec, Tamiyo
from esper.growth.blueprints import BLUEPRINTS

FORMAT = 2


def read_checkpoint(path: Path | str) -> dict[str, Any]:
    """A safetensors file comes back as a checkpoint that holds only the policy."""
    if not Path(path).is_file():
        raise EsperError(f"There is no checkpoint at {path}. A run keeps its own in checkpoints/last.ckpt.")
    try:
        checkpoint = _read_safetensors(path) if Path(path).suffix == ".safetensors" else read_archive(path)
    except (safetensors.SafetensorError, OSError):
        checkpoint = None
    if not isinstance(checkpoint, dict) or "esper" not in checkpoint:
        raise EsperError(f"{path} is truncated, damaged, or not an Esper checkpoint.")
    if checkpoint["esper"]["format"] > FORMAT:
        raise EsperError(f"{path} has format {checkpoint['esper']['format']}, from a newer Esper. Upgrade to read it.")
    return checkpoint


def _read_safetensors(path: Path | str) -> Any:
    with safetensors.safe_open(path, "pt") as file:
        header = file.metadata() or {}
    return "esper" in header and {"esper": json.loads(header["esper"]), "state_dict": safetensors.torch.load_file(path)}


def load_policy(path: Path | str) -> Tamiyo:
    checkpoint = read_checkpoint(path)
    with seeded("load"):
        policy = Tamiyo(PolicySpec(**checkpoint["esper"]["policy"]))
    if missing := [name for name in policy.spec.blueprints if name not in BLUEPRINTS]:
        raise EsperError(
            f"{path} was trained with blueprints that are not registered: {', '.join(missing)}. Import the module "
            "that registers them; on the command line, pass the same imports=[...] as in training."
        )
    policy.load_state_dict({name.removeprefix("policy."): value for name, value in _weights(checkpoint).items()})
    return policy


def extract_policy(checkpoint_path: Path | str, path: Path) -> None:
    """Write a checkpoint's policy, without its optimizer, as safetensors."""
    checkpoint = read_checkpoint(checkpoint_path)
    weights = {name: value.clone() for name, value in _weights(checkpoint).items()}
    write_atomically(path, safetensors.torch.save(weights, {"esper": json.dumps(checkpoint["esper"])}))


def _weights(checkpoint: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in checkpoint["state_dict"].items() if name.startswith("policy.")}
