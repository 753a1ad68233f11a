import dataclasses
import gc
import weakref
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.adanet.builders import Constant, Dense, Script, constant_labels, search
from tests.estimator.problems import PLAIN, batches, classification
from tf_energy import adanet, estimator
from tf_energy._runtime import compiler
from tf_energy.adanet import ensemble


class Count(estimator.Hook):
    def __init__(self, stop_at=None, search=False):
        self.steps, self.losses, self.stop_at, self.search = [], [], stop_at, search

    def after_run(self, run_context, run_values):
        self.steps.append(run_context.step)
        self.losses.append(run_context.losses)
        if run_context.step == self.stop_at:
            run_context.request_stop(self.search)


def test_simple_dnn_learns_under_xla_with_text_among_its_features(tmp_path, xla_accepts):
    features, labels = classification(2000)
    features["clue/é"] = np.where(np.arange(2000) % 4, "none", np.where(labels, "yes", "no"))
    generator = adanet.simple_dnn.Generator(None, keras.optimizers.Adam(0.02), 16, 0, True)
    options = {"max_iterations": 2, "seed": 0, "config": estimator.RunConfig(jit_compile=True)}
    fitted = adanet.Estimator(estimator.BinaryClassHead(), generator, 150, **options)
    fitted.train(batches(features, labels, size=96).repeat(), max_steps=299)
    assert list(fitted.history["outcome"]).count("leading") == 1
    results = fitted.train(batches(features, labels).repeat()).evaluate(batches(features, labels))
    assert (results["global_step"], results["iteration"]) == (300, 1)
    assert results["auc"] > 0.92
    assert fitted.architecture[0] == (0, "1_layer_dnn")
    assert [report.hparams["num_layers"] for report in fitted.reports] == [0, 1, 1, 2]
    assert fitted.mixture_weights[0] not in (0.5, 1)
    fitted.model.save(tmp_path / "model.keras")
    tensors = tf.nest.map_structure(tf.constant, features)
    with pytest.warns(UserWarning, match="must match the names"):
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(tensors), fitted.model(tensors))


def test_simple_dnn_reads_feature_columns():
    columns = tf.feature_column
    age = columns.numeric_column("age")
    word = columns.categorical_column_with_vocabulary_list("word", ["a", "b"])
    chosen = [
        age,
        columns.bucketized_column(age, [0.5]),
        columns.indicator_column(word),
        columns.embedding_column(columns.categorical_column_with_identity("id", 4), 5),
    ]
    features = {
        "age": np.arange(4.0),
        "word": list("abab"),
        "id": np.arange(4),
        "other": np.ones(4),
    }
    generator = adanet.simple_dnn.Generator(chosen)
    fitted = adanet.Estimator(estimator.RegressionHead(), generator, 2, config=PLAIN)
    fitted.train(batches(features, np.ones(4)))
    assert set(fitted.model.input) == {"age", "word", "id"}
    kernel = next(w for w in fitted.subnetworks[0].model.weights if w.name == "kernel")
    assert kernel.shape[0] == 1 + 2 + 3 + 5


@pytest.mark.parametrize("replicate", [False, True])
def test_frozen_members_run_in_inference_mode_unless_replicated(replicate):
    class Noisy(Constant):
        def build_subnetwork(self, features):
            logits = keras.layers.Dropout(0.5)(features["x"][:, :1])
            return adanet.Subnetwork(logits, logits, 1.0)

    hook, rounds = Count(), ([Noisy("noisy", 0)], [Constant("one", 1.0)])
    fitted = search(*rounds, replicate_ensemble_in_training=replicate)
    fitted.train(constant_labels(1), [hook])
    loss = hook.losses[-1]["ensemble/t1_one_grow_complexity_regularized"]
    assert loss == (0.25 if replicate else 0)


def test_a_users_ensembler_runs_its_train_op_and_hooks():
    @dataclasses.dataclass
    class Stacked(adanet.Ensemble):
        logits: object
        subnetworks: list

    class Stacker(ensemble.Ensembler):
        name = "stack"
        hook, chief_hook, steps = Count(stop_at=30), Count(), tf.Variable(0, dtype=tf.int64)

        def build_ensemble(self, subnetworks, previous_ensemble_subnetworks, **unused):
            members = [*previous_ensemble_subnetworks, *subnetworks]
            joined = keras.ops.concatenate([member.logits for member in members], axis=1)
            return Stacked(keras.layers.Dense(1, use_bias=False)(joined), members)

        def build_train_op(self, loss, var_list, iteration_step, **unused):
            descend = estimator.minimize(keras.optimizers.SGD(0.1), loss, var_list)

            def step():
                descend()
                self.steps.assign_add(iteration_step)

            return ensemble.TrainOpSpec(step, [self.chief_hook], [self.hook])

    fitted = search([Constant("two", 2.0)], steps=50, ensemblers=[Stacker()])
    fitted.train(constant_labels(6).repeat())
    assert Stacker.hook.steps == Stacker.chief_hook.steps == list(range(1, 31))
    assert Stacker.steps.numpy() == sum(range(30))
    assert next(fitted.predict(constant_labels(6)))["predictions"] == pytest.approx([6])
    assert fitted.mixture_weights == []


def test_a_builders_hook_stops_only_its_subnetwork():
    class Stopped(Dense):
        def build_subnetwork_train_op(self, loss, var_list):
            self.op = estimator.minimize("sgd", loss, var_list)
            return adanet.subnetwork.TrainOpSpec(self.op, hooks=[Count(stop_at=self.units)])

    early, late = Stopped("early", units=2), Stopped("late", units=5)
    fitted = search([early, late], steps=100).train(batches(*classification()).repeat())
    assert [int(builder.op.optimizer.iterations) for builder in (early, late)] == [2, 5]
    assert fitted.global_step == 5


def test_a_strategy_prunes_members_of_one_builder_and_they_are_freed():
    class KeepLatest(ensemble.Strategy):
        def generate_ensemble_candidates(self, new, previous):
            yield ensemble.Candidate("latest", new[:1], previous[-1:])

    class Tracked(Dense):
        built = ()

        def build_subnetwork(self, features):
            layer = keras.layers.Dense(1)
            self.built += (weakref.ref(layer),)
            return adanet.Subnetwork(features["x"], layer(features["x"]), 1.0)

    builder = Tracked()
    generator = adanet.subnetwork.SimpleGenerator([builder])
    options = {"ensemble_strategies": [KeepLatest()], "force_grow": True, "max_iterations": 4}
    fitted = adanet.Estimator(estimator.RegressionHead(), generator, 1, config=PLAIN, **options)
    assert fitted.train(constant_labels(1)).architecture == [(2, "dense"), (3, "dense")]
    gc.collect()
    assert [layer() is not None for layer in builder.built] == [False, False, True, True]


def test_the_evaluator_the_replay_config_and_ties_choose():
    rounds = [Constant("one", 1.0), Constant("five", 5.0), Constant("again", 1.0)]
    for options, winner in [
        ({}, "one"),
        ({"evaluator": adanet.Evaluator(constant_labels(4))}, "five"),
        (
            {"evaluator": adanet.Evaluator(constant_labels(1), "prediction/mean", "maximize")},
            "five",
        ),
        ({"replay_config": adanet.replay.Config([2])}, "again"),
    ]:
        assert search(rounds, **options).train(constant_labels(1)).architecture == [(0, winner)]


def test_selection_does_not_hang_on_the_last_batches():
    labels = np.repeat([0.0, 10.0], [90, 10])
    data = batches({"x": np.ones((100, 1))}, labels, size=1)
    fitted = search([Constant("late", 10.0), Constant("overall", 1.0)], steps=100).train(data)
    assert fitted.architecture == [(0, "overall")]


def test_reports_reach_the_generator_and_builders_read_frozen_tensors():
    class Reporting(Constant):
        def build_subnetwork(self, features, previous_ensemble):
            base = previous_ensemble.logits if previous_ensemble else features["x"][:, :1]
            self.logits = base + self.value
            return adanet.Subnetwork(self.logits, self.logits, 1.0)

        def build_subnetwork_report(self):
            metrics = {"mean": self.logits, "error": keras.metrics.MeanAbsoluteError()}
            return adanet.subnetwork.Report({"value": self.value}, {"n": tf.constant(3)}, metrics)

    generator = Script([Reporting("a", 1.0), Reporting("b", 2.0)], [Reporting("c", 4.0)])
    materializer = adanet.ReportMaterializer(constant_labels(10).repeat(), steps=3)
    options = {"report_materializer": materializer, "max_iterations": 2, "config": PLAIN}
    fitted = adanet.Estimator(estimator.RegressionHead(), generator, 1, **options)
    fitted.train(constant_labels(5))
    best = adanet.subnetwork.MaterializedReport(
        0, "b", {"value": 2.0}, {"n": 3}, {"mean": 3.0, "error": 7.0}, True
    )
    assert generator.seen[1]["previous_ensemble_reports"] == [best]
    assert [r.included_in_final_ensemble for r in generator.seen[1]["all_reports"]] == [False, True]
    assert fitted.evaluate(constant_labels(5))["prediction/mean"] == (3 + 7) / 2


@pytest.mark.parametrize(
    ("repeats", "options", "hooks", "steps", "iterations"),
    [
        (5, {"max_iterations": None}, [], 10, 3),
        (4, {"max_iterations": None}, [], 8, 2),
        (1, {}, [], 6, 3),
        (3, {}, [], 12, 3),
        (None, {}, [Count(3, search=True)], 3, 1),
    ],
)
def test_what_ends_an_iteration_and_the_search(repeats, options, hooks, steps, iterations):
    fitted = search(*[[Constant("one", 1.0)]] * 3, steps=4, **options)
    fitted.train(constant_labels(1).repeat(repeats), hooks)
    assert (fitted.global_step, fitted.history["iteration"].nunique()) == (steps, iterations)


def test_summaries_are_scoped_and_names_stay_text(tmp_path):
    name = "../$x^$"
    fitted = search([Dense(name), Constant("far", 99.0)], model_dir=tmp_path / "model")
    fitted.train(batches(*classification()))

    def tags(pattern):
        (folder,) = (tmp_path / "model").glob(pattern)
        return set(EventAccumulator(str(folder)).Reload().Tags()["tensors"])

    assert tags("subnetwork/t0_..%2F*") == {"loss", "activity", "hidden"}
    assert tags("ensemble/t0_far*") >= {
        "loss",
        "selection/adanet_loss",
        "mixture_weight_norms/t0_far",
    }
    figure = fitted.plot()
    figure.savefig(tmp_path / "search.png")
    assert [label.get_text() for label in figure.axes[1].get_yticklabels()] == [f"t0: {name}"]
    assert figure.axes[1].patches[0].get_width() == 1


def test_mistakes_get_clear_errors():
    class Eager(Constant):
        def build_subnetwork_train_op(self, loss):
            return loss()

    one, data = Constant("one", 1.0), constant_labels(1)
    for fitted, input_fn, message in [
        (search([one, one]), data, "uniquely named"),
        (search([]), data, "one or more"),
        (search([one], ensemble_strategies=[ensemble.AllStrategy()] * 2), data, "uniquely named"),
        (search([one], head=estimator.MultiClassHead(3)), data, r"builder 'one'.*\(batch, 3\)"),
        (search([one], max_iterations=None), data.repeat(), "never ends"),
        (search([one], steps=None), data.repeat(), "max_iteration_steps"),
        (search([one], evaluator=adanet.Evaluator(data.repeat())), data, "Evaluator never ends"),
        (search([one], evaluator=adanet.Evaluator(data, "auc")), data, "`metric_name`"),
        (search([one]), data.take(0), "is empty"),
        (search([Eager("eager", 1.0)]), data, "only during a training step"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            fitted.train(input_fn)


def test_an_ensemble_that_does_not_grow_compiles_nothing_new_and_trains_the_same(monkeypatch):
    def run(jit_compile):
        builder = adanet.simple_dnn.Generator().generate_candidates(None, 0, [], [])[:1]
        options = {"ensemble_strategies": [ensemble.SoloStrategy()], "force_grow": True}
        config = dataclasses.replace(PLAIN, jit_compile=jit_compile)
        fitted = search(*[builder] * 3, steps=5, config=config, **options)
        return fitted.train(batches(*classification(64)).repeat())

    monkeypatch.setattr(compiler, "_MAX_OPERATIONS", np.inf)  # Earlier tests may have filled it.
    monkeypatch.setattr(compiler._cache, "entries", {})
    compiled, plain = run(True), run(False)
    assert sum(isinstance(each, compiler._Executable) for each in compiler._cache.entries) == 1
    np.testing.assert_allclose(compiled.history["loss"], plain.history["loss"], 1e-5)


def test_a_loss_decay_chooses_by_the_moving_average_of_the_batches():
    labels = np.float32([0, 0, 0, 4])
    data = batches({"x": np.ones((4, 4), "float32")}, labels, size=1)
    builders = [Constant("early", 1.0), Constant("late", 3.0)]
    fitted = search(builders, builders[:1], steps=4, adanet_loss_decay=0.25).train(data)
    weights = 0.25 ** np.arange(3, -1, -1)
    early, late, both = (np.average((labels - v) ** 2, weights=weights) for v in (1, 3, 2))
    assert list(fitted.history["score"]) == pytest.approx([early, late, late, both])
    assert fitted.architecture == [(0, "late")]


def test_solved_weights_give_a_newcomer_its_share_or_none():
    rounds = [Constant("low", 1e6)], [Constant("high", 1e6 + 10)], [Constant("far", 2e6)]
    fitted = search(*rounds, ensemblers=[adanet.ensemble.ConvexEnsembler()])
    fitted.train(constant_labels(1e6 + 1))
    assert fitted.architecture == [(0, "low"), (1, "high")]
    assert fitted.mixture_weights == pytest.approx([0.9, 0.1], abs=1e-3)


def test_solved_weights_pay_for_complexity():
    builders = [Constant("plain", 0.0, 0.0), Constant("rich", 2.0, 4.0)]
    options = {"ensemble_strategies": [adanet.ensemble.AllStrategy()]}
    fitted = search(builders, ensemblers=[adanet.ensemble.ConvexEnsembler(0.5)], **options)
    # (2w - 2)^2 + 2w is least at w = 3/4.
    assert fitted.train(constant_labels(2)).mixture_weights == pytest.approx([0.25, 0.75], abs=1e-3)


def test_what_programs_for_the_original_rely_on():
    class Flat(Constant):
        def build_subnetwork(self, features, summary):
            summary.histogram("x", features["x"], buckets=3)
            return adanet.Subnetwork(features["x"][:, 0], features["x"][:, 0], 1.0)

    class Count(estimator.Hook):
        calls = ()

        def after_run(self, run_context, run_values):
            self.calls += (run_context.step,)

        def end(self, run_context):
            self.calls += ("end",)

    data, hook = constant_labels(3), Count()
    evaluator = adanet.Evaluator(data, objective=adanet.Evaluator.Objective.MINIMIZE)
    fitted = search([Flat("flat", 0)], evaluator=evaluator).train(data)
    assert fitted.evaluate(data, hooks=[hook])["average_loss"] == 4
    assert len(list(fitted.predict(data, hooks=[hook]))) == 8
    assert hook.calls == (1, "end", 1, "end")

    ensembler, flat = adanet.ensemble.ComplexityRegularizedEnsembler(), keras.Input((), 5)
    ensemble = ensembler.build_ensemble([adanet.Subnetwork(flat, flat, 1.0)])
    assert ensemble.bias.shape == (1,)
    assert ensembler.build_train_op(ensemble, None, None).train_op is None

    assert mock.create_autospec(adanet.subnetwork.Builder, spec_set=True).name
    fields = [("name", str), ("units", int)]
    assert dataclasses.make_dataclass("Own", fields, bases=(adanet.subnetwork.Builder,))


def test_a_growing_search_frees_its_old_programs_and_a_level_one_keeps_them(monkeypatch):
    freed = []
    monkeypatch.setattr(compiler.internals, "free_executables", lambda: freed.append(None))
    rounds = [[Constant("one", 1.0)]] * 6
    fitted = search(*rounds, steps=1, force_grow=True).train(constant_labels(2))
    assert (len(freed), list(fitted.history["loss"])) == (1, pytest.approx([1] * 11))
    search(*rounds, steps=1).train(constant_labels(2))
    assert len(freed) == 1


def test_the_penalty_follows_a_complexity_that_is_a_variable():
    logits, size = keras.Input((2,)), tf.Variable(3)
    members = [adanet.Subnetwork(logits, logits, each) for each in (size, 1.0)]
    ensembler = ensemble.ComplexityRegularizedEnsembler(None, "vector", adanet_lambda=1.0)
    built = ensembler.build_ensemble(members)
    built.weighted_subnetworks[1].weight.assign([-2.0, 0.0])
    penalty = tf.function(lambda: built.complexity_regularization, autograph=False)
    assert penalty().numpy() == 3 * 1 + 1 * 2
    size.assign(5)
    assert penalty().numpy() == 5 * 1 + 1 * 2


def test_a_histogram_has_the_buckets_that_were_asked_for(tmp_path):
    summary = estimator.Summary(tmp_path)
    summary.histogram("x", np.arange(9.0), buckets=3)
    summary.write(1, {}, summary.values)
    summary.close()
    *_, event = tf.compat.v1.train.summary_iterator(str(*tmp_path.iterdir()))
    assert tf.make_ndarray(event.summary.value[0].tensor)[:, 2].tolist() == [3, 3, 3]
