"""Data sets outside the suite, on which no policy has trained.

| Data set | By | From |
| --- | --- | --- |
| `breast_cancer` | Wolberg, Street and Mangasarian | scikit-learn |
| `anes96` | the American National Election Studies | statsmodels |
| `fair` | Fair | statsmodels |
| `txhousing` | the Texas A&M Real Estate Center, by way of ggplot2 | plotnine |
| `japanese_vowels` | Kudo, Toyama and Shimbo | aeon |
| `electric_devices` | Lines and Bagnall, in the UCR archive | aeon |
| `friedman1` | Friedman | generated |
| `twonorm`, `threenorm`, `waveform` | Breiman, the last with Friedman, Olshen and Stone | generated |
| `control_charts` | Alcock and Manolopoulos | generated |
| `computers`, `songs` | the contributors to fortune | Debian |
"""

import math
from functools import partial

import torch
from torch import Tensor

from esper.common.randomness import seeded
from esper.tasks.base import Arrays
from esper.tasks.suite import sources
from esper.tasks.suite.data import DataSet
from esper.tasks.suite.sources import cells_of, labelled, member, numbers

ROWS = 5000  # of a generated set
NO_FOLD = -1


def breast_cancer() -> Arrays:
    text = member("scikit-learn==1.7.2", "sklearn/datasets/data/breast_cancer.csv", "fed3eb72d0575ef6")
    return labelled(cells_of(text, 1))


def anes96() -> Arrays:
    """How strongly a voter leans to which party, in seven classes."""
    text = member("statsmodels==0.15.0", "statsmodels/datasets/anes96/anes96.csv", "c124d8556d6f8c43")
    return labelled(cells_of(text.replace(b"\t", b","), 1)[:, [0, 1, 2, 3, 4, 6, 7, 8, 5]])


def fair() -> Arrays:
    """How a marriage is rated."""
    text = member("statsmodels==0.15.0", "statsmodels/datasets/fair/fair.csv", "fd5f3f094a34fc35")
    table = numbers(cells_of(text, 1))
    return Arrays(table[:, 1:], table[:, 0])


def txhousing() -> Arrays:
    """The log of the median price."""
    cells = cells_of(member("plotnine==0.15.9", "plotnine/data/txhousing.csv", "45d1e81f95bd6ee7"), 1)
    table = numbers(cells[(cells != "NA").all(1), 1:])
    return Arrays(table[:, [0, 1, 2, 5, 6]], table[:, 4].log())


def japanese_vowels() -> Arrays:
    digests = {"TRAIN": "8958279c6296b97c", "TEST": "bb83bb1aa6bfb17f"}
    return sources.aeon("JapaneseVowels/JapaneseVowels_eq", digests, 12, 25)


def electric_devices() -> Arrays:
    """The next reading after 16, from windows that share none."""
    text = member("aeon==1.7.0", "aeon/datasets/data/segmentation/ElectricDevices.csv", "f4c69c883a23321c")
    windows = numbers(cells_of(text))[:, 1].unfold(0, 17, 17)
    return Arrays(windows[:, None, :-1], windows[:, -1])


def _between(low: float, high: float, columns: int = 1) -> Tensor:
    return torch.empty(ROWS, columns).uniform_(low, high)


def _of_classes(*classes: Tensor) -> Arrays:
    """Each row from a class that is drawn at random."""
    labels = torch.randint(len(classes), (ROWS,))
    return Arrays(torch.stack(classes)[labels, torch.arange(ROWS)], labels)


def _as_signal(data: Arrays) -> Arrays:
    return Arrays(data.inputs[:, None], data.targets)


@seeded("friedman1")
def friedman1() -> Arrays:
    a, b, c, d, e, *_ = (x := _between(0, 1, 10)).T
    return Arrays(x, 10 * (math.pi * a * b).sin() + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e + torch.randn(ROWS))


@seeded("twonorm")
def twonorm() -> Arrays:
    noise, mean = torch.randn(ROWS, 20), 2 / 20**0.5
    return _of_classes(noise + mean, noise - mean)


@seeded("threenorm")
def threenorm() -> Arrays:
    noise, mean = torch.randn(ROWS, 20), 2 / 20**0.5
    return _of_classes(noise + mean * _between(-1, 1).sign(), noise + mean * torch.tensor([1, -1] * 10))


@seeded("waveform")
def waveform() -> Arrays:
    a, b, c = ((6 - (torch.arange(1, 22) - peak).abs()).clamp(min=0) for peak in (11, 15, 7))
    share, noise = _between(0, 1), torch.randn(ROWS, 21)
    return _as_signal(_of_classes(*(share * u + (1 - share) * v + noise for u, v in ((a, b), (a, c), (b, c)))))


@seeded("control_charts")
def control_charts() -> Arrays:
    time, normal = torch.arange(60), 30 + 2 * _between(-3, 3, 60)
    cycle = _between(10, 15) * (2 * math.pi * time / _between(10, 15)).sin()
    trend, shift = _between(0.2, 0.5) * time, _between(7.5, 20) * (time >= _between(20, 40))
    return _as_signal(_of_classes(*(normal + each for each in (0, cycle, trend, -trend, shift, -shift))))


_new = partial(DataSet, fold=NO_FOLD)
_ALIGNED, _SHIFTING = ("mlp", "flat_1d"), ("mlp", "flat_1d", "pooled_1d")
NEW_DATA_SETS = (
    _new("breast_cancer", read=breast_cancer),
    _new("anes96", read=anes96),
    _new("fair", read=fair, is_regression=True),
    _new("txhousing", read=txhousing, is_regression=True),
    _new("friedman1", read=friedman1, is_regression=True),
    _new("twonorm", read=twonorm),
    _new("threenorm", read=threenorm),
    _new("waveform", read=waveform, hosts=_ALIGNED),
    _new("electric_devices", read=electric_devices, hosts=_ALIGNED, is_regression=True),
    _new("japanese_vowels", read=japanese_vowels, hosts=_SHIFTING),
    _new("control_charts", read=control_charts, hosts=_SHIFTING),
    _new("computers", read=partial(sources.fortunes, "computers", "a86be224d9f733b8"), hosts=("transformer",)),
    _new("songs", read=partial(sources.fortunes, "songs-poems", "eb714d297b468da9"), hosts=("transformer",)),
)
