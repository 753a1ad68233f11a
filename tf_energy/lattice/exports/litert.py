"""`to_litert`: the model's own scorer, behind inputs that LiteRT's built-in operators can read."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from pathlib import Path
from typing import cast

import numpy as np
import tensorflow as tf
from keras import ops

from tf_energy._checks import require_extra
from tf_energy._files import atomic_path
from tf_energy._losses import Link
from tf_energy._runtime import require_tensorflow
from tf_energy.lattice.exports.answers import Answers, Columns
from tf_energy.lattice.exports.pieces import cut, input_dtype, is_looked_up
from tf_energy.lattice.premade.calibrators import GRAPH
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.fitted import Curve
from tf_energy.lattice.spec.scorer import rounded_up
from tf_energy.serving import ServingSpec, saved_model
from tf_energy.serving.signatures import PREDICT, signatures_of

_USUAL_ROWS = 16


def to_litert(model: object, path: str | os.PathLike[str]) -> None:
    """Writes a model as a `.tflite` file of built-in operators. Needs the `litert` extra.

    Its signature has the inputs and the output of `to_onnx`, in float32; categories that
    are integers of 2^24 or more come as int64. LiteRT cannot trim or fold text, so a category must
    come as in training, or in lower, upper or title case, with at most one space at each end.

    Args:
        model: A fitted lattice estimator, a premade model, or a fitted search over either.
        path: The file to write. It appears only once LiteRT has given the model's own answers.

    Raises:
        TypeError: `model` is none of those.
        ValueError: LiteRT disagrees with the model.

    Example:
        >>> from tf_energy import lattice
        >>> table = {"debt": [0.1, 0.5, 0.9], "home": ["own", "rent", "own"]}
        >>> config = lattice.configs.CalibratedLinearConfig()
        >>> lattice.to_litert(lattice.premade.from_data(config, table, [0, 1, 1]), "risk.tflite")
    """
    require_tensorflow("to_litert")
    answers = dataclasses.replace(Answers.of("to_litert", model), quantiles=None)
    require_extra("to_litert", "litert", "ai_edge_litert")
    from ai_edge_litert.interpreter import Interpreter

    spec = _serving_spec(answers)
    with tempfile.TemporaryDirectory() as folder:
        signatures = {PREDICT: signatures_of(spec)[PREDICT]}
        saved_model.write(Path(folder), signatures, spec.variables, spec.resources)
        contents = tf.lite.TFLiteConverter.from_saved_model(folder).convert()
    runner = Interpreter(model_content=contents).get_signature_runner(PREDICT)

    def run(columns: Columns) -> np.ndarray:
        return runner(**columns)[answers.name]

    answers.check(run, cast(Columns, spec.example), 1e-4)
    with atomic_path(path) as partial:
        partial.write_bytes(contents)


def _serving_spec(answers: Answers) -> ServingSpec:
    fitted, example = answers.fitted, answers.trial_columns()
    tables = {}
    for feature in fitted.features:
        column = example[feature.name]
        if feature.is_text:
            codes = _spellings(feature)
            pairs = tf.lookup.KeyValueTensorInitializer([*codes], [*codes.values()], None, tf.int64)
            tables[feature.name] = tf.lookup.StaticHashTable(pairs, -1)
            example[feature.name] = np.array([t if t in codes else "" for t in column], object)
        elif _has_long_ids(feature):
            example[feature.name] = np.nan_to_num(column).astype(np.int64)
        else:
            example[feature.name] = column.astype(np.float32)
    score = fitted.scoring(_USUAL_ROWS, "float32", GRAPH)

    def predict(columns: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        # The converter does not know the rank of what a table finds.
        encoded = [
            tf.cast(tf.reshape(tables[f.name].lookup(columns[f.name]), [-1]), tf.float32)
            if f.is_text
            else _encode_numbers(f, columns[f.name])
            for f in fitted.features
        ]
        for at, feature in enumerate(fitted.features):
            if feature.missing_flag:
                is_set = tf.abs(tf.cast(columns[feature.missing_flag], tf.float32)) > 0
                encoded[at] = tf.where(is_set, np.nan, encoded[at])
        values = fitted.link.inverse(tf.transpose(score(tf.stack(encoded))), ops)
        if fitted.link is Link.LOGIT:
            values = tf.concat([1 - values, values], axis=1)
        values = tf.gather(values, answers.order, axis=1) if answers.order else values
        return {answers.name: values[:, 0] if answers.is_flat else values}

    inputs = {name: tf.TensorSpec([None], column.dtype) for name, column in example.items()}
    return ServingSpec(inputs, predict, [], example, resources=list(tables.values()))


def _spellings(feature: Feature) -> dict[str, int]:
    known = list(map(str, feature.known.spellings))
    texts = [*known, *map(str.upper, known), *map(str.title, known), *map(str.capitalize, known)]
    texts = [padded for text in texts for padded in (text, f" {text}", f"{text} ", f" {text} ")]
    return {text: code for text in texts if (code := feature.known.code(text)) is not None}


def _encode_numbers(feature: Feature, column: tf.Tensor) -> tf.Tensor:
    """Returns numbers as they are, and the codes of numeric categories."""
    if not feature.vocabulary:
        return column
    if _has_long_ids(feature):
        ids = np.array(feature.vocabulary, input_dtype(feature)).astype(np.int64)
        matches = tf.cast(tf.equal(column[:, None], ids), tf.float32)
        return tf.reduce_sum(matches * np.arange(1, len(ids) + 1), axis=1) - 1
    pieces = cut(feature, [Curve(0, feature.keypoints, feature.keypoints, np.array([-1.0]))])
    reached = tf.cast(column[:, None] >= rounded_up(pieces.edges, np.dtype("float32")), tf.int32)
    return tf.gather(pieces.bases[0].astype(np.float32), tf.reduce_sum(reached, axis=1))


def _has_long_ids(feature: Feature) -> bool:
    """Whether the categories are unordered integers that float32 would merge."""
    ids = [abs(category) for category in feature.vocabulary if isinstance(category, int)]
    is_whole = len(ids) == len(feature.vocabulary) and not feature.steps
    return is_looked_up(feature) or (is_whole and max(ids, default=0) >= 2**24)
