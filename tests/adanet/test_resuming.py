import dataclasses
import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.adanet import killed_search
from tests.adanet.builders import Dense, search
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
from tests.workers import launch
from tf_energy import adanet, estimator
from tf_energy._runtime.steps import Steps

STORED = Path(__file__).with_name("fixtures")


def test_a_search_that_is_killed_three_times_ends_as_if_it_never_was(tmp_path):
    resumed_at = []
    for kill in ("in a step", "between iterations", "in a checkpoint"):
        with launch(killed_search.__file__, tmp_path, kill, workers=1) as process:
            assert process.first_exit() == -signal.SIGKILL, process.output(0, "err")
            resumed_at.append(int(process.output(0)))
    assert resumed_at == [0, 6, 15]
    assert list(tmp_path.glob(".partial-*"))
    assert killed_search.run(tmp_path) == killed_search.run(None)
    assert not list(tmp_path.glob(".partial-*"))


class StopAt(estimator.Hook):
    def after_run(self, run_context, run_values):
        if run_context.step == 2:
            run_context.request_stop()


class Brief(Dense):
    def build_subnetwork_train_op(self, loss, var_list):
        return adanet.subnetwork.TrainOpSpec("adam", hooks=[StopAt()])


def test_bagging_stopped_members_and_finite_input_resume_too(tmp_path):
    def train(folder, crash_at):
        bagged = Dense("bagged")
        bagged.train_input_fn = shuffled(*classification(seed=5)).repeat()
        fitted = search(
            *[[Brief("brief"), bagged]] * 2,
            steps=5,
            ensemble_strategies=[adanet.ensemble.AllStrategy()],
            force_grow=True,
            model_dir=folder,
            config=dataclasses.replace(PLAIN, save_checkpoints_steps=1),
        )
        return fitted.train(shuffled(*classification()), [CrashAt(crash_at)])

    with pytest.raises(Crash):
        train(tmp_path, 9)
    assert_same_weights(train(tmp_path, None).model, train(None, None).model)


def test_a_crash_after_an_iterations_last_step_keeps_its_moving_losses(tmp_path):
    def train(folder, hooks):
        config = dataclasses.replace(PLAIN, save_checkpoints_steps=2)
        fitted = search([Dense()], adanet_loss_decay=0.9, model_dir=folder, config=config)
        return fitted.train(batches(*classification()), hooks).history["score"].tolist()

    with pytest.raises(Crash):
        train(tmp_path, [CrashAtEnd()])
    assert train(tmp_path, []) == train(None, [])


def stored_search(folder, layer_size=3, initial_num_layers=0, head=None):
    return adanet.Estimator(
        head or estimator.BinaryClassHead(),
        adanet.simple_dnn.Generator(None, "adam", layer_size, initial_num_layers, True),
        20,
        force_grow=True,
        max_iterations=3,
        model_dir=folder,
        config=dataclasses.replace(PLAIN, save_summary_steps=None),
    )


@pytest.fixture
def version_1(tmp_path):
    """What the first release wrote after 50 steps, in the middle of the last iteration."""
    return shutil.copytree(STORED / "version_1", tmp_path / "model")


def test_a_stored_search_predicts_as_it_did_and_goes_on(version_1):
    fitted, data = stored_search(version_1), batches(*classification())
    logits = [row["logits"].item() for row in fitted.predict(batches(*classification(5)))]
    np.testing.assert_allclose(logits, json.loads((version_1 / "logits.json").read_text()), 1e-5)
    assert fitted.global_step == 50
    assert fitted.train(data.repeat()).global_step == 60
    assert len(stored_search(version_1).train(data.repeat()).architecture) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer_size": 4}, "units is 3, not 4"),
        ({"initial_num_layers": 2}, "candidates in iteration 0"),
        ({"head": estimator.RegressionHead()}, "head.class"),
    ],
)
def test_another_search_is_refused(version_1, change, message):
    before = (version_1 / "tf_energy.ckpt").read_bytes()
    with pytest.raises(estimator.DifferentModelError, match=message):
        stored_search(version_1, **change).train(batches(*classification()))
    assert (version_1 / "tf_energy.ckpt").read_bytes() == before
    assert len(list(version_1.iterdir())) == 2


@pytest.mark.parametrize(
    ("units", "steps", "compiles"), [(4, 1000, False), (4, 10_000, True), (3000, 1000, True)]
)
def test_only_what_repays_it_is_compiled_and_resuming_keeps_the_choice(
    tmp_path, monkeypatch, units, steps, compiles
):
    compiled, call = [], Steps.__call__

    def watched(self, tables, indices, xla):
        compiled.append(xla and self.is_compiled)
        return call(self, tables, indices, xla=False)  # The choice is all that matters here.

    monkeypatch.setattr(Steps, "__call__", watched)
    for rows in (128, 1):  # By itself, the second batch would be too small to compile for.
        fitted = search([Dense(units=units)], steps=steps, config=None, model_dir=tmp_path)
        fitted.train(estimator.Arrays(*classification(128), batch_size=rows), steps=1)
    assert compiled == [compiles] * 2
