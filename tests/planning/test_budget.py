"""Choosing options within a budget, beside trying every combination."""

import itertools

import numpy as np
import pytest

from apr.planning.budget import Option, select, size_of
from apr.planning.target_size import TargetSize

BITS = (2, 3, 4, 5, 8)


def problem(seed, count):
    """As in a model: one large tensor, and a loss that falls fourfold with each bit."""
    generator = np.random.default_rng(seed)
    weights = [4000, *generator.integers(100, 1000, count - 1).tolist()]
    return {
        f"t{at}": [
            Option(n * bits, scale * generator.uniform(0.9, 1.1) / 4**bits, f"Q{bits}") for bits in BITS
        ]
        for at, (n, scale) in enumerate(zip(weights, generator.lognormal(0, 1, count), strict=True))
    }


def loss_of(options):
    return sum(option.loss for option in options)


@pytest.mark.parametrize("seed", range(12))
def test_the_loss_is_near_the_least_possible(seed):
    options = problem(seed, 6)
    budget = int(sum(own[0].size for own in options.values()) * (1.2 + seed / 6))
    fitting = (each for each in itertools.product(*options.values()) if sum(o.size for o in each) <= budget)
    chosen = select(options, 0, budget)
    assert size_of(chosen) <= budget
    assert loss_of(chosen.values()) <= 1.001 * min(map(loss_of, fitting))


@pytest.mark.parametrize("count", [12, 200, 1200])
@pytest.mark.parametrize("seed", range(6))
def test_the_budget_is_used_up(seed, count):
    options = problem(seed, count)
    budget = int(sum(own[0].size for own in options.values()) * (1.3 + seed / 3))
    assert 0.99 * budget <= size_of(select(options, int(0.99 * budget), budget)) <= budget


@pytest.mark.parametrize(
    ("text", "size", "label"),
    [
        ("200MB", 200_000_000, "200MB"),
        (" 1.5 gib", 1_610_612_736, "1.5GiB"),
        ("4G", 4 * 10**9, "4GB"),
        (1000, 1000, "1000B"),
        ("3.50 BPW", 3500, "3.5bpw"),
    ],
)
def test_sizes_as_people_write_them(text, size, label):
    found = TargetSize.of(text)
    assert (found.in_bytes(8000), found.label) == (size, label)


@pytest.mark.parametrize("text", ["", "0bpw", "-3bpw", "bpw", "3 bits", 0, 3.5, True, ["1MB"]])
def test_other_sizes_are_refused(text):
    with pytest.raises(ValueError, match="such as '200MB' or"):
        TargetSize.of(text)
