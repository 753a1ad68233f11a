import keras
import pytest

from tests.adanet.builders import Constant, Dense, constant_labels, search
from tf_energy import adanet, lattice


def test_layers_that_another_search_froze_are_refused():
    class Keeping(Dense):
        layer = keras.layers.Dense(1)

        def build_subnetwork(self, features):
            logits = self.layer(features["x"])
            return adanet.Subnetwork(logits, logits, 1.0)

    search([Keeping()]).train(constant_labels(1))
    with pytest.raises(ValueError, match="frozen by another estimator"):
        search([Keeping()]).train(constant_labels(1))


def test_a_mistyped_metric_fails_before_training():
    fitted = search([Constant("one", 1.0)], evaluator=adanet.Evaluator(constant_labels(1), "los"))
    with pytest.raises(ValueError, match=r"`metric_name`.*'average_loss'"):
        fitted.train(constant_labels(1))
    assert fitted.global_step == 0


def test_an_ensemblers_loss_must_be_a_function():
    with pytest.raises(ValueError, match="`loss`"):
        adanet.ensemble.ComplexityRegularizedEnsembler("sgd").build_train_op(None, 1.0, [])


@pytest.mark.parametrize(
    "options",
    [
        {"ensemblers": adanet.ensemble.MeanEnsembler()},
        {"ensemble_strategies": [adanet.ensemble.GrowStrategy]},
        {"adanet_loss_decay": 7},
    ],
)
def test_a_bad_argument_is_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
        search([Constant("one", 1.0)], **options)


@pytest.mark.parametrize("argument", ["evaluator", "report_materializer", "replay_config"])
def test_an_option_of_the_wrong_type_is_refused_before_training(argument):
    with pytest.raises(ValueError, match=f"`{argument}`"):
        search([Dense()], **{argument: [0]})


def test_a_columns_name_is_not_read_as_a_list_of_letters():
    with pytest.raises(ValueError, match=r"`feature_columns`.*a list.*'ab'"):
        adanet.simple_dnn.Generator("ab")
    with pytest.raises(ValueError, match=r"`feature_columns`.*a list.*'ab'"):
        lattice.estimators.CannedRegressor(lattice.configs.CalibratedLinearConfig(), "ab")
