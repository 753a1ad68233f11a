import keras
import numpy as np

from tf_energy.lattice import premade_lib
from tf_energy.lattice.configs import CalibratedLatticeEnsembleConfig, FeatureConfig
from tf_energy.lattice.premade import CalibratedLatticeEnsemble, from_data

PLANTED = [(0, 7), (1, 5), (2, 11), (3, 9)]


def test_crystals_find_planted_interactions_that_a_random_arrangement_misses():
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, (5120, 12))
    y = sum(x[:, a] * x[:, b] for a, b in PLANTED) + x[:, 4] / 2 + random.normal(0, 0.1, len(x))
    found, errors = {}, {}
    for lattices in ("crystals", "random"):
        config = CalibratedLatticeEnsembleConfig(None, lattices, num_lattices=6, lattice_rank=3)
        model = from_data(config, x[:4096], y[:4096])
        chosen = [{int(name[1:]) for name in names} for names in model.model_config.lattices]
        assert set().union(*chosen) == set(range(12)) and {len(each) for each in chosen} == {3}
        found[lattices] = sum(any({*pair} <= each for each in chosen) for pair in PLANTED)
        model.compile(keras.optimizers.Adam(0.02), "mse")
        model.fit(x[:4096], y[:4096], batch_size=128, epochs=10, verbose=0)
        errors[lattices] = np.mean((model(x[4096:])[:, 0] - y[4096:]) ** 2)
    assert found["crystals"] == 4 > found["random"]
    assert errors["crystals"] < errors["random"] / 5


def test_the_steps_of_premade_lib_find_an_interaction_too():
    x = np.random.default_rng(0).uniform(-1, 1, (512, 5))
    table, y = dict(zip("abcde", x.T, strict=True)), x[:, 0] * x[:, 3]
    features = [FeatureConfig(name, pwl_calibration_input_keypoints=[-1, 1]) for name in table]
    config = CalibratedLatticeEnsembleConfig(features, "crystals", num_lattices=3, lattice_rank=2)
    premade_lib.set_label_keypoints(config, premade_lib.compute_label_keypoints(config, y, False))
    trial_config = premade_lib.construct_prefitting_model_config(config)
    premade_lib.verify_config(trial_config)
    trial = CalibratedLatticeEnsemble(trial_config)
    trial.compile(keras.optimizers.Adam(0.05), "mse")
    trial.fit(table, y, epochs=10, verbose=0)
    premade_lib.set_crystals_lattice_ensemble(config, trial_config, trial)
    assert {"a", "d"} in map(set, config.lattices)


def test_the_global_seed_does_not_move_the_arrangement():
    x, noise = np.split(np.random.default_rng(0).normal(size=(600, 9)), [8], axis=1)
    config = CalibratedLatticeEnsembleConfig(lattices="crystals", num_lattices=6, lattice_rank=2)
    found = []
    for seed in (1, 2):
        keras.utils.set_random_seed(seed)
        found.append(from_data(config, x, noise).model_config.lattices)
    assert found[0] == found[1]
