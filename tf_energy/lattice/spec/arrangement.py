"""Random arrangements of inputs into lattices."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np


def random_arrangement(inputs: int, lattices: int, rank: int, seed: int) -> list[list[int]]:
    """Returns lattices of distinct inputs, using all inputs equally often, give or take one."""
    random = np.random.default_rng(seed)
    uses = np.zeros(inputs)
    arrangement = []
    for _ in range(lattices):
        chosen = np.argsort(uses + random.random(inputs))[:rank]
        uses[chosen] += 1
        arrangement.append(sorted(chosen.tolist()))
    return arrangement


def rtl_arrangement(
    groups: Sequence[int], lattices: int, rank: int, seed: int, thorough: bool = True
) -> list[list[int]]:
    """Returns random tiny lattices: the inputs, repeated and shuffled, dealt into the slots.

    Args:
        groups: The group of each input. Swaps keep a group from meeting itself where they can.
        lattices: The number of lattices.
        rank: Inputs in each.
        seed: Seeds the shuffles.
        thorough: Whether a repeat may also move to an earlier lattice. Without that the result
            is TensorFlow Lattice's, which can leave repeats in the last lattices.
    """
    random = np.random.RandomState(seed)
    slots = np.resize(random.permutation(len(groups)), lattices * rank)
    arrangement = random.permutation(slots).reshape(lattices, rank).tolist()
    swapped = True
    while swapped:
        swapped = False
        for first, second in itertools.combinations(arrangement, 2):
            swapped |= _swap_out_repeats(first, second, groups, thorough)
    return arrangement


def _swap_out_repeats(
    first: list[int], second: list[int], groups: Sequence[int], thorough: bool
) -> bool:
    if all(len({groups[i] for i in lattice}) == len(lattice) for lattice in (first, second)):
        return False
    swapped = False
    for i, j in itertools.product(range(len(first)), range(len(second))):
        a, b = groups[first[i]], groups[second[j]]
        rest_first = [groups[x] for x in first[:i] + first[i + 1 :]]
        rest_second = [groups[x] for x in second[:j] + second[j + 1 :]]
        repeated = a in rest_first or (thorough and b in rest_second)
        if repeated and a not in rest_second and b not in rest_first:
            first[i], second[j] = second[j], first[i]
            swapped = True
    return swapped
