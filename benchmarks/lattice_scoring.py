"""How fast a fitted model scores in NumPy, by its kind of terms.

Run `python -m benchmarks.lattice_scoring`.
"""

from __future__ import annotations

import functools
import timeit

import numpy as np

from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.fitted import Curve, FittedModel, Term

FEATURES, RAMPS = 20, 300


def drawn_model(lattices: int, rank: int) -> FittedModel:
    """Returns 20 curves, 10 pairs, and size-2 lattices on shared ramps."""
    random = np.random.default_rng(0)

    def curve(feature: int, outputs: np.ndarray) -> Curve:
        return Curve(feature, np.sort(random.normal(size=len(outputs))), outputs, random.random(1))

    terms = [Term(0, (curve(column, random.random(24)),)) for column in range(FEATURES)]
    for column in range(0, FEATURES, 2):
        axes = curve(column, np.arange(12.0)), curve(column + 1, np.arange(12.0))
        terms.append(Term(0, axes, random.random((12, 12))))
    ramps = [curve(index % FEATURES, np.arange(2.0)) for index in range(RAMPS)]
    for _ in range(lattices):
        chosen = tuple(ramps[index] for index in random.choice(RAMPS, rank, replace=False))
        terms.append(Term(0, chosen, random.random((2,) * rank)))
    features = tuple(Feature(f"x{column}", np.array([-4.0, 4.0])) for column in range(FEATURES))
    return FittedModel(features, tuple(terms), np.zeros(1))


def main() -> None:
    """Prints a table of milliseconds."""
    table = np.random.default_rng(1).normal(size=(200_000, FEATURES)).astype("float32")
    print("| 20 curves, 10 pairs and | 1 row | 20,000 rows | 200,000 rows |\n|---|---|---|---|")
    for lattices, rank in ((0, 0), (500, 4), (1500, 6)):
        model, cells = drawn_model(lattices, rank), []
        for rows, repeats in ((1, 200), (20_000, 7), (200_000, 1)):
            score = functools.partial(model.scores, table[:rows])
            cells.append(f"{1000 * min(timeit.repeat(score, number=1, repeat=repeats)):.3g} ms")
        name = f"{lattices:,} lattices of rank {rank}" if lattices else "nothing else"
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
