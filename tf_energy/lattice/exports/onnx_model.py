"""The whole ONNX model: raw inputs and their categories, the scores, and the link."""

from __future__ import annotations

import collections
import json
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from scipy import special

from tf_energy._losses import Link
from tf_energy._tables.categories import SPACES
from tf_energy.lattice.exports import onnx_scoring
from tf_energy.lattice.exports.answers import Answers
from tf_energy.lattice.exports.onnx_graph import Declared, Graph, Value
from tf_energy.lattice.exports.pieces import Spellings, input_dtype, is_looked_up
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.quantiles import QuantileModel, in_order

# A larger pattern would overflow the memory that the regular expression engine allows itself.
_SPELLINGS_PER_PATTERN = 1000


def build(answers: Answers) -> onnx.ModelProto:
    """Returns the model that gives those answers."""
    fitted, output, order, is_flat = answers.fitted, answers.name, answers.order, answers.is_flat
    inputs = {feature.name: (input_dtype(feature), ["rows"]) for feature in fitted.features}
    graph = Graph([*inputs, output, "quantiles"])
    rows = graph("Shape", fitted.features[0].name)
    columns = _columns(graph, fitted.features, rows)
    if answers.quantiles:
        return _with_quantiles(graph, inputs, columns, rows, *answers.quantiles)
    scores = onnx_scoring.scores(graph, fitted, columns, rows)
    width = len(fitted.intercept) + fitted.ordered
    if fitted.link is Link.LOGIT:
        scores, width = graph("Sigmoid", graph("Mul", scores, [[-1.0], [1.0]])), 2
    elif fitted.link is Link.LOG:
        scores = graph("Exp", scores)
    if order != sorted(order):
        scores = graph("Gather", scores, order)
    values = graph("Squeeze", scores, [0]) if is_flat else graph("Transpose", scores)
    if fitted.link is Link.SOFTMAX:
        values = graph("Softmax", values)
    shape: list[int | str] = ["rows"] if is_flat else ["rows", width]
    model = graph.model(inputs, {output: (values, (float, shape))})
    if order:
        labels = [fitted.classes[position] for position in order]
        onnx.helper.set_model_props(model, {"classes": json.dumps(labels, default=str)})
    return model


def _with_quantiles(
    graph: Graph,
    inputs: Mapping[str, Declared],
    columns: Sequence[Value],
    rows: Value,
    model: QuantileModel,
    levels: np.ndarray,
) -> onnx.ModelProto:
    """The median as `"predictions"`, and `"quantiles"` at some levels."""
    mixed = graph("MatMul", model.mixing, onnx_scoring.scores(graph, model.parts, columns, rows))
    anchors = graph.split(mixed, len(model.slopes))
    ordered = in_order(anchors, lambda a, b: graph("Min", a, b), lambda a, b: graph("Max", a, b))

    def at(chosen: np.ndarray) -> Value:
        weights, constants = model.blend(special.logit(chosen))
        blended = graph("Add", graph("MatMul", weights, graph.join(ordered)), constants)
        return graph("Transpose", graph("Max", blended, float(model.floor)))

    outputs: dict[str, tuple[Value, Declared]] = {
        "predictions": (graph("Squeeze", at(np.array([0.5])), [1]), (float, ["rows"])),
        "quantiles": (at(levels), (float, ["rows", len(levels)])),
    }
    built = graph.model(inputs, outputs)
    onnx.helper.set_model_props(built, {"levels": json.dumps(levels.tolist())})
    return built


def _columns(graph: Graph, features: Sequence[Feature], rows: Value) -> list[Value]:
    """Each feature's numbers, or its pieces if it is looked up. Flagged rows become gaps."""
    columns = {feature.name: feature.name for feature in features}
    texts = {feature.name: Spellings.of(feature) for feature in features if feature.is_text}
    if texts:
        columns |= zip(texts, _look_up_text(graph, texts, rows), strict=True)
    for feature in features:
        if is_looked_up(feature) and not feature.is_text:
            ids = np.array(feature.vocabulary, input_dtype(feature)).astype(np.int64).tolist()
            pieces = {"keys_int64s": ids, "values_int64s": range(1, len(ids) + 1)}
            signed = graph.cast(feature.name, np.int64)
            columns[feature.name] = graph("LabelEncoder", signed, default_int64=0, **pieces)
        if feature.missing_flag:
            flagged = graph("Greater", graph("Abs", feature.missing_flag), 0.0)
            gap = 0 if is_looked_up(feature) else np.nan
            columns[feature.name] = graph("Where", flagged, gap, columns[feature.name])
    return list(columns.values())


def _look_up_text(graph: Graph, texts: Mapping[str, Spellings], rows: Value) -> list[Value]:
    """Looks text up as it is, and folds only what that misses, which is far slower."""
    found = [
        graph("LabelEncoder", name, keys_strings=[*s.exact], values_int64s=[*s.exact.values()])
        for name, s in texts.items()
    ]
    pieces = graph.join(found)

    def fold() -> Value:
        missed = graph("Squeeze", graph("NonZero", graph("Less", pieces, 0)), [0])
        # With its column's number in front of each text, one pattern serves all columns.
        numbers = np.array([f"{column}:" for column in range(len(texts))], object)
        pairs = zip(texts, found, strict=True)
        text = graph.join([graph("Compress", name, graph("Less", at, 0)) for name, at in pairs])
        text = graph("StringConcat", graph("Gather", numbers, graph("Div", missed, rows)), text)
        close = _match(graph, text, [(s.lowered, s.capitals) for s in texts.values()])
        if any(s.stripped for s in texts.values()):
            closer = _match(graph, text, [(s.stripped, {}) for s in texts.values()])
            close = graph("Where", graph("Greater", closer, 0), closer, close)
        return graph("ScatterElements", pieces, missed, close)

    any_missed = graph("Less", graph("ReduceMin", pieces), 0)
    joined = graph.choose(any_missed, fold, lambda: pieces)
    return graph.columns(joined, len(texts), rows)


def _match(
    graph: Graph, text: Value, columns: Sequence[tuple[Mapping[str, int], Mapping[str, str]]]
) -> Value:
    """The piece of each text or 0, given each column's spellings and capitals.

    ONNX can neither trim nor fold without a locale, and a pattern only says yes or no. So there is
    one for each binary digit of the answer, which lists the spellings where that digit is 1.
    """

    def any_of(letters: str) -> str:
        escaped = "".join(
            c if c.isascii() and c.isalnum() else f"\\x{{{ord(c):x}}}" for c in letters
        )
        return escaped if len(letters) == 1 else f"[{escaped}]"

    entries = [
        (column, "".join(any_of(c + capitals.get(c, "")) for c in spelling), piece)
        for column, (spellings, capitals) in enumerate(columns)
        for spelling, piece in spellings.items()
    ]
    patterns: dict[tuple[int, int], dict[int, list[str]]] = collections.defaultdict(dict)
    for index, (column, pattern, piece) in enumerate(entries):
        for digit in range(piece.bit_length()):
            if piece >> digit & 1:
                key = index // _SPELLINGS_PER_PATTERN, digit
                patterns[key].setdefault(column, []).append(pattern)
    total, spaces = graph("Expand", 0, graph("Shape", text)), any_of(SPACES) + "*"
    for (_, digit), listed in patterns.items():
        pattern = "|".join(
            f"{c}:{spaces}(?:{'|'.join(each)}){spaces}" for c, each in listed.items()
        )
        matches = graph.cast(graph("RegexFullMatch", text, pattern=pattern), np.int64)
        total = graph("Add", total, graph("Mul", matches, 2**digit))
    return total
