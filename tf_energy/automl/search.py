"""Fitting the candidates in turn, and letting an AdaNet search weigh their held-out scores."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy import _tables, adanet, estimator
from tf_energy._losses import Link
from tf_energy.adanet.column_layers import Encoding
from tf_energy.automl.boosting import fit_trees
from tf_energy.automl.folds import Deadline, Fitted, Folds, LossHead
from tf_energy.automl.lattices import fit_lattices
from tf_energy.automl.model import BoundedCodes, TableEnsemble
from tf_energy.automl.networks import Recipe, fit_networks
from tf_energy.lattice.fitting import tables
from tf_energy.lattice.fitting.search import SEARCH_ROWS
from tf_energy.lattice.premade import from_fitted

LATTICES = "lattices"
# In the order of fitting: the surest first, then those that differ most from it.
CANDIDATES: Mapping[str, Callable[[Folds, Deadline, int], Fitted] | None] = {
    "deep_trees": functools.partial(fit_trees, max_depth=6, eta=0.06, colsample_bynode=0.5),
    LATTICES: None,
    "smooth_networks": functools.partial(
        fit_networks, recipe=Recipe("silu", 0.005, 0.05, 0.6, 0.4)
    ),
    "shallow_trees": functools.partial(fit_trees, max_depth=3, eta=0.1, colsample_bynode=0.5),
    "sharp_networks": functools.partial(fit_networks, recipe=Recipe("relu", 0.008, 0.2, 0.3, 0.9)),
}
_COMPLEXITIES = {"lattices": 1.0, "trees": 1.0, "networks": 2.0}
# A unit of complexity costs this share of the loss, over the square root of the held-out rows.
_PENALTY = 0.05


class Result(NamedTuple):
    """The model, its held-out loss, a row for each candidate, and the search's history."""

    model: TableEnsemble
    loss: float
    leaderboard: pd.DataFrame
    history: pd.DataFrame


@dataclasses.dataclass(eq=False)
class _Candidate(adanet.subnetwork.Builder):
    """A fitted candidate. To the search, whose one feature is a row's number, it is its scores."""

    name: str
    layer: keras.Layer
    held_out: np.ndarray
    seconds: float

    def build_subnetwork(self, features: keras.KerasTensor) -> adanet.Subnetwork:  # type: ignore[override]
        logits = keras.ops.take(tf.constant(self.held_out), features, axis=0)
        return adanet.Subnetwork(logits, logits, _COMPLEXITIES[self.name.split("_")[-1]])

    def build_subnetwork_train_op(self) -> None:  # type: ignore[override]
        return None


class _InTurn(adanet.subnetwork.Generator):
    def __init__(self, candidates: Sequence[_Candidate]) -> None:
        self._candidates = candidates

    def generate_candidates(self, iteration_number: int) -> list[_Candidate]:  # type: ignore[override]
        return [self._candidates[iteration_number]]


class TableSearch:
    """Offers each candidate to an AdaNet search as soon as it is fitted.

    Args:
        task: The checked rows.
        deadline: Ends the search with the candidates so far.
    """

    def __init__(self, task: tables.Task, deadline: Deadline) -> None:
        self._deadline, self._seed = deadline, task.seed
        self._prepared = prepared = tables.prepare(task)
        problem, self._center, self._scale = tables.standardized(prepared.problem)
        # float32 would lose the spread of labels that lie far from 0.
        self._dtype = "float32" if abs(self._center) < 1e3 * self._scale < 1e15 else "float64"
        trains = problem.weights > 0
        encodings = [
            Encoding.of_categories(_tables.read_column(feature.name, values))
            if feature.categorical and not np.isnan(values).all()
            else Encoding.of_numbers(values)
            for feature, values in zip(
                problem.outline.features[: problem.outline.offset],
                problem.encoded[trains].T,
                strict=False,
            )
        ]
        self._codes = BoundedCodes.learned(encodings, problem.encoded[trains])
        training = problem.weights * ~prepared.splits.left_out
        shares = np.full(len(training), 1 / len(training))
        if training.sum(axis=1).min() < 0.6 * problem.weights.sum():
            # Folds this small, as in a time-ordered split, only judge. One more has all rows.
            training, shares = np.r_[training, problem.weights[None]], np.r_[0 * shares, 1]
        folds, rows = np.nonzero(prepared.splits.judging[:, :SEARCH_ROWS])
        self._folds = Folds(
            self._codes(tf.constant(problem.encoded)).numpy(),
            encodings,
            problem.labels.T,
            problem.offsets,
            training,
            (folds, rows),
            prepared.splits.judging[folds, rows],
            shares,
            problem.loss,
            problem.constant(),
        )
        self._head, labels = LossHead(problem.loss, problem.units), prepared.problem.labels.T[rows]
        weights = self._folds.weights / self._folds.weights.mean()
        self._rows = estimator.Arrays(np.arange(len(rows)), labels, weights)

    def run(self, report: Callable[[str], None]) -> Result:
        """Fits what time allows. `report` gets the name of each candidate as it starts."""
        candidates: list[_Candidate] = []
        search, weights = None, {}
        try:
            for name in CANDIDATES:
                if candidates and self._deadline.has_passed:
                    break
                report(name)
                candidates.append(self._fit(name))
                search = search or self._search(candidates)
                search.train(self._rows, steps=1)
                members = (member for _, member in search.architecture)
                weights = dict(zip(members, map(float, search.mixture_weights), strict=True))
        except (KeyboardInterrupt, TimeoutError):
            if not weights:
                raise
        assert search is not None
        rows = {
            c.name: (self._loss(c.held_out), weights.get(c.name, 0.0), c.seconds)
            for c in candidates
        }
        leaderboard = pd.DataFrame.from_dict(rows, "index", columns=["loss", "weight", "seconds"])
        kept = {each: weights[each.name] for each in candidates if weights.get(each.name)}
        loss = self._loss(np.sum([each.held_out * weight for each, weight in kept.items()], 0))
        return Result(self._model(kept), loss, leaderboard.sort_values("loss"), search.history)

    def _fit(self, name: str) -> _Candidate:
        start = time.monotonic()
        if fit := CANDIDATES[name]:
            layer, held_out = fit(self._folds, self._deadline, self._seed)
            offsets = self._prepared.problem.offsets[self._folds.judged[1], None]
            held_out = self._center + self._scale * held_out.astype(float) + offsets
        else:
            layer, held_out = fit_lattices(
                self._prepared, self._folds, self._deadline, self._seed, self._dtype
            )
        return _Candidate(name, layer, held_out, time.monotonic() - start)

    def _search(self, candidates: Sequence[_Candidate]) -> adanet.Estimator:
        rate = _PENALTY * self._loss(candidates[0].held_out) / math.sqrt(self._rows.table.rows)
        return adanet.Estimator(
            self._head,
            _InTurn(candidates),
            max_iteration_steps=1,
            ensemblers=[adanet.ensemble.ConvexEnsembler(max(rate, 0.0))],
            evaluator=adanet.Evaluator(self._rows),
            config=estimator.RunConfig(jit_compile=False, progress=False),
            seed=self._seed,
        )

    def _loss(self, scores: np.ndarray) -> float:
        return float(
            np.mean(
                self._head.row_losses(tf.constant(scores), self._head.targets(self._rows.table))
            )
        )

    def _model(self, weights: Mapping[_Candidate, float]) -> TableEnsemble:
        problem = self._prepared.problem
        others = {each.layer: weight for each, weight in weights.items() if each.name != LATTICES}
        own = [each.layer for each in weights if each.name == LATTICES]
        # Without lattices, one that has no terms still reads the table.
        outline = dataclasses.replace(problem.outline, link=Link.IDENTITY)
        lattices = own[0] if own else from_fitted(outline, dtype=self._dtype)
        share = sum(others.values())
        factors = [1 - share, *(self._scale * weight for weight in others.values())]
        factors += [] if outline.offset is None else [share]
        mixture = adanet.ensemble.Mixture(lattices.units, dtype=self._dtype)
        mixture.build([(None, lattices.units)] * len(factors))
        for variable, factor in zip(mixture.mixture_weights, factors, strict=True):
            variable.assign(factor)
        mixture.bias.assign(np.full(lattices.units, self._center * share))
        floor = 0.0 if tables.floor_of(problem) == 0 else None
        return TableEnsemble(lattices, self._codes, list(others), mixture, problem.loss.link, floor)
