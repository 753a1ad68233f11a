"""What the layers of a premade model are built from: its checked options and penalties."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping, Sequence

import keras
import numpy as np

from tf_energy._checks import check_choice, check_number
from tf_energy.lattice.configs import ModelConfig, RegularizerConfig
from tf_energy.lattice.ops.penalties import CURVE_ORDERS
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.fitted import FittedModel, Term
from tf_energy.lattice.spec.relations import Relations

Range = tuple[float, float]

LATTICE_PENALTIES = {"laplacian", "torsion", "pair_torsion"}
_CURVES = [f"calib_{name}" for name in CURVE_ORDERS]
_OF_FEATURES = (*_CURVES, "calib_shrinkage", "laplacian", "torsion")
_OF_MODELS = (*_OF_FEATURES, *(f"output_{name}" for name in _CURVES))


@dataclasses.dataclass(frozen=True)
class Amounts:
    """Penalty amounts by name, each `(2, features)`: a row for l1 and one for l2."""

    by_name: Mapping[str, np.ndarray]
    features: int

    def of(self, name: str) -> np.ndarray:
        """Returns the amounts of one penalty, zero if it is not set."""
        return self.by_name.get(name, np.zeros((2, self.features)))

    def under(self, prefix: str) -> Amounts:
        """Returns the penalties whose names start with `prefix`, without it."""
        kept = {n.removeprefix(prefix): a for n, a in self.by_name.items() if n.startswith(prefix)}
        return Amounts(kept, self.features)

    def scaled(self, scale: float) -> Amounts:
        """Returns the amounts that do the same to weights stored in units of `scale`."""
        factors = np.array([[scale], [scale**2]])
        return Amounts({name: factors * each for name, each in self.by_name.items()}, self.features)

    def __bool__(self) -> bool:
        return any(each.any() for each in self.by_name.values())


@dataclasses.dataclass(frozen=True)
class Design:
    """What a body is built from. The options are those of `CalibratedLatticeEnsembleConfig`.

    Attributes:
        features: The rows of its input.
        relations: The trusts and dominances among them.
        amounts: Their penalties.
        lattices: The feature positions of each lattice of one output.
        units: The number of outputs. They share no weights.
        bounds: The range of the outputs.
        scale: Output units in one unit of the weights.
    """

    features: Sequence[Feature]
    relations: Relations
    amounts: Amounts
    lattices: Sequence[Sequence[int]]
    units: int
    bounds: Range
    scale: float
    interpolation: str = "hypercube"
    parameterization: str = "all_vertices"
    num_terms: int = 2
    separate_calibrators: bool = True
    use_linear_combination: bool = False
    use_bias: bool = False

    @property
    def is_bounded(self) -> bool:
        """Whether the outputs have a bound at either end."""
        return bool(np.isfinite(self.bounds).any())

    @property
    def projects_all(self) -> bool:
        """Whether merely monotone rules project gradients too. An ensemble is spared that cost."""
        return len(self.lattices) == 1

    def axis_order(self, index: int) -> list[int]:
        """Returns the order in which a lattice's axes are stored: by size, for fewer shapes."""
        sizes = [self.features[column].lattice_size for column in self.lattices[index]]
        return sorted(range(len(sizes)), key=sizes.__getitem__)

    def fitted(self, terms: Sequence[Term], bias: keras.Variable | None) -> FittedModel:
        """Returns the sum of a body's terms and its bias."""
        intercept = np.zeros(self.units) if bias is None else bias.numpy()[:, 0].astype(float)
        features, intercept = tuple(self.features), self.scale * intercept
        return FittedModel(features, tuple(terms), intercept, relations=self.relations)


def model_amounts(config: ModelConfig, count: int) -> Amounts:
    """Returns the model's own penalties, the same for each of `count` features."""
    totals = _totals(type(config).__name__, config.regularizer_configs, _OF_MODELS)
    return Amounts({name: np.tile(pair[:, None], count) for name, pair in totals.items()}, count)


def feature_amounts(config: ModelConfig, features: Sequence[Feature]) -> Amounts:
    """Returns each feature's penalties plus the model's.

    A feature's own torsion is `"pair_torsion"`: it weighs a pair by the product of two amounts.
    """
    by_name = dict(model_amounts(config, len(features)).by_name)
    for column, own in enumerate(config.feature_configs or ()):
        owner = f"feature {own.name!r}"
        for name, pair in _totals(owner, own.regularizer_configs, _OF_FEATURES).items():
            if name in _CURVES and features[column].categorical:
                warn_unused(name, f"the categorical {owner}")
            key = "pair_torsion" if name == "torsion" else name
            by_name.setdefault(key, np.zeros((2, len(features))))[:, column] += pair
    if "pair_torsion" in by_name and (by_name["pair_torsion"] > 0).sum(axis=1).max() == 1:
        warn_unused("torsion", "one feature alone")
    return Amounts(by_name, len(features))


def warn_unused(name: str, where: str) -> None:
    """Says that a penalty has nothing to act on."""
    warnings.warn(f"The regularizer {name!r} has no effect on {where}.", stacklevel=2)


def _totals(
    owner: str, configs: Sequence[RegularizerConfig] | None, names: Sequence[str]
) -> dict[str, np.ndarray]:
    totals: dict[str, np.ndarray] = {}
    for config in configs or ():
        name = check_choice("regularizer_configs", owner, config.name, names)
        pair = [check_number(norm, f"{name!r}", getattr(config, norm), 0) for norm in ("l1", "l2")]
        if any(pair):
            totals[name] = totals.get(name, 0) + np.array(pair)
    return totals
