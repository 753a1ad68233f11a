"""Curves as tables over raw values, for engines that cannot run Python.

The tables are read off the model's own encoder and scorer, so no export repeats their rules for
gaps, special values, numeric categories or the ends of a curve.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from tf_energy._tables import Column
from tf_energy._tables.categories import SPACES
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.fitted import Curve, FittedModel


@dataclasses.dataclass(frozen=True)
class Pieces:
    """Ranges of one feature's values, on each of which some curves are straight.

    Piece 0 is a gap. The others start at each of `edges`, or are the categories in order if the
    feature `is_looked_up`.

    Attributes:
        edges: `(pieces - 1,)` increasing values, from minus infinity. Empty for a look-up.
        starts: `(pieces,)` a finite value at the start of each.
        scales: `(pieces,)` such that `(x - start) * scale` goes from 0 to 1, or stays at 0.
        bases: `(curves, pieces)` outputs at the start.
        rises: `(curves, pieces)` changes from there to the end.
    """

    edges: np.ndarray
    starts: np.ndarray
    scales: np.ndarray
    bases: np.ndarray
    rises: np.ndarray


def is_looked_up(feature: Feature) -> bool:
    """Whether the values are text, or ids that are too long for a float64."""
    return feature.is_text or (
        not feature.steps
        and any(isinstance(c, int) and abs(c) >= 2**53 for c in feature.vocabulary)
    )


def input_dtype(feature: Feature) -> type:
    """Returns the dtype in which a feature's values are given."""
    if feature.is_text or not is_looked_up(feature):
        return object if feature.is_text else float
    return np.int64 if max(map(int, feature.vocabulary)) < 2**63 else np.uint64


def on_plain_values(feature: Feature) -> Feature:
    """Returns the feature as an export reads it, with times given as seconds."""
    return dataclasses.replace(feature, training_column=None)


def cut(feature: Feature, curves: Sequence[Curve]) -> Pieces:
    """Returns the pieces of a feature for some of its curves. Its `missing_flag` is left out."""
    feature = on_plain_values(feature)
    if is_looked_up(feature):
        edges, ends = np.zeros(0), np.zeros((2, 1 + len(feature.vocabulary)))
        encoded = np.tile(np.r_[np.nan, np.arange(len(feature.vocabulary))], 2)
    else:
        inner = _edges(feature, curves)
        edges, below = np.r_[-np.inf, inner], np.nextafter(inner, -np.inf)
        ends = np.array([np.r_[np.nan, below[0], inner], np.r_[np.nan, below, inner[-1]]])
        if feature.categorical:  # Pieces are flat. Among long ids, only whole numbers matter.
            ends[0, 1], ends[1, -1] = -1e300, 1e300
            ends[:] = np.clip(ends.mean(axis=0).round(), *ends)
        encoded = feature.encode(Column(feature.name, "number", ends.flatten()))
        ends[:, 0] = 0
    alone = [dataclasses.replace(curve, feature=0) for curve in curves]
    outputs = FittedModel((feature,), (), np.zeros(1)).calibrate(alone, encoded[:, None])
    bases, tops = np.split(outputs, 2, axis=1)
    widths = ends[1] - ends[0]
    scales = 1 / np.where(widths > 1e-300, widths, np.inf)
    return Pieces(edges, ends[0], scales, bases, np.where(scales > 0, tops - bases, 0))


def _edges(feature: Feature, curves: Sequence[Curve]) -> np.ndarray:
    """Every number at which encoding or a curve may change its course."""
    default = [] if isinstance(feature.default_value, str | None) else [feature.default_value]
    codes = np.array([*default, *feature.special_values], float)
    categories = np.array(feature.vocabulary, float)
    with np.errstate(over="ignore"):
        points = np.r_[codes, codes.astype(np.float32), categories]
        rounded = categories[(abs(categories) < 2**23) | (np.modf(categories)[0] != 0)].astype(
            np.float32
        )
    # Numbers that round to the same float32 as a category count as that category.
    for way in np.array([-np.inf, np.inf], np.float32):
        points = np.r_[points, (np.nextafter(rounded, way).astype(float) + rounded) / 2]
    midpoints = feature.steps[0] if feature.steps else np.zeros(0)
    edges = [points, np.nextafter(np.r_[points, midpoints], np.inf)]
    if not feature.categorical:
        edges += [curve.keypoints for curve in curves]
    elif not feature.vocabulary:
        edges.append(np.arange(len(feature.keypoints) + 1))
    distinct = np.unique(np.concatenate(edges))
    return distinct[np.isfinite(distinct)]


@dataclasses.dataclass(frozen=True)
class Spellings:
    """The piece of each way to write a category, in the order in which to try them.

    Attributes:
        exact: For a value as it is. `""` is a gap.
        stripped: For text without `SPACES` at its ends, where its case matters.
        lowered: For that text in lower case.
        capitals: For letters in `lowered`, the others that count as the same.
    """

    exact: dict[str, int]
    stripped: dict[str, int]
    lowered: dict[str, int]
    capitals: dict[str, str]

    @classmethod
    def of(cls, feature: Feature) -> Spellings:
        """Returns those of a feature that `is_looked_up`."""
        exact = {str(text): code + 1 for text, code in feature.known.spellings.items()}
        bare = {text: piece for text, piece in exact.items() if text == text.strip(SPACES)}
        stripped = {text: piece for text, piece in bare.items() if exact.get(text.lower()) != piece}
        # Engines fold letter by letter, while Python's sigma and dotted I depend on neighbours.
        sigma, final_sigma, dotted = "\u03c3", "\u03c2", "\u0130"
        lowered = {
            form.replace(final_sigma, sigma): piece
            for text, piece in bare.items()
            if text == text.lower()
            for form in (text, text.replace(dotted.lower(), dotted))
        }
        capitals = {
            letter: letter.upper() + (final_sigma if letter == sigma else "")
            for letter in sorted(set("".join(lowered)))
            if letter.upper() != letter == letter.upper().lower() and len(letter.upper()) == 1
        }
        return cls({"": 0} | exact, stripped, lowered, capitals)
