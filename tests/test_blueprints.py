import pytest
import torch
from torch import nn

from esper.common.errors import EsperError
from esper.growth.blends import BLENDS, Seed
from esper.growth.blueprints import BLUEPRINTS, Blueprint
from esper.growth.catalog import Catalog, Prices
from esper.growth.sites import Kind, Mixing, Role, Site

SITES = [
    Site("signal", Kind.FEATURE_MAP, 8, (10,), Mixing.FREE),
    Site("image", Kind.FEATURE_MAP, 8, (4, 6), Mixing.FREE),
    Site("tokens", Kind.TOKENS, 16, (6,), Mixing.CAUSAL),
    Site("vector", Kind.VECTOR, 16, ()),
    Site("ordered input", Kind.VECTOR, 16, (), Mixing.FREE, role=Role.INPUT),
    Site("image input", Kind.FEATURE_MAP, 3, (4, 6), Mixing.FREE, role=Role.INPUT),
]
FITTING = [(site, name) for site in SITES for name, blueprint in BLUEPRINTS.items() if blueprint.fits(site)]
FITTING = [(site, name) for site, name in FITTING if site.role is Role.FEATURES or name in ("curve", "input_conv")]


@pytest.mark.parametrize("blend", BLENDS)
@pytest.mark.parametrize(("site", "name"), FITTING, ids=lambda value: getattr(value, "name", value))
def test_a_seed_starts_as_the_identity_and_then_lowers_the_loss(site, name, blend):
    torch.manual_seed(0)
    seed, features = Seed(site, BLUEPRINTS[name], blend), torch.randn(32, *site.shape) + 1
    assert not seed(features).any()
    optimizer, losses = torch.optim.Adam(seed.parameters(), 0.01), []
    for _ in range(20):
        losses.append((features + seed(features) - 0.5 * features).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize(("blend", "expected"), [("add", 2.5), ("multiply", 2 * (1 + 0.5 * 0.761594)), ("gate", 2.25)])
def test_blends_follow_their_formulas(blend, expected):
    features, residual = torch.full((1, 16), 2.0), torch.ones(1, 16)
    assert (features + 0.5 * BLENDS[blend](SITES[3])(features, residual))[0, 0].item() == pytest.approx(expected)


def test_the_budget_leaves_room_for_the_blend():
    catalog = Catalog(SITES[:1], ["conv_light"], budget=10_000)
    assert catalog.parameters.item() == 8 * 8 * 3 + 8 + 8 * 8 + 8
    prices = Prices.of([catalog] * 2)
    assert prices.plantable(torch.tensor([287, 288]), None).flatten().tolist() == [False, True]
    assert prices.plantable(torch.tensor([271, 272]), "add").flatten().tolist() == [False, True]


def test_a_blueprint_that_does_not_start_at_zero_is_refused(monkeypatch):
    monkeypatch.setitem(BLUEPRINTS, "loud", Blueprint("loud", lambda site: nn.Linear(16, 16), lambda site: True))
    with pytest.raises(EsperError, match="Zero its last linear layer"):
        Catalog(SITES[3:], ["loud"], budget=10_000)
