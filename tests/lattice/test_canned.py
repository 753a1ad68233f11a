import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.estimator.problems import PLAIN, assert_same_weights, batches
from tf_energy import estimator
from tf_energy import lattice as tfl
from tf_energy.estimator.inputs import Examples
from tf_energy.lattice.estimators import representative_rows

NAMES = list("abcdef")


def table(rows=400):
    random = np.random.default_rng(0)
    features = {name: random.random(rows).astype("float32") for name in NAMES}
    features["job"] = random.choice(["cook", "vet"], rows)
    return features, features["a"] + (features["job"] == "vet") / 2


def input_fn(num_epochs, labels=None):
    features, score = table()
    labels = (score > 0.75).astype(int) if labels is None else labels
    return lambda: batches(features, labels, size=100).repeat(num_epochs)


@pytest.mark.parametrize("lattices", ["random", "rtl_layer", "crystals"])
def test_the_three_ensemble_examples(lattices):
    feature_columns = [tf.feature_column.numeric_column(name) for name in NAMES[:5]]
    feature_columns.append(
        tf.feature_column.categorical_column_with_vocabulary_list("job", ["vet", "cook"])
    )
    model_config = tfl.configs.CalibratedLatticeEnsembleConfig(
        lattices=lattices,
        num_lattices=6,
        lattice_rank=5,
        feature_configs=[tfl.configs.FeatureConfig("a", monotonicity="increasing")],
    )
    prefitting = {"prefitting_input_fn": input_fn(5)} if lattices == "crystals" else {}
    fitted = tfl.estimators.CannedClassifier(
        feature_columns=feature_columns,
        model_config=model_config,
        feature_analysis_input_fn=input_fn(1),
        **prefitting,
    )
    fitted.train(input_fn=input_fn(100))
    assert fitted.evaluate(input_fn(1))["accuracy"] > 0.95
    assert fitted.model.encoder.names == (*NAMES[:5], "job")
    assert fitted.model.model_config.feature_configs[-1].vocabulary_list == ["vet", "cook"]
    assert tfl.certify(fitted).ok
    assert len(model_config.feature_configs) == 1


def test_a_regressor_needs_no_columns_reopens_and_exports(tmp_path, served):
    features, score = table()
    data = batches(features | {"weight": np.ones(400)}, score)

    def regressor(**options):
        config = tfl.configs.CalibratedLinearConfig(**options)
        return tfl.estimators.CannedRegressor(
            config, model_dir=tmp_path / "model", weight_column="weight", config=PLAIN
        )

    fitted = regressor().train(data.repeat(), max_steps=150)
    assert set(fitted.model.encoder.names) == set(features)
    assert fitted.evaluate(data)["average_loss"] < 0.1 * score.var()
    assert_same_weights(fitted.model, regressor().model)
    with pytest.raises(estimator.DifferentModelError, match="output_min is None, not 0"):
        regressor(output_min=0).train(data)
    version = regressor().export_saved_model(tmp_path / "export")
    row = {name: column[0].item() for name, column in features.items()}
    expected = next(fitted.predict(batches(features)))["predictions"]
    np.testing.assert_allclose(served.regress(version, [row]), expected, rtol=1e-5)
    assert json.loads(Path(version, "assets.extra/certificate.json").read_text())


def test_three_named_classes_and_analysis_without_labels():
    features, score = table()
    labels = np.array(["low", "mid", "high"])[np.digitize(score, [0.5, 1])]
    fitted = tfl.estimators.CannedClassifier(
        tfl.configs.CalibratedLatticeConfig(),
        ["a", "job"],
        batches(features),
        n_classes=3,
        label_vocabulary=["low", "mid", "high"],
        config=PLAIN,
    ).train(input_fn(60, labels))
    predicted = [row["classes"][0].decode() for row in fitted.predict(input_fn(1))]
    assert np.mean(predicted == labels) > 0.85


def test_analysis_input_must_end():
    config = tfl.configs.CalibratedLinearConfig()
    with pytest.raises(ValueError, match="feature_analysis_input_fn never ends"):
        tfl.estimators.CannedClassifier(config, None, input_fn(None)).train(input_fn(1))


def test_a_long_sorted_stream_leaves_a_small_fair_sample_with_every_category():
    def blocks():
        for start in range(0, 100_000, 1000):
            x = np.arange(start, start + 1000.0)
            word = np.where(x == 31_337, "rare", "common").astype(object)
            yield Examples({"x": np.where(x == 500, -1, x), "word": word}, x)

    sample = representative_rows(blocks(), size=2000)
    assert 2000 <= sample.rows < 2040
    assert set(sample.features["word"]) == {"rare", "common"}
    assert {-1, 0, 99_999} <= set(sample.features["x"])
    quartiles = np.quantile(sample.features["x"], [0.25, 0.5, 0.75])
    np.testing.assert_allclose(quartiles, [25_000, 50_000, 75_000], atol=3000)


def stored_classifier(folder):
    config = tfl.configs.CalibratedLatticeConfig([tfl.configs.FeatureConfig("a", monotonicity=1)])
    quiet = dataclasses.replace(PLAIN, save_summary_steps=None)
    return tfl.estimators.CannedClassifier(config, ["a", "job"], model_dir=folder, config=quiet)


def test_a_stored_classifier_predicts_as_it_did_and_goes_on(tmp_path):
    stored = Path(__file__).parents[1] / "estimator/fixtures/canned_version_1"
    fitted = stored_classifier(shutil.copytree(stored, tmp_path / "model"))
    logits = [row["logits"].item() for row in fitted.predict(batches(table(5)[0]))]
    np.testing.assert_allclose(logits, json.loads((stored / "logits.json").read_text()), 1e-5)
    assert fitted.train(input_fn(1)).global_step == 44


def test_a_deviance_trains_and_serves_through_the_log_link(tmp_path, served):
    x = np.linspace(0, 1, 400, dtype="float32")
    means = 500 * np.exp(x)
    rows = estimator.Arrays({"x": x}, np.random.default_rng(0).gamma(50, means / 50))
    config = tfl.configs.CalibratedLinearConfig()
    fitted = tfl.estimators.CannedRegressor(config, loss="gamma", config=PLAIN).train(
        rows, steps=150
    )
    predictions = next(fitted.predict(rows, None, False))["predictions"]
    np.testing.assert_allclose(predictions[:, 0], means, rtol=0.15)
    np.testing.assert_allclose(fitted.model({"x": x}), predictions, rtol=1e-5)
    answer = served.predict(fitted.export_saved_model(tmp_path), {"x": x})
    np.testing.assert_allclose(answer["predictions"], predictions, rtol=1e-5)
