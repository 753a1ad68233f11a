import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tf_energy.lattice.configs import (
    CalibratedLatticeEnsembleConfig,
    FeatureConfig,
    RegularizerConfig,
    TrustConfig,
)
from tf_energy.lattice.premade import from_data


@given(st.text(min_size=1), st.lists(st.floats(allow_nan=False, allow_infinity=False)))
def test_configs_with_numpy_values_survive_json(name, keypoints):
    feature = FeatureConfig(
        name,
        lattice_size=np.int64(3),
        pwl_calibration_input_keypoints=np.array(keypoints),
        monotonicity=[(np.int32(0), 1)],
        regularizer_configs=[RegularizerConfig("calib_hessian", l2=np.float32(0.5))],
    )
    config = CalibratedLatticeEnsembleConfig([feature], lattices=np.array([["a"], ["b"]]))
    restored = type(config).from_config(json.loads(json.dumps(config.get_config())))
    assert restored == config
    assert restored.feature_configs[0].name == name
    assert restored.feature_configs[0].pwl_calibration_input_keypoints == keypoints
    assert restored.feature_configs[0].regularizer_configs[0].l2 == 0.5


def test_deserializing_revives_nested_configs_without_changing_its_argument():
    described = CalibratedLatticeEnsembleConfig([FeatureConfig("a")]).get_config()
    revived = CalibratedLatticeEnsembleConfig.deserialize_nested_configs(described)
    assert revived["feature_configs"] == [FeatureConfig("a")]
    assert isinstance(described["feature_configs"][0], dict)


def test_look_ups_by_name_return_the_live_entry_or_add_a_default():
    config = CalibratedLatticeEnsembleConfig([FeatureConfig("a", lattice_size=3)])
    assert config.feature_config_by_name("a").lattice_size == 3
    config.feature_config_by_name("b").monotonicity = "increasing"
    config.regularizer_config_by_name("torsion").l2 = 0.1
    assert config.feature_configs[1] == FeatureConfig("b", monotonicity="increasing")
    assert config.regularizer_configs == [RegularizerConfig("torsion", l2=0.1)]


def test_unknown_keys_and_classes_are_named():
    with pytest.raises(ValueError, match="latice_size"):
        FeatureConfig.from_config({"name": "a", "latice_size": 2})
    with pytest.raises(ValueError, match="Mystery"):
        FeatureConfig.from_config({"name": "a", "dominates": [{"class_name": "Mystery"}]})


@pytest.mark.parametrize(
    ("option", "value", "allowed"),
    [
        ("regularizer_configs", RegularizerConfig("torsion"), "list of RegularizerConfig"),
        ("regularizer_configs", [("torsion", 0, 1)], "list of RegularizerConfig"),
        ("dominates", ["b"], "list of DominanceConfig"),
        ("reflects_trust_in", TrustConfig("b"), "list of TrustConfig"),
        ("pwl_calibration_input_keypoints", 5, "increasing numbers"),
    ],
)
def test_an_option_of_the_wrong_kind_is_named(option, value, allowed):
    config = CalibratedLatticeEnsembleConfig([FeatureConfig("a", **{option: value})])
    with pytest.raises(ValueError, match=f"`{option}`.*{allowed}"):
        from_data(config, {"a": [0, 1], "b": [0, 1]}, [2, 3])


@pytest.mark.parametrize("weights", [[1, 2], np.zeros(40), -np.ones(40)])
def test_weights_that_do_not_suit_the_rows_are_named(weights):
    config, values = CalibratedLatticeEnsembleConfig(lattices=[["a"]]), np.arange(40)
    with pytest.raises(ValueError, match=r"`sample_weight` of from_data.*40 rows"):
        from_data(config, {"a": values}, -values, sample_weight=weights)
