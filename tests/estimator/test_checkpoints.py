import dataclasses
import itertools
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import keras
import pytest

from tests.estimator.problems import (
    PLAIN,
    Crash,
    CrashAt,
    CrashAtEnd,
    assert_same_weights,
    batches,
    classification,
    shuffled,
)
from tf_energy import estimator
from tf_energy._runtime import records
from tf_energy._runtime.steps import Steps
from tf_energy.estimator import checkpoints


def trainer(folder, units=3, activation="relu", head=None, optimizer="adam"):
    def make(features):
        hidden = keras.layers.Dense(units, activation)(features["x"])
        return keras.Model(features, keras.layers.Dense(1)(keras.layers.Dropout(0.3)(hidden)))

    config = dataclasses.replace(PLAIN, save_checkpoints_steps=5)
    head = head or estimator.BinaryClassHead()
    return estimator.Estimator(make, head, optimizer, model_dir=folder, config=config)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    trainer(folder).train(batches(*classification()))
    return folder


def test_the_same_call_resumes_to_the_same_weights(tmp_path):
    def train(fitted, crash_at):
        stopping = estimator.EarlyStopping(batches(*classification(seed=1)), every_n_steps=4)
        fitted.train(shuffled(*classification()).repeat(), [stopping, CrashAt(crash_at)], steps=25)
        return fitted, stopping.history

    whole, checks = train(trainer(None), None)
    with pytest.raises(Crash):
        train(trainer(tmp_path), 18)
    assert trainer(tmp_path).global_step == 15
    resumed, resumed_checks = train(trainer(tmp_path), None)
    assert (resumed.global_step, resumed_checks) == (25, checks)
    assert_same_weights(whole.model, resumed.model)
    assert_same_weights(whole.model, trainer(tmp_path).model)


def test_a_crash_after_the_last_step_keeps_the_moving_averages(tmp_path):
    def train(folder, hooks):
        fitted = trainer(folder, optimizer=keras.optimizers.SGD(use_ema=True))
        return fitted.train(batches(*classification()).repeat(), hooks, steps=5)

    with pytest.raises(Crash):
        train(tmp_path, [CrashAtEnd()])
    assert_same_weights(train(tmp_path, []).model, train(None, []).model)


def test_a_hook_that_resumes_between_its_calls_gets_the_values_that_it_asked_for(tmp_path):
    class Bias(estimator.Hook):
        every_n_steps = 4

        def before_run(self, run_context):
            return run_context.variables[-1]

        def after_run(self, run_context, run_values):
            seen[run_context.step] = run_values.results.tolist()

    seen, data = {}, batches(*classification()).repeat()
    with pytest.raises(Crash):
        trainer(tmp_path).train(data, [Bias(), CrashAt(7)], steps=8)
    resumed = trainer(tmp_path).train(data, [Bias(), CrashAt(None)], steps=8)
    assert seen[8] == resumed.model.variables[-1].numpy().tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"units": 4}, "units is 3, not 4"),
        ({"activation": "tanh"}, "activation is 'relu', not 'tanh'"),
        ({"head": estimator.RegressionHead()}, "'BinaryClassHead', not 'RegressionHead'"),
        ({"optimizer": "sgd"}, "'Adam', not 'SGD'"),
    ],
)
def test_another_models_folder_is_refused_and_unchanged(stored, change, message):
    before = {path: path.read_bytes() for path in stored.rglob("*") if path.is_file()}
    with pytest.raises(estimator.DifferentModelError, match=message):
        trainer(stored, **change).train(batches(*classification()))
    assert before == {path: path.read_bytes() for path in stored.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: data.replace(b"'<f4'", b"'<i4'"), "damaged"),
        (lambda data: records.dumps({"format": "other"}), "not a tf_energy checkpoint"),
        (lambda data: records.dumps(records.loads(data) | {"format_version": 2}), "upgrade"),
    ],
)
def test_an_unreadable_checkpoint_is_named(stored, tmp_path, damage, message):
    path = tmp_path / checkpoints.FILE_NAME
    path.write_bytes(damaged := damage((stored / checkpoints.FILE_NAME).read_bytes()))
    with pytest.raises(ValueError, match=message):
        trainer(tmp_path).train(batches(*classification()))
    assert path.read_bytes() == damaged


def test_a_tf_estimator_folder_is_refused(tmp_path):
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-9"')
    with pytest.raises(estimator.DifferentModelError, match="another library"):
        trainer(tmp_path).train(batches(*classification()))


def test_another_estimators_checkpoint_is_taken_up_or_left_alone(tmp_path):
    data = batches(*classification()).repeat()
    early, other = trainer(tmp_path), trainer(tmp_path)
    assert early.global_step == 0
    other.train(data, steps=3)
    assert early.train(data, steps=1).global_step == 4
    with pytest.raises(ValueError, match="Another estimator"):
        other.train(data, steps=2)
    assert trainer(tmp_path).global_step == 4


def test_of_two_saves_at_once_one_is_whole_and_the_other_is_refused(tmp_path, monkeypatch):
    write = records.write
    monkeypatch.setattr(records, "write", lambda *given: (time.sleep(0.2), write(*given)))
    with ThreadPoolExecutor(2) as pool:
        saves = [pool.submit(checkpoints.save, tmp_path, {"by": by}, None) for by in range(2)]
    winner = checkpoints.load(tmp_path)["by"]
    assert saves[winner].result() == checkpoints.checksums(tmp_path)
    with pytest.raises(ValueError, match="Another estimator"):
        saves[1 - winner].result()


@pytest.mark.parametrize("place", ["in a hook", "in the steps"])
def test_ctrl_c_keeps_the_steps_so_far(tmp_path, monkeypatch, place, ctrl_c):
    class Interrupt(estimator.Hook):
        def after_run(self, run_context, run_values):
            if place == "in a hook" and run_context.step == 3:
                raise KeyboardInterrupt

    def interrupted(self, *arguments, call=Steps.__call__):
        results = call(self, *arguments)
        if place == "in the steps" and next(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return results

    data, calls = batches(*classification()), itertools.count(1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Steps, "__call__", interrupted)
        trainer(tmp_path).train(data, [Interrupt()], steps=7)
    resumed = trainer(tmp_path)
    assert resumed.global_step == 3
    assert_same_weights(
        resumed.train(data, steps=7).model, trainer(None).train(data, steps=7).model
    )


@pytest.mark.parametrize("role", ["evaluator", "ps", "master", "worker"])
def test_roles_that_cannot_train_are_refused_and_may_evaluate(stored, monkeypatch, role):
    cluster = {name: ["unused"] for name in ("master", "worker", "ps", "evaluator")}
    task = {"type": role, "index": 0}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))
    before, data = checkpoints.checksums(stored), batches(*classification())
    with pytest.raises(ValueError, match="TF_CONFIG has the role"):
        trainer(stored).train(data)
    assert checkpoints.checksums(stored) == before
    assert role != "evaluator" or trainer(stored).evaluate(data)["global_step"] == 7
