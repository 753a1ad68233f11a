import re
import types
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score

from tf_energy import demo


def test_demo_learns_checks_and_exports(capsys, served, tmp_path):
    demo.main(["--export-dir", str(tmp_path)])
    printed = capsys.readouterr().out
    for model in ("LatticeClassifier", "logistic regression"):
        assert float(re.search(rf"{model} +\S+ +(\S+)", printed)[1]) > 0.97
    assert re.search(r"LatticeClassifier .* 0 of 12", printed) and "Certificate" in printed
    pages = re.findall(r"^  (docs/\S+|tutorials/)", printed, re.MULTILINE)
    assert pages and all((Path(__file__).parent.parent / page).exists() for page in pages)

    x, benign = load_breast_cancer(return_X_y=True, as_frame=True)
    x.columns = x.columns.str.replace(" ", "_")
    logits = served.predict(tmp_path / "1", x.to_dict("list"))["logits"]
    assert roc_auc_score(1 - benign, logits) > 0.97


def test_the_sweep_sees_a_violation():
    model = types.SimpleNamespace(decision_function=lambda x: (x["a"] * x["b"]).to_numpy())
    x = pd.DataFrame({"a": [0, 20], "b": [1, -2]})
    np.testing.assert_allclose(demo.sweep(model, x, "a", "increasing"), [[1] * 20, [-2] * 20])
    np.testing.assert_allclose(demo.sweep(model, x, "a", "decreasing"), [[-1] * 20, [2] * 20])


def test_the_verdict_names_the_winner_and_allows_for_chance():
    noise = np.tile([1.0, -1.0], 50)
    assert re.fullmatch(r"logistic .* 0.100 .*: no more than chance.", demo.verdict(noise + 0.1, 0))
    assert re.fullmatch(r"Lattice.* 0.300 .*: more than chance.", demo.verdict(noise - 0.3, 0))
