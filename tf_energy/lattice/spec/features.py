"""Checked, immutable descriptions of features, and the matrix that they make of a table."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import numbers
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import DTypeLike

from tf_energy._checks import check_choice, check_integer, check_number, invalid
from tf_energy._tables import (
    TIMES,
    Category,
    Column,
    Kind,
    Table,
    Vocabulary,
    as_matrix,
    check_kind,
    read,
    read_column,
)
from tf_energy._tables.columns import parse_numbers
from tf_energy.lattice.spec.calibrator_rules import CategoryRules, CurveRules, parse_keypoints
from tf_energy.lattice.spec.feature_config import ColumnSummary, FeatureConfig
from tf_energy.lattice.spec.shapes import Convexity, Monotonicity, Unimodality, is_list

MAX_BUCKETS = 1_000_000
MAX_KEYPOINTS = 10_000
MAX_ORDERED = 500


@dataclasses.dataclass(frozen=True, eq=False)
class Feature:
    """A feature whose keypoints or categories are known.

    Attributes:
        keypoints: The calibrator's inputs; for a categorical feature, its bucket codes.
        vocabulary: The category of each bucket, unless the column already holds codes.
        default_value: A raw value that stands for "missing".
        special_values: Raw numbers that each have an output of their own, outside the curve.
        takes_codes: Whether bucket codes may stand in for text.
        fallback_bucket: Where missing and unseen categories go; NaN for an output of their own.
        missing_flag: The column that marks this feature as missing, if any.
        monotone: Whether lattices must rise along this feature's axis.
        unimodality: Whether they must have a valley or a peak along it.
        direction: The direction of a numeric feature's calibrator.
        convexity: How that calibrator may bend.
        clamps: Whether it must reach its lower and its upper bound.
        learned_keypoints: Whether its interior keypoints are trained.
        pairs: `(low, high)` buckets of a categorical feature.
        training_column: What training saw, if it was recorded.
    """

    name: str
    keypoints: np.ndarray
    lattice_size: int = 2
    categorical: bool = False
    default_value: Category | None = None
    special_values: tuple[float, ...] = ()
    vocabulary: tuple[Category, ...] = ()
    takes_codes: bool = False
    fallback_bucket: float = np.nan
    missing_flag: str | None = None
    monotone: bool = False
    unimodality: int = 0
    direction: int = 0
    convexity: int = 0
    clamps: tuple[bool, bool] = (False, False)
    learned_keypoints: bool = False
    pairs: tuple[tuple[int, ...], ...] = ()
    training_column: ColumnSummary | None = None

    def rules(self, low: float, high: float) -> CurveRules | CategoryRules:
        """Returns what a calibrator of this feature with outputs in `[low, high]` must obey."""
        owner = f"feature {self.name!r}"
        bounds = [bound if math.isfinite(bound) else None for bound in (low, high)]
        if self.categorical:
            return CategoryRules.parse(owner, len(self.keypoints), self.pairs, *bounds)
        clamp_min, clamp_max = self.clamps
        return CurveRules.parse(
            owner, self.keypoints, self.direction, self.convexity, clamp_min, clamp_max, *bounds
        )

    @functools.cached_property
    def is_text(self) -> bool:
        """Whether the raw values are strings."""
        return self.known.is_text

    @property
    def has_rule(self) -> bool:
        """Whether the output must follow some shape along this feature."""
        return bool(self.monotone or self.unimodality or self.convexity)

    @functools.cached_property
    def kind(self) -> Kind | None:
        """The kind of the training column, if it is known."""
        return self.training_column.kind if self.training_column else None

    @functools.cached_property
    def known(self) -> Vocabulary:
        """Every spelling of the categories."""
        return Vocabulary(self.vocabulary)

    @functools.cached_property
    def steps(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Midpoints and codes, if the categories are numbers whose order is by size.

        An unseen number then counts as the nearest category, so that the rule covers it too: its
        code is `codes[np.searchsorted(midpoints, number)]`.
        """
        if self.is_text or not self.pairs or len(self.vocabulary) < len(self.keypoints):
            return None
        codes = sorted(np.unique(self.pairs).tolist(), key=self.vocabulary.__getitem__)
        if list(self.pairs) not in [list(itertools.pairwise(codes[::way])) for way in (1, -1)]:
            return None
        sizes = np.array([self.vocabulary[code] for code in codes], float)
        return (sizes[1:] + sizes[:-1]) / 2, np.array(codes)

    @functools.cached_property
    def shares(self) -> np.ndarray | None:
        """The `(keypoints,)` weights that average a calibrator over the training rows, if known."""
        if not self.training_column or not self.training_column.values:
            return None
        values = self._read(read_column(self.name, list(self.training_column.values)), warn=False)
        shares = np.array(self.training_column.shares)[present := ~np.isnan(values)]
        count = len(self.keypoints)
        upper, lower = np.modf(np.interp(values[present], self.keypoints, np.arange(count)))
        places = np.r_[lower, lower + 1].astype(int)
        totals = np.bincount(places, np.r_[shares * (1 - upper), shares * upper], count + 1)[:count]
        return totals / totals.sum() if totals.any() else None

    def encode(self, column: Column) -> np.ndarray:
        """Returns a column as `(rows,)` numbers or bucket codes, with NaN for what is missing."""
        if not (self.is_text and "text" in (self.kind, column.kind)):
            check_kind(column, self.kind)
        return self._read(column)

    def is_ordinary(self, encoded: np.ndarray) -> np.ndarray:
        """Marks the encoded values that are finite and no special value."""
        return np.isfinite(encoded) & ~np.isin(encoded, self.special_values)

    def _read(self, column: Column, warn: bool = True) -> np.ndarray:
        holds_codes = self.takes_codes and self.is_text and column.kind in ("number", "flag")
        if self.vocabulary and not holds_codes:
            codes = self.known.encode(column, warn and not self.steps)
            if self.steps and (unseen := np.isnan(codes)).any():
                midpoints, ranked = self.steps
                sizes = self._without_default(column[unseen].numbers())
                nearest = ranked[np.searchsorted(midpoints, sizes)]
                codes[unseen] = np.where(np.isnan(sizes), np.nan, nearest)
            return codes
        if column.kind == "text" and self.training_column and self.kind is None:
            # Training saw only gaps, so it could not tell that the column holds words.
            column = column.without(column.map(lambda each: parse_numbers(each)[1], gap=True))
        values = self._without_default(column.numbers())
        if self.categorical:
            is_code = (values >= 0) & (values < len(self.keypoints))
            return np.where(is_code, np.floor(values), np.nan)
        for code in self.special_values:
            values = np.where(_equals(values, code), np.float64(code), values)
        return values

    def _without_default(self, values: np.ndarray) -> np.ndarray:
        if self.default_value is None or isinstance(self.default_value, str):
            return values
        return np.where(_equals(values, self.default_value), np.nan, values)

    @functools.cached_property
    def needs_float64(self) -> bool:
        """Whether float32 would blur the raw values, as it does for timestamps or long ids."""
        if self.is_text:
            return False
        if len(np.unique(np.array(self.special_values, np.float32))) < len({*self.special_values}):
            return True
        points = np.sort(self.vocabulary).astype(float) if self.vocabulary else self.keypoints
        gaps, magnitudes = np.diff(points), np.maximum(abs(points[1:]), abs(points[:-1]))
        blurred = magnitudes * np.finfo(np.float32).eps > 2e-3 * gaps
        return bool((blurred | (gaps < 1e-30) | (magnitudes > 1e30)).any())


def encode(features: Sequence[Feature], table: Table, dtype: DTypeLike = float) -> np.ndarray:
    """Returns a table as a `(rows, features)` matrix of numbers and bucket codes.

    Gaps, default values, flagged rows and unseen categories are NaN, or a feature's fallback
    bucket. Special values stay as they are. Times and durations are seconds.
    """
    names = [feature.name for feature in features]
    is_matrix = type(table) is np.ndarray and table.dtype.kind in "fiub"
    with np.errstate(over="ignore"):  # Beyond the keypoints, infinity is as good as any value.
        if is_matrix and all(map(_is_plain, features)):
            return as_matrix(table, names).astype(dtype)
        columns = read(table, names)
        matrix = np.empty((len(names), len(columns[names[0]])), dtype)
        for index, feature in enumerate(features):
            matrix[index] = feature.encode(columns[feature.name])
            if feature.missing_flag:
                flags = columns[feature.missing_flag].numbers().astype(float)
                matrix[index, abs(flags) > 0] = np.nan
            if not math.isnan(feature.fallback_bucket):
                matrix[index, np.isnan(matrix[index])] = feature.fallback_bucket
    return matrix.T


def _is_plain(feature: Feature) -> bool:
    """Whether numbers encode as themselves."""
    marked = feature.default_value is not None or feature.special_values or feature.missing_flag
    return not (marked or feature.categorical or feature.kind in TIMES)


def _equals(values: np.ndarray, code: float) -> np.ndarray:
    """The column may have been rounded to float32 on its way here."""
    return (values == code) | (values == np.float32(code if abs(code) < 1e38 else np.nan))


def parse_features(owner: str, configs: Sequence[FeatureConfig] | None) -> list[Feature]:
    """Returns the checked features of a model, followed by the columns that flag gaps."""
    if not configs or not all(isinstance(config, FeatureConfig) for config in configs):
        raise invalid("feature_configs", owner, "a non-empty list of FeatureConfig", configs)
    for name, count in Counter(config.name for config in configs).items():
        if not isinstance(name, str) or not name:
            raise invalid("name", "FeatureConfig", "a non-empty string", name)
        if count > 1:
            raise invalid("feature_configs", owner, "free of repeated names", name)
    features = [_parse(config) for config in configs]
    flags = {f.missing_flag: f.training_column for f in features if f.missing_flag}
    names = {feature.name for feature in features}
    for feature in features:
        # A flag also switches another feature off, which no rule on the flag could bind.
        if feature.name in flags and (feature.monotone or feature.direction or feature.convexity):
            raise invalid("is_missing_name", owner, "a column without shape rules", feature.name)
    return features + [
        Feature(flag, np.array([0.0, 1.0]), training_column=summary and summary.missing_flag)
        for flag, summary in flags.items()
        if flag not in names
    ]


def learns_keypoints(argument: str, owner: str, keypoints_type: str) -> bool:
    """Reads one of the `..._keypoints_type` arguments."""
    return check_choice(argument, owner, keypoints_type, ("fixed", "learned_interior")) != "fixed"


def is_categorical(config: FeatureConfig) -> bool:
    """Whether the config declares categories."""
    return bool(config.num_buckets) or config.vocabulary_list is not None


def special_codes(config: FeatureConfig) -> list[Category]:
    """Returns the codes in `default_value`, if it is a list."""
    codes = cast(Sequence[Category], config.default_value)
    return list(codes) if np.ndim(codes) else []


def lone_default(config: FeatureConfig) -> Category | None:
    """Returns the `default_value`, unless it is a list."""
    return None if is_list(config.default_value) else cast(Category | None, config.default_value)


def _parse(config: FeatureConfig) -> Feature:
    owner = f"feature {config.name!r}"
    feature = (_categorical if is_categorical(config) else _numeric)(config, owner)
    return dataclasses.replace(
        feature,
        lattice_size=check_integer("lattice_size", owner, config.lattice_size, 2),
        default_value=lone_default(config),
        training_column=config.training_column,
        missing_flag=config.is_missing_name,
        unimodality=Unimodality.parse("unimodality", owner, config.unimodality),
    )


def _numeric(config: FeatureConfig, owner: str) -> Feature:
    argument = "pwl_calibration_input_keypoints"
    given = config.pwl_calibration_input_keypoints
    if isinstance(given, str):
        allowed = "a list of numbers (`lattice.premade.from_data` computes them from your data)"
        raise invalid(argument, owner, allowed, given)
    keypoints = np.array(parse_keypoints(argument, owner, given))
    if len(keypoints) > MAX_KEYPOINTS:
        raise invalid(argument, owner, f"at most {MAX_KEYPOINTS:,} numbers", given)
    limits = config.pwl_calibration_clip_min, config.pwl_calibration_clip_max
    if limits != (None, None):
        keypoints = np.unique(np.clip(keypoints, *limits))
    if len(keypoints) < 2:
        raise invalid(argument, owner, f"spread between the clip limits {limits}", given)
    special = tuple(check_number("default_value", owner, code) for code in special_codes(config))
    if len(set(special)) < len(special) or not (
        special or isinstance(config.default_value, numbers.Real | None)
    ):
        allowed = "a number, or a list of distinct numbers"
        raise invalid("default_value", owner, allowed, config.default_value)
    direction = Monotonicity.parse("monotonicity", owner, config.monotonicity)
    convexity = Convexity.parse(
        "pwl_calibration_convexity", owner, config.pwl_calibration_convexity
    )
    learned = learns_keypoints(
        f"{argument}_type", owner, config.pwl_calibration_input_keypoints_type
    )
    if learned and convexity:
        allowed = "'fixed' when `pwl_calibration_convexity` is set"
        raise invalid(f"{argument}_type", owner, allowed, "learned_interior")
    # A rule on a lattice axis reaches raw values only if the calibrator keeps their order.
    ordered = (
        config.pwl_calibration_always_monotonic
        or config.reflects_trust_in
        or Unimodality.parse("unimodality", owner, config.unimodality)
    )
    # Likewise, a dominant feature must span the whole axis on which it dominates.
    clamps = config.pwl_calibration_clamp_min, config.pwl_calibration_clamp_max
    return Feature(
        config.name,
        keypoints,
        special_values=special,
        monotone=bool(direction),
        direction=direction or int(bool(ordered)),
        convexity=convexity,
        clamps=(True, True) if config.dominates and direction else clamps,
        learned_keypoints=learned,
    )


def _categorical(config: FeatureConfig, owner: str) -> Feature:
    for option in ("convexity", "clamp_min", "clamp_max", "always_monotonic"):
        if getattr(config, f"pwl_calibration_{option}") not in (None, 0, "none"):
            message = f"`pwl_calibration_{option}` has no effect on the categorical {owner}."
            warnings.warn(message, stacklevel=2)
    vocabulary = tuple(config.vocabulary_list or ())
    is_text = not vocabulary or any(isinstance(category, str) for category in vocabulary)
    if special := special_codes(config):
        if config.num_buckets or not vocabulary:
            allowed = "one value if there are `num_buckets` (give special codes their own buckets)"
            raise invalid("default_value", owner, allowed, special)
        known = Vocabulary(map(str, vocabulary) if is_text else vocabulary)
        vocabulary += tuple(code for code in special if known.code(code) is None)
    if is_text:
        vocabulary = tuple(map(str, vocabulary))
    else:
        for category in vocabulary:
            check_number("vocabulary_list", owner, category)
    if len(set(vocabulary)) < len(vocabulary):
        raise invalid("vocabulary_list", owner, "free of repeats", vocabulary)
    buckets = config.num_buckets or len(vocabulary)
    if check_integer("num_buckets", owner, buckets, max(1, len(vocabulary))) > MAX_BUCKETS:
        raise invalid("num_buckets", owner, f"at most {MAX_BUCKETS:,}", buckets)
    if config.num_buckets and not is_text and vocabulary != tuple(range(len(vocabulary))):
        allowed = "unset if the column holds the numbers of `vocabulary_list` (or drop that list)"
        raise invalid("num_buckets", owner, allowed, config.num_buckets)
    pairs = _ordered_pairs(config, owner, vocabulary, buckets)
    if (ordered := len(np.unique(pairs))) > MAX_ORDERED:
        allowed = f"about at most {MAX_ORDERED} categories (give more as a numeric feature)"
        raise invalid("monotonicity", owner, allowed, ordered)
    has_default_bucket = config.num_buckets and config.default_value is not None
    return Feature(
        config.name,
        np.arange(buckets, dtype=float),
        categorical=True,
        vocabulary=vocabulary,
        takes_codes=_takes_codes(config, vocabulary),
        fallback_bucket=buckets - 1 if has_default_bucket else np.nan,
        monotone=bool(pairs),
        pairs=tuple(pairs),
    )


def _takes_codes(config: FeatureConfig, vocabulary: tuple[Category, ...]) -> bool:
    """Whether bucket codes may stand in for categories, because neither could be the other."""
    words = all(isinstance(category, str) and not category.isdecimal() for category in vocabulary)
    return bool(config.num_buckets) and words


def _ordered_pairs(
    config: FeatureConfig, owner: str, vocabulary: tuple[Category, ...], buckets: int
) -> list[tuple[int, ...]]:
    monotonicity = config.monotonicity
    if not isinstance(monotonicity, list | tuple):
        direction = Monotonicity.parse("monotonicity", owner, monotonicity)
        special = set(map(Vocabulary(vocabulary).code, special_codes(config)))
        ranked = [code for code in range(len(vocabulary) or buckets) if code not in special]
        return list(itertools.pairwise(ranked[::direction])) if direction else []
    pairs = [entry for entry in monotonicity if isinstance(entry, list | tuple)]
    if pairs and (len(pairs) < len(monotonicity) or any(len(pair) != 2 for pair in pairs)):
        raise invalid("monotonicity", owner, "a list of (low, high) pairs", monotonicity)
    pairs = pairs or list(itertools.pairwise(monotonicity))
    codes = {category: code for code, category in enumerate(vocabulary)}
    # An order must spell its words exactly, but dates and intervals may come in any spelling.
    codes |= {s: c for s, c in Vocabulary(vocabulary).spellings.items() if not str(s)[:1].isalpha()}
    if not vocabulary or _takes_codes(config, vocabulary):
        codes |= {code: code for code in range(buckets)}
    if config.num_buckets and (default := lone_default(config)) is not None:
        codes.setdefault(default, buckets - 1)
    if unknown := [c for pair in pairs for c in pair if c not in codes]:
        known = list(vocabulary[:20]) or f"0 to {buckets - 1}"
        raise invalid("monotonicity", owner, f"an order among its categories {known}", unknown[0])
    return [tuple(codes[category] for category in pair) for pair in pairs]
