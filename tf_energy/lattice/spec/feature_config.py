"""The config of one feature, and the JSON-safe record that every config is."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, Self, TypeVar

import numpy as np
import pandas as pd

from tf_energy._checks import invalid
from tf_energy._tables import Category, Kind, canonical

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class BaseConfig:
    """A plain record of options. Models check it, and copy it, when they are built."""

    _classes: ClassVar[dict[str, type[BaseConfig]]] = {}

    def __init_subclass__(cls) -> None:
        BaseConfig._classes[cls.__name__] = cls

    def get_config(self) -> dict[str, object]:
        """Describes the config for `json.dump` or `from_config`.

        Returns:
            The options by name, as plain lists, dicts, strings and numbers.
        """
        return {f.name: plain(getattr(self, f.name)) for f in dataclasses.fields(self)}

    @classmethod
    def from_config(
        cls, config: Mapping[str, object], custom_objects: Mapping[str, type] | None = None
    ) -> Self:
        """Rebuilds a config.

        Args:
            config: What `get_config` returned. An unknown key is refused.
            custom_objects: Further classes of nested configs, by name.

        Returns:
            An equal config.
        """
        options = cls.deserialize_nested_configs(config, custom_objects)
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in options if name not in known]:
            raise invalid("config", cls.__name__, f"a dict with keys among {known}", unknown)
        for name, kind in _LISTS_OF_CONFIGS.items():
            given = options.get(name) or []
            if not isinstance(given, list) or not all(isinstance(each, kind) for each in given):
                raise invalid(name, cls.__name__, f"a list of {kind.__name__}", given)
        return cls(**options)

    @classmethod
    def deserialize_nested_configs(
        cls,
        config: Mapping[str, object],
        custom_objects: Mapping[str, type[BaseConfig]] | None = None,
    ) -> dict[str, object]:
        """Rebuilds the configs inside a description.

        Args:
            config: What `get_config` returned.
            custom_objects: Further classes of nested configs, by name.

        Returns:
            A copy of `config` in which the nested configs are objects again.
        """
        classes = {**BaseConfig._classes, **(custom_objects or {})}

        def revive(value: object) -> object:
            if isinstance(value, list | tuple):
                return [revive(item) for item in value]
            if not isinstance(value, Mapping):
                return value
            if (name := value.get("class_name")) not in classes:
                raise invalid("class_name", "a nested config", f"one of {list(classes)}", name)
            return classes[name].from_config(value["config"], custom_objects)

        return {name: revive(value) for name, value in config.items()}

    def copy(self) -> Self:
        """Returns a deep copy, with NumPy values turned into plain ones."""
        return self.from_config(self.get_config())

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.get_config() == other.get_config()

    def _entry_by_name(self, field: str, name: str, default: Callable[[str], T]) -> T:
        """Returns the entry of a list field with that name, adding a default one if need be."""
        entries = list(getattr(self, field) or ())
        for entry in entries:
            if entry.name == name:
                return entry
        setattr(self, field, [*entries, added := default(name)])
        return added


def plain(value: object) -> object:
    """Returns a value as lists, dicts, strings and numbers."""
    if type(value) in (str, int, float):
        return value
    if isinstance(value, BaseConfig):
        return {"class_name": type(value).__name__, "config": value.get_config()}
    if hasattr(value, "__array__"):
        return plain(np.asarray(value).tolist())
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return [plain(item) for item in value]
    return value


@dataclasses.dataclass(eq=False)
class RegularizerConfig(BaseConfig):
    """A penalty `l1 * sum(|t|) + l2 * sum(t ** 2)` on some differences `t` of the weights.

    Attributes:
        name: Which differences. `"calib_laplacian"`, `"calib_hessian"` and `"calib_wrinkle"` take
            the first, second and third of numeric calibrators, and with the prefix `output_`
            those of the output calibrator. `"calib_shrinkage"` takes each category's distance from
            the mean. `"laplacian"` takes the edges of lattices, and `"torsion"` their twists.
        l1: The weight of their absolute values.
        l2: The weight of their squares.

    >>> age = FeatureConfig("age", regularizer_configs=[RegularizerConfig("calib_hessian", l2=0.1)])
    """

    name: str
    l1: float = 0.0
    l2: float = 0.0


class RegularizedConfig(BaseConfig):
    """A config with a `regularizer_configs` list."""

    def regularizer_config_by_name(self, regularizer_name: str) -> RegularizerConfig:
        """Finds a regularizer, or adds one with no penalty.

        Args:
            regularizer_name: Its `name`.

        Returns:
            The entry of `regularizer_configs` itself, so a change to it changes this config.
        """
        return self._entry_by_name("regularizer_configs", regularizer_name, RegularizerConfig)


@dataclasses.dataclass(eq=False)
class TrustConfig(BaseConfig):
    """Goes in the `reflects_trust_in` of a feature that says how far to trust another.

    Attributes:
        feature_name: The trusted feature. It must be monotone.
        trust_type: With `"edgeworth"`, the trusted feature's slope grows with this feature. With
            `"trapezoid"`, the range of outputs that it spans widens at both ends.
        direction: `"positive"` (1) if larger values mean more trust, else `"negative"` (-1).
            It is about calibrated values, so on a decreasing feature it is the other way round.

    The more reviews a shop has, the more its rating counts:

    >>> reviews = FeatureConfig("reviews", reflects_trust_in=[TrustConfig("rating")])
    """

    feature_name: str
    trust_type: str = "edgeworth"
    direction: str | int = "positive"


@dataclasses.dataclass(eq=False)
class DominanceConfig(BaseConfig):
    """Goes in the `dominates` of a feature that must matter at least as much as another.

    Attributes:
        feature_name: The weaker feature. Both must be monotone.
        dominance_type: `"monotonic"`, the only kind.

    Recent sales move the forecast at least as much as older ones:

    >>> week = FeatureConfig("last week", monotonicity=1, dominates=[DominanceConfig("last year")])
    """

    feature_name: str
    dominance_type: str = "monotonic"


@dataclasses.dataclass(eq=False)
class ColumnSummary(BaseConfig):
    """What training saw in a feature's column. `from_data` records it.

    Attributes:
        kind: `"number"`, `"flag"`, `"text"`, `"time"`, `"zoned time"` or `"duration"`.
        has_gaps: Whether any row was missing.
        values: The commonest categories, or quantiles of the numbers.
        shares: The share of the rows that each of them stands for.
        missing_flag: The same of the column that `is_missing_name` names.
    """

    kind: Kind | None
    has_gaps: bool
    values: Sequence[Category]
    shares: Sequence[float]
    missing_flag: ColumnSummary | None = None


@dataclasses.dataclass(eq=False)
class FeatureConfig(RegularizedConfig):
    """How one feature is read, calibrated and constrained.

    A feature is categorical if it has `num_buckets` or a `vocabulary_list`, else numeric.

    Attributes:
        name: The column's name. Any text.
        is_missing_name: A further column that is non-zero where this feature is missing.
        default_value: A value that means "missing", besides NaN, `None` and empty text. On a
            categorical feature with `num_buckets`, it sends missing and unseen values to the
            last bucket. Or a list of special codes, such as `[-7, -8, -9]`: each has an output of
            its own, outside the feature's order.
        lattice_size: Vertices along this feature's axis of each lattice.
        monotonicity: `"increasing"`, `"decreasing"` or `"none"` (or 1, -1, 0). For categories,
            also pairs `(low, high)`, or one list of categories from lowest to highest.
        unimodality: `"valley"` (1), `"peak"` (-1) or `"none"`. It needs a `lattice_size` of 3
            or more, and makes the calibrator increasing.
        reflects_trust_in: The features whose weight grows or shrinks with this one. It makes the
            calibrator increasing, unless the feature is decreasing.
        dominates: The features that, over their range, may move the output no further than this
            one does over its own.
        pwl_calibration_convexity: The calibrator is `"convex"` (1), `"concave"` (-1) or `"none"`.
        pwl_calibration_always_monotonic: Makes the calibrator increasing even though the model
            is free in this feature.
        pwl_calibration_num_keypoints: How many keypoints `from_data` chooses, at most.
        pwl_calibration_input_keypoints: Increasing numbers, or how `from_data` chooses them:
            `"quantiles"` or `"uniform"`. The calibrator is flat outside them.
        pwl_calibration_input_keypoints_type: `"fixed"`, or `"learned_interior"` to train the
            positions of all but the first and last.
        pwl_calibration_clip_min: Smaller values count as this one.
        pwl_calibration_clip_max: Larger values count as this one.
        pwl_calibration_clamp_min: Whether a monotone calibrator must reach its lower bound.
        pwl_calibration_clamp_max: Whether it must reach its upper bound.
        num_buckets: The number of categories, for a column of codes `0 .. num_buckets - 1`.
        vocabulary_list: The categories. Dates, durations and intervals are stored as text.
            `from_data` fills it in for text and categorical columns. With `num_buckets` as well,
            codes that index the list may stand in for text.
        regularizer_configs: Penalties on this feature alone.
        training_column: The column's kind and typical values, which `from_data` fills in.

    >>> debt = FeatureConfig("debt", monotonicity="increasing", default_value=[-8, -9])
    >>> grade = FeatureConfig("grade", monotonicity=["C", "B", "A"])
    >>> FeatureConfig.from_config(grade.get_config()) == grade
    True
    """

    name: str
    is_missing_name: str | None = None
    default_value: Category | Sequence[Category] | None = None
    lattice_size: int = 2
    monotonicity: str | int | Sequence[object] | None = "none"
    unimodality: str | int | None = "none"
    reflects_trust_in: Sequence[TrustConfig] | None = None
    dominates: Sequence[DominanceConfig] | None = None
    pwl_calibration_always_monotonic: bool = False
    pwl_calibration_convexity: str | int | None = 0
    pwl_calibration_num_keypoints: int = 10
    pwl_calibration_input_keypoints: str | Sequence[float] = "quantiles"
    pwl_calibration_input_keypoints_type: str = "fixed"
    pwl_calibration_clip_min: float | None = None
    pwl_calibration_clip_max: float | None = None
    pwl_calibration_clamp_min: bool = False
    pwl_calibration_clamp_max: bool = False
    num_buckets: int | None = 0
    vocabulary_list: Sequence[Category] | None = None
    regularizer_configs: Sequence[RegularizerConfig] | None = None
    training_column: ColumnSummary | None = dataclasses.field(default=None, repr=False)

    def get_config(self) -> dict[str, object]:
        """Returns the options as plain lists, dicts, strings and numbers."""
        spelled = copy.copy(self)
        for name in ("monotonicity", "vocabulary_list"):
            setattr(spelled, name, _canonical(getattr(self, name)))
        return BaseConfig.get_config(spelled)


_LISTS_OF_CONFIGS = {
    "feature_configs": FeatureConfig,
    "regularizer_configs": RegularizerConfig,
    "reflects_trust_in": TrustConfig,
    "dominates": DominanceConfig,
}


def _canonical(value: object) -> object:
    """Categories, at any depth of lists, in the form in which they are stored."""
    if isinstance(value, Iterable) and pd.api.types.is_list_like(value):
        return value if isinstance(value, Mapping) else list(map(_canonical, value))
    return canonical(value) if value is not None and pd.api.types.is_scalar(value) else value
