"""Training a policy further in a new run."""

import pytest
from helpers import assert_equal, read_metrics
from test_resume import VERSION_1, resume, untimed
from test_run import run_here

from esper.common.errors import EsperError
from esper.config.job import CHECKPOINT, Job
from esper.config.loading import load_config
from esper.controllers.loading import SHIPPED_POLICY
from esper.controllers.policy_files import load_policy
from esper.training.launch import run


def test_the_policy_starts_as_it_was_and_comes_to_know_the_new_slots(tmp_path):
    before = load_policy(source := VERSION_1 / CHECKPOINT)
    run_here(tmp_path, f"start_from={source}", "slots.names=[block2,width]", "ppo.lr=1e-30", "trainer.max_epochs=1")
    after = load_policy(tmp_path / "policy.safetensors")
    for name, weight in before.named_parameters():
        assert after.get_parameter(name).allclose(weight, rtol=0, atol=1e-20)
    assert (before.spec.roles, after.spec.roles) == (["features"], ["features", "width"])
    assert [row["env_steps"] for row in read_metrics(tmp_path)] == [32]  # no warm-up
    assert str(source).encode() not in (tmp_path / "policy.safetensors").read_bytes()


def test_such_a_run_learns_and_resumes_without_naming_its_start_again(tmp_path):
    for name, rollouts in (("unbroken", 2), ("broken", 1)):
        run_here(tmp_path / name, "start_from=tamiyo", "slots=one", f"trainer.max_epochs={rollouts}")
    resume(tmp_path / "broken", "trainer.max_epochs=2")
    assert untimed(tmp_path / "broken") == untimed(tmp_path / "unbroken")
    broken, unbroken = (load_policy(tmp_path / name / CHECKPOINT) for name in ("broken", "unbroken"))
    assert_equal(broken.state_dict(), unbroken.state_dict())
    assert not next(broken.lstm.parameters()).equal(next(load_policy(SHIPPED_POLICY).lstm.parameters()))


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("policy.lstm_size=16", "Leave out policy.lstm_size"),
        ("controller=heuristic", "controller=tamiyo"),
        ("start_from=missing.ckpt", "missing.ckpt"),
    ],
)
def test_a_start_that_cannot_be_honoured_is_refused_before_any_work(override, named, tmp_path):
    overrides = ["start_from=tamiyo", override]
    with pytest.raises(EsperError, match=named):
        run(load_config(*overrides), Job(tmp_path, overrides))
    assert not any(tmp_path.iterdir())
