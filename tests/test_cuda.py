"""Every interface on a CUDA GPU, and what it writes there on a CPU."""

import json
import shutil

import models
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import accuracy, assert_equal, command, grow, planting, read_metrics, synthetic
from models import FUSED_LAYERS, Lit, nonlinear
from test_callback import fit, growth
from test_custom_tasks import LABELS, PIXELS
from test_engines import HOSTS, IN_TORCH, grown
from test_grow_resume import call
from torch import nn
from torch.export.passes import move_to_device_pass
from torch.utils.data import DataLoader

import esper
from esper.common.trees import tree_map_only
from esper.growth.calls import logits_of
from esper.growth.flops import count_flops
from esper.user.out_folder import OutFolder

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]
WITHOUT_A_GPU = {"CUDA_VISIBLE_DEVICES": ""}
X, Y = nonlinear()[2]


@pytest.fixture
def exact():
    """By default cuDNN rounds a convolution's inputs to ten bits, and sums in any order."""
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


def on(device, tree):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


@pytest.mark.parametrize("engine", IN_TORCH)
@pytest.mark.parametrize("host", HOSTS)
def test_whole_episodes_equal_the_cpus(host, engine, exact):
    (gpu, delivered), (cpu, _) = (
        grown(*HOSTS[host], f"env.engine={engine}", f"env.device={d}") for d in ("cuda", "cpu")
    )
    gaps = (gpu.losses - cpu.losses).abs()
    assert gaps.median() < 1e-5 and gaps.max() < 5e-3
    torch.testing.assert_close(gpu.now.sensors, cpu.now.sensors, atol=2e-2, rtol=2e-2)
    assert all(value.is_cuda for value in delivered[0].values() if value.is_floating_point())


@pytest.mark.parametrize("engine", IN_TORCH)
def test_bfloat16_stays_close_to_float32(engine):
    settings = (*synthetic(), f"env.engine={engine}", "env.device=cuda")
    half, full = (grown(*settings, f"env.precision={precision}")[0] for precision in ("bfloat16", "float32"))
    assert 0 < (half.losses - full.losses).abs().max() < 0.05


@pytest.mark.parametrize("accelerator", ["cpu", "gpu"])
def test_a_run_on_a_gpu_goes_on_without_one(accelerator, tmp_path):
    def run(*arguments, **keywords):
        done = command("run", *arguments, cwd=tmp_path, **keywords)
        assert done.returncode == 0, done.stderr

    run(
        "debug=smoke",
        "env.device=cuda",
        f"trainer.accelerator={accelerator}",
        "hydra.run.dir=run",
        "ppo.anneal_rollouts=4",
    )
    before = read_metrics(tmp_path / "run")
    elsewhere = ("env.device=cpu", "trainer.accelerator=cpu", "trainer.max_epochs=4")
    run("resume=run/checkpoints/last.ckpt", *elsewhere, env=WITHOUT_A_GPU)
    after = read_metrics(tmp_path / "run")
    assert len(after) == len(before) + 2 and after[: len(before)] == before


def test_text_is_evaluated_as_on_a_cpu(tmp_path):
    options = ("task=text", f"task.data.path={__file__}", "env.episode_length=8", "env.num_envs=2", "env.group_size=1")
    options += ("instances=2", "controls=[none,largest]", "env.workers=1")
    for device in ("cuda", "cpu"):
        done = command("evaluate", *options, f"env.device={device}", f"hydra.run.dir={device}", cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    gpu, cpu = (
        json.loads((tmp_path / each / "evaluation.json").read_text())["controllers"] for each in ("cuda", "cpu")
    )
    assert all(gpu[key]["score"] == pytest.approx(cpu[key]["score"], abs=1) for key in ("none", "largest"))


def test_apply_writes_a_model_that_runs_on_either_device(tmp_path):
    np.savez(tmp_path / "data.npz", x=PIXELS, y=LABELS)
    options = ("task=custom", "task.data.path=data.npz", "controller=fixed", "env.episode_length=8")
    done = command("apply", *options, "env.device=cuda", "hydra.run.dir=out", cwd=tmp_path)
    assert done.returncode == 0 and "conv_small" in done.stdout, done.stderr
    for device in ("cpu", "cuda"):
        model = move_to_device_pass(torch.export.load(tmp_path / "out/model.pt2"), device).module()
        assert accuracy(model(torch.tensor(PIXELS).to(device)).cpu(), torch.tensor(LABELS)) > 90


@pytest.mark.parametrize(
    ("name", "blueprints"),
    [
        ("mlp", ("mlp", "lora")),
        ("resnet18", ("conv_small", "norm")),
        ("gpt2", ("norm", "mlp_small")),
        ("bert", ("mlp", "lora")),
        ("vit", ("mlp", "lora")),
        ("encoder", ("self_attention", "mlp")),
        ("padded_encoder", ("mlp", "lora")),
    ],
)
def test_a_model_grown_on_a_gpu_is_saved_and_exported_for_any_device(name, blueprints, exact, tmp_path):
    model, train, val = getattr(models, name)()
    result = grow(model, train, val, *blueprints, device="cuda")
    assert len(result.seeds) == 2 and all(weight.is_cuda for weight in result.model.parameters())
    assert not any(weight.is_cuda for weight in model.parameters())
    args, kwargs = on("cpu", (result.example.args, result.example.kwargs))
    with torch.no_grad():
        expected = logits_of(result.model(*on("cuda", args), **on("cuda", kwargs))).cpu()
        result.save(tmp_path), result.export(tmp_path / "grown.pt2")
        for device in ("cpu", "cuda"):
            program = move_to_device_pass(torch.export.load(tmp_path / "grown.pt2"), device)
            for other in (esper.rebuild(model.to(device), tmp_path), program.module()):
                outputs = logits_of(other(*on(device, args), **on(device, kwargs)))
                torch.testing.assert_close(outputs.cpu(), expected, atol=1e-3, rtol=1e-3)


def test_a_loaded_export_moves_like_any_module(tmp_path):
    result = grow(*nonlinear(), "mlp", "lora")
    result.export(tmp_path / "grown.pt2")
    moved = torch.export.load(tmp_path / "grown.pt2").module().cuda()
    torch.testing.assert_close(moved(X.cuda()).cpu(), result.model(X), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("controller", [None, "tamiyo", "heuristic"])
@pytest.mark.parametrize("data", ["cpu", "cuda"])
def test_growth_helps_wherever_the_data_lies(data, controller):
    model, train, val = nonlinear()
    result = grow(model.cuda(), on(data, train), on(data, val), steps=14, seed_lr=0.03, controller=controller)
    assert result.quality == pytest.approx(accuracy(result.model(X.cuda()).cpu(), Y))
    assert result.seeds and result.quality > result.ungrown + 10


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Sequential(nn.Linear(4, 8), nn.ReLU()), nn.Sequential(nn.Linear(8, 8), nn.ReLU())
        self.rnn, self.head = nn.LSTM(8, 8, 2, batch_first=True, dropout=0.5), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.rnn(self.second(self.first(x)))[0][:, -1])


@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("batch_size", [2, 16])
def test_seeds_learn_through_a_frozen_rnn_as_on_a_cpu(batch_size, exact):
    model, data = Recurrent(), models.blobs(96, (5, 4))
    options = {"freeze_host": True, "slots": ["first", "second"], "batch_size": batch_size, "batches_per_step": 6}
    gpu, cpu = (grow(model, data, data, "mlp", "lora", device=device, **options) for device in ("cuda", "cpu"))
    assert len(gpu.seeds) == 2 and not gpu.model.rnn.training and gpu.model.rnn.dropout == 0.5
    assert [row["loss"] for row in gpu.history] == pytest.approx([row["loss"] for row in cpu.history], abs=1e-3)


@pytest.mark.parametrize("kind", ["tensors", "stream", "lightning"])
def test_grow_resumes_exactly_and_on_another_device(kind, tmp_path, monkeypatch):
    copies, write = [], OutFolder.write

    def write_and_copy(folder, state):
        write(folder, state)
        copies.append(shutil.copytree(folder.path, tmp_path / str(len(copies))))

    with monkeypatch.context() as patch:
        patch.setattr(OutFolder, "write", write_and_copy)
        unbroken = call(kind, out=tmp_path / "out", device="cuda")
    for folder in copies[3::2]:
        moved, rows = shutil.copytree(folder, tmp_path / f"moved {folder.name}"), []
        assert call(kind, out=folder, device="cuda").history == unbroken.history
        result = call(kind, out=moved, device="cpu", on_step=rows.append)
        done = 6 - len(rows)  # dropout draws other numbers on a CPU
        assert [row["loss"] for row in result.history[:done]] == [row["loss"] for row in unbroken.history[:done]]
        assert len(result.history) == 6 and not any(weight.is_cuda for weight in result.model.parameters())


def test_a_lightning_module_grows_on_a_gpu():
    result = grow(Lit(), *nonlinear()[1:], "mlp", "mlp", device="cuda", seed_lr=0.03)
    assert len(result.seeds) == 2 and result.quality > 70
    assert result.quality == pytest.approx(accuracy(result.model(X.cuda()).cpu(), Y))


def own_loop(controller=None, dtype=None, dropout=0.0):
    model, train, val = on("cuda", nonlinear())
    model = model.insert(1, nn.Dropout(dropout)).cuda()
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.02), []
    scaler = torch.amp.GradScaler(enabled=dtype == torch.float16)

    def loss(model, batch):
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            return F.cross_entropy(model(batch[0]), batch[1])

    options = {"steps": 10, "optimizer": optimizer, "scaler": scaler, "seed_lr": 0.03, "controller": controller}
    grower = esper.Grower(model, loss, [val], **options) if controller else None
    for _ in range(10):
        for batch in zip(*(part.split(64) for part in train), strict=True):
            scaler.scale(value := loss(model, batch)).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            losses.append(value.item())
            if grower:
                grower.update(value)
        if grower:
            grower.step()
    return losses, grower


def test_until_a_seed_is_blended_the_users_run_is_bit_for_bit_their_own():
    (plain, _), (losses, grower) = own_loop(dropout=0.2), own_loop(planting("mlp"), dropout=0.2)
    isolated = 8 * [row["seeds"] for row in grower.history].index(1)
    assert isolated >= 16 and losses[:isolated] == plain[:isolated] and losses[-1] != plain[-1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_grower_under_autocast(dtype):
    half, full = (own_loop(planting("mlp", "mlp"), each)[1].finish() for each in (dtype, None))
    assert half.seeds and half.quality > 80 and 0 < abs(half.loss - full.loss) < 0.1


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-mixed"])
def test_the_callback_grows_and_its_checkpoint_resumes_on_a_cpu(precision, tmp_path):
    module, trainer = fit(tmp_path, callback := growth(), accelerator="gpu", devices=1, precision=precision)
    result = callback.result
    assert result.seeds and result.quality > 70
    assert result.quality == pytest.approx(accuracy(result.model.cpu()(X), Y), abs=1.5)
    last = result.history[-1]["loss"]
    assert F.cross_entropy(module.eval()(X), Y).item() == pytest.approx(last, abs=0.01)  # Lightning moved it back
    path = trainer.checkpoint_callback.best_model_path
    assert_equal(esper.rebuild(Lit(), path)(X), module(X))
    fit(tmp_path, resumed := growth(steps=8), resume=path, max_epochs=9)
    assert resumed.result.history[:8] == result.history and len(resumed.result.history) == 9


def test_a_batch_with_every_label_ignored_is_skipped_as_on_a_cpu():
    model, (inputs, labels), val = nonlinear()
    batches = list(zip(inputs.split(64), labels.split(64), strict=True))
    batches[2] = batches[2][0], torch.full((64,), -100)
    train = DataLoader(batches, batch_size=None)
    gpu, cpu = (grow(model, train, val, "mlp", "lora", device=device) for device in ("cuda", "cpu"))
    assert [row["loss"] for row in gpu.history] == pytest.approx([row["loss"] for row in cpu.history], abs=1e-3)


@pytest.mark.parametrize(("make", "products"), FUSED_LAYERS)
def test_fused_layers_count_their_products(make, products):
    layer = make().cuda().eval()
    assert count_flops(lambda: layer(torch.randn(3, 10, 8, device="cuda"))) == 2 * 3 * 10 * products
