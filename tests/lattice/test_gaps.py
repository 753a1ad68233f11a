"""What premade models do with special codes, and with gaps that training never met."""

import keras
import numpy as np
import pytest

import tf_energy
from tests.lattice.tables import scramble
from tf_energy import lattice
from tf_energy.lattice import configs

RANDOM = np.random.default_rng(0)


def trained(config, table, labels):
    model = lattice.premade.from_data(config, table, labels)
    model.compile(keras.optimizers.Adam(0.03, epsilon=1e-12), "mse")
    model.fit(table, labels, epochs=30, batch_size=100, verbose=0)
    return model


def test_each_special_code_has_an_output_outside_the_monotone_range(served, tmp_path):
    months = RANDOM.choice([-9, -8, -7, *range(10)], 1000).astype(float)
    labels = np.select([months == -7, months == -8, months == -9], [12, -3, 4], months)
    feature = configs.FeatureConfig("months", monotonicity=1, default_value=[-7, -8, -9])
    model = trained(configs.CalibratedLinearConfig([feature]), {"months": months}, labels)
    asked = {"months": np.array([-7, -8, -9, -6, 0, 9, np.nan], "float32")}
    expected = [12, -3, 4, 0, 0, 9, months[months >= 0].mean()]
    np.testing.assert_allclose(model.predict(asked)[:, 0], expected, atol=0.3)
    assert lattice.certify(model).ok
    assert list(model.learned_calibrators("months")[0].index[-4:-1]) == [-7, -8, -9]
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    outputs = served.predict(tf_energy.export(loaded, tmp_path / "base"), asked)["output"]
    np.testing.assert_allclose(outputs, model.predict(asked), atol=1e-5)


@pytest.mark.parametrize("kind", [configs.CalibratedLinearConfig, configs.CalibratedLatticeConfig])
def test_a_gap_that_training_never_met_acts_as_the_typical_row(kind):
    late = RANDOM.integers(1, 9, 1000) * (RANDOM.random(1000) < 0.1)
    plan = RANDOM.choice(["basic", "gold", "trial"], 1000, p=[0.9, 0.05, 0.05])
    table = {"late": late, "plan": plan}
    model = trained(kind(), table, late + 5.0 * (plan != "basic"))
    usual = model.predict(table).mean()
    for gaps in ({"late": np.full(1000, np.nan)}, {"plan": [None] * 1000}):
        assert model.predict(table | gaps).mean() == pytest.approx(usual, abs=0.1)


def test_long_special_codes_stay_apart():
    codes = [999_999_998, 999_999_999]
    table = {"balance": np.array([*codes, 0, 5])}
    config = configs.CalibratedLinearConfig([configs.FeatureConfig("balance", default_value=codes)])
    model = scramble(lattice.premade.from_data(config, table, range(4)))
    by_code = model.learned_calibrators("balance")[0][codes]
    assert np.diff(model(table)[:2, 0]) == pytest.approx(np.diff(by_code), rel=1e-4)
