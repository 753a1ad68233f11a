"""Members of a pool that fit themselves: XGBoost's estimators and the lattice ones."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy import _tables
from tf_energy._checks import check_columns, invalid
from tf_energy._losses import Link, regression_loss
from tf_energy._runtime.records import State
from tf_energy.adanet import trees
from tf_energy.adanet.preprocessing import ColumnCodes, Encoding, Preprocessing
from tf_energy.adanet.selection import held_out_rows, row_hashes
from tf_energy.adanet.subnetwork import Builder, Subnetwork
from tf_energy.estimator import Head, MultiHead, inputs
from tf_energy.estimator.features import conform
from tf_energy.estimator.inputs import Examples, Features, Input, Symbolic

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

# This many batches stand for a dataset that never ends.
_ENDLESS_BATCHES = 4096


def fits_itself(member: object) -> bool:
    """Whether `member` is a scikit-learn estimator of XGBoost or of `tf_energy.lattice`."""
    modules = [cls.__module__ for cls in type(member).__mro__]
    is_known = any(name.startswith(("xgboost.", "tf_energy.lattice.")) for name in modules)
    return is_known and hasattr(member, "get_params")


class FittedBuilder(Builder):
    """Turns an estimator into frozen layers, after fitting a copy if it is not fitted yet.

    Args:
        name: Its name in the pool.
        estimator: It is never changed.
        head: The task.
        train_input_fn: The rows to fit it on, if not the search's own.
        holds_out: Whether the search's own rows also choose winners, so that some are left out.
    """

    def __init__(
        self,
        name: str,
        estimator: BaseEstimator,
        head: Head,
        train_input_fn: Input | None,
        holds_out: bool,
    ) -> None:
        if isinstance(head, MultiHead):
            raise invalid("head", f"a pool with {type(estimator).__name__}", "a single head", head)
        self.name, self._estimator, self._head, self._input = name, estimator, head, train_input_fn
        self._has_trees = hasattr(estimator, "get_booster")
        self._is_fitted = estimator.__sklearn_is_fitted__()
        self.holds_out = holds_out and not self._is_fitted
        self._owner = f"the pool's member {name!r}"

    def build_subnetwork(  # type: ignore[override]
        self, features: Symbolic, preprocessing: Preprocessing
    ) -> Subnetwork:
        """The layers go into checkpoints, so a member is fitted once in a search."""
        kept = preprocessing.kept(
            f"member/{self.name}", lambda: self._stored(features, preprocessing)
        )
        layer = keras.saving.deserialize_keras_object(json.loads(kept["layer"]))
        layer.set_weights(kept["weights"])
        layer.trainable, columns = False, features
        if isinstance(features, Mapping):
            columns = [features[name] for name in kept["names"]]
        if self._has_trees:
            encodings = [Encoding(**each) for each in kept["encodings"]]
            columns = ColumnCodes(encodings)(tf.nest.flatten(columns))
        logits, link = layer(columns), Link(kept["link"])
        if not self._has_trees:  # A lattice model gives means, and its classes in its own order.
            logits = keras.ops.log(logits) if link is Link.LOG else logits
            logits = keras.ops.matmul(keras.ops.cast(logits, "float32"), np.float32(kept["order"]))
        if (link, self._head.loss.link) == (Link.LOG, Link.IDENTITY):
            logits = keras.ops.exp(logits)
        elif link is not self._head.loss.link:
            allowed = f"one with the head's link, {self._head.loss.link}"
            raise invalid("loss", self._owner, allowed, str(link))
        return Subnetwork(logits, logits, 0.0)

    def build_subnetwork_train_op(self) -> None:  # type: ignore[override]
        """Nothing trains."""

    def _stored(self, features: Symbolic, preprocessing: Preprocessing) -> State:
        estimator = self._estimator
        encodings: list[Encoding] = []
        names = list(features) if isinstance(features, Mapping) else []
        if not self._is_fitted:
            estimator, encodings = self._fit(features, preprocessing)
        classes, own = self._head.classes, list(getattr(estimator, "classes_", ()))
        if classes and own and own not in (list(classes), list(range(len(classes)))):
            raise invalid("classes_", self._owner, f"the head's, {classes}", own)
        if self._has_trees:
            booster = estimator.get_booster()
            learner = trees.describe(booster)
            if self._is_fitted:
                names, encodings = self._inputs_of(learner, features)
            link = trees.LINKS.get(objective := learner["objective"]["name"])
            if link is None or not np.isnan(estimator.missing):
                allowed = f"one of {list(trees.LINKS)}, with NaN for `missing`"
                raise invalid("objective", self._owner, allowed, objective)
            codes = [each.codes for each in encodings for _ in range(each.size)]
            layer = trees.Trees.from_xgboost([booster], codes)
        else:
            layer, link = estimator.model_, _link_of(estimator)
            if names:
                check_columns(names := list(layer.encoder.names), features)
        described = keras.saving.serialize_keras_object(layer) | {"compile_config": None}
        return {
            "layer": json.dumps(described),
            "weights": layer.get_weights(),
            "names": names,
            "encodings": list(map(dataclasses.asdict, encodings)),
            "link": str(link),
            "order": getattr(estimator, "arrange_outputs", np.asarray)(np.eye(layer.units)),
        }

    def _fit(
        self, features: Symbolic, preprocessing: Preprocessing
    ) -> tuple[BaseEstimator, list[Encoding]]:
        from sklearn.base import clone

        table, labels, weights = self._training_rows(features, preprocessing)
        estimator, encodings = clone(self._estimator), []
        if self._has_trees:
            names = list(features) if isinstance(features, Mapping) else []
            parts = tf.nest.flatten([cast(dict, table)[name] for name in names] or table)
            encodings = list(map(Encoding.of, parts))
            matrix = ColumnCodes(encodings)(list(map(tf.constant, parts))).numpy()
            table = pd.DataFrame(matrix, columns=names if len(names) == len(matrix.T) else None)
            kinds = ["c" if each.codes else "q" for each in encodings for _ in range(each.size)]
            estimator.set_params(enable_categorical=True, feature_types=kinds)
        labels = labels[:, 0] if labels.shape[1] == 1 else labels
        labels = labels.astype(int) if self._head.classes and not (labels % 1).any() else labels
        return estimator.fit(table, labels, sample_weight=weights), encodings

    def _training_rows(
        self, features: Symbolic, preprocessing: Preprocessing
    ) -> tuple[Features, np.ndarray, np.ndarray]:
        """All the rows to fit on, as arrays, with the head's labels and weights."""
        assert preprocessing.stream is not None
        data = inputs.open_input(self._input or preprocessing.stream.source)
        is_endless = inputs.is_endless(data)
        blocks = inputs.read_blocks(data, self._owner, _ENDLESS_BATCHES if is_endless else None)
        rows = inputs.join_rows(
            Examples(conform(each.features, features), *self._head.targets(each)) for each in blocks
        )
        if is_endless:  # A row weighs as often as it came, in passes over the data.
            hashes = row_hashes(rows)
            _, first, counts = np.unique(hashes, return_index=True, return_counts=True)
            rows = rows.take(first)
            rows = rows._replace(weights=np.asarray(rows.weights) * counts / np.median(counts))
        if self.holds_out and (is_held := held_out_rows(features, preprocessing.stream)):
            rows = rows.take(~is_held(rows))
        return rows.features, np.asarray(rows.labels), np.asarray(rows.weights)

    def _inputs_of(self, learner: State, features: Symbolic) -> tuple[list[str], list[Encoding]]:
        """The columns that a booster was fitted on, and how it numbered their categories."""
        count = int(learner["learner_model_param"]["num_feature"])
        names = learner["feature_names"]
        if not isinstance(features, Mapping):
            shape = getattr(features, "shape", ())
            if shape[1:] != (count,):
                raise invalid("features", self._owner, f"of shape (rows, {count})", shape)
            return [], [Encoding(count, [0.0] * count, [1.0] * count)]
        if not names:
            allowed = "a matrix, as it was fitted on one"
            raise invalid("features", self._owner, allowed, list(features))
        check_columns(names, features)
        stored = learner["gradient_booster"]["model"].get("cats", {}).get("enc") or [{}] * count
        encodings = []
        for name, kind, known in zip(names, learner["feature_types"], stored, strict=True):
            values, ends = known.get("values", []), known.get("offsets")
            # XGBoost cuts other text short when it stores it.
            if kind == "c" and (not values or (ends and min(values) < 0)):
                allowed = (
                    "categories in ASCII, stored by XGBoost 3.1 or later (else pool it unfitted)"
                )
                raise invalid(name, self._owner, allowed, "others")
            if ends:
                values = [bytes(values[first:end]) for first, end in itertools.pairwise(ends)]
            categories = list(map(_tables.canonical, values)) if kind == "c" else None
            encodings.append(Encoding(categories=categories))
        return names, encodings


def _link_of(estimator: BaseEstimator) -> Link:
    if hasattr(estimator, "classes_"):
        return Link.LOGIT if len(estimator.classes_) == 2 else Link.SOFTMAX
    loss = getattr(estimator, "loss", "squared_error")
    return regression_loss(type(estimator).__name__, loss).link
