import dataclasses
import types

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.estimator.problems import PLAIN, assert_same_weights, batches, classification, shuffled
from tf_energy import estimator, lattice


def linear(**options):
    return keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros", **options)])


def trainer(model=None, optimizer="adam", head=None, config=PLAIN, **options):
    head = head or estimator.BinaryClassHead()
    return estimator.Estimator(model or linear(), head, optimizer, config=config, **options)


@pytest.mark.parametrize("jit_compile", [True, False])
def test_steps_match_numpy_with_weights_penalty_constraint_and_a_short_batch(jit_compile):
    random = np.random.default_rng(0)
    x, y, weights = random.normal(size=(50, 3)), random.normal(size=50), random.random(50)
    model = linear(
        use_bias=False,
        kernel_regularizer=keras.regularizers.L2(0.1),
        kernel_constraint=keras.constraints.NonNeg(),
    )
    config = dataclasses.replace(PLAIN, jit_compile=jit_compile)
    fitted = trainer(model, keras.optimizers.SGD(0.1), estimator.RegressionHead(1, "w"), config)
    fitted.train(batches({"x": x, "w": weights}, y, size=16).repeat(3))
    w = np.zeros(3)
    for rows in [slice(start, start + 16) for start in range(0, 50, 16)] * 3:
        errors = weights[rows] * (x[rows] @ w - y[rows])
        w = np.maximum(w - 0.1 * (2 * errors @ x[rows] / len(errors) + 0.2 * w), 0)
    assert fitted.global_step == 12
    assert w.any() and not w.all()
    np.testing.assert_allclose(model.get_weights()[0][:, 0], w, atol=1e-6)
    results = fitted.evaluate(batches({"x": x, "w": weights}, y))
    squares = weights * (x @ w - y) ** 2
    assert results["average_loss"] == pytest.approx(squares.sum() / weights.sum(), rel=1e-5)
    assert results["loss"] == pytest.approx(squares.mean() + 0.1 * w @ w, rel=1e-5)


def compiled(fitted):
    return all(steps.is_compiled for steps in fitted._loop._traces.values())


def test_text_is_looked_up_in_front_of_xla_and_exports(tmp_path, served):
    def make(features):
        lookup = keras.layers.StringLookup(vocabulary=["a", "b"], output_mode="one_hot")
        return keras.Model(features, keras.layers.Dense(1)(lookup(features["word"])))

    words = np.array(["a", "b", "?"] * 20)
    head = estimator.BinaryClassHead(label_vocabulary=["no", "yes"])
    fitted = trainer(make, keras.optimizers.Adam(0.1), head, estimator.RunConfig(), seed=0)
    data = batches({"word": words}, np.where(words == "a", "yes", "no"), size=20)
    assert fitted.train(data.repeat(), steps=60).evaluate(data)["accuracy"] == 1
    assert compiled(fitted)
    rows = list(fitted.predict(data))
    assert [row["classes"][0] for row in rows[:3]] == [b"yes", b"no", b"no"]
    classes, scores = served.classify(fitted.export_saved_model(tmp_path), [{"word": "a"}, {}])
    assert classes.tolist() == [[b"no", b"yes"]] * 2
    np.testing.assert_allclose(scores, [rows[0]["probabilities"], rows[2]["probabilities"]], 1e-5)


def test_what_xla_cannot_compile_still_trains():
    def check(x):
        return tf.ensure_shape(tf.numpy_function(np.tanh, [x], tf.float32), x.shape)

    model = keras.Sequential([keras.layers.Lambda(check), keras.layers.Dense(1)])
    fitted = trainer(model, config=estimator.RunConfig()).train(batches(*classification()))
    assert fitted.global_step == int(fitted.optimizer.iterations) == 7
    assert not compiled(fitted)


def test_a_lattice_model_packs_its_own_table_and_stops_early():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"age": random.random(300), "job": random.choice(["a", "b", None], 300)})
    labels = table["age"] + (table["job"] == "a") + random.normal(size=300) / 3
    config = lattice.configs.CalibratedLatticeEnsembleConfig(lattices=[["age", "job"]])
    model = lattice.premade.from_data(config, table, labels)
    held_out = estimator.Arrays(table[200:], labels[200:])
    stopping = estimator.EarlyStopping(held_out, every_n_steps=20, patience=2)
    fitted = trainer(model, keras.optimizers.Adam(0.05), estimator.RegressionHead(), None)
    fitted.train(estimator.Arrays(table[:200], labels[:200], batch_size=32), [stopping])
    assert compiled(fitted)
    assert fitted.global_step == stopping.best_step + 40
    error = np.mean((model.predict(table[200:], verbose=0)[:, 0] - labels[200:]) ** 2)
    assert error == pytest.approx(min(value for _, value in stopping.history), rel=1e-4)
    assert error < 0.16


def test_a_model_that_packs_its_own_features_needs_a_serving_spec_to_export(tmp_path):
    model = linear()
    model.build((None, 4))
    model.encoder = types.SimpleNamespace(pack=lambda features: features["x"])
    with pytest.raises(ValueError, match="serving_spec"):
        trainer(model).train(batches(*classification())).export_saved_model(tmp_path)


def test_calls_continue_one_another():
    def data():
        return shuffled(*classification()).repeat()

    whole = trainer().train(data, max_steps=30)
    pieces = trainer().train(data, steps=9).train(data, max_steps=20).train(data, steps=10)
    assert pieces.train(data, max_steps=30).global_step == 30
    assert_same_weights(whole.model, pieces.model)


def test_hooks_run_at_their_own_pace_and_can_stop():
    class Record(estimator.Hook):
        def __init__(self, every_n_steps):
            self.every_n_steps, self.calls = every_n_steps, []

        def before_run(self, run_context):
            return {"bias": run_context.variables[1]}

        def after_run(self, run_context, run_values):
            self.calls.append((run_context.step, run_context.loss, run_values.results["bias"]))
            if run_context.step == 12:
                run_context.request_stop()

    class Legacy(tf.compat.v1.train.SessionRunHook):
        calls = 0

        def after_run(self, run_context, run_values):
            self.calls += 1

    each, fifth, legacy = Record(1), Record(5), Legacy()
    fitted = trainer().train(batches(*classification()).repeat(), [each, fifth, legacy])
    assert [call[0] for call in each.calls] == list(range(1, 13))
    assert [call[0] for call in fifth.calls] == [5, 10]
    assert fifth.calls[1][1] == pytest.approx(np.mean([call[1] for call in each.calls[5:10]]))
    assert each.calls[0][1] == pytest.approx(np.log(2))
    assert (legacy.calls, each.calls[-1][2]) == (12, fitted.model.get_weights()[1])


def test_metric_fn_adds_up_over_blocks():
    def metric_fn(labels, predictions):
        accuracy = keras.metrics.BinaryAccuracy()
        accuracy.update_state(labels[:, None], predictions["logistic"])
        return {"keras": accuracy, "plain": labels}

    fitted = trainer(metric_fn=metric_fn).train(batches(*classification()))
    results = fitted.evaluate(batches(*classification(9000), size=1000))
    assert results["keras"] == pytest.approx(results["accuracy"])
    assert results["plain"] == pytest.approx(results["label/mean"])


def test_divergence_is_an_error_that_keeps_the_last_good_weights():
    features, labels = classification()
    fitted = trainer().train(batches(features, labels))
    good = fitted.model.get_weights()
    features["x"][100, 0] = np.nan
    with pytest.raises(estimator.DivergedError, match="back at step 7"):
        fitted.train(batches(features, labels))
    np.testing.assert_array_equal(fitted.model.get_weights()[0], good[0])
    assert np.isfinite(fitted.train(batches(*classification())).model.get_weights()[0]).all()


def test_bad_input_gets_clear_errors():
    features, labels = classification()
    data, fitted = batches(features, labels), trainer()
    with pytest.raises(estimator.NotTrainedError):
        fitted.evaluate(data)
    for bad, message in [
        (data.take(0), "is empty"),
        (data.repeat(), "never ends"),
        (data.repeat().unbatch().filter(lambda _, label: label > 0).batch(8), "never ends"),
        (data.unbatch(), r"\.batch\(size\)"),
        (batches(features, labels + 1), "between 0 and 1"),
        (batches(features), "`labels`"),
        ((features, labels), "must be a tf.data.Dataset"),
    ]:
        for method in (fitted.train, fitted.train(data).evaluate):
            with pytest.raises(ValueError, match=message):
                method(bad)
    with pytest.raises(ValueError, match=r"shape \(None, 4\); got \(None, 3\)"):
        fitted.evaluate(batches({"x": features["x"][:, :3]}, labels))
    with pytest.raises(ValueError, match=r"shape \(batch, 3\)"):
        trainer(head=estimator.MultiClassHead(3)).train(data)
    assert next(fitted.predict(data.repeat(), ["logistic"])).keys() == {"logistic"}
