import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.rbm import oracles
from tests.rbm.oracles import KINDS, name, random_model
from tf_energy import rbm
from tf_energy._runtime import compiler
from tf_energy.rbm.training import engine

SGD, Adam = keras.optimizers.SGD, keras.optimizers.Adam
PENALTIES = {"l2_fields": 0.01, "l1_weights": 0.02, "l2_weights": 0.03, "l2l1_weights": 0.04}


def train(model, data, **options):
    return rbm.pcd(model, data, **{"seed": 0, "progress": False, "batch_size": 8} | options)


def binary(seed=0):
    return random_model(rbm.Binary, rbm.Binary, seed=seed, dtype="float32")


def potts(kind=rbm.StandardizedRBM):
    return random_model(rbm.Potts, rbm.Gaussian, kind)


BITS = np.random.default_rng(0).integers(0, 2, (30, 3))
CODES = np.random.default_rng(0).integers(0, 3, (30, 3))
WEIGHTS = np.linspace(1, 4, 30)


def assert_same(model, other, atol=0.0):
    for got, expected in zip(oracles.values(model), oracles.values(other), strict=True):
        assert_allclose(got, expected, rtol=0, atol=atol)


@pytest.mark.parametrize("kind", KINDS, ids=name)
def test_one_update_is_the_formula(kind):
    model, data, seen = potts(kind), np.eye(3)[CODES], {}
    options = {"sample_weight": WEIGHTS, "optimizer": SGD(0.125), "damping": 0.25, **PENALTIES}
    state = train(model, CODES, iters=0, **options)
    expected = model.copy()
    train(model, CODES, iters=1, state=state, sample_weight=WEIGHTS, callback=seen.update)
    batch, weights, chains = seen["batch"], seen["batch_weight"].numpy(), seen["chains"]
    rows = [np.argmin(abs(WEIGHTS / WEIGHTS.mean() - weight)) for weight in weights]
    assert_array_equal(batch, data[rows])

    of_data = expected.free_energy_gradient(batch, weights)
    of_data = of_data._replace(visible=expected.visible.energy_gradient(data, WEIGHTS))
    gradient = tf.nest.map_structure(
        lambda a, b: (a - b) * weights.mean(), of_data, expected.free_energy_gradient(chains)
    )
    gradient = rbm.zerosum_gradient(rbm.regularize(gradient, expected, **PENALTIES), expected)
    assert_allclose(seen["gradient"].w, gradient.w, atol=1e-12)
    mean, var = expected.total_meanvar_h_from_v(batch, weights)
    for variable, step in zip(expected.leaves(), gradient.leaves(expected), strict=False):
        variable.assign_sub(0.125 * step)
    if kind is rbm.CenteredRBM:
        rbm.recenter(expected, expected.offset_v, 0.75 * expected.offset_h + 0.25 * mean)
    if kind is rbm.StandardizedRBM:
        offset, scale = 0.75 * expected.offset_h + 0.25 * mean, np.sqrt(0.75 + 0.25 * var)
        rbm.restandardize(expected, expected.offset_v, offset, expected.scale_v, scale)
    rescale = rbm.rescale_hidden_activations if kind is rbm.StandardizedRBM else rbm.rescale_weights
    assert_same(model, rescale(rbm.zerosum(expected)), atol=1e-10)


@pytest.mark.parametrize(
    ("visible", "hidden", "kind"),
    [
        (rbm.Binary, rbm.Binary, rbm.RBM),
        (rbm.Spin, rbm.Potts, rbm.CenteredRBM),
        (rbm.Potts, rbm.dReLU, rbm.StandardizedRBM),
        (rbm.Gaussian, rbm.Spin, rbm.CenteredRBM),
    ],
    ids=name,
)
def test_defaults_recover_a_planted_model(visible, hidden, kind):
    sites = ((2,) if visible is rbm.Gaussian else (4,), (2,))
    planted = random_model(visible, hidden, sites=sites, seed=1)
    planted.w.assign(planted.w * (4 if visible is rbm.Binary else 1.7))
    data = planted.sample_v_from_v(np.zeros((16384, *planted.visible.shape)), 200, seed=0).numpy()
    model = kind(visible(shape=planted.visible.shape), hidden(shape=planted.hidden.shape))
    p = oracles.visible_law(planted)[1]

    def divergence():
        return p @ np.log(p / oracles.visible_law(model)[1])

    rbm.initialize(model, data, seed=0)
    independent = divergence()
    rbm.pcd(model, data, seed=0, progress=False)
    assert divergence() < min(0.02, independent / 5)


def test_a_model_that_was_never_initialized_gets_distinct_hidden_units():
    model = rbm.BinaryRBM(3, 2)
    train(model, BITS, iters=5)
    assert not np.allclose(model.w[:, 0], model.w[:, 1])


def test_training_goes_on_exactly_from_its_state():
    options = {"sample_weight": WEIGHTS, "steps": 2, **PENALTIES}
    whole, parts, renewed, other = potts(), potts(), potts(), potts()
    end = train(whole, CODES, iters=300, optimizer=Adam(0.01), **options)
    state = train(parts, CODES, iters=7, optimizer=Adam(0.01), **options)
    assert (state.iteration, state.position) == (7, (2, 8))
    assert rbm.pcd(parts, CODES, iters=293, state=state, sample_weight=WEIGHTS) is state
    assert_same(parts, whole)
    assert_array_equal(state.chains, end.chains)
    assert state.iteration == state.optimizer.iterations == 300

    state = train(renewed, CODES, iters=7, optimizer=Adam(0.01), **options)
    train(renewed, CODES, iters=293, state=state, optimizer=Adam(0.01), **options)
    assert_same(renewed, whole)
    train(other, CODES, iters=300, optimizer=Adam(0.01), seed=1, **options)
    assert not np.allclose(other.w, whole.w)


def test_a_checkpoint_file_and_a_tensorflow_checkpoint_resume_exactly(tmp_path):
    whole, first, from_file, restored = binary(), binary(), binary(1), binary(2)
    train(whole, BITS, iters=20)
    state = train(first, BITS, iters=7, checkpoint=tmp_path / "run.h5", checkpoint_every=5)
    assert_same(rbm.load(tmp_path / "run.h5"), first)
    for _ in range(2):  # The second call finds the work done.
        train(from_file, BITS, iters=20, seed=None, checkpoint=tmp_path / "run.h5")
        assert_same(from_file, whole)

    path = tf.train.Checkpoint(model=first, state=state).save(tmp_path / "tf")
    blank = train(restored, BITS, iters=0, seed=5)
    tf.train.Checkpoint(model=restored, state=blank).restore(path).assert_consumed()
    train(restored, BITS, iters=13, state=blank)
    assert_same(restored, whole)


def test_a_checkpoint_of_something_else_is_refused_and_kept(tmp_path):
    run, plain, model = tmp_path / "run.h5", tmp_path / "model.h5", binary(1)
    train(binary(), BITS, iters=2, checkpoint=run)
    rbm.save(binary(), plain)
    before, contents = oracles.values(model), (run.read_bytes(), plain.read_bytes())
    for target, options, message in [
        (model, {"checkpoint": plain}, "no training state"),
        (model, {"checkpoint": run, "optimizer": "sgd"}, "stored Adam"),
        (model, {"checkpoint": run, "batch_size": 4}, "batch_size"),
        (rbm.BinaryRBM(3, 5), {"checkpoint": run}, "`model`"),
        (model, {"checkpoint": tmp_path / "absent" / "run.h5"}, "folder"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(target, BITS, iters=5, **options)
    assert oracles.unchanged(model, before) and contents == (run.read_bytes(), plain.read_bytes())


def test_every_form_of_the_same_data_gives_the_same_model():
    expected, one_hot = potts(), np.eye(3, dtype="uint8")[CODES]
    options = {"iters": 9, "optimizer": "adam", **PENALTIES}
    train(expected, CODES, sample_weight=WEIGHTS, **options)
    slices = tf.data.Dataset.from_tensor_slices
    for data, weights in [
        (one_hot, 1e300 * WEIGHTS),
        (CODES.astype("float32").tolist(), WEIGHTS.tolist()),
        (tf.constant(one_hot), tf.constant(WEIGHTS)),
        (slices((CODES, WEIGHTS)), None),
        (slices((CODES, WEIGHTS)).batch(7), None),
        (slices((one_hot, WEIGHTS)), None),
    ]:
        model = potts()
        train(model, data, sample_weight=weights, **options)
        assert_same(model, expected, atol=1e-9)


@pytest.mark.parametrize(
    "make",
    [
        lambda: tf.data.Dataset.from_tensor_slices((BITS,)),
        lambda: pd.DataFrame(BITS).astype({0: bool, 1: float}),
        lambda: pd.DataFrame(BITS).convert_dtypes(),
    ],
    ids=["1-tuples", "mixed columns", "nullable columns"],
)
def test_data_in_other_wrappings_is_read_like_the_array(make):
    layer = rbm.initialize(rbm.Binary(shape=3), make())
    assert_allclose(layer.mean_from_inputs(), BITS.mean(0), rtol=1e-6)


def test_a_long_dataset_is_streamed_and_each_epoch_uses_each_row_once(monkeypatch):
    monkeypatch.setattr(rbm.data, "WINDOW_ROWS", 16)
    dataset, seen = tf.data.Dataset.from_tensor_slices((BITS, WEIGHTS)), []
    whole, parts = binary(), binary()
    train(whole, dataset, iters=6, callback=lambda batch_weight, **_: seen.append(batch_weight))
    epochs = np.reshape(seen, (2, 24))
    assert all(len(set(epoch)) == 24 for epoch in epochs) and (epochs[0] != epochs[1]).any()
    state = train(parts, dataset, iters=2)
    train(parts, dataset.batch(5), iters=4, state=state)
    assert_same(parts, whole)


def test_an_endless_reshuffled_dataset_goes_on_exactly(monkeypatch):
    monkeypatch.setattr(rbm.data, "WINDOW_ROWS", 16)
    monkeypatch.setattr(rbm.arrays, "BLOCK_ENTRIES", 192)

    def dataset():
        return tf.data.Dataset.from_tensor_slices(BITS).shuffle(30, seed=1).repeat().batch(4)

    whole, parts, data = binary(), binary(), dataset()
    train(whole, dataset(), iters=9)
    train(parts, data, iters=6, state=train(parts, data, iters=3))
    assert_same(parts, whole)


def test_an_endless_dataset_is_still_endless_behind_a_filter(monkeypatch):
    monkeypatch.setattr(rbm.data, "WINDOW_ROWS", 16)
    monkeypatch.setattr(rbm.arrays, "BLOCK_ENTRIES", 192)
    rows = tf.data.Dataset.from_tensor_slices(BITS).repeat()
    kept = rows.filter(lambda _: True).batch(4)
    plain, filtered = binary(), binary()
    assert rbm.data.Data(filtered.visible, kept, None, "pcd").endless  # Or training would hang.
    train(plain, rows.batch(4), iters=9)
    train(filtered, kept, iters=9)
    assert_same(filtered, plain)


def test_the_default_optimizer_moves_a_plain_model_like_a_centered_one(eager_updates):
    plain, v = random_model(rbm.Potts, rbm.dReLU), rbm.onehot_encode(CODES[:8], 3)
    centered = rbm.center(plain)
    for model in (plain, centered):
        state = train(model, v, iters=0, damping=0, rescale=False, average=False, batch_size=8)
        for _ in range(3):
            if model is centered:
                rbm.recenter(model, model.offset_v, model.total_mean_h_from_v(v))
            train(model, v, iters=1, state=state)
    assert_allclose(plain.log_likelihood(v), centered.log_likelihood(v), atol=1e-6)


def test_sample_weights_count_like_repeats():
    model = rbm.BinaryRBM(3, 2)
    train(model, [[1, 1, 0], [0, 0, 1]], sample_weight=[3, 1], iters=4000, chains=64, steps=5)
    assert_allclose(np.exp(model.log_likelihood([[1, 1, 0], [0, 0, 1]])), [0.75, 0.25], atol=0.1)


def test_a_second_call_compiles_nothing(monkeypatch):
    monkeypatch.setattr(compiler, "_MAX_OPERATIONS", np.inf)  # Earlier tests may have filled it.
    train(binary(), BITS, iters=2, optimizer=SGD(0.1), l2_weights=0.1, progress=True)
    monkeypatch.setattr(engine, "_Program", None)
    misses = compiler._cache.operations
    options = {"steps": 3, "l2_weights": 0.2, "callback": lambda **_: None, "progress": True}
    model = binary(1)
    train(model, BITS[:19], iters=5, optimizer=SGD(0.0), seed=3, **options)
    assert compiler._cache.operations == misses
    assert_same(model, binary(1))


class Halving(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.5 ** tf.cast(step, tf.float32)


class Scaled(SGD):
    def __init__(self, factor=1.0):
        super().__init__(1.0)
        self.factor = factor

    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, self.factor * gradient)


def without_decay_of_fields():
    optimizer = keras.optimizers.AdamW(0.1, weight_decay=0.5)
    optimizer.exclude_from_weight_decay(var_names=["theta"])
    return optimizer


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.optimizers.RMSprop(
            keras.optimizers.schedules.CosineDecay(0.1, 3), global_clipnorm=0.1
        ),
        lambda: SGD(0.1, momentum=0.9, gradient_accumulation_steps=2),
        lambda: keras.optimizers.Muon(0.1),
        lambda: SGD(Halving()),
        lambda: Scaled(0.3),
        without_decay_of_fields,
    ],
)
def test_optimizers_and_schedules_act_as_they_do_in_keras(make):
    model, expected, reference = binary(), binary(), make()

    variables = [keras.Variable(x.numpy(), name=x.name[:-2]) for x in expected.leaves()]

    def follow(gradient, **_):
        reference.apply(gradient.leaves(expected), variables)

    train(model, BITS, iters=4, optimizer=make(), callback=follow)
    assert_same(model, expected.structure().view(variables), atol=1e-5)
    assert not np.allclose(model.w, binary().w)


def test_loss_scaling_changes_nothing():
    plain, scaled = binary(), binary()
    train(plain, BITS, iters=3, optimizer=SGD(0.1))
    train(scaled, BITS, iters=3, optimizer=keras.optimizers.LossScaleOptimizer(SGD(0.1)))
    assert_same(scaled, plain, atol=1e-6)


def test_a_callback_can_steer_and_stop_training():
    model, seen = binary(), []

    def callback(iteration, model, optimizer, **_):
        seen.append((iteration, model.w.numpy()))
        optimizer.learning_rate = 0.0
        return iteration == 6

    state = train(model, BITS, iters=50, optimizer=SGD(0.1), callback=callback, callback_every=3)
    assert [iteration for iteration, _ in seen] == [3, 6] and state.position == (1, 24)
    assert_array_equal(seen[0][1], seen[1][1])


def test_the_progress_bar_shows_the_pseudolikelihood(capsys, monkeypatch):
    import tqdm

    monkeypatch.setattr(
        rbm.training.methods, "progress_bar", lambda _, total, *__: tqdm.tqdm(total=total)
    )
    train(binary(), BITS, iters=3, progress=True)
    assert "pseudolikelihood=-" in capsys.readouterr().err


def test_bfloat16_products_stay_near_float32():
    gradients = []
    for bfloat16 in (False, True):
        options = {"steps": 0, "bfloat16": bfloat16, "chains": BITS[:8]}
        train(
            binary(),
            BITS,
            iters=1,
            callback=lambda gradient, **_: gradients.append(gradient.w),
            **options,
        )
    assert 0 < abs(gradients[0] - gradients[1]).numpy().max() < 5e-3


def test_divergence_keeps_the_last_finite_parameters():
    model, replay = binary(), binary()
    with pytest.raises(rbm.DivergenceError, match="learning rate") as caught:
        train(model, BITS, iters=200, optimizer=SGD(100.0), l2_weights=1.0)
    done = caught.value.state.iteration
    assert 10 < done < 30 and f"update {done + 1}" in str(caught.value)
    train(replay, BITS, iters=done, optimizer=SGD(100.0), l2_weights=1.0)
    assert_same(model, replay)
    assert 1e35 < abs(model.w.numpy()).max() < np.inf


def test_standardized_training_with_units_that_never_vary():
    model = random_model(rbm.Potts, rbm.Binary, rbm.StandardizedRBM, dtype="float32")
    model.hidden.theta.assign([-200, 0])  # And a hidden unit that never fires.
    codes = np.c_[np.zeros(30), BITS[:, :2]]
    train(model, codes, sample_weight=WEIGHTS, iters=1000, damping=0.5)
    assert_array_equal(model.scale_v[0], 1)
    assert np.isfinite(model.log_likelihood(rbm.onehot_encode(codes, 3))).all()


def test_eta_stays_inside_its_range_when_the_gradient_points_out():
    model = rbm.RBM(rbm.pReLU(eta=[0.999]), rbm.Binary(shape=1))
    train(model, np.full((8, 1), 5.0), iters=1, optimizer=Adam(0.1))
    assert 0.999 < model.visible.eta[0] < 1
    assert np.isfinite([model.log_partition(), model.sample_v_from_v([1.0])[0]]).all()


@pytest.mark.parametrize(("white", "border"), [(1, 0.25), (255, 0)])
def test_gaussian_units_train_on_images_with_a_constant_border(white, border):
    rng = np.random.default_rng(0)
    images = np.full((512, 4, 4), border, float)
    images[:, 1:3, 1:3] = rng.choice([0.3, 0.7], (512, 1, 1)) + 0.1 * rng.normal(size=(512, 2, 2))
    images *= white
    model = rbm.initialize(rbm.RBM(rbm.Gaussian(shape=(4, 4)), rbm.Binary(shape=4)), images, seed=0)
    before = model.log_likelihood(images).numpy().mean()
    rbm.pcd(model, images, seed=0, progress=False)
    assert model.log_likelihood(images).numpy().mean() > before + 0.5


@pytest.mark.parametrize(
    ("unit", "data", "options", "message"),
    [
        (rbm.Binary, 255 * BITS, {}, "0 or 1.*got 255"),
        (rbm.Binary, BITS / 2, {}, "0 or 1.*got 0.5"),
        (rbm.Spin, BITS, {}, "-1 or 1.*got 0"),
        (rbm.Potts, np.ones((5, 3, 3)), {}, r"one-hot.*got \[1.0, 1.0, 1.0\]"),
        (rbm.Potts, CODES + 1, {}, "from 0 to 2; got 3"),
        (rbm.Potts, CODES / 2, {}, "integer codes"),
        (rbm.ReLU, -BITS, {}, "at least 0"),
        (rbm.Gaussian, np.where(BITS, np.nan, 0), {}, "finite.*nan"),
        (rbm.Binary, BITS.T, {}, r"rows of shape \(3,\)"),
        (rbm.Binary, BITS[:0], {}, "at least one row"),
        (rbm.Binary, BITS.astype(str), {}, "numeric"),
        (rbm.Binary, pd.DataFrame([[0, 1, None]], dtype="Int64"), {}, "numeric"),
        (rbm.Binary, BITS[:4], {"sample_weight": (0, 0, 1, 1)}, "positive"),
        (rbm.Binary, BITS[:2], {"sample_weight": (np.inf, 1)}, "finite"),
        (rbm.Binary, BITS, {"sample_weight": (1, 1)}, r"shape \(30,\)"),
        (rbm.Binary, lambda slices: slices(np.r_[BITS, [[2, 0, 0]]]), {}, "0 or 1"),
        (rbm.Binary, lambda slices: slices((BITS, CODES[:, 0] + 1)), {}, "without labels"),
        (rbm.Binary, lambda slices: slices({"x": BITS}), {}, "dataset of tensors"),
        (rbm.Binary, lambda slices: slices(BITS), {"sample_weight": WEIGHTS}, "pairs"),
        (rbm.Binary, BITS, {"batch_size": 0}, "`batch_size`"),
        (rbm.Binary, BITS, {"l1_weights": -1}, "`l1_weights`"),
        (rbm.Binary, BITS, {"optimizer": 0.1}, "`optimizer`"),
        (rbm.Binary, BITS, {"chains": 2 * BITS}, "`chains`"),
        (rbm.Binary, BITS, {"moments": np.ones(3)}, "`moments`"),
        (rbm.Binary, BITS, {"bfloat16": True}, "float64"),
    ],
)
def test_bad_input_is_an_error_before_any_update(unit, data, options, message):
    model = random_model(unit, rbm.Gaussian, rbm.StandardizedRBM)
    before = oracles.values(model)
    with pytest.raises(ValueError, match=message):
        train(
            model, data(tf.data.Dataset.from_tensor_slices) if callable(data) else data, **options
        )
    assert oracles.unchanged(model, before)


def test_a_resumed_run_takes_a_new_learning_rate(tmp_path):
    train(binary(), BITS, iters=2, optimizer=SGD(0.5), checkpoint=tmp_path / "run.h5")
    state = train(binary(), BITS, iters=3, optimizer=SGD(0.125), checkpoint=tmp_path / "run.h5")
    assert (state.iteration, float(state.optimizer.learning_rate.numpy())) == (3, 0.125)


def test_an_averaging_optimizer_is_refused_rather_than_ignored():
    with pytest.raises(ValueError, match="use_ema"):
        train(binary(), BITS, optimizer=SGD(use_ema=True))


def test_hidden_units_differ_even_if_the_first_call_took_no_step():
    model = rbm.BinaryRBM(3, 2)
    train(model, BITS, iters=2, state=train(model, BITS, iters=0))
    assert not np.allclose(model.w[:, 0], model.w[:, 1])


def test_a_checkpoint_of_another_run_is_refused(tmp_path):
    same = {"data": BITS, "iters": 4, "optimizer": "sgd", "checkpoint": tmp_path / "run.h5"}
    train(binary(), **same)
    for change, message in [
        ({"data": 1 - BITS}, "other `data`"),
        ({"data": tf.data.Dataset.from_tensor_slices(1 - BITS)}, "other `data`"),
        ({"sample_weight": WEIGHTS}, "sample_weight"),
        ({"l2_weights": 0.1}, "l2_weights"),
        ({"seed": 1}, "seed"),
        ({"iters": 2}, "more than `iters`"),
        ({"optimizer": SGD(0.5)}, "another learning rate"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(binary(), **same | change)
    assert train(binary(), **same | {"data": BITS[::-1], "iters": 6}).iteration == 6
    assert train(binary(), **same).iteration == 6  # The first stage of a restarted script.


def test_going_on_keeps_weights_and_moments_or_asks_for_them():
    whole, parts, given = binary(), binary(), {"sample_weight": WEIGHTS, "moments": [[0.3] * 3]}
    train(whole, BITS, iters=20, **given)
    state = train(parts, BITS, iters=7, **given)
    train(parts, BITS.astype(float), iters=13, state=state)
    assert_same(parts, whole)
    with pytest.raises(ValueError, match="sample_weight"):
        train(parts, 1 - BITS, state=state)
    with pytest.raises(ValueError, match="moments"):
        train(parts, 1 - BITS, state=state, sample_weight=WEIGHTS)


def test_the_default_model_is_the_average_of_the_plain_models():
    model, twin = (random_model(rbm.Binary, rbm.Binary, rbm.CenteredRBM) for _ in range(2))
    seen = []
    state = train(model, BITS, iters=30)

    def keep(model, **_):
        seen.append(np.concatenate([np.ravel(x) for x in model.plain().leaves()]))

    train(twin, BITS, iters=30, average=False, callback=keep)
    keep(model)
    weights = [np.prod(np.arange(t, t + 9.0)) for t in range(1, 31)]
    assert_allclose(seen[-1], np.average(seen[:-1], 0, weights), atol=1e-9)
    model.w.assign(model.w + 5)  # A change between calls is kept.
    train(model, BITS, iters=1, state=state)
    assert np.min(model.w) > 3
