"""Which features each lattice of an ensemble reads."""

from __future__ import annotations

from collections.abc import Sequence

from tf_energy._checks import brief, check_choice, check_integer, invalid
from tf_energy.lattice.configs import CalibratedLatticeEnsembleConfig
from tf_energy.lattice.spec.arrangement import random_arrangement, rtl_arrangement

# The last two compare all pairs of lattices, and Crystals trains on all pairs of features.
MAX_LATTICES = {"random": 100_000, "rtl_layer": 5000, "crystals": 1000}
MAX_CRYSTALS_FEATURES = 300


def resolve_lattices(
    config: CalibratedLatticeEnsembleConfig, names: Sequence[str]
) -> list[list[str]]:
    """Returns the feature names of each lattice, drawing them unless the config lists them."""
    owner = type(config).__name__
    if not isinstance(config.lattices, str):
        return _check_explicit(owner, config.lattices, names)
    check_choice("lattices", owner, config.lattices, ("random", "rtl_layer", "crystals"))
    if config.lattices == "crystals":
        allowed = "resolved from data: use `lattice.premade.from_data`"
        raise invalid("lattices", owner, allowed, config.lattices)
    count, rank = ensemble_shape(config, len(names))
    if config.lattices == "rtl_layer":
        arrangement = rtl_arrangement(range(len(names)), count, rank, config.random_seed)
    else:
        arrangement = random_arrangement(len(names), count, rank, config.random_seed)
    return [[names[index] for index in lattice] for lattice in arrangement]


def ensemble_shape(config: CalibratedLatticeEnsembleConfig, features: int) -> tuple[int, int]:
    """Returns the checked number and rank of the lattices to be chosen."""
    owner = type(config).__name__
    count = check_integer("num_lattices", owner, config.num_lattices)
    rank = check_integer("lattice_rank", owner, config.lattice_rank)
    if count > (most := MAX_LATTICES[str(config.lattices)]):
        raise invalid("num_lattices", owner, f"at most {most:,} for {config.lattices!r}", count)
    if config.lattices == "crystals" and features > MAX_CRYSTALS_FEATURES:
        allowed = f"'random' for more than {MAX_CRYSTALS_FEATURES} features"
        raise invalid("lattices", owner, allowed, config.lattices)
    if count * rank < features:
        allowed = f"at least the number of features ({features}), so that each is used"
        raise invalid("num_lattices * lattice_rank", owner, allowed, count * rank)
    if rank > features and config.lattices != "rtl_layer":
        raise invalid("lattice_rank", owner, f"at most the number of features ({features})", rank)
    return count, rank


def _check_explicit(
    owner: str, lattices: Sequence[Sequence[str]], names: Sequence[str]
) -> list[list[str]]:
    if not lattices or not all(isinstance(members, list) and members for members in lattices):
        raise invalid("lattices", owner, "a list of non-empty lists of feature names", lattices)
    known = set(names)
    if unknown := [name for members in lattices for name in members if name not in known]:
        raise invalid("lattices", owner, f"made of the features {brief(list(names))}", unknown[0])
    return [list(members) for members in lattices]
