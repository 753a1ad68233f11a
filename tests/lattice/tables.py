"""A small credit table with every kind of column, and models for it."""

import numpy as np
import pandas as pd

from tf_energy import lattice
from tf_energy.lattice.configs import CalibratedLatticeEnsembleConfig, FeatureConfig

GRADES = ["low", "médium", "high"]


def credit(rows=256, seed=0):
    """Returns features and labels that run against every rule of `credit_config`."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "Débt (%)": random.lognormal(8, 2, rows),
            "age": random.integers(18, 90, rows),
            "noise": random.normal(size=rows),
            "grade": random.choice(GRADES, rows),
            "city": random.choice(["Oslo", "Lima", "Pune", "Kōbe"], rows),
            "tier": random.integers(0, 4, rows),
        }
    )
    labels = (
        -np.log(table["Débt (%)"]) / 4
        + table["age"] / 30
        + np.sin(3 * table["noise"])
        - table["grade"].map(GRADES.index)
        - table["tier"] / 2
    )
    table.loc[::11, "Débt (%)"] = np.nan
    table.loc[::13, "city"] = None
    return table, labels.to_numpy() + 2


def credit_config(**options):
    features = [
        FeatureConfig("Débt (%)", monotonicity="increasing", lattice_size=3),
        FeatureConfig("age", monotonicity=-1, pwl_calibration_num_keypoints=5),
        FeatureConfig("noise"),
        FeatureConfig("grade", monotonicity=[("low", "médium"), ("médium", "high")]),
        FeatureConfig("city"),
        FeatureConfig("tier", num_buckets=4, monotonicity=[(0, 1), (0, 2), (2, 3)]),
    ]
    return CalibratedLatticeEnsembleConfig(
        features, **{"num_lattices": 4, "lattice_rank": 3, **options}
    )


def credit_model(**options):
    return lattice.premade.from_data(credit_config(**options), *credit())


def scramble(model, scale=3.0, seed=0):
    """Gives the model rough weights, as one wild optimizer step would."""
    random = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        moved = weight.numpy() + scale * random.normal(size=weight.shape).astype(weight.dtype)
        weight.assign(weight.constraint(moved) if weight.constraint else moved)
    return model


def worst_violation(model, table):
    """The largest move against a rule of `credit_config`, relative to the output range."""
    chains = [
        ("Débt (%)", np.geomspace(1, 1e8, 12)),
        ("age", np.linspace(100, 0, 12)),
        ("grade", GRADES),
        ("tier", [0, 1]),
        ("tier", [0, 2, 3]),
    ]
    worst = 0.0
    for name, values in chains:
        swept = pd.concat([table.assign(**{name: value}) for value in values])
        outputs = model(swept).numpy().reshape(len(values), -1)
        assert np.isfinite(outputs).all()
        worst = max(worst, -np.diff(outputs, axis=0).min() / max(1, abs(outputs).max()))
    return worst
