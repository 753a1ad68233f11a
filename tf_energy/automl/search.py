"""Fitting the candidates in turn, and letting an AdaNet search weigh their held-out scores."""

from __future__ import annotations

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
import pandas as pd
import tensorflow as tf

from tf_energy import _tables, adanet, estimator
from tf_energy._losses import Link
from tf_energy.adanet.preprocessing import MAX_CATEGORIES, Encoding
from tf_energy.automl.boosting import fit_trees
from tf_energy.automl.folds import Deadline, Fitted, Folds, LossHead, mean_loss
from tf_energy.automl.groups import Residuals
from tf_energy.automl.kernels import fit_kernels, suits_kernels
from tf_energy.automl.lattices import fit_lattices
from tf_energy.automl.model import BoundedCodes, GroupEffects, TableEnsemble
from tf_energy.automl.networks import Recipe, fit_networks
from tf_energy.lattice.fitting.configured import dtype_for
from tf_energy.lattice.fitting.search import SEARCH_ROWS
from tf_energy.lattice.fitting.task import Task, prepare
from tf_energy.lattice.premade import from_fitted
from tf_energy.lattice.premade.frozen import FrozenModel


class Kind(NamedTuple):
    """A candidate, before it is fitted.

    Attributes:
        fit: Fits it on the folds. The lattices have none, as they read the table another way.
        share: Its claim on a limited time, against the others'.
        startup: The seconds that it needs before it learns anything.
        complexity: What AdaNet's penalty multiplies.
        on_lattices: The share of the lattices' scores that it starts from.
        suits: Whether it is worth trying on some rows.
    """

    fit: Callable[[Folds, Deadline, int], Fitted] | None
    share: float
    startup: float = 0.0
    complexity: float = 1.0
    on_lattices: float = 0.0
    suits: Callable[[Folds], bool] = lambda folds: True


LATTICES = "lattices"
_DEEP_TREES = functools.partial(
    fit_trees, eta=0.06, max_depth=6, max_cat_to_onehot=2 * MAX_CATEGORIES
)
# In the order of fitting: the surest first, then those that differ most from it.
CANDIDATES: Mapping[str, Kind] = {
    "deep_trees": Kind(_DEEP_TREES, share=3),
    LATTICES: Kind(None, share=3, startup=0.2, on_lattices=1),
    "trees_on_lattices": Kind(
        functools.partial(_DEEP_TREES, reg_lambda=3), share=1.5, startup=0.2, on_lattices=0.9
    ),
    "kernels": Kind(fit_kernels, 2, 0.3, suits=suits_kernels),
    "networks": Kind(
        functools.partial(fit_networks, recipe=Recipe("relu", 0.008, 0.2, 0.3, 0.9)),
        share=2,
        startup=2.5,
        complexity=2,
        suits=lambda folds: len(folds.codes) >= 300,
    ),
    "shallow_trees": Kind(
        functools.partial(fit_trees, eta=0.1, max_depth=3, max_cat_to_onehot=8), 1, 0.2
    ),
}
# A unit of complexity costs this share of the loss, over the square root of the held-out rows.
_PENALTY = 0.05


class Outcome(NamedTuple):
    """The model, its held-out loss, a row for each candidate, and the search's history."""

    model: TableEnsemble
    loss: float
    leaderboard: pd.DataFrame
    history: pd.DataFrame


@dataclasses.dataclass(eq=False)
class _Candidate(adanet.subnetwork.Builder):
    """A fitted candidate. To the search, whose one feature is a row's number, it is its scores."""

    name: str
    layer: keras.Layer | None
    held_out: np.ndarray
    seconds: float

    def build_subnetwork(self, features: keras.KerasTensor) -> adanet.Subnetwork:  # type: ignore[override]
        logits = keras.ops.take(tf.constant(self.held_out), features, axis=0)
        return adanet.Subnetwork(logits, logits, CANDIDATES[self.name].complexity)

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

    Attributes:
        splits: The folds.
    """

    def __init__(self, task: Task, deadline: Deadline) -> None:
        self._deadline, self._seed = deadline, task.seed
        # Trees and networks learn a group by heart sooner than lattices do.
        self._prepared = prepared = prepare(task, prefers_groups=True)
        self.splits = prepared.splits
        problem, self._center, self._scale = prepared.problem.standardized()
        self._dtype = dtype_for(abs(self._center), self._scale)
        self._lattices: FrozenModel | None = None
        self._lattice_scores: np.ndarray | None = None
        trained = problem.encoded[problem.weights > 0]
        features = problem.outline.features[: problem.outline.offset]
        encodings = [
            Encoding.of_categories(_tables.read_column(feature.name, values))
            if feature.categorical and not np.isnan(values).all()
            else Encoding.of_numbers(values)
            for feature, values in zip(features, trained.T, strict=False)
        ]
        self._codes = BoundedCodes.learned(encodings, trained)
        training = problem.weights * ~prepared.splits.left_out
        shares = np.full(len(training), 1 / len(training))
        if prepared.splits.are_small(problem.weights):
            # Folds this small, as in a time-ordered split, only judge. One more has all rows.
            training, shares = np.r_[training, problem.weights[None]], np.r_[0 * shares, 1]
        folds, rows = np.nonzero(prepared.splits.validation[:, :SEARCH_ROWS])
        self._folds = Folds(
            self._codes(tf.constant(problem.encoded)).numpy(),
            encodings,
            problem.labels.T,
            problem.offsets,
            training,
            (folds, rows),
            prepared.splits.validation[folds, rows],
            shares,
            problem.loss,
            problem.constant(),
        )
        self._labels, weights = prepared.problem.labels.T[rows], self._folds.weights
        self._rows = estimator.Arrays(np.arange(len(rows)), self._labels, weights / weights.mean())

    def run(self, report: Callable[[str], None]) -> Outcome:
        """Fits what time allows. `report` gets the name of each candidate as it starts."""
        candidates: list[_Candidate] = []
        search, weights = None, {}
        try:
            for name, deadline in self._turns():
                report(name)
                try:
                    candidates.append(self._fit(name, deadline))
                except TimeoutError:
                    continue
                search = search or self._search(candidates)
                search.train(self._rows, steps=1)
                members = (member for _, member in search.architecture)
                weights = dict(zip(members, map(float, search.mixture_weights), strict=True))
        except KeyboardInterrupt:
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
        return Outcome(self._model(kept), loss, leaderboard.sort_values("loss"), search.history)

    def _turns(self) -> Iterator[tuple[str, Deadline]]:
        """The candidates that there is time for, each with its share of what is left."""
        waiting = {name: kind for name, kind in CANDIDATES.items() if kind.suits(self._folds)}
        for name, kind in list(waiting.items()):
            spare, shares = self._deadline.remaining, {}
            for other, each in waiting.items():
                if each.startup <= spare:
                    spare, shares[other] = spare - each.startup, each.share
            del waiting[name]
            if name in shares:
                seconds = kind.startup + spare * kind.share / sum(shares.values())
                yield name, Deadline(seconds, self._deadline)

    def _fit(self, name: str, deadline: Deadline) -> _Candidate:
        start, kind, folds = time.monotonic(), CANDIDATES[name], self._folds
        if kind.fit is None:
            self._lattices, self._lattice_scores = fit_lattices(
                self._prepared, folds, deadline, self._seed, self._dtype
            )
            held_out = self._lattice_scores[folds.validated]
            return _Candidate(name, None, held_out, time.monotonic() - start)
        origins = self._center + self._prepared.problem.offsets[:, None]
        if kind.on_lattices:
            if self._lattice_scores is None:
                raise TimeoutError
            base = kind.on_lattices * (self._lattice_scores - origins) / self._scale
            folds = dataclasses.replace(
                folds, start=(1 - kind.on_lattices) * folds.start, base=base
            )
        layer, held_out = kind.fit(folds, deadline, self._seed)
        held_out = origins[folds.validated[1]] + self._scale * held_out.astype(float)
        return _Candidate(name, layer, held_out, time.monotonic() - start)

    def _search(self, candidates: Sequence[_Candidate]) -> adanet.Estimator:
        rate = _PENALTY * self._loss(candidates[0].held_out) / math.sqrt(len(self._labels))
        return adanet.Estimator(
            LossHead(self._folds.loss, self._labels.shape[1]),
            _InTurn(candidates),
            max_iteration_steps=1,
            ensemblers=[adanet.ensemble.ConvexEnsembler(max(rate, 0.0))],
            evaluator=adanet.Evaluator(self._rows),
            config=estimator.RunConfig(jit_compile=False, progress=False),
            seed=self._seed,
        )

    def _loss(self, scores: np.ndarray) -> float:
        return mean_loss(self._folds.loss, self._labels, scores, self._folds.weights)

    def _model(self, weights: Mapping[_Candidate, float]) -> TableEnsemble:
        problem = self._prepared.problem
        others = {each.layer: weight for each, weight in weights.items() if each.layer is not None}
        on_lattices = sum(CANDIDATES[each.name].on_lattices * w for each, w in weights.items())
        lattices, share = self._lattices if on_lattices else None, 1 - on_lattices
        if lattices is None:  # One that has no terms still reads the table.
            outline = dataclasses.replace(problem.outline, link=Link.IDENTITY)
            lattices = from_fitted(outline, dtype=self._dtype)
        factors = [on_lattices, *(self._scale * weight for weight in others.values())]
        factors += [] if problem.outline.offset is None else [share]
        mixture = adanet.ensemble.Mixture(lattices.units, dtype=self._dtype)
        mixture.build([(None, lattices.units)] * len(factors))
        for variable, factor in zip(mixture.mixture_weights, factors, strict=True):
            variable.assign(factor)
        mixture.bias.assign(np.full(lattices.units, self._center * share))
        floor = 0.0 if problem.floor == 0 else None
        parts = lattices, self._codes, list(others), mixture
        groups = self.splits.groups
        effects = None if groups is None else self._effects(TableEnsemble(*parts), groups)
        return TableEnsemble(*parts, problem.loss.link, floor, effects)

    def _effects(self, scorer: TableEnsemble, groups: np.ndarray) -> GroupEffects | None:
        problem, folds = self._prepared.problem, self._folds
        encoded = np.ascontiguousarray(problem.encoded, scorer.encoder.dtype)
        scores = scorer.predict(scorer.encoder.wrap(encoded), verbose=0).astype(float)
        codes = np.nan_to_num(folds.codes) * [not each.codes for each in folds.encodings]
        rows = Residuals(encoded, codes, problem.labels.T, scores, problem.weights, groups)
        return rows.fit_effects(problem.loss, self._dtype)
