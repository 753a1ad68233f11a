"""What an exported file must answer, and checking that it does."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from tf_energy._checks import best_of_search
from tf_energy._losses import Link
from tf_energy._tables import canonical
from tf_energy.lattice.exports.pieces import input_dtype, on_plain_values
from tf_energy.lattice.spec.features import Feature, encode
from tf_energy.lattice.spec.fitted import FittedModel, fitted_of
from tf_energy.lattice.spec.quantiles import QuantileModel, check_levels

Columns = Mapping[str, np.ndarray]

_CHECKED_ROWS = 1100


@dataclasses.dataclass(frozen=True)
class Answers:
    """A model's output, as its own `predict_proba` or `predict` arranges it.

    Attributes:
        fitted: The model.
        name: `"probabilities"` or `"predictions"`.
        order: For each column, the position in `fitted.classes`. Empty without classes.
        is_flat: Whether the output is `(rows,)` instead of `(rows, outputs)`.
        quantiles: A distribution whose median `fitted` is, and the levels to give of it.
    """

    fitted: FittedModel
    name: str
    order: list[int]
    is_flat: bool
    quantiles: tuple[QuantileModel, np.ndarray] | None = None

    @classmethod
    def of(cls, owner: str, model: object) -> Answers:
        """Returns those of anything that `fitted_of` accepts."""
        fitted, model = fitted_of(owner, model), best_of_search(owner, model)
        name = "probabilities" if fitted.link in (Link.LOGIT, Link.SOFTMAX) else "predictions"
        ranked = [canonical(label) for label in fitted.classes]
        order = [ranked.index(canonical(label)) for label in getattr(model, "classes_", ranked)]
        is_flat = hasattr(model, "n_features_in_") and name == "predictions"
        quantiles = getattr(model, "quantiles_", None)
        levels = quantiles and (quantiles, check_levels(owner, getattr(model, "levels", ())))
        return cls(fitted, name, order, is_flat and len(fitted.intercept) == 1, levels)

    def trial_columns(self) -> dict[str, np.ndarray]:
        """Returns rows that cover keypoints, categories, gaps and unseen values."""
        features, random = self.fitted.features, np.random.default_rng(0)
        columns = {feature.name: _trial_values(feature, random) for feature in features}
        for name in dict.fromkeys(f.missing_flag for f in features if f.missing_flag):
            columns[name] = 1.0 * (random.random(_CHECKED_ROWS) < 0.2)
        if self.fitted.offset is not None:
            columns[features[self.fitted.offset].name] = random.normal(size=_CHECKED_ROWS)
        return columns

    def check(self, run: Callable[[Columns], np.ndarray], columns: Columns, error: float) -> None:
        """Raises unless `run` is within `error` of the model, or that share of large outputs."""
        fitted = self.fitted
        encoded = encode([on_plain_values(f) for f in fitted.features], columns)
        wanted = fitted.predict(encoded)
        if self.quantiles:
            model, levels = self.quantiles
            wanted = np.c_[wanted, model.quantiles(model.parts.scores(encoded), levels)]
        if fitted.link is Link.LOGIT:
            wanted = np.hstack([1 - wanted, wanted])
        wanted = wanted[:, self.order or slice(None)]
        allowed = error * np.maximum(abs(wanted), 1 if fitted.link is Link.LOG else wanted.std())
        # One row may take another way through the graph than many.
        for rows in (slice(None), *(slice(row, row + 1) for row in range(20))):
            sent = {name: column[rows] for name, column in columns.items()}
            got = run(sent).reshape(wanted[rows].shape)
            wrong = ~(abs(got - wanted[rows]) <= np.maximum(allowed[rows], error)).all(axis=1)
            if wrong.any():
                row = int(wrong.argmax())
                values = {name: each[row : row + 1].tolist()[0] for name, each in sent.items()}
                raise ValueError(
                    f"The file was not written: it gives {got[row]} where the model gives "
                    f"{wanted[rows][row]}, for {values}."
                )


def _trial_values(feature: Feature, random: np.random.Generator) -> np.ndarray:
    """A column of known values, values between and beyond them, gaps and other spellings."""
    values: list[object] = [*feature.vocabulary]
    if feature.is_text:
        values += ["", "?!", *(f" {text}".upper() for text in feature.vocabulary[:20])]
    elif input_dtype(feature) is not float:
        values.append(0)
    else:
        points = np.sort(feature.vocabulary or feature.keypoints).astype(float)
        places = random.uniform(0, len(points) - 1, 2 * len(points) + 20)
        between = np.interp(places, range(len(points)), points)
        values += [*points, *(between.round() if feature.categorical else between)]
        values += feature.special_values
        values += [np.nan, points[0] - 1, points[-1] + 1]
        if not isinstance(feature.default_value, str | None):
            values.append(feature.default_value)
    return random.choice(np.array(values, input_dtype(feature)), _CHECKED_ROWS)
