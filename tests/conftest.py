import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "quick",
    derandomize=True,
    phases=[Phase.explicit, Phase.generate],
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# The Hub's client passes this to epoll when a connection is slow to open, and epoll takes at most 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"


@pytest.fixture(autouse=True, scope="session")
def one_thread():
    """The tensors here are tiny, and a second thread only gets in the way."""
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def frozen_imports():
    """A full collection would otherwise visit every object of torch, Lightning and transformers."""
    gc.freeze()


@pytest.fixture
def few_candidates(monkeypatch):
    """For tests that need some tuned control, and not a good one."""
    monkeypatch.setattr("esper.analysis.search.POPULATION", 100)
    monkeypatch.setattr("esper.analysis.search.MUTANTS", 40)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
