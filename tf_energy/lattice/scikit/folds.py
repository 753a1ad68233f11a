"""Every candidate on every fold as one model, so that the whole search is one compiled loop.

Each part of a candidate sees its own copy of the features, with its own keypoints and priors, and
each fold draws its own lattices. All of them share one body.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy import estimator
from tf_energy.estimator.heads import Targets
from tf_energy.lattice.configs import CalibratedLatticeEnsembleConfig, FeatureConfig
from tf_energy.lattice.premade.bodies import Design, LatticeBody
from tf_energy.lattice.premade.encoder import Encoder
from tf_energy.lattice.premade.models import ordered_logits
from tf_energy.lattice.premade.regularization import Amounts, feature_amounts
from tf_energy.lattice.scikit.merging import Term
from tf_energy.lattice.scikit.problem import Problem
from tf_energy.lattice.scikit.recipes import CANDIDATES, Part, parts_for
from tf_energy.lattice.scikit.survey import Survey
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.relations import Relations

FOLDS = 5
_MODELS = len(CANDIDATES) * FOLDS
# The priors' strength at the ends of the path, for classes and for a regression with this noise.
_STRONGEST, _WEAKEST, _USUAL_NOISE = 15.0, 0.02, 0.65
# Lattices start nearly flat, so that training starts near the best constant.
_INITIAL_SLOPE = 0.5
# The shape of the gamma distribution of a curve's first steps. Unlike curves learn unlike things.
_EVENNESS = 1 / 3


class FoldModel(keras.Model):
    """Maps a table to the logits of each candidate on each fold, flattened.

    Args:
        problem: The data.
        configs: The features, with every keypoint that a part may use.
        features: The same, parsed.
        fixed: The features that keep all their keypoints in every part.
        offsets: `(functions,)`, the best constant outputs. Ordered classes have one fewer.
        optimizer: Its step count places training on the path of ever weaker penalties.
    """

    def __init__(
        self,
        problem: Problem,
        configs: Sequence[FeatureConfig],
        features: Sequence[Feature],
        fixed: Collection[str],
        offsets: np.ndarray,
        optimizer: keras.optimizers.Optimizer,
    ) -> None:
        super().__init__(autocast=False)
        self.encoder = Encoder(features, "float32")
        self._offsets, self._width = offsets.astype("float32"), problem.head().logits_dimension
        self._parts = parts_for(problem)
        survey = Survey(problem, features[: len(configs)])
        # Precise labels need weaker priors. Not in proportion: their details are smaller too.
        noise = 1 if problem.classes else max(survey.noise / _USUAL_NOISE, 1e-4) ** 0.7
        self._strength = lambda: noise * _strength(optimizer.iterations, problem.steps)

        copies, amounts = _copy_features(self._parts, problem, survey, configs, features, fixed)
        relations = _copy_relations(Relations.parse(configs, features), len(features), len(copies))
        random = np.random.default_rng(problem.seed)
        lattices, sums = [], []
        for (copy, (candidate, part)), fold in itertools.product(
            enumerate(self._parts), range(FOLDS)
        ):
            for lattice in part.draw(survey, len(offsets), random):
                lattices.append(relations.complete([copy * len(features) + c for c in lattice]))
                sums.append(part.unit * (np.arange(_MODELS) == candidate * FOLDS + fold))
        design = Design(copies, relations, amounts, lattices, len(offsets), (-np.inf, np.inf), 1.0)
        self.body = LatticeBody(design, random, dtype="float32")
        self._sums = np.array(sums, "float32")
        self._scatter_weights(random)
        self.built = True

    @property
    def losses(self) -> list[tf.Tensor]:
        """The penalties, at their strength on this point of the path."""
        return [self._strength() * tf.add_n(super().losses)]

    def call(self, inputs: Any) -> tf.Tensor:
        """Returns `(batch, candidates * FOLDS * width)`."""
        columns = tf.tile(tf.transpose(self.encoder.encode(inputs)), [len(self._parts), 1])
        order = [member.index for member in self.body.members if not member.unit]
        sums = tf.matmul(self._sums[order].T, self.body.lattice_outputs(columns))
        logits = tf.transpose(sums) + self._offsets
        logits = (
            logits
            if len(self._offsets) == self._width
            else ordered_logits(tf.reshape(logits, [-1, len(self._offsets)]))
        )
        return tf.reshape(logits, [-1, _MODELS * self._width])

    def terms(self, candidate: int, weight: float) -> Iterator[Term]:
        """Yields the lattices that add up to `weight` times a candidate's mean over folds."""
        curves = self.body.calibrators.read()
        shares = self._sums[:, candidate * FOLDS : (candidate + 1) * FOLDS].mean(
            axis=1, dtype=float
        )
        for member, grid in self.body.grids():
            if share := shares[member.index]:
                names = [self.body.design.features[column].name for column in member.columns]
                own = [curves[pair] for pair in zip(member.columns, member.uses, strict=True)]
                yield Term(member.unit, names, own, weight * share * grid.astype(float))

    def _scatter_weights(self, random: np.random.Generator) -> None:
        for group in self.body.groups:
            group.kernel.assign(_INITIAL_SLOPE * group.kernel.numpy())
        calibrators = self.body.calibrators
        kernel = calibrators.kernel.numpy()
        for column, place in enumerate(calibrators.places):
            if (
                self._parts[column // len(self.encoder.names)][1].lattices
                and not calibrators.features[column].categorical
            ):
                first, last = kernel[place[:, 1:2]], kernel[place[:, -1:]]
                rises = np.cumsum(1e-9 + random.gamma(_EVENNESS, size=place[:, 2:].shape), axis=1)
                kernel[place[:, 2:]] = first + (last - first) * rises / rises[:, -1:]
        calibrators.kernel.assign(kernel)


class FoldHead(estimator.Head):
    """Sums another head's loss over all models that train on a row. Labels are `(label, fold)`."""

    def __init__(self, head: estimator.Head) -> None:
        super().__init__(_MODELS * head.logits_dimension)
        self._head, self._folds = head, np.arange(_MODELS, dtype="float32") % FOLDS

    def predictions(self, logits: Any) -> dict[Any, tf.Tensor]:
        """Returns the logits."""
        return {"logits": logits}

    def _encode_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def _losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        count = len(self._folds)
        repeated = tf.reshape(tf.tile(labels[:, :1], [1, count]), [-1])
        losses = row_losses(
            self._head, tf.reshape(logits, [-1, self._head.logits_dimension]), repeated
        )
        trains = tf.cast(tf.not_equal(labels[:, 1:], self._folds), losses.dtype)
        return tf.reduce_sum(tf.reshape(losses, [-1, count]) * trains, 1) * FOLDS / (FOLDS - 1)


def row_losses(head: estimator.Head, logits: tf.Tensor, labels: Any) -> tf.Tensor:
    """Returns the unweighted loss of `(rows, width)` logits on `(rows,)` labels."""
    dtype = tf.int32 if head.logits_dimension > 1 else logits.dtype
    return head.row_losses(logits, Targets(tf.cast(labels, dtype)[:, None], 1.0))


def _strength(step: Any, steps: int) -> tf.Tensor:
    return _STRONGEST * (_WEAKEST / _STRONGEST) ** (tf.cast(step, tf.float32) / steps)


def _copy_features(
    parts: Sequence[tuple[int, Part]],
    problem: Problem,
    survey: Survey,
    configs: Sequence[FeatureConfig],
    features: Sequence[Feature],
    fixed: Collection[str],
) -> tuple[list[Feature], Amounts]:
    """Each part's features, and their priors on top of the user's own penalties."""
    own = feature_amounts(CalibratedLatticeEnsembleConfig(list(configs)), features)
    by_name = {name: np.tile(amounts, len(parts)) for name, amounts in own.by_name.items()}
    copies, rows = list(features) * len(parts), problem.rows * (FOLDS - 1) / FOLDS
    for (copy, (_, part)), column in itertools.product(enumerate(parts), range(len(configs))):
        at = copy * len(features) + column
        if copies[at].name not in fixed:
            copies[at] = part.adapt(survey, column, copies[at])
        for name, l2 in part.priors(survey, column, copies[at], rows).items():
            by_name.setdefault(name, np.zeros((2, len(copies))))[1, at] += l2
    return copies, Amounts(by_name, len(copies))


def _copy_relations(relations: Relations, features: int, copies: int) -> Relations:
    starts = range(0, copies, features)
    return Relations(
        *(
            tuple((a + start, b + start, *rest) for start in starts for a, b, *rest in rules)  # type: ignore[arg-type]
            for rules in (relations.edgeworth, relations.trapezoid, relations.dominances)
        )
    )
