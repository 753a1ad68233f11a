"""Configs for rules that tie two features together."""

from __future__ import annotations

import dataclasses

from tf_energy.lattice.configs.base import Config


@dataclasses.dataclass(eq=False)
class TrustConfig(Config):
    """Goes in the `reflects_trust_in` of a feature that says how far to trust another.

    Attributes:
        feature_name: The trusted feature. It must be monotone.
        trust_type: With `"edgeworth"`, the trusted feature's slope grows with this feature. With
            `"trapezoid"`, the range of outputs that it spans widens at both ends.
        direction: `"positive"` (1) if larger values mean more trust, else `"negative"` (-1).
            It is about calibrated values, so on a decreasing feature it is the other way round.
    """

    feature_name: str
    trust_type: str = "edgeworth"
    direction: str | int = "positive"


@dataclasses.dataclass(eq=False)
class DominanceConfig(Config):
    """Goes in the `dominates` of a feature that must matter at least as much as another.

    Attributes:
        feature_name: The weaker feature. Both must be monotone.
        dominance_type: `"monotonic"`, the only kind.
    """

    feature_name: str
    dominance_type: str = "monotonic"
