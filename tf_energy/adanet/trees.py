"""Boosted trees as a Keras layer, read from XGBoost's JSON model."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import keras
import numpy as np
import tensorflow as tf

from tf_energy._checks import invalid, stored_arguments
from tf_energy._losses import Link, PointwiseLoss, Tweedie
from tf_energy._runtime.records import State

if TYPE_CHECKING:
    from xgboost import Booster

FORMAT_VERSION = 1
_HIGHEST = float(np.finfo(np.float32).max)
LINKS = {
    **dict.fromkeys(("binary:logistic", "binary:logitraw", "reg:logistic"), Link.LOGIT),
    **dict.fromkeys(("multi:softprob", "multi:softmax"), Link.SOFTMAX),
    **dict.fromkeys(("count:poisson", "reg:gamma", "reg:tweedie"), Link.LOG),
    **dict.fromkeys(("reg:squarederror", "reg:absoluteerror"), Link.IDENTITY),
    **dict.fromkeys(("reg:pseudohubererror", "reg:quantileerror"), Link.IDENTITY),
}


@keras.saving.register_keras_serializable(package="tf_energy")
class Trees(keras.Layer):
    """Maps `(batch, features)` numbers and codes, with NaN for gaps, to `(batch, units)` sums.

    All trees step down one level at a time. A node's right child follows its left one, and a
    leaf is its own left child. A column comes twice, with gaps as the lowest and as the highest
    value, so that a node's column says where its gaps go.

    Args:
        units: The width of the output.
        trees: The number of trees for each unit.
        nodes: The number of nodes in all.
        depth: That of the deepest leaf.
        categories: How many each feature has; 0 for a number.
        memberships: The length of the table that sends categories to the right.
    """

    def __init__(
        self,
        units: int,
        trees: int,
        nodes: int,
        depth: int,
        categories: Sequence[int],
        memberships: int,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs | {"dtype": "float32"})
        self.units, self.depth, self.categories = units, depth, tuple(categories)

        def table(name: str, dtype: str, *shape: int) -> keras.Variable:
            return self.add_weight(shape, "zeros", dtype, trainable=False, name=name)

        self.roots = table("roots", "int32", units, trees)
        self.left = table("left", "int32", nodes)
        self.columns = table("columns", "int32", nodes)
        self.thresholds = table("thresholds", "float32", nodes)
        self.values = table("values", "float32", nodes)
        self.starts = table("starts", "int32", nodes)
        self.memberships = table("memberships", "int8", memberships)
        self.bias = table("bias", "float32", units)
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Returns the sums of the leaves that each row reaches."""
        counts, gaps = np.array(self.categories, np.float32), tf.math.is_nan(inputs)
        ends = np.where(counts > 0, [-np.ones_like(counts), counts], [[-np.inf], [_HIGHEST]])
        inputs = tf.clip_by_value(inputs, -_HIGHEST / 2, _HIGHEST / 2)
        doubled = tf.concat([tf.where(gaps, end, inputs) for end in ends.astype(np.float32)], 1)
        values, rows = tf.reshape(doubled, [-1]), tf.range(tf.shape(inputs)[0])[:, None]
        nodes = tf.reshape(self.roots, [1, -1]) + 0 * rows
        for _ in range(self.depth):
            x = tf.gather(values, tf.gather(self.columns, nodes) + rows * doubled.shape[1])
            right = x >= tf.gather(self.thresholds, nodes)
            if self.memberships.shape[0] > 1:
                starts = tf.gather(self.starts, nodes)
                places = starts + tf.cast(tf.where(starts > 0, x, 0.0), tf.int32)
                right |= tf.gather(self.memberships, places) > 0
            nodes = tf.gather(self.left, nodes) + tf.cast(right, tf.int32)
        leaves = tf.reshape(tf.gather(self.values, nodes), [-1, *self.roots.shape])
        return tf.reduce_sum(leaves, axis=2) + self.bias

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> tuple[int | None, int]:
        """Returns `(batch, units)`."""
        return input_shape[0], self.units

    def get_config(self) -> dict[str, object]:
        """Returns the arguments of this layer."""
        return super().get_config() | {
            "format_version": FORMAT_VERSION,
            "units": self.units,
            "trees": self.roots.shape[1],
            "nodes": self.left.shape[0],
            "depth": self.depth,
            "categories": list(self.categories),
            "memberships": self.memberships.shape[0],
        }

    @classmethod
    def from_config(cls, config: State) -> Self:
        """Returns the layer that `get_config` described, with empty tables."""
        return cls(**stored_arguments(cls.__name__, config, FORMAT_VERSION))

    @classmethod
    def from_xgboost(cls, boosters: Sequence[Booster], categories: Sequence[int]) -> Self:
        """Returns the mean of some boosters' margins, each up to its best iteration."""
        boosters = [b[: b.best_iteration + 1] if b.attr("best_iteration") else b for b in boosters]
        models = [describe(booster)["gradient_booster"]["model"] for booster in boosters]
        trees = [tree for model in models for tree in model["trees"]]
        units = np.concatenate([model["tree_info"] for model in models])

        def joined(field: str) -> np.ndarray:
            return np.concatenate([tree[field] for tree in trees])

        sizes = [len(tree["left_children"]) for tree in trees]
        roots, left = np.cumsum([0, *sizes[:-1]]), joined("left_children")
        is_leaf, conditions = left < 0, joined("split_conditions").astype(np.float32)
        left = np.where(is_leaf, np.arange(len(left)), left + np.repeat(roots, sizes))
        gaps_go_right = 1 - joined("default_left")
        columns = np.where(is_leaf, 0, joined("split_indices") + len(categories) * gaps_go_right)
        starts, memberships = _memberships(trees, roots, len(left), categories)
        depth, level = 0, roots
        while len(level := level[~is_leaf[level]]):
            depth, level = depth + 1, np.r_[left[level], left[level] + 1]
        roots = roots[np.argsort(units, kind="stable")].reshape(units.max() + 1, -1)
        layer = cls(*roots.shape, len(left), depth, categories, len(memberships))
        thresholds = np.where(is_leaf | (starts > 0), np.inf, np.minimum(conditions, _HIGHEST))
        values = np.where(is_leaf, conditions / len(boosters), 0)
        layer.set_weights(
            [roots, left, columns, thresholds, values, starts, memberships, np.zeros(len(roots))]
        )
        # The intercept's stored form depends on the objective, so one prediction gives it.
        row = np.full((1, len(categories)), np.nan, np.float32)
        margins = [
            b.inplace_predict(row, predict_type="margin", validate_features=False) for b in boosters
        ]
        layer.bias.assign(np.mean(margins, axis=0).ravel() - np.ravel(layer(row)))
        return layer


def describe(booster: Booster) -> State:
    """Returns the `learner` of a booster's JSON model, if it is made of plain trees."""
    learner = json.loads(booster.save_raw("json"))["learner"]
    kind = learner["gradient_booster"]["name"]
    trees = learner["gradient_booster"]["model"]["trees"] if kind == "gbtree" else ()
    if not trees or int(trees[0]["tree_param"]["size_leaf_vector"]) > 1:
        raise invalid("booster", "an XGBoost member", "'gbtree', with one number a leaf", kind)
    return learner


def objective_of(loss: PointwiseLoss) -> dict[str, str | float]:
    """Returns the parameters that make XGBoost minimize `loss`."""
    if isinstance(loss, Tweedie):
        if loss.power in (1, 2):
            return {"objective": "count:poisson" if loss.power == 1 else "reg:gamma"}
        return {"objective": "reg:tweedie", "tweedie_variance_power": loss.power}
    if loss.link is Link.IDENTITY:
        return {"objective": "reg:" + loss.name.replace("_", "")}
    return {"objective": "binary:logistic" if loss.link is Link.LOGIT else "multi:softprob"}


def _memberships(
    trees: Sequence[State], roots: np.ndarray, nodes: int, categories: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Where each categorical node's code 0 lies in a table of the codes that go right."""
    starts, marked, end = np.zeros(nodes, int), [], 1
    for root, tree in zip(roots, trees, strict=True):
        fields = (tree[f"categories_{field}"] for field in ("nodes", "segments", "sizes"))
        for node, first, size in zip(*fields, strict=True):
            count = categories[tree["split_indices"][node]]
            starts[root + node] = start = end + 1  # After the code -1, a gap that goes left.
            marked += [start + code for code in (*tree["categories"][first : first + size], count)]
            end = start + count + 1
    table = np.zeros(end, np.int8)
    table[marked] = 1
    return starts, table
