"""Several tasks on one model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_energy._checks import check_number, invalid
from tf_energy.estimator import metrics
from tf_energy.estimator.heads import Head
from tf_energy.estimator.inputs import Table


class MultiHead(Head):
    """Named heads whose losses add up.

    Labels are a dict keyed by head name. So are logits, or they are one tensor with the heads'
    columns side by side. Predictions are keyed `(head, prediction)`, metrics `"metric/head"`.

    Args:
        heads: The heads, each with its own `name`.
        head_weights: A factor for each head's loss; by default 1.
    """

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
        super().__init__({name: head.logits_dimension for name, head in self.heads.items()})

    @property
    def weight_columns(self) -> set[str]:
        """The features that are example weights."""
        return {column for head in self.heads.values() for column in head.weight_columns}

    def readers(self, output: str | None) -> list[Head]:
        """Returns the single heads that read a model's output of that name, or its only one."""
        return [head for name, head in self.heads.items() if output in (name, None)]

    def describe(self) -> dict[str, Any]:
        """Returns what must be equal for a checkpoint to suit this head."""
        heads = [[name, head.describe()] for name, head in self.heads.items()]
        return {"class": "MultiHead", "heads": heads}

    def check_logits(self, logits: Any, owner: str) -> None:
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

    def targets(self, table: Table) -> Any:
        """Returns each head's targets."""
        labels, weights = table.labels, table.weights
        if not isinstance(labels, Mapping) or not set(labels) >= set(self.heads):
            found = list(labels) if isinstance(labels, Mapping) else type(labels).__name__
            raise invalid("labels", "MultiHead", f"a dict with the keys {list(self.heads)}", found)
        if not isinstance(weights, Mapping):
            weights = dict.fromkeys(self.heads, weights)
        return {
            name: head.targets(Table(table.features, labels[name], weights.get(name)))
            for name, head in self.heads.items()
        }

    def row_losses(self, logits: Any, targets: Any) -> tf.Tensor:
        """Returns the `(batch,)` weighted sum of the heads' losses."""
        return tf.add_n(
            [
                self.head_weights[name] * self.heads[name].row_losses(own, targets[name])
                for name, own in self._split(logits).items()
            ]
        )

    def totals(self, logits: Any, targets: Any) -> metrics.Totals:
        """Returns each head's totals."""
        split = self._split(logits)
        return {name: head.totals(split[name], targets[name]) for name, head in self.heads.items()}

    def metrics(self, totals: metrics.Totals) -> dict[str, float]:
        """Returns each head's metrics, and the weighted sums `loss` and `average_loss`."""
        results = {
            f"{metric}/{name}": value
            for name, head in self.heads.items()
            for metric, value in head.metrics(totals[name]).items()
        }
        for loss in ("loss", "average_loss"):
            results[loss] = sum(w * results[f"{loss}/{n}"] for n, w in self.head_weights.items())
        return results

    def predictions(self, logits: Any) -> dict[Any, tf.Tensor]:
        """Returns each head's predictions."""
        return {
            (name, key): value
            for name, own in self._split(logits).items()
            for key, value in self.heads[name].predictions(own).items()
        }

    def class_scores(self) -> tuple[Any, Sequence[Any]] | None:
        """Classify serves the first head that has classes."""
        for name, head in self.heads.items():
            if scores := head.class_scores():
                return (name, scores[0]), scores[1]
        return None

    def regression_value(self) -> Any:
        """Regress serves the first regression head with one label, else the first binary one."""
        able = [(name, head) for name, head in self.heads.items() if head.regression_value()]
        able.sort(key=lambda pair: pair[1].classes is not None)
        return (able[0][0], able[0][1].regression_value()) if able else None

    def _split(self, logits: Any) -> dict[str, Any]:
        if isinstance(logits, Mapping):
            return {name: logits[name] for name in self.heads}
        widths = [head.logits_dimension for head in self.heads.values()]
        return dict(zip(self.heads, tf.split(logits, widths, axis=1), strict=True))
