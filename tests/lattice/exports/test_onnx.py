import dataclasses
import json
import subprocess
import sys
import types

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.lattice.exports import drawn
from tf_energy import lattice
from tf_energy.lattice.exports import onnx_scoring
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.fitted import Curve, FittedModel, Term


def request(session, table):
    """The columns as the manual says to send them."""
    columns = {}
    for each in session.get_inputs():
        column = table[each.name]
        if each.type == "tensor(string)":
            columns[each.name] = column.map(str).where(column.notna(), "").to_numpy(object)
        elif each.type == "tensor(int64)":
            columns[each.name] = column.to_numpy(np.int64, na_value=-1)
        elif column.dtype.kind == "M":
            columns[each.name] = (column - pd.Timestamp(0)).dt.total_seconds().to_numpy()
        else:
            columns[each.name] = column.to_numpy(float, na_value=np.nan)
    return columns


def exported(model, path):
    lattice.to_onnx(model, path)
    session = onnxruntime.InferenceSession(path)
    return lambda table: session.run(None, request(session, table))[0]


@pytest.mark.parametrize("variant", [*drawn.VARIANTS, "many lattices"])
def test_raw_rows_score_as_in_python(variant, tmp_path):
    fitted = drawn.model(**drawn.VARIANTS.get(variant, {"cubes": 150, "units": 2}))
    run, table = exported(fitted, tmp_path / "model.onnx"), drawn.rows(1101, 1, later=True)
    expected = drawn.predict(fitted, table)
    if variant == "two classes":
        expected = np.hstack([1 - expected, expected])
    tolerance = 2e-6 if variant == "many lattices" else 1e-9
    for rows in (slice(None), slice(0), slice(2), *(slice(at, at + 1) for at in range(5))):
        np.testing.assert_allclose(run(table[rows]), expected[rows], tolerance, tolerance)
    model = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(model, full_check=True)
    assert {opset.domain for opset in model.opset_import} == {"", "ai.onnx.ml"}


@pytest.mark.parametrize("kind", ["search", "counts", "premade"])
def test_the_output_is_that_of_the_models_own_method(kind, tmp_path):
    model, table, expected = drawn.estimator(kind)
    got = exported(model, tmp_path / "model.onnx")(table)
    np.testing.assert_allclose(got, expected.astype(float), rtol=1e-5, atol=1e-5, strict=True)


TEXT = st.text("aAsSßſıİiσΣé1 \t\u3000.|\\", max_size=3)  # noqa: RUF001


@given(st.lists(TEXT, min_size=1, max_size=8, unique=True), st.lists(TEXT, max_size=8))
def test_any_text_finds_the_category_that_python_finds(tmp_path_factory, words, others):
    codes = np.arange(len(words), dtype=float)
    feature = Feature("word", codes, categorical=True, vocabulary=tuple(words))
    term = Term(0, (Curve(0, codes, codes, np.array([-1.0])),))
    run = exported(
        FittedModel((feature,), (term,), np.zeros(1)), tmp_path_factory.mktemp("m") / "m"
    )
    asked = [*words, *others, *(f"\t{word.swapcase()} " for word in words)]
    expected = [-1 if (code := feature.known.code(text)) is None else code for text in asked]
    assert run(pd.DataFrame({"word": asked}))[:, 0].tolist() == expected


def test_probabilities_come_in_the_order_of_the_estimators_classes(tmp_path):
    fitted, table = drawn.model(**drawn.VARIANTS["ordered"]), drawn.rows(5)
    search = types.SimpleNamespace(
        best_estimator_=types.SimpleNamespace(fitted_=fitted, classes_=np.array([1, 2, 3]))
    )
    got = exported(search, tmp_path / "model.onnx")(table)
    np.testing.assert_allclose(got, drawn.predict(fitted, table)[:, [1, 2, 0]], atol=1e-9)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == [1, 2, 3]
    assert [output.name for output in session.get_outputs()] == ["probabilities"]


def test_numbers_alone_load_without_a_warning(tmp_path, capfd):
    fitted, table = drawn.model(), drawn.rows(3)
    fitted = dataclasses.replace(fitted, terms=fitted.terms[:1])
    got = exported(fitted, tmp_path / "model.onnx")(table)
    np.testing.assert_allclose(got, drawn.predict(fitted, table))
    assert "onnxruntime" not in capfd.readouterr().err


def test_a_model_without_terms(tmp_path):
    run = exported(FittedModel(drawn.FEATURES, (), np.array([2.5])), tmp_path / "model.onnx")
    assert run(drawn.rows(3)).tolist() == [[2.5]] * 3


def test_a_file_that_disagrees_does_not_replace_the_old_one(tmp_path, monkeypatch):
    (path := tmp_path / "model.onnx").write_text("old")
    polynomials = onnx_scoring.centred_polynomials
    monkeypatch.setattr(
        onnx_scoring, "centred_polynomials", lambda terms: 1.001 * polynomials(terms)
    )
    with pytest.raises(ValueError, match="was not written"):
        lattice.to_onnx(drawn.model(), path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_refusals(tmp_path):
    with pytest.raises((TypeError, ValueError), match="fitted"):
        lattice.to_onnx(lattice.LatticeRegressor(), tmp_path / "m")
    feature = dataclasses.replace(drawn.FEATURES[0], name="predictions")
    with pytest.raises(ValueError, match=r"named as one of its outputs.*'predictions'"):
        lattice.to_onnx(FittedModel((feature,), (), np.zeros(1)), tmp_path / "m")


SCORE_ALONE = """
import json, sys
sys.modules.update(dict.fromkeys(["tensorflow", "keras", "tf_energy", "onnx", "pandas"]))
import onnxruntime
print(onnxruntime.InferenceSession(sys.argv[1]).run(None, json.loads(sys.argv[2]))[0].item())
"""


def test_the_file_scores_where_tensorflow_cannot_be_imported(tmp_path):
    fitted, row = drawn.model(), drawn.rows(1)
    lattice.to_onnx(fitted, path := tmp_path / "model.onnx")
    columns = request(onnxruntime.InferenceSession(path), row)
    sent = json.dumps({name: column.tolist() for name, column in columns.items()})
    printed = subprocess.check_output([sys.executable, "-I", "-c", SCORE_ALONE, path, sent])
    assert float(printed) == pytest.approx(drawn.predict(fitted, row).item())
