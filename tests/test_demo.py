import re
import types

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score

from tf_energy import demo


def test_demo_learns_checks_and_exports(capsys, served, tmp_path):
    demo.main(["--export-dir", str(tmp_path)])
    printed = capsys.readouterr()
    assert "train:" in printed.err and "Certificate" in printed.out
    for model in ("monotone lattice ensemble", "logistic regression"):
        assert float(re.search(rf"{model} +\S+ +(\S+)", printed.out)[1]) > 0.97
    assert "Monotonicity: 0 violations" in printed.out

    x, benign = load_breast_cancer(return_X_y=True, as_frame=True)
    x.columns = x.columns.str.replace(" ", "_")
    logits = served.predict(tmp_path / "1", x.to_dict("list"))["logits"]
    assert roc_auc_score(1 - benign, logits) > 0.97


def test_the_sweep_sees_a_violation():
    model = types.SimpleNamespace(decision_function=lambda x: (x["a"] * x["b"]).to_numpy())
    x = pd.DataFrame({"a": [0, 20], "b": [1, -2]})
    np.testing.assert_allclose(demo.sweep(model, x, "a", "increasing"), [[1] * 20, [-2] * 20])
    np.testing.assert_allclose(demo.sweep(model, x, "a", "decreasing"), [[-1] * 20, [2] * 20])
