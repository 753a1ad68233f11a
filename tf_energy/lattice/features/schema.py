"""A checked, immutable description of one feature."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import numbers
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_energy._checks import check_integer, check_number, invalid
from tf_energy.lattice.configs import FeatureConfig
from tf_energy.lattice.maths.partial_order import close_order
from tf_energy.lattice.shapes import Monotonicity

MAX_BUCKETS = 1_000_000
MAX_KEYPOINTS = 10_000


@dataclasses.dataclass(frozen=True, eq=False)
class Feature:
    """A feature whose keypoints or categories are known.

    Attributes:
        keypoints: The calibrator's inputs; for a categorical feature, its bucket codes.
        vocabulary: The category of each bucket, unless the column already holds codes.
        default_value: A raw value that stands for "missing".
        takes_codes: Whether bucket codes may stand in for text.
        fallback_bucket: Where missing and unseen categories go; NaN for an output of their own.
        direction: The direction of a numeric feature's calibrator.
        order: `(low, high)` buckets, closed under transitivity.
        monotone: Whether lattices must rise along this feature's axis.
    """

    name: str
    lattice_size: int
    keypoints: np.ndarray
    categorical: bool
    monotone: bool
    default_value: Any = None
    vocabulary: tuple[Any, ...] = ()
    takes_codes: bool = False
    fallback_bucket: float = np.nan
    direction: Monotonicity = Monotonicity.NONE
    order: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros((0, 2), np.int32))

    @property
    def is_text(self) -> bool:
        """Whether the raw values are strings."""
        return bool(self.vocabulary) and isinstance(self.vocabulary[0], str)

    @functools.cached_property
    def codes(self) -> dict[Any, int]:
        """The bucket of each category; text is also keyed by its UTF-8 bytes."""
        codes = {category: code for code, category in enumerate(self.vocabulary)}
        if self.is_text:
            codes |= {category.encode(): code for category, code in codes.items()}
        return codes

    @functools.cached_property
    def needs_float64(self) -> bool:
        """Whether float32 would blur the raw values, as it does for timestamps or long ids."""
        if self.is_text:
            return False
        points = np.sort(self.vocabulary).astype(float) if self.vocabulary else self.keypoints
        gaps, magnitudes = np.diff(points), np.maximum(abs(points[1:]), abs(points[:-1]))
        blurred = magnitudes * np.finfo(np.float32).eps > 2e-3 * gaps
        return bool((blurred | (gaps < 1e-30) | (magnitudes > 1e30)).any())


def parse_features(owner: str, configs: Sequence[FeatureConfig] | None) -> list[Feature]:
    """Returns the checked features of a model."""
    if not configs or not all(isinstance(config, FeatureConfig) for config in configs):
        raise invalid("feature_configs", owner, "a non-empty list of FeatureConfig", configs)
    for name, count in Counter(config.name for config in configs).items():
        if not isinstance(name, str) or not name:
            raise invalid("name", "FeatureConfig", "a non-empty string", name)
        if count > 1:
            raise invalid("feature_configs", owner, "free of repeated names", name)
    return [(_categorical if is_categorical(config) else _numeric)(config) for config in configs]


def is_categorical(config: FeatureConfig) -> bool:
    """Whether the config declares categories."""
    return bool(config.num_buckets) or config.vocabulary_list is not None


def _numeric(config: FeatureConfig) -> Feature:
    owner, argument = f"feature {config.name!r}", "pwl_calibration_input_keypoints"
    given = config.pwl_calibration_input_keypoints
    if isinstance(given, str):
        allowed = "a list of numbers (`lattice.premade.from_data` computes them from your data)"
        raise invalid(argument, owner, allowed, given)
    keypoints = np.array([check_number(argument, owner, value) for value in given])
    if not 2 <= len(keypoints) <= MAX_KEYPOINTS or (np.diff(keypoints) <= 0).any():
        raise invalid(argument, owner, f"2 to {MAX_KEYPOINTS:,} strictly increasing numbers", given)
    if not isinstance(config.default_value, numbers.Real | None):
        raise invalid("default_value", owner, "a number", config.default_value)
    direction = Monotonicity.parse("monotonicity", owner, config.monotonicity)
    always = Monotonicity(int(config.pwl_calibration_always_monotonic))
    return Feature(
        config.name,
        check_integer("lattice_size", owner, config.lattice_size, 2),
        keypoints,
        categorical=False,
        monotone=bool(direction),
        default_value=config.default_value,
        direction=direction or always,
    )


def _categorical(config: FeatureConfig) -> Feature:
    owner = f"feature {config.name!r}"
    vocabulary = tuple(config.vocabulary_list or ())
    is_text = all(isinstance(category, str) for category in vocabulary)
    if not is_text:
        for category in vocabulary:
            check_number("vocabulary_list", owner, category)
    if len(set(vocabulary)) < len(vocabulary):
        raise invalid("vocabulary_list", owner, "free of repeats", vocabulary)
    buckets = config.num_buckets or len(vocabulary)
    if check_integer("num_buckets", owner, buckets, max(1, len(vocabulary))) > MAX_BUCKETS:
        raise invalid("num_buckets", owner, f"at most {MAX_BUCKETS:,}", buckets)
    pairs = _ordered_pairs(config.monotonicity, owner, vocabulary, buckets)
    has_default_bucket = config.num_buckets and config.default_value is not None
    return Feature(
        config.name,
        check_integer("lattice_size", owner, config.lattice_size, 2),
        np.arange(buckets, dtype=float),
        categorical=True,
        monotone=bool(pairs),
        default_value=config.default_value,
        vocabulary=vocabulary,
        takes_codes=bool(config.num_buckets) and not any(str(c).isdecimal() for c in vocabulary),
        fallback_bucket=buckets - 1 if has_default_bucket else np.nan,
        order=close_order("monotonicity", owner, pairs),
    )


def _ordered_pairs(
    monotonicity: Any, owner: str, vocabulary: tuple[Any, ...], buckets: int
) -> list[tuple[int, ...]]:
    if not isinstance(monotonicity, list | tuple):
        direction = Monotonicity.parse("monotonicity", owner, monotonicity)
        ranked = range(len(vocabulary) or buckets)
        return list(itertools.pairwise(ranked[::direction])) if direction else []
    if not any(isinstance(entry, list | tuple) for entry in monotonicity):
        monotonicity = list(itertools.pairwise(monotonicity))
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in monotonicity):
        raise invalid("monotonicity", owner, "a list of (low, high) pairs", monotonicity)
    codes = {category: code for code, category in enumerate(vocabulary)}
    if all(isinstance(category, str) for category in vocabulary):
        codes |= {code: code for code in range(buckets)}
    if unknown := [c for pair in monotonicity for c in pair if c not in codes]:
        known = list(vocabulary[:20]) or f"0 to {buckets - 1}"
        raise invalid("monotonicity", owner, f"an order among its categories {known}", unknown[0])
    return [tuple(codes[category] for category in pair) for pair in monotonicity]
