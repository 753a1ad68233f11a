import keras
import numpy as np
import tensorflow as tf

import tf_energy
from tests.adanet.builders import Constant, Dense, constant_labels, search
from tests.estimator.problems import PLAIN, batches, classification
from tf_energy import adanet, estimator


def test_only_the_winning_members_are_exported(tmp_path, served):
    features, labels = classification(8)
    fitted = search(
        [Dense("small", units=3), Dense("large", units=11)],
        head=estimator.BinaryClassHead(),
        replay_config=adanet.replay.Config([0]),
        export_subnetwork_logits=True,
    ).train(batches(features | {"unused": np.ones(8)}, labels))
    version = tf_energy.export(fitted, tmp_path)
    shapes = [shape for _, shape in tf.train.list_variables(f"{version}/variables/variables")]
    assert [4, 3] in shapes
    assert [4, 11] not in shapes
    own = next(fitted.predict(batches(features), yield_single_examples=False))
    outputs = served.predict(version, features)
    assert outputs.keys() == own.keys()
    np.testing.assert_allclose(outputs["probabilities"], own["probabilities"], atol=1e-6)
    member = served.predict(version, features, "subnetwork_logits")["t0_small"]
    np.testing.assert_allclose(member, own["logits"], atol=1e-6)
    assert {"serving_default", "classify", "regress"} <= set(served.warm_up(version))


def test_a_multi_head_ensemble_serves_every_head_and_extra_predictions(tmp_path, served):
    features, labels = classification(8)
    features["word"] = np.array(list("abababab"))
    heads = [
        estimator.MultiClassHead(3, label_vocabulary=list("abc"), name="kind"),
        estimator.RegressionHead(name="size"),
    ]
    fitted = adanet.Estimator(
        estimator.MultiHead(heads),
        adanet.simple_dnn.Generator(layer_size=2, initial_num_layers=1),
        2,
        [adanet.ensemble.MeanEnsembler(add_mean_last_layer_predictions=True)],
        force_grow=True,
        max_iterations=2,
        config=PLAIN,
    )
    data = batches(features, {"kind": features["word"], "size": labels})
    assert {"average_loss", "accuracy/kind"} <= set(fitted.train(data).evaluate(data))
    version = fitted.export_saved_model(tmp_path)
    own = next(fitted.predict(data, yield_single_examples=False))
    outputs = served.predict(version, features)
    np.testing.assert_allclose(
        outputs["mean_last_layer_size"], own["mean_last_layer_size"], atol=1e-6
    )
    np.testing.assert_array_equal(outputs["kind/classes"], own["kind", "classes"])
    rows = [{"x": features["x"][0].tolist(), "word": "a"}]
    classes, scores = served.classify(version, rows)
    assert classes.tolist() == [[b"a", b"b", b"c"]]
    np.testing.assert_allclose(scores, own["kind", "probabilities"][:1], atol=1e-6)
    np.testing.assert_allclose(
        served.regress(version, rows), own["size", "predictions"][0], atol=1e-6
    )


def test_bare_variables_in_a_users_ensembler_train_resume_and_export(tmp_path, served):
    class Scaler(adanet.ensemble.Ensembler):
        name = "scale"

        def build_ensemble(self, subnetworks):
            logits = keras.ops.multiply(subnetworks[0].logits, keras.Variable(1.0))
            return adanet.ensemble.MeanEnsemble(logits, subnetworks)

        def build_train_op(self):
            return keras.optimizers.SGD(0.1)

    def make():
        return search([Constant("two", 2.0)], steps=30, ensemblers=[Scaler()], model_dir=tmp_path)

    make().train(constant_labels(6).repeat())
    outputs = served.predict(make().export_saved_model(tmp_path / "export"), {"x": np.ones((1, 4))})
    np.testing.assert_allclose(outputs["predictions"], [[6]], 1e-5)
