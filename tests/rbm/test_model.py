import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

from tests.rbm import oracles
from tests.rbm.oracles import DISCRETE, KINDS, UNITS, name, random_model
from tf_energy import rbm


def some_states(layer, count=4):
    return layer.sample_from_inputs(np.zeros((count, *layer.shape)), seed=0).numpy()


@pytest.mark.parametrize("visible", UNITS, ids=name)
def test_every_pair_of_units_against_brute_force(visible, eager):
    for index, hidden in enumerate(UNITS):
        kind = KINDS[(index + UNITS.index(visible)) % 3]
        model = random_model(visible, hidden, kind, ((2,), (1,)), seed=index)
        v, (h, measure) = some_states(model.visible), oracles.grid(model.hidden)
        table = oracles.energy_table(model, v, h)
        p = np.exp(measure - table - logsumexp(measure - table, 1, keepdims=True))
        assert_allclose(model.energy(v[:, None], h), table, atol=1e-10)
        assert_allclose(model.free_energy(v), oracles.free_energy(model, v), atol=1e-7)
        assert_allclose(model.mean_h_from_v(v), np.tensordot(p, h, 1), atol=1e-7)
        if visible in DISCRETE or hidden in DISCRETE or visible is hidden is rbm.Gaussian:
            assert_allclose(model.log_partition(), oracles.visible_law(model)[2], atol=1e-6)


@pytest.mark.parametrize("kind", KINDS, ids=name)
def test_conditionals_both_ways_with_many_axes(kind, eager):
    model = random_model(rbm.Potts, rbm.xReLU, kind, ((2, 1), (1, 2)))
    h, v = some_states(model.hidden), oracles.grid(model.visible)[0]
    weights = np.exp(-oracles.energy_table(model, v, h))
    mean = np.tensordot((weights / weights.sum(0)).T, v, 1)
    assert_allclose(model.mean_v_from_h(h), mean)
    assert_allclose(model.var_v_from_h(h), mean * (1 - mean))
    assert_array_equal(model.mode_v_from_h(h), v[weights.argmax(0)])
    total = np.average(mean, 0, [1, 2, 3, 4])
    assert_allclose(model.total_meanvar_v_from_h(h, [1, 2, 3, 4]), [total, total * (1 - total)])

    mirror = rbm.mirror(model)
    assert type(mirror) is kind and mirror.w.shape == (1, 2, 2, 1, 3)
    assert_allclose(mirror.energy(h, v[:4]), model.energy(v[:4], h))
    for method in ("mean", "var", "mode", "total_mean", "total_var"):
        expected = getattr(model, f"{method}_v_from_h")(h)
        assert_allclose(getattr(mirror, f"{method}_h_from_v")(h), expected)
    assert oracles.unchanged(mirror.mirror(), oracles.values(model))


@pytest.mark.parametrize("index", range(len(UNITS)))
def test_free_energy_gradient_matches_finite_differences(index):
    model = random_model(UNITS[index], UNITS[-1 - index], KINDS[index % 3], ((2,), (1,)))
    v, weights = some_states(model.visible), np.array([0.1, 0.2, 0.3, 0.4])
    gradient = model.free_energy_gradient(v, 7 * weights).leaves(model)
    assert len(gradient) == len(model.trainable_variables)
    for got, variable in zip(gradient, model.leaves(), strict=False):
        expected = oracles.finite_differences(
            lambda: weights @ oracles.free_energy(model, v), variable
        )
        assert_allclose(got, expected, atol=1e-6)


def test_a_tape_differentiates_the_compiled_log_likelihood():
    model = random_model(rbm.Binary, rbm.Spin)
    states = oracles.grid(model.visible)[0]
    with tf.GradientTape() as tape:
        value = tf.reduce_sum(model.log_likelihood(states[:3]))
        model.sample_v_from_v(states, 2)  # Sampling under a tape must not need gradients.
    expected = oracles.finite_differences(
        lambda: np.log(oracles.visible_law(model)[1][:3]).sum(), model.w
    )
    assert_allclose(tape.gradient(value, model.w), expected, atol=1e-7)


@pytest.mark.parametrize("kind", KINDS, ids=name)
@pytest.mark.parametrize("on_plain_model", [True, False])
def test_penalty_gradients_match_finite_differences(kind, on_plain_model):
    model = random_model(rbm.dReLU, rbm.Potts, kind, ((2,), (1,)))

    def penalty():
        target = rbm.unstandardize(model) if on_plain_model else model
        w = abs(target.w.numpy().reshape(2, 3))
        fields = np.sum(np.square([target.visible.theta_p, target.visible.theta_n]))
        return fields / 2 + 2 * w.sum() + 3 * (w**2).sum() / 2 + 4 * (w.sum(0) ** 2).sum() / 4

    zero = tf.nest.map_structure(tf.zeros_like, model.free_energy_gradient(np.ones(2)))
    strengths = {"l2_fields": 1, "l1_weights": 2, "l2_weights": 3, "l2l1_weights": 4}
    gradient = rbm.regularize(zero, model, regularize_unstandardized=on_plain_model, **strengths)
    for got, variable in zip(gradient.leaves(model), model.leaves(), strict=False):
        assert_allclose(got, oracles.finite_differences(penalty, variable), atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_arrays_lists_and_tensors_of_any_dtype_and_batch(dtype):
    model = random_model(rbm.Binary, rbm.Gaussian, dtype=dtype)
    v = oracles.grid(model.visible)[0]
    expected = oracles.free_energy(model, v)
    for form in (
        v,
        v.astype(bool),
        v.astype("uint8"),
        v.tolist(),
        tf.constant(v, "float32"),
        tf.Variable(v),
    ):
        got = model.free_energy(form)
        assert got.dtype == dtype
        assert_allclose(got, expected, atol=1e-5)
    assert_allclose(model.free_energy(v.reshape(2, 4, 3)), expected.reshape(2, 4), atol=1e-5)
    assert model.free_energy(v[0]).shape == () and model.free_energy(v[:0]).shape == (0,)
    in_graph = tf.function(
        model.free_energy, [tf.TensorSpec((None, None, 3), dtype)], autograph=False
    )
    assert_allclose(in_graph(v[None].astype(dtype)), expected[None], atol=1e-5)


def test_the_public_calls_trace_in_a_users_function_with_autograph():
    model = random_model(rbm.Potts, rbm.ReLU, rbm.CenteredRBM)
    v = some_states(model.visible)

    def calls(v):
        return [
            model.log_likelihood(v),
            model.log_pseudolikelihood(v, exact=True),
            model.log_pseudolikelihood(v, seed=0),
            model.hidden.sample_from_inputs(model.inputs_h_from_v(v), seed=0),
            rbm.metropolis(model, v, beta=0.5, steps=2, seed=0),
            rbm.raise_(model, v, nbetas=3, seed=0),
        ]

    traced = tf.function(calls, [tf.TensorSpec((None, 3, 3), tf.float64)])(v)
    for got, expected in zip(traced, calls(v), strict=True):
        assert_allclose(got, expected)


def test_results_do_not_depend_on_the_blocks(monkeypatch):
    model = random_model(rbm.Binary, rbm.Spin, sites=((9,), (8,)))
    v = some_states(model.visible, 300)
    whole = model.sample_v_from_v(v, 2, seed=0), model.free_energy(v), model.log_partition()
    monkeypatch.setattr(rbm.arrays, "BLOCK_ENTRIES", 1)
    parts = model.sample_v_from_v(v, 2, seed=0), model.free_energy(v), model.log_partition()
    for got, expected in zip(parts, whole, strict=True):
        assert_allclose(got, expected)


def test_log_partition_sums_the_smaller_layer_and_masks_the_last_block(monkeypatch):
    monkeypatch.setattr(rbm.arrays, "BLOCK_ENTRIES", 1)
    model = random_model(rbm.Binary, rbm.Potts, sites=((100,), (5,)))
    assert_allclose(model.log_partition(), log_z_of_binary_visible(model))


def log_z_of_binary_visible(model):
    h = oracles.grid(model.hidden)[0].reshape(-1, model.hidden.size)
    fields = model.visible.theta.numpy() + h @ model.w.numpy().reshape(-1, h.shape[1]).T
    return logsumexp(h @ model.hidden.theta.numpy().ravel() + np.logaddexp(0, fields).sum(1))


@pytest.mark.parametrize("coupling", [2.0, 1.0])
def test_a_gaussian_model_that_cannot_be_normalized_has_infinite_log_z(coupling):
    model = rbm.GaussianRBM(np.zeros(3), np.ones(3), np.zeros(3), np.ones(3), coupling * np.eye(3))
    assert model.log_partition() == np.inf


def test_log_partition_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match=r"2\^5000 states.*aise"):
        rbm.BinaryRBM(5000, 5000).log_partition()
    with pytest.raises(ValueError, match="discrete layer"):
        random_model(rbm.ReLU, rbm.Gaussian).log_partition()


@pytest.mark.parametrize(
    ("visible", "hidden", "kind"),
    [
        (rbm.Binary, rbm.Potts, rbm.RBM),
        (rbm.Spin, rbm.Gaussian, rbm.CenteredRBM),
        (rbm.Potts, rbm.dReLU, rbm.StandardizedRBM),
    ],
    ids=name,
)
def test_pseudolikelihood_against_the_joint_law(visible, hidden, kind):
    model = random_model(visible, hidden, kind, ((3, 1), (1,)))
    v, p, _ = oracles.visible_law(model)
    joint = p.reshape([model.visible.colors] * 3)
    sites = np.stack([np.log(joint / joint.sum(i, keepdims=True)).ravel() for i in range(3)], 1)
    assert_allclose(model.log_likelihood(v), np.log(p), atol=1e-7)
    assert_allclose(model.log_pseudolikelihood(v, exact=True), sites.mean(1), atol=1e-7)
    chosen = np.arange(len(v)) % 3
    assert_allclose(
        model.log_pseudolikelihood_sites(v, chosen), sites[range(len(v)), chosen], atol=1e-7
    )
    drawn = model.log_pseudolikelihood(np.repeat(v[1:2], 3072, 0), seed=0).numpy()
    assert_allclose(np.isclose(drawn[:, None], sites[1]).mean(0), 1 / 3, atol=0.03)


def test_named_constructors():
    rng = np.random.default_rng(0)
    a, b, w = rng.normal(size=3), rng.normal(size=2), rng.normal(size=(3, 2))
    v, h, gauge = np.array([1.0, 1.0, 1.0]), np.array([1.0, 1.0]), (a, b, 1 + a**2, 1 + b**2)
    fields, plain = -a @ v - b @ h, -v @ w @ h
    scaled = -((v - a) / gauge[2]) @ w @ ((h - b) / gauge[3])
    for model, units, energy in [
        (rbm.BinaryRBM(a, b, w), "Binary Binary", fields + plain),
        (rbm.SpinRBM(a, b, w), "Spin Spin", fields + plain),
        (rbm.CenteredBinaryRBM(a, b, w, a, b), "Binary Binary", fields - (v - a) @ w @ (h - b)),
        (rbm.BinaryStandardizedRBM(a, b, w, *gauge), "Binary Binary", fields + scaled),
        (rbm.SpinStandardizedRBM(a, b, w), "Spin Spin", fields + plain),
        (rbm.GaussianRBM(a, 2.0, b, 4.0, w), "Gaussian Gaussian", fields + plain + 3 + 4),
        (rbm.HopfieldRBM(a, b, np.full(2, 4.0), w), "Spin Gaussian", fields + plain + 4),
        (rbm.HopfieldRBM(a, w), "Spin Gaussian", -a @ v + plain + 1),
    ]:
        assert f"{name(type(model.visible))} {name(type(model.hidden))}" == units
        assert_allclose(model.energy(v, h), energy)
    sized = rbm.BinaryRBM(3, 2)
    assert sized.dtype == tf.float32 and not sized.w.numpy().any()
    assert_allclose(sized.log_partition_zero_weight(), 5 * np.log(2), rtol=1e-6)


def test_potts_and_gumbel_convert_both_ways():
    model = random_model(rbm.Potts, rbm.Binary, rbm.CenteredRBM)
    gumbel = rbm.potts_to_gumbel(model)
    assert type(gumbel.visible) is rbm.PottsGumbel and type(gumbel.hidden) is rbm.Binary
    assert type(rbm.gumbel_to_potts(gumbel).visible) is rbm.Potts
    assert oracles.unchanged(gumbel, oracles.values(model))


def test_bad_arguments():
    layer, model = rbm.Binary(shape=3), rbm.BinaryRBM(3, 2)
    for call, message in [
        (lambda: rbm.RBM(3, 2), "a layer"),
        (lambda: rbm.RBM(layer, layer), "other than"),
        (lambda: rbm.metropolis([0, 1, 0], model), "`model` of metropolis"),
        (lambda: rbm.cold_metropolis([0, 1, 0], model), "`model` of cold_metropolis"),
        (lambda: rbm.potts_to_gumbel(layer), "an RBM"),
        (lambda: rbm.regularize(model, model), "`gradient`"),
        (lambda: rbm.RBM(rbm.Binary(np.zeros(2, "float32")), rbm.Binary(np.zeros(2))), "dtype="),
        (lambda: rbm.BinaryRBM(3, 2, np.zeros((2, 3))), r"\(3, 2\)"),
        (lambda: rbm.BinaryStandardizedRBM(3, 2, scale_v=0), "positive"),
        (lambda: model.free_energy(np.zeros((3, 2))), r"`v`.*\(3,\)"),
        (lambda: model.log_likelihood([0, 255, 0]), "0 or 1"),
        (lambda: model.log_pseudolikelihood_sites([[0, 1, 0]], [3]), "`sites`"),
        (lambda: model.mirror().sample_v_from_v([0, 1], steps=-1), "`steps`"),
        (lambda: random_model(rbm.ReLU, rbm.Spin).log_pseudolikelihood([1, 1, 1]), "discrete"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match=r"\.theta\.assign"):
        model.visible.theta = np.ones(3)


def test_a_model_stands_for_its_layers_and_weights():
    plain, v, h = rbm.BinaryRBM((2, 3), 2, np.ones((2, 3, 2))), np.ones((2, 3)), np.ones(2)
    centered, scaled = rbm.CenteredRBM(plain, 0.5, 0.25), rbm.StandardizedRBM(plain, scale_h=4)
    plain.w.assign(2 * plain.w)
    models = plain, rbm.StandardizedRBM(plain), rbm.RBM(centered), centered, scaled
    assert [float(model.energy(v, h)) for model in models] == [-24, -24, -24, -9, -6]


def test_gradients_pass_through_a_padded_batch_but_not_through_samples():
    model, v = rbm.BinaryRBM(3, 2, np.ones((3, 2))), tf.ones((3, 3), tf.float64)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(v)
        energy, drawn = model.free_energy(v), model.sample_h_from_v(v)
    assert_allclose(tape.gradient(energy, v), np.full((3, 3), -2 / (1 + np.exp(-3))))
    assert tape.gradient(drawn, [v, model.w]) == [None, None]


def test_a_subclass_of_binary_units_keeps_its_own_cgf():
    class Doubled(rbm.Binary):
        def _cgfs(self, inputs):
            return 2 * super()._cgfs(inputs)

    assert_allclose(Doubled(shape=3).cgf(), 6 * np.log(2), rtol=1e-6)


def test_a_layer_made_from_a_shape_follows_the_dtype_of_the_other():
    model = rbm.RBM(rbm.Binary(theta=np.zeros(6)), rbm.Gaussian(shape=(3,)))
    assert model.free_energy(np.ones(6)).dtype == model.hidden.gamma.dtype == "float64"


def test_a_standardized_model_refuses_a_layer_that_left_its_range():
    visible = rbm.Gaussian(shape=2)
    visible.gamma.assign([0, 1])
    with pytest.raises(ValueError, match="gamma"):
        rbm.StandardizedRBM(visible, rbm.Binary(shape=2))
