import keras
import numpy as np
import pytest

from tests.lattice.tables import credit, credit_config, worst_violation
from tf_energy import adanet, estimator, lattice


@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")
def test_a_grown_ensemble_is_proved_monotone_until_a_mixture_weight_turns_negative(tmp_path):
    table, labels = credit()
    table = table.astype({"age": float})  # It is swept through fractions below.
    search = adanet.Estimator(
        estimator.RegressionHead(),
        lattice.subnetworks.Generator(credit_config(), table, labels),
        max_iteration_steps=40,
        ensemblers=[adanet.ensemble.ComplexityRegularizedEnsembler("adam", non_negative=True)],
        force_grow=True,
        max_iterations=2,
        seed=0,
    ).train(estimator.Arrays(table, labels))
    certificate = lattice.certify(search)
    proved = [
        e for e in certificate.entries if e.rule == "monotonicity" and e.scope == "end to end"
    ]
    assert certificate.ok and len(proved) == 4, certificate

    def predict(rows):
        blocks = search.predict(estimator.Arrays(rows), yield_single_examples=False)
        return keras.ops.concatenate([block["predictions"] for block in blocks])

    assert worst_violation(predict, table[:16]) <= 1e-6
    search.model.save(tmp_path / "grown.keras")
    loaded = keras.saving.load_model(tmp_path / "grown.keras")
    assert lattice.certify(loaded).ok
    weights = loaded.layers[-1].mixture_weights
    assert len(weights) == 2 and np.min([weight.numpy() for weight in weights]) > 0
    weights[0].assign(-1)
    assert not lattice.certify(loaded).ok
