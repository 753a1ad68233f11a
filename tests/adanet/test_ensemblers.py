"""Ensemblers and strategies by themselves, on eager tensors."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.adanet.builders import Constant
from tf_energy import adanet
from tf_energy.adanet import ensemble


def member(seed, complexity=1.0, width=3, rows=(5,)):
    random = np.random.default_rng(seed)
    last_layer, logits = (
        tf.constant(random.normal(size=(*rows, n)), "float32") for n in (width, 2)
    )
    return adanet.Subnetwork(last_layer, logits, complexity)


@given(
    st.sampled_from(list(adanet.MixtureWeightType)),
    st.sampled_from([(5,), (5, 4)]),
    st.integers(0, 99),
)
def test_logits_and_penalty_follow_equation_4(kind, rows, seed):
    members = [member(seed, 2.0, 3, rows), member(seed + 1, 5.0, 4, rows)]
    ensembler = ensemble.ComplexityRegularizedEnsembler(
        None, kind, "random_normal", adanet_lambda=0.1, adanet_beta=0.01
    )
    built = ensembler.build_ensemble(members[1:], members[:1])
    weights = [each.weight.numpy() for each in built.weighted_subnetworks]
    assert weights[1].shape == {"scalar": (), "vector": (2,), "matrix": (4, 2)}[kind]
    terms = [
        m.last_layer.numpy() @ w if kind == "matrix" else m.logits.numpy() * w
        for m, w in zip(members, weights, strict=True)
    ]
    np.testing.assert_allclose(built.logits, sum(terms), atol=1e-6)
    np.testing.assert_allclose(built.weighted_subnetworks[0].logits, terms[0], atol=1e-6)
    penalty = 0.21 * abs(weights[0]).sum() + 0.51 * abs(weights[1]).sum()
    assert float(built.complexity_regularization) == pytest.approx(penalty, rel=1e-5)
    assert built.subnetworks == members


@pytest.mark.parametrize(("kind", "start"), [("scalar", 1 / 3), ("vector", 1 / 3), ("matrix", 0)])
def test_default_weights(kind, start):
    built = ensemble.ComplexityRegularizedEnsembler(mixture_weight_type=kind).build_ensemble(
        [member(0)], [member(1), member(2)]
    )
    for each in built.weighted_subnetworks:
        np.testing.assert_allclose(each.weight, start)
    assert not built.bias.trainable


def test_warm_start_keeps_weights_and_keeps_the_bias_unless_pruned():
    ensembler = ensemble.ComplexityRegularizedEnsembler(warm_start_mixture_weights=True)
    first, second, third = map(member, range(3))
    previous = ensembler.build_ensemble([first, second])
    previous.weighted_subnetworks[1].weight.assign(7.0)
    previous.bias.assign([1.0, 2.0])
    for kept, weights, bias in [
        ([first, second], [0.5, 7, 1 / 3], [1, 2]),
        ([second], [7, 0.5], 0),
    ]:
        built = ensembler.build_ensemble([third], kept, previous_ensemble=previous)
        np.testing.assert_allclose([w.weight.numpy() for w in built.weighted_subnetworks], weights)
        np.testing.assert_array_equal(built.bias, bias)


@pytest.mark.parametrize(("non_negative", "expected"), [(False, -1.1), (True, 0.0)])
@pytest.mark.parametrize(
    "optimizer", [keras.optimizers.SGD(1.0), lambda: keras.optimizers.SGD(1.0)]
)
def test_a_train_op_run_by_hand(optimizer, non_negative, expected):
    ensembler = ensemble.ComplexityRegularizedEnsembler(
        optimizer, adanet_beta=0.1, non_negative=non_negative
    )
    built = ensembler.build_ensemble([member(0)])
    weight = built.weighted_subnetworks[0].weight
    ensembler.build_train_op(built, lambda: 2 * weight, [weight]).train_op()
    assert weight.numpy() == pytest.approx(expected)


def test_each_head_has_its_own_weights_and_mean():
    def two_heads(one, other):
        logits = {"b": one.logits, "a": other.logits}
        return adanet.Subnetwork({"b": one.last_layer, "a": other.last_layer}, logits, 2.0)

    members = [two_heads(member(0), member(1)), two_heads(member(2), member(3))]
    built = ensemble.ComplexityRegularizedEnsembler(adanet_lambda=0.1).build_ensemble(members)
    assert set(built.bias) == set(built.weighted_subnetworks[0].weight) == {"a", "b"}
    assert float(built.complexity_regularization) == pytest.approx(4 * 0.2 * 0.5)
    mean = ensemble.MeanEnsembler(add_mean_last_layer_predictions=True).build_ensemble(members)
    np.testing.assert_allclose(mean.logits["a"], (member(1).logits + member(3).logits) / 2)
    np.testing.assert_allclose(mean.logits["a"], built.logits["a"], atol=1e-6)
    expected = (member(0).last_layer + member(2).last_layer) / 2
    np.testing.assert_allclose(mean.predictions["mean_last_layer_b"], expected)


def test_strategies():
    a, b, old = (Constant(name, 0) for name in ("a", "b", "old"))
    for strategy, expected in [
        (ensemble.SoloStrategy, [("a_solo", [a], None), ("b_solo", [b], None)]),
        (ensemble.GrowStrategy, [("a_grow", [a], [old]), ("b_grow", [b], [old])]),
        (ensemble.AllStrategy, [("all", [a, b], [old])]),
    ]:
        candidates = strategy().generate_ensemble_candidates([a, b], [old])
        assert candidates == [ensemble.Candidate(*fields) for fields in expected]


def test_argument_lists_are_those_of_adanet():
    def names(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY)

    for kind in (
        ensemble.Ensembler,
        ensemble.MeanEnsembler,
        ensemble.ComplexityRegularizedEnsembler,
    ):
        assert names(kind.build_ensemble) == (
            "self subnetworks previous_ensemble_subnetworks features labels logits_dimension "
            "training iteration_step summary previous_ensemble previous_iteration_checkpoint"
        )
        assert names(kind.build_train_op) == (
            "self ensemble loss var_list labels iteration_step summary previous_ensemble"
        )
    assert names(ensemble.ComplexityRegularizedEnsembler) == (
        "optimizer mixture_weight_type mixture_weight_initializer warm_start_mixture_weights "
        "model_dir adanet_lambda adanet_beta use_bias name"
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ensemble.ComplexityRegularizedEnsembler(adanet_lambda=-1), "`adanet_lambda`"),
        (lambda: ensemble.ComplexityRegularizedEnsembler(None, "tensor"), "'scalar', 'vector'"),
        (lambda: ensemble.ComplexityRegularizedEnsembler(3), "`optimizer`"),
        (lambda: ensemble.MeanEnsembler().build_ensemble([]), "at least one"),
        (lambda: adanet.Subnetwork(1, {"a": 1}, 1), "`last_layer`"),
        (lambda: adanet.Subnetwork(1, 1, None), "`complexity`"),
        (
            lambda: ensemble.MeanEnsembler("m", True).build_ensemble(
                [member(0), member(0, width=4)]
            ),
            "`last_layer`.*one shape",
        ),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
