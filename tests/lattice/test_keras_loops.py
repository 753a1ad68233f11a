import re
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

from tests.lattice.tables import credit, credit_model, scramble
from tf_energy import export, lattice
from tf_energy.lattice.premade.trainer import steps_per_call

TABLE, LABELS = credit()
COLUMNS = {name: column.to_numpy() for name, column in TABLE.fillna({"city": ""}).items()}


def batches(labels=LABELS):
    return tf.data.Dataset.from_tensor_slices((COLUMNS, labels)).batch(32)


def compiled(**options):
    model = credit_model()
    model.compile(keras.optimizers.SGD(0.05), "mse", **options)
    return model


@pytest.fixture(scope="module")
def model():
    return compiled(metrics=["mae"])


def test_the_fast_path_trains_like_a_hand_written_loop():
    by_hand, optimizer = credit_model(), keras.optimizers.SGD(0.05)
    for x, y in batches():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((by_hand(x)[:, 0] - tf.cast(y, "float32")) ** 2)
        optimizer.apply(tape.gradient(loss, by_hand.trainable_weights), by_hand.trainable_weights)
    on_table, on_dataset, plain = compiled(), compiled(), compiled(jit_compile=False)
    on_table.fit(TABLE, LABELS, batch_size=32, shuffle=False, verbose=0)
    on_dataset.fit(batches(), shuffle=False, verbose=0)
    plain.fit(batches(), shuffle=False, verbose=0)
    for trained in (on_table, on_dataset, plain):
        np.testing.assert_allclose(trained(TABLE), by_hand(TABLE), atol=1e-4)


def test_step_limits_and_batch_callbacks_see_every_step(model, xla_accepts):
    start = int(model.optimizer.iterations)
    model.fit(batches().repeat(), steps_per_epoch=np.ceil(69.5), epochs=2, shuffle=False, verbose=0)
    assert int(model.optimizer.iterations) == start + 140
    seen = []
    watcher = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: seen.append(step)
    )
    model.fit(batches(), callbacks=[watcher], shuffle=False, verbose=0)
    assert seen == list(range(8))


def test_validation_and_evaluate_report_the_loss_of_the_predictions(model):
    history = model.fit(TABLE, LABELS, validation_data=(TABLE, LABELS), verbose=0).history
    errors = model.predict(TABLE)[:, 0] - LABELS
    expected = [np.mean(errors**2), np.mean(abs(errors))]
    assert [history["val_loss"][0], history["val_mae"][0]] == pytest.approx(expected, rel=1e-4)
    assert model.evaluate(TABLE, LABELS, verbose=0) == pytest.approx(expected, rel=1e-4)


def test_weights_splits_and_short_batches_act_as_in_plain_keras():
    classes, runs = (np.median(LABELS) < LABELS).astype(int), []
    for jit_compile in ("auto", False):
        model = compiled(jit_compile=jit_compile, metrics=[keras.metrics.AUC(from_logits=True)])
        options = {"class_weight": {1: 3.0}, "validation_split": 0.3, "shuffle": False}
        history = model.fit(TABLE, classes, 50, epochs=2, verbose=0, **options).history
        runs.append([*np.ravel(list(history.values())), int(model.optimizer.iterations)])
    assert runs[0] == pytest.approx(runs[1], abs=2e-3)


@pytest.mark.parametrize("class_weight", [{"1": 3}, pd.Series({1: 3.0}), {1: tf.constant(3)}])
def test_class_weights_may_come_from_json_pandas_or_tensors(class_weight):
    model, classes = compiled(), (np.median(LABELS) < LABELS).astype(int)
    expected = np.mean((1 + 2 * classes) * (model.predict(TABLE)[:, 0] - classes) ** 2)
    history = model.fit(TABLE, classes, 256, class_weight=class_weight, verbose=0).history
    assert history["loss"] == pytest.approx([expected], rel=1e-4)


def test_binary_cross_entropy_refuses_classes_1_and_2_in_rows_that_count():
    model, classes = credit_model(), 1 + (np.median(LABELS) < LABELS)
    model.compile("sgd", keras.losses.BinaryCrossentropy(from_logits=True))
    for data in ((TABLE, classes), (batches(classes),)):
        with pytest.raises(ValueError, match=r"`y` of binary .* from 0 to 1; got \[1.*, 2"):
            model.fit(*data, verbose=0)
    assert model.test_on_batch(TABLE, classes, 2 - classes) >= 0


@pytest.mark.parametrize("labels_shape", [(-1,), (-1, 1)])
@pytest.mark.parametrize("weights_shape", [(-1,), (-1, 1)])
def test_keras_own_loop_refuses_classes_1_and_2_in_rows_that_count(labels_shape, weights_shape):
    class OwnStep(lattice.premade.CalibratedLatticeEnsemble):
        def train_step(self, data):
            return super().train_step(data)

    def rows(weights):
        columns = COLUMNS, classes.reshape(labels_shape), weights.reshape(weights_shape)
        return tf.data.Dataset.from_tensor_slices(columns).batch(128)

    model, classes = OwnStep(credit_model().model_config), 1 + (np.median(LABELS) < LABELS)
    model.compile("sgd", keras.losses.BinaryCrossentropy(from_logits=True))
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"`y` of binary .* from 0 to 1"):
        model.fit(rows(np.ones(len(classes))), shuffle=False, verbose=0)
    np.testing.assert_equal(model.get_weights(), before)
    assert model.fit(rows(2.0 - classes), shuffle=False, verbose=0).history["loss"][0] >= 0


def test_a_py_dataset_may_hold_frames(model):
    class Frames(keras.utils.PyDataset):
        num_batches, epochs, labels = 2, 0, pd.Series(LABELS)

        def __getitem__(self, index):
            return TABLE[128 * index :][:128], self.labels[128 * index :][:128]

        def on_epoch_end(self):
            self.epochs += 1

    history = model.fit(frames := Frames(), epochs=2, validation_data=Frames(), verbose=0).history
    assert frames.epochs >= 2
    errors = model.predict(frames, verbose=0)[:, 0] - LABELS
    assert history["val_loss"][1] == pytest.approx(np.mean(errors**2), rel=1e-4)
    frames.labels = frames.labels.mask(frames.labels.index == 200)
    with pytest.raises(ValueError, match="NaN or infinite label"):
        model.evaluate(frames, verbose=0)
    assert model.predict(frames, verbose=0).shape == (256, 1)


def test_short_unshuffled_epochs_go_on_through_the_table(model):
    labels = np.repeat([0.0, 1e3], 128)
    first, second = model.fit(
        TABLE, labels, epochs=2, steps_per_epoch=4, shuffle=False, verbose=0
    ).history["loss"]
    model.set_weights(credit_model().get_weights())
    assert second > 100 * first


def test_short_epochs_go_on_through_a_dataset_of_known_length(model):
    labels = np.repeat([0.0, 1e3], [224, 32])
    history = model.fit(batches(labels), epochs=4, steps_per_epoch=2, shuffle=False, verbose=0)
    model.set_weights(credit_model().get_weights())
    assert history.history["loss"][3] > 100 * max(history.history["loss"][:3])


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize(("limit", "expected"), [(9, [8, 8, 8, 8]), (3, [3, 3, 2, 3])])
def test_no_epoch_is_empty_on_a_dataset_of_unknown_length(model, limit, expected):
    counts = [int(model.optimizer.iterations)]
    counter = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: counts.append(int(model.optimizer.iterations))
    )
    options = {"callbacks": [counter], "shuffle": False, "verbose": 0}
    model.fit(batches().filter(lambda *_: True), epochs=4, steps_per_epoch=limit, **options)
    assert np.diff(counts).tolist() == expected


def test_the_logs_of_a_subclass_are_kept():
    plain = credit_model()

    class Logging(type(plain)):
        def train_step(self, data):
            return {**super().train_step(data), "extra": 7.0}

    model = Logging(plain.model_config)
    model.compile("sgd", "mse")
    assert model.train_on_batch(TABLE, LABELS, return_dict=True)["extra"] == 7
    assert model.fit(TABLE, LABELS, verbose=0).history["extra"] == [7]


@pytest.mark.parametrize("method", ["call", "predict_step"])
def test_predict_goes_through_the_methods_of_a_subclass(method):
    plain = credit_model()
    inherited = getattr(type(plain), method)
    negated = type("Negated", (type(plain),), {method: lambda self, x: -inherited(self, x)})
    outputs = negated(plain.model_config).predict(TABLE, verbose=0)
    np.testing.assert_allclose(outputs, -plain(TABLE), atol=1e-5)


@pytest.mark.parametrize("source", ["table", "dataset of unknown length"])
def test_the_progress_bar_counts_the_steps_that_were_taken(model, source, capsys):
    data = (TABLE, LABELS) if source == "table" else (batches().filter(lambda *_: True),)
    model.fit(*data, epochs=2, shuffle=False, verbose=1)
    model.evaluate(*data, verbose=1)
    assert set(re.findall(r"(\d+)/(?:8|Unknown)", capsys.readouterr().out)) == {"8"}


def test_generators_and_single_batches_report_the_loss_of_the_predictions(model):
    errors = model.predict(TABLE)[:, 0] - LABELS
    tensors = {name: tf.constant(column) for name, column in COLUMNS.items()}
    parts = (
        ({name: column[rows] for name, column in tensors.items()}, LABELS[rows])
        for rows in (slice(32), slice(32, 256))
    )
    assert model.evaluate(parts, verbose=0)[0] == pytest.approx(np.mean(errors**2), rel=1e-4)
    weights = np.linspace(0, 2, 256)
    for step in (model.test_on_batch, model.train_on_batch):
        logs = step(TABLE, LABELS, weights, return_dict=True)
        assert type(logs["loss"]) is float
        assert logs["loss"] == pytest.approx(np.mean(weights * errors**2), rel=1e-4)
    assert not np.allclose(model.predict(TABLE)[:, 0] - LABELS, errors)


def test_ordinary_slips_are_named(model):
    unlabelled = batches().map(lambda x, _: x)
    lone = lattice.configs.CalibratedLatticeConfig(lattice.configs.FeatureConfig("age"))
    for call, message in [
        (lambda: model.evaluate(unlabelled), "`y` of the dataset"),
        (lambda: model.evaluate(batches().unbatch()), "batch a dataset"),
        (lambda: model.evaluate(batches().map(lambda x, y: (x, y[:2]))), "equally long"),
        (lambda: model.train_on_batch(TABLE, LABELS[:5]), "equally long"),
        (lambda: model.fit(TABLE, LABELS, steps_per_epoch=-1), "`steps_per_epoch` of fit"),
        (lambda: model.fit(TABLE, LABELS, validation_steps=2.5), "`validation_steps` of fit"),
        (lambda: model.evaluate(TABLE, LABELS, steps=2.5), "`steps` of evaluate"),
        (lambda: model.fit(TABLE, LABELS, validation_data=TABLE), "`validation_data` of fit"),
        (lambda: model.fit(TABLE, LABELS, class_weight="balanced"), "`class_weight` of fit"),
        (lambda: model.fit(TABLE, LABELS, class_weight={"yes": 9}), "by class number"),
        (lambda: model.fit(TABLE, LABELS, class_weight={0.5: 9}), "by class number"),
        (lambda: model.save("model.pkl"), "filepath=model.pkl"),
        (lambda: lattice.premade.from_data(type(lone)(), batches(), None), "sample of the dataset"),
        (lambda: lattice.premade.from_data(lone, TABLE, LABELS), "a list of FeatureConfig"),
        (lambda: lattice.premade.from_data(type(lone)(), "table.csv", LABELS), "a DataFrame"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_only_checkpoints_between_batches_slow_the_loop_down():
    savers = [keras.callbacks.ModelCheckpoint("m.keras", save_freq=each) for each in ("epoch", 5)]
    assert [steps_per_call([saver]) for saver in savers] == [64, 1]


def test_a_loss_that_xla_cannot_run_still_trains():
    def loss(labels, outputs):
        weight = tf.numpy_function(lambda: np.float32(2), [], tf.float32)
        return tf.reshape(weight, []) * tf.square(outputs - labels)

    model = credit_model()
    model.compile("adam", loss)
    (first,) = model.fit(batches(), shuffle=False, verbose=0).history["loss"]
    (second,) = model.fit(TABLE, LABELS, verbose=0).history["loss"]
    assert model.train_on_batch(TABLE, LABELS) < second < first
    assert model.optimizer.iterations == 17


def test_a_nan_label_is_an_error_that_never_reaches_the_weights(model):
    before, spoiled = model.get_weights(), np.where(np.arange(256) == 5, np.nan, LABELS)
    with pytest.raises(ValueError, match=r"labels.*row 5"):
        model.fit(TABLE, spoiled, verbose=0)
    for each in (model, compiled(jit_compile=False)):
        with pytest.raises(ValueError, match="NaN or infinite label"):
            each.fit(batches(spoiled), shuffle=False, verbose=0)
    for old, new in zip(before, model.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


def test_predict_agrees_for_any_number_of_rows_and_for_datasets():
    model, table = scramble(credit_model(), 0.2), credit(5000)[0]
    for rows in (0, 1, 130, 5000):
        outputs = model.predict(table[:rows])
        assert outputs.shape == (rows, 1)
        np.testing.assert_allclose(outputs, model(table).numpy()[:rows], atol=1e-5)
    np.testing.assert_allclose(model.predict(batches(), verbose=0), model(TABLE), atol=1e-5)


def test_kerass_other_formats_work_or_say_what_does(tmp_path):
    model = scramble(credit_model(), 0.2)
    model.save(path := tmp_path / "legacy.h5")
    loaded = keras.saving.load_model(path, lattice.premade.get_custom_objects())
    np.testing.assert_array_equal(loaded(TABLE), model(TABLE))
    with pytest.raises(ValueError, match=r"tf_energy\.export"):
        model.export(tmp_path / "saved")


def test_it_nests_in_a_functional_model(tmp_path, monkeypatch):
    inner = scramble(credit_model(), 0.2)
    specs = inner.encoder.input_specs()
    inputs = {
        name: keras.Input((1,), dtype=spec.dtype.name, name=name) for name, spec in specs.items()
    }
    keras.Model(inputs, keras.activations.sigmoid(inner(inputs))).save(tmp_path / "outer.keras")
    outer = keras.saving.load_model(tmp_path / "outer.keras")
    tensors = {name: tf.constant(column[:, None]) for name, column in COLUMNS.items()}
    np.testing.assert_allclose(outer(tensors), tf.sigmoid(inner(TABLE)), atol=1e-6)

    proofs, terms = [], lattice.certificate.terms
    prove = terms.entries
    monkeypatch.setattr(terms, "entries", lambda *given: proofs.append(given) or prove(*given))
    assert Path(export(outer, tmp_path), "assets.extra", "certificate.json").exists()
    assert len(proofs) == 1


def test_a_save_that_fails_leaves_the_earlier_file(model, tmp_path, monkeypatch):
    model.save(path := tmp_path / "model.keras")
    before = path.read_bytes()
    monkeypatch.setattr(model.optimizer, "save_own_variables", lambda store: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_the_global_seed_reaches_the_shuffling(model):
    def order(seed):
        keras.utils.set_random_seed(seed)
        one_pass, _ = model._graphs.loop._passes((LABELS, LABELS), 32, shuffle=True)
        return next(one_pass()).table[1].numpy().tolist()

    assert order(1) == order(1) != order(2)


def test_a_backup_resumes_at_its_epoch(tmp_path):
    model = compiled()
    crash = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: 1 / (2 - epoch))
    backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
    with pytest.raises(ZeroDivisionError):
        model.fit(TABLE, LABELS, epochs=3, callbacks=[backup, crash], verbose=0)
    assert model.fit(TABLE, LABELS, epochs=3, callbacks=[backup], verbose=0).epoch == [2]


def test_averaged_weights_obey_the_rules_wherever_they_are_used_or_saved(tmp_path):
    rule = lattice.configs.FeatureConfig("x", monotonicity="increasing")
    x = {"x": np.linspace(0, 1, 256)}
    labels = x["x"] + 0.4 * np.sin(12 * x["x"])
    model = lattice.premade.from_data(lattice.configs.CalibratedLinearConfig([rule]), x, labels)
    adam = keras.optimizers.Adam(0.1, use_ema=True, ema_momentum=0.8)
    model.compile(keras.optimizers.LossScaleOptimizer(adam), "mse")
    rises = []
    callbacks = [
        keras.callbacks.SwapEMAWeights(swap_on_epoch=True),
        keras.callbacks.LambdaCallback(lambda *_: None, lambda *_: rises.append(model(x)[:, 0])),
        keras.callbacks.ModelCheckpoint(tmp_path / "model.keras"),
    ]
    model.fit(x, labels, epochs=3, callbacks=callbacks, verbose=0)
    assert np.diff(rises).min() > -1e-6
    assert lattice.certify(model).ok
    assert lattice.certify(keras.saving.load_model(tmp_path / "model.keras")).ok
