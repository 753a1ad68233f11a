import numpy as np
import pandas as pd
import pytest
from ai_edge_litert.interpreter import Interpreter

from tests.lattice.exports import drawn
from tf_energy import lattice


@pytest.mark.parametrize("variant", ["two classes", "ordered"])
def test_raw_rows_score_as_in_python(variant, tmp_path):
    fitted, table = drawn.model(**drawn.VARIANTS[variant]), drawn.rows(50, 1)
    table.loc[:3, "home é"] = ["FÜR SICH", "own", "", "new"]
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
    np.testing.assert_allclose(got[:, -expected.shape[1] :], expected, atol=1e-4)
    np.testing.assert_allclose(got.sum(axis=1), 1, atol=1e-6)
