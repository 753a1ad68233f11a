"""Heads: what a model's logits mean, and the loss, predictions and metrics that follow."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy import _logits, _losses
from tf_energy._checks import check_integer, check_number, invalid
from tf_energy._runtime.compiler import Nested
from tf_energy._runtime.records import State
from tf_energy.estimator.inputs import Examples, FrameColumns, Logits, Symbolic
from tf_energy.estimator.metrics import Totals, areas, ranking, ratio
from tf_energy.serving.spec import ServingSpec, Tensors

# A `MultiHead`'s is the name of a head and that of its prediction.
PredictionKey: TypeAlias = str | tuple[str, "PredictionKey"]
Label: TypeAlias = str | bytes | int | float
LossFunction = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class Targets(NamedTuple):
    """Checked `(rows, width)` labels and `(rows,)` example weights."""

    labels: tf.Tensor
    weights: tf.Tensor


class Head(abc.ABC):
    """The task of a model that outputs `(batch, logits_dimension)` logits.

    Args:
        logits_dimension: The width of the logits.
        weight_column: The feature that holds example weights, which the model never sees.
            Weights may also come third in each batch, after features and labels.
        loss_fn: Replaces the head's loss: maps `(labels, logits)` to a loss for each row.
        name: Needed inside a `MultiHead`.

    Attributes:
        loss: The built-in loss. Its `link` relates logits to predictions.
    """

    classes: Sequence[Label] | None = None
    loss = _losses.PointwiseLoss()

    def __init__(
        self,
        logits_dimension: int,
        weight_column: str | None = None,
        loss_fn: LossFunction | None = None,
        name: str | None = None,
    ) -> None:
        self.logits_dimension = logits_dimension
        self.weight_column = getattr(weight_column, "key", weight_column)
        self.name = name
        self.loss_fn = loss_fn
        self._owner = type(self).__name__ + (f" {name!r}" if name else "")

    @property
    def weight_columns(self) -> set[str]:
        """The features that are example weights."""
        return set() if self.weight_column is None else {self.weight_column}

    def readers(self, output: str | None) -> list[Head]:
        """Returns the single heads that read a model's output of that name, or its only one."""
        return [self] if output is None else []

    def refuse_probabilities(self, model: keras.Model, inputs: Symbolic | None) -> None:
        """Refuses a model that gives probabilities to a cross-entropy, which takes logits."""

        def takes_logits(output: str | None) -> bool:
            return any(h.classes is not None and not h.loss_fn for h in self.readers(output))

        if takes_logits(None):
            found = _logits.bounded_outputs(model, model, inputs)
            for output, bounded in found.items() if isinstance(found, Mapping) else [(None, found)]:
                if all(tf.nest.flatten(bounded)) and takes_logits(output):
                    allowed = "a model that outputs logits, without a final sigmoid or softmax"
                    raise invalid("model", "Estimator", allowed, "outputs between 0 and 1")

    def logits_from(self, model: keras.Model, outputs: Logits) -> Logits:
        """Returns a model's outputs as logits. One with a log `link` of its own has undone it."""
        is_mean = getattr(model, "link", None) is self.loss.link is _losses.Link.LOG
        return keras.ops.log(keras.ops.maximum(outputs, 1e-30)) if is_mean else outputs

    def describe(self) -> State:
        """Returns what must be equal for a checkpoint to suit this head."""
        classes = self.classes and [str(label) for label in self.classes]
        return {"class": type(self).__name__, "logits": self.logits_dimension, "classes": classes}

    def check_logits(self, logits: tf.Tensor, owner: str) -> None:
        """Refuses logits of the wrong shape."""
        shape = tuple(logits.shape) if hasattr(logits, "shape") else type(logits).__name__
        if shape[1:] != (self.logits_dimension,):
            allowed = f"of shape (batch, {self.logits_dimension}), for {self._owner}"
            raise invalid("logits", owner, allowed, shape)

    def targets(self, table: Examples) -> Targets:
        """Returns a table's labels and weights as numbers, refusing any that do not fit."""
        labels, weights = (
            np.column_stack(list(part.values())) if isinstance(part, FrameColumns) else part
            for part in (table.labels, table.weights)
        )
        if labels is None or tf.nest.is_nested(labels):
            allowed = "one array, second in each (features, labels) batch"
            raise invalid("labels", self._owner, allowed, type(labels).__name__)
        labels = self._encode_labels(np.asarray(labels).reshape(table.rows, -1))
        if self.weight_column is not None:
            columns = table.features if isinstance(table.features, Mapping) else {}
            if self.weight_column not in columns:
                allowed = f"one of the features, {list(columns)}"
                raise invalid("weight_column", self._owner, allowed, self.weight_column)
            weights = columns[self.weight_column]
        if weights is None:
            return Targets(labels, np.ones(table.rows, np.float32))
        weights = self._numbers("weights", np.asarray(weights).reshape(table.rows, -1), 1)
        self._require("weights", weights, weights >= 0, "at least 0")
        return Targets(labels, weights[:, 0])

    @staticmethod
    def labels_of(targets: Targets | Mapping[str, Targets]) -> Nested[tf.Tensor]:
        """Returns the `(rows, width)` labels in `targets`, or a dict of them by head name."""
        if isinstance(targets, Mapping):
            return {name: own.labels for name, own in targets.items()}
        return targets.labels

    def row_losses(self, logits: tf.Tensor, targets: Targets) -> tf.Tensor:
        """Computes the loss that training minimizes.

        Args:
            logits: `(batch, logits_dimension)`.
            targets: The same rows of what `targets` returned.

        Returns:
            The `(batch,)` losses, each times its example's weight.
        """
        logits = tf.cast(logits, "float64" if logits.dtype == "float64" else "float32")
        labels = tf.convert_to_tensor(targets.labels)
        labels = tf.cast(labels, logits.dtype) if labels.dtype.is_floating else labels
        losses = (self.loss_fn or self._own_losses)(labels, logits)
        if not losses.shape.rank:
            raise invalid("loss_fn", self._owner, "a function with one loss a row", "a scalar")
        if losses.shape.rank == 2:
            losses = (tf.squeeze if losses.shape[1] == 1 else tf.reduce_mean)(losses, axis=1)
        return losses * tf.cast(targets.weights, losses.dtype)

    def totals(self, logits: tf.Tensor, targets: Targets) -> Totals:
        """Returns the sums over some rows from which `metrics` follow."""
        logits = np.asarray(logits, np.float64)
        weights = targets.weights.astype(np.float64)
        losses = self.row_losses(tf.constant(logits), targets).numpy()
        with np.errstate(all="ignore"):  # A diverged model gets NaN metrics.
            own = self._totals(logits, targets.labels, weights)
            return {"rows": len(logits), "weight": weights.sum(), "loss": losses.sum(), **own}

    def metrics(self, totals: Totals) -> dict[str, float]:
        """Returns `loss` (the mean over rows), `average_loss` (over weight) and the head's own."""
        if not totals["weight"]:
            raise invalid("weights", self._owner, "above 0 in at least one row", 0)
        means = {name: float(total / totals["weight"]) for name, total in totals["means"].items()}
        return {
            "loss": float(totals["loss"] / totals["rows"]),
            "average_loss": float(totals["loss"] / totals["weight"]),
            **means,
        }

    @abc.abstractmethod
    def predictions(self, logits: tf.Tensor) -> dict[PredictionKey, tf.Tensor]:
        """Computes what `predict` and exports give.

        Args:
            logits: `(batch, logits_dimension)`, or for a `MultiHead` also a dict by head name.

        Returns:
            `(batch, ...)` tensors by name.
        """

    def class_scores(self) -> tuple[PredictionKey, Sequence[Label]] | None:
        """Returns the prediction that Classify serves, and the label of each of its columns."""
        return None if self.classes is None else ("probabilities", self.classes)

    def regression_value(self) -> PredictionKey | None:
        """Returns the name of the prediction that Regress serves, if any."""
        return None

    def _encode_labels(self, labels: np.ndarray) -> np.ndarray:
        numbers = self._numbers("labels", labels, self.logits_dimension)
        self.loss.check_labels("labels", self._owner, numbers)
        return numbers

    def _own_losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return self.loss(labels, logits, keras.ops)

    def _totals(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Totals:
        return {"means": {}}

    def _numbers(self, argument: str, values: np.ndarray, width: int) -> np.ndarray:
        if values.shape[1] != width:
            allowed = f"of shape (batch, {width})" + (" or (batch,)" if width == 1 else "")
            raise invalid(argument, self._owner, allowed, (None, values.shape[1]))
        if values.dtype.kind in "OUS" and isinstance(values.flat[0], str | bytes):
            classifies = argument == "labels" and self.classes is not None
            allowed = "numbers" + (", unless `label_vocabulary` lists them" if classifies else "")
            raise invalid(argument, self._owner, allowed, values.flat[0])
        if values.dtype != np.float32:
            values = np.where(pd.isna(values), np.nan, values).astype(np.float64)
        self._require(argument, values, np.isfinite(values), "finite, with no NaN or gap")
        return values

    def _require(self, argument: str, values: np.ndarray, valid: np.ndarray, allowed: str) -> None:
        if not valid.all():
            raise invalid(argument, self._owner, allowed, values[~valid].tolist()[0])


class _ClassHead(Head):
    """What the two classification heads share: class labels."""

    classes: Sequence[Label]

    def _set_classes(self, count: int, vocabulary: Sequence[Label] | None) -> None:
        self.n_classes, self.label_vocabulary = count, vocabulary
        labels = range(count) if vocabulary is None else np.asarray(vocabulary, object).tolist()
        self.classes = [label.decode() if isinstance(label, bytes) else label for label in labels]
        if len(set(self.classes)) != count or len(self.classes) != count:
            raise invalid("label_vocabulary", self._owner, f"{count} distinct labels", vocabulary)

    def _class_ids(self, labels: np.ndarray) -> np.ndarray:
        if self.label_vocabulary is not None:
            ids = {label: index for index, label in enumerate(self.classes)}
            ids |= {label.encode(): ids[label] for label in self.classes if isinstance(label, str)}
            found = np.array([ids.get(label, -1) for label in labels.ravel().tolist()])
            self._require("labels", labels.ravel(), found >= 0, f"among {self.classes}")
            labels = found.reshape(labels.shape)
        return self._numbers("labels", labels, 1)

    def _class_predictions(
        self, logits: tf.Tensor, per_class: tf.Tensor
    ) -> dict[PredictionKey, tf.Tensor]:
        ids = tf.argmax(per_class, axis=1)[:, None]
        return {
            "logits": logits,
            "probabilities": tf.nn.softmax(per_class),
            "class_ids": ids,
            "classes": tf.gather([str(label) for label in self.classes], ids),
        }


class BinaryClassHead(_ClassHead):
    """Two classes, one logit, sigmoid cross-entropy.

    It predicts `logits` and `logistic` `(batch, 1)`, `probabilities` `(batch, 2)`, and the likelier
    class as `class_ids` and `classes` `(batch, 1)`.

    Args:
        weight_column: The feature that holds example weights, which the model never sees.
        label_vocabulary: The two labels, the negative one first. Without it, labels are 0 and 1,
            or probabilities between them.
        loss_fn: Replaces the loss: maps `(labels, logits)` to a loss for each row.
        name: Needed inside a `MultiHead`.

    >>> head = BinaryClassHead(label_vocabulary=["kept", "left"])
    >>> head.predictions(tf.constant([[2.0]]))["classes"].numpy().tolist()
    [[b'left']]
    """

    loss = _losses.LogLoss()

    def __init__(
        self,
        weight_column: str | None = None,
        *,
        label_vocabulary: Sequence[Label] | None = None,
        loss_fn: LossFunction | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(1, weight_column, loss_fn, name)
        self._set_classes(2, label_vocabulary)

    def predictions(self, logits: tf.Tensor) -> dict[PredictionKey, tf.Tensor]:
        """Returns the named `(batch, ...)` predictions."""
        per_class = tf.concat([tf.zeros_like(logits), logits], axis=1)
        return {"logistic": tf.sigmoid(logits), **self._class_predictions(logits, per_class)}

    def regression_value(self) -> PredictionKey | None:
        """Regress serves the probability of the second class."""
        return "logistic"

    def metrics(self, totals: Totals) -> dict[str, float]:
        """Adds accuracy, the areas under the curves, precision and recall."""
        results = super().metrics(totals)
        auc, average_precision = areas(totals["ranking"])
        return results | {
            "accuracy_baseline": max(results["label/mean"], 1 - results["label/mean"]),
            "auc": auc,
            "auc_precision_recall": average_precision,
            "precision": ratio(totals["hits"], totals["flagged"], 0.0),
            "recall": ratio(totals["hits"], totals["means"]["label/mean"], 0.0),
        }

    def _encode_labels(self, labels: np.ndarray) -> np.ndarray:
        ids = self._class_ids(labels)
        self._require("labels", ids, (ids >= 0) & (ids <= 1), "between 0 and 1")
        return ids

    def _totals(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Totals:
        logits, labels = logits[:, 0], labels[:, 0]
        flagged = logits > 0
        return {
            "means": {
                "accuracy": weights @ np.where(flagged, labels, 1 - labels),
                "label/mean": weights @ labels,
                "prediction/mean": weights @ self.loss.link.inverse(logits),
            },
            "flagged": weights @ flagged,
            "hits": weights @ (flagged * labels),
            "ranking": ranking(logits, labels, weights),
        }


class MultiClassHead(_ClassHead):
    """One of `n_classes` classes, one logit each, softmax cross-entropy.

    It predicts `logits` and `probabilities` `(batch, n_classes)`, and the likeliest class as
    `class_ids` and `classes` `(batch, 1)`.

    Args:
        n_classes: At least 2.
        weight_column: The feature that holds example weights, which the model never sees.
        label_vocabulary: The label of each logit. Without it, labels are 0 to `n_classes - 1`.
        loss_fn: Replaces the loss: maps `(labels, logits)` to a loss for each row.
        name: Needed inside a `MultiHead`.

    >>> MultiClassHead(4).predictions(tf.zeros((1, 4)))["probabilities"].numpy().tolist()
    [[0.25, 0.25, 0.25, 0.25]]
    """

    loss = _losses.SoftmaxLoss()

    def __init__(
        self,
        n_classes: int,
        weight_column: str | None = None,
        label_vocabulary: Sequence[Label] | None = None,
        *,
        loss_fn: LossFunction | None = None,
        name: str | None = None,
    ) -> None:
        count = check_integer("n_classes", "MultiClassHead", n_classes, 2)
        super().__init__(count, weight_column, loss_fn, name)
        self._set_classes(count, label_vocabulary)

    def predictions(self, logits: tf.Tensor) -> dict[PredictionKey, tf.Tensor]:
        """Returns the named `(batch, ...)` predictions."""
        return self._class_predictions(logits, logits)

    def _encode_labels(self, labels: np.ndarray) -> np.ndarray:
        ids = self._class_ids(labels)
        valid = (ids >= 0) & (ids < self.n_classes) & (ids % 1 == 0)
        self._require("labels", ids, valid, f"class ids from 0 to {self.n_classes - 1}")
        return ids.astype(np.int32)

    def _own_losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        one_hot = tf.one_hot(labels[:, 0], self.n_classes, dtype=logits.dtype)
        return super()._own_losses(one_hot, logits)

    def _totals(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Totals:
        return {"means": {"accuracy": weights @ (logits.argmax(axis=1) == labels[:, 0])}}


class RegressionHead(Head):
    """`label_dimension` numbers. Predictions: `predictions`, and under a log link `logits`.

    Args:
        label_dimension: How many numbers a row.
        weight_column: The feature that holds example weights, which the model never sees.
        loss: `"squared_error"`, `"absolute_error"`, or the deviance `"poisson"`, `"gamma"` or
            `"tweedie"`. For a deviance, the model outputs the logarithm of the prediction.
        power: That of the Tweedie deviance, from 1 to 2.
        loss_fn: Replaces the loss: maps `(labels, logits)` to a loss for each row.
        name: Needed inside a `MultiHead`.

    >>> float(RegressionHead(loss="poisson").predictions(tf.zeros((1, 1)))["predictions"][0, 0])
    1.0
    """

    def __init__(
        self,
        label_dimension: int = 1,
        weight_column: str | None = None,
        *,
        loss: str = "squared_error",
        power: float = 1.5,
        loss_fn: LossFunction | None = None,
        name: str | None = None,
    ) -> None:
        width = check_integer("label_dimension", "RegressionHead", label_dimension)
        super().__init__(width, weight_column, loss_fn, name)
        self.loss = _losses.regression_loss("RegressionHead", loss, power)

    def describe(self) -> State:
        """A model that was trained under one link means nothing under the other."""
        is_log = self.loss.link is _losses.Link.LOG
        return super().describe() | ({"class": "RegressionHead with a log link"} if is_log else {})

    def predictions(self, logits: tf.Tensor) -> dict[PredictionKey, tf.Tensor]:
        """Returns the named `(batch, ...)` predictions."""
        if self.loss.link is _losses.Link.IDENTITY:
            return {"predictions": logits}
        return {"predictions": self.loss.link.inverse(logits, keras.ops), "logits": logits}

    def regression_value(self) -> PredictionKey | None:
        """Regress serves a lone label's prediction."""
        return "predictions" if self.logits_dimension == 1 else None

    def _totals(self, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> Totals:
        means = {"label/mean": labels, "prediction/mean": self.loss.link.inverse(logits)}
        return {"means": {name: weights @ values.mean(axis=1) for name, values in means.items()}}


class MultiHead(Head):
    """Named heads whose losses add up.

    Labels are a dict keyed by head name. So are logits, or they are one tensor with the heads'
    columns side by side. Predictions are keyed `(head, prediction)`, metrics `"metric/head"`.

    Args:
        heads: The heads, each with its own `name`.
        head_weights: A factor for each head's loss; by default 1.

    >>> head = MultiHead([BinaryClassHead(name="buys"), RegressionHead(name="spends")])
    >>> float(head.predictions(tf.constant([[0.0, 25.0]]))["spends", "predictions"][0, 0])
    25.0
    """

    logits_dimension: dict[str, int]  # type: ignore[assignment]

    def __init__(self, heads: Sequence[Head], head_weights: Sequence[float] | None = None) -> None:
        names = [getattr(head, "name", None) for head in heads]
        if not names or not all(names) or len(set(names)) != len(names):
            raise invalid("heads", "MultiHead", "heads with distinct names", names)
        factors = [1.0] * len(names) if head_weights is None else list(head_weights)
        if len(factors) != len(names):
            raise invalid("head_weights", "MultiHead", "one number a head", head_weights)
        self.heads = {str(head.name): head for head in heads}
        self.head_weights = {
            name: check_number("head_weights", "MultiHead", factor, 0)
            for name, factor in zip(self.heads, factors, strict=True)
        }
        widths = {name: head.logits_dimension for name, head in self.heads.items()}
        super().__init__(widths)  # type: ignore[arg-type]

    @property
    def weight_columns(self) -> set[str]:
        """The features that are example weights."""
        return {column for head in self.heads.values() for column in head.weight_columns}

    def readers(self, output: str | None) -> list[Head]:
        """Returns the single heads that read a model's output of that name, or its only one."""
        return [head for name, head in self.heads.items() if output in (name, None)]

    def describe(self) -> State:
        """Returns what must be equal for a checkpoint to suit this head."""
        heads = [[name, head.describe()] for name, head in self.heads.items()]
        return {"class": "MultiHead", "heads": heads}

    def check_logits(self, logits: Logits, owner: str) -> None:
        """Refuses logits with the wrong keys or shapes."""
        width = sum(self.logits_dimension.values())
        allowed = f"a dict keyed by the heads, {list(self.heads)}, or of shape (batch, {width})"
        if not isinstance(logits, Mapping):
            if (shape := tuple(getattr(logits, "shape", ())))[1:] != (width,):
                raise invalid("logits", owner, allowed, shape)
        elif set(logits) != set(self.heads):
            raise invalid("logits", owner, allowed, list(logits))
        else:
            for name, head in self.heads.items():
                head.check_logits(logits[name], owner)

    def targets(self, table: Examples) -> dict[str, Targets]:  # type: ignore[override]
        """Returns each head's targets."""
        labels, weights = table.labels, table.weights
        if not isinstance(labels, Mapping) or not set(labels) >= set(self.heads):
            found = list(labels) if isinstance(labels, Mapping) else type(labels).__name__
            raise invalid("labels", "MultiHead", f"a dict with the keys {list(self.heads)}", found)
        if not isinstance(weights, Mapping):
            weights = dict.fromkeys(self.heads, weights)
        elif weights and not weights.keys() & self.heads.keys():
            allowed = f"one array, or keyed by some of the heads, {list(self.heads)}"
            raise invalid("weights", "MultiHead", allowed, list(weights))
        return {
            name: head.targets(Examples(table.features, labels[name], weights.get(name)))
            for name, head in self.heads.items()
        }

    def row_losses(self, logits: Logits, targets: Mapping[str, Targets]) -> tf.Tensor:  # type: ignore[override]
        """Returns the `(batch,)` weighted sum of the heads' losses."""
        losses = [
            self.head_weights[name] * self.heads[name].row_losses(own, targets[name])
            for name, own in self._split(logits).items()
        ]
        return tf.add_n(losses)

    def totals(self, logits: Logits, targets: Mapping[str, Targets]) -> Totals:  # type: ignore[override]
        """Returns each head's totals."""
        split = self._split(logits)
        return {name: head.totals(split[name], targets[name]) for name, head in self.heads.items()}

    def metrics(self, totals: Totals) -> dict[str, float]:
        """Returns each head's metrics, and the weighted sums `loss` and `average_loss`."""
        results = {
            f"{metric}/{name}": value
            for name, head in self.heads.items()
            for metric, value in head.metrics(totals[name]).items()
        }
        for loss in ("loss", "average_loss"):
            results[loss] = sum(w * results[f"{loss}/{n}"] for n, w in self.head_weights.items())
        return results

    def predictions(self, logits: Logits) -> dict[PredictionKey, tf.Tensor]:
        """Returns each head's predictions."""
        return {
            (name, key): value
            for name, own in self._split(logits).items()
            for key, value in self.heads[name].predictions(own).items()
        }

    def class_scores(self) -> tuple[PredictionKey, Sequence[Label]] | None:
        """Classify serves the first head that has classes."""
        for name, head in self.heads.items():
            if scores := head.class_scores():
                return (name, scores[0]), scores[1]
        return None

    def regression_value(self) -> PredictionKey | None:
        """Regress serves the first regression head with one label, else the first binary one."""
        for name, head in sorted(self.heads.items(), key=lambda pair: pair[1].classes is not None):
            if value := head.regression_value():
                return name, value
        return None

    def _split(self, logits: Logits) -> dict[str, tf.Tensor]:
        if isinstance(logits, Mapping):
            return {name: logits[name] for name in self.heads}
        widths = [head.logits_dimension for head in self.heads.values()]
        return dict(zip(self.heads, tf.split(logits, widths, axis=1), strict=True))


def with_head(
    spec: ServingSpec,
    head: Head,
    predictions: Callable[[Tensors], Mapping[PredictionKey, tf.Tensor]],
) -> ServingSpec:
    """Returns a spec that serves `predictions` of the outputs of `spec`, as `head` names them."""

    def through_head(function: Callable[..., Mapping[str, object]]) -> Callable[..., Tensors]:
        def predict(table: object) -> Tensors:
            outputs = {key: tf.convert_to_tensor(value) for key, value in function(table).items()}
            return {_served(key): value for key, value in predictions(outputs).items()}

        return predict

    scores, value = head.class_scores(), head.regression_value()
    return dataclasses.replace(
        spec,
        predict=through_head(spec.predict),
        reference=through_head(spec.reference) if spec.reference else None,
        regress=(lambda outputs: outputs[_served(value)]) if value else None,
        classify=(lambda outputs: outputs[_served(scores[0])]) if scores else None,
        classes=scores[1] if scores else None,
    )


def _served(key: PredictionKey) -> str:
    return key if isinstance(key, str) else f"{key[0]}/{_served(key[1])}"
