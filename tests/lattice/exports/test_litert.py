import sys

import numpy as np
import pandas as pd
import pytest
from ai_edge_litert.interpreter import Interpreter

from tests.lattice.exports import drawn
from tf_energy import lattice


def test_raw_rows_score_as_in_python(tmp_path):
    fitted, table = drawn.model(**drawn.VARIANTS["ordered"]), drawn.rows(50, 1)
    table.loc[:3, "home é"] = ["FÜR SICH ", " own", "", "new"]
    table.loc[:3, ["_0", "share", "grade"]] = np.nan
    lattice.to_litert(fitted, path := tmp_path / "model.tflite")

    sent = table.assign(at=(table["at"] - pd.Timestamp(0)).dt.total_seconds())
    dtypes = {f.name: object if f.is_text else np.float32 for f in fitted.features} | {
        "id": np.int64
    }
    sent = sent.astype({"day": str, "zoned": str})
    run = Interpreter(str(path)).get_signature_runner()
    got = run(**{name: sent[name].to_numpy(dtype) for name, dtype in dtypes.items()})[
        "probabilities"
    ]
    expected = drawn.predict(fitted, table)
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("levels", [["a", "b"], [2**24, 2**24 + 1]])
def test_a_classifier_on_categories_alone(levels, tmp_path):
    table = pd.DataFrame({"x": pd.Categorical(levels * 20)})
    model = lattice.LatticeClassifier(interactions="none").fit(table, ["no", "yes"] * 20)
    lattice.to_litert(model, path := tmp_path / "model.tflite")
    got = Interpreter(str(path)).get_signature_runner()(x=np.array(levels))["probabilities"]
    np.testing.assert_allclose(got, model.predict_proba(table[:2]), atol=1e-5)


def test_without_the_extra_it_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    config = lattice.configs.CalibratedLinearConfig()
    model = lattice.premade.from_data(config, {"x": [0.0, 1.0, 2.0]}, [1, 3, 2])
    with pytest.raises(ModuleNotFoundError, match=r"tf_energy\[litert\]"):
        lattice.to_litert(model, tmp_path / "model.tflite")
