"""`to_sql`: a model as one query.

The query has stages, each a SELECT on the one before: inputs, curves, the steps of lattice axes,
scores and the link. Users' text reaches it only through SQLGlot's quoting.
"""

from __future__ import annotations

import collections
import dataclasses
import json
import math
import statistics
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from tf_energy._checks import check_choice, invalid
from tf_energy._losses import Link
from tf_energy._tables import TIMES
from tf_energy._tables.categories import SPACES
from tf_energy.lattice.exports.answers import Answers
from tf_energy.lattice.exports.pieces import Spellings, cut, is_looked_up
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.fitted import Curve, FittedModel, Term
from tf_energy.lattice.spec.scorer import distinct_curves

# Engines plan a query of this size in seconds, and the time grows faster than the size.
MAX_WEIGHTS = 40_000
# PostgreSQL allows 1,664 columns in a SELECT, and SQLite 2,000.
MAX_COLUMNS = 1_600
# SQLite's parser overflows on brackets that are nested more deeply.
MAX_RANK = 12
# Inner columns stand beside the table's own, so their names must be nobody else's.
_INNER = "tf_energy_"


@dataclasses.dataclass(frozen=True)
class _Dialect:
    """How one engine spells what SQL leaves open.

    Attributes:
        name: SQLGlot's name for it.
        number: A column as a float64, NULL for any gap.
        seconds: A time or a duration as seconds.
        least: The function for the smallest of some values.
        greatest: That for the largest.
        fence: Keeps the engine from copying a stage's expressions into every place that uses them.
    """

    name: str
    number: str = "NULLIF(CAST({0} AS DOUBLE PRECISION), CAST('NaN' AS DOUBLE PRECISION))"
    seconds: str = "CAST(EXTRACT(EPOCH FROM {0}) AS DOUBLE PRECISION)"
    least: str = "LEAST"
    greatest: str = "GREATEST"
    fence: str = ""

    def identifier(self, name: str) -> str:
        from sqlglot import exp

        return exp.to_identifier(_without_nul(name), quoted=True).sql(self.name)

    def literal(self, value: str | float) -> str:
        from sqlglot import exp

        return exp.convert(_without_nul(value) if isinstance(value, str) else value).sql(self.name)


_POSTGRES = _Dialect("postgres", fence=" OFFSET 0")
_DIALECTS = {
    "duckdb": _Dialect("duckdb", seconds="epoch({0})"),
    "sqlite": _Dialect(
        "sqlite",
        number="CASE WHEN trim({0}) <> '' THEN CAST({0} AS REAL) END",
        seconds="strftime('%s', {0}) + (strftime('%f', {0}) - strftime('%S', {0})) + 0.0",
        least="min",
        greatest="max",
        fence=" LIMIT -1 OFFSET 0",
    ),
    "postgres": _POSTGRES,
    "postgresql": _POSTGRES,
}


def to_sql(model: object, table: str | Sequence[str], dialect: str = "duckdb") -> str:
    """Returns a query for all rows and columns of a table, with the model's answer added.

    A regression adds `prediction`. Two classes add `probability`, which is `predict_proba`'s second
    column; the query's first line names its class. If the rules speak of the other class, they add
    its `probability_<label>` too. More classes add the likeliest as `prediction`, and a
    `probability_<label>` for each. NULL is a gap.

    Args:
        model: A fitted lattice estimator, a premade model, or a fitted search over either.
        table: The name of a table or view with a column for each feature, or `(schema, name)`.
        dialect: `"duckdb"`, `"sqlite"` or `"postgres"`.

    Returns:
        One SELECT statement.

    Raises:
        TypeError: `model` is none of those.
        ValueError: The model is too large for a query.

    Example:
        >>> import duckdb, numpy as np, pandas as pd
        >>> from tf_energy import lattice
        >>> loans = pd.DataFrame({"debt": np.arange(40.0), "home": ["own", "rent"] * 20})
        >>> config = lattice.configs.CalibratedLinearConfig()
        >>> model = lattice.premade.from_data(config, loans, np.arange(40) ** 2)
        >>> duckdb.from_df(loans).query("loans", lattice.to_sql(model, "loans")).columns
        ['debt', 'home', 'prediction']
    """
    answers = Answers.of("to_sql", model)
    fitted = answers.fitted
    engine = _DIALECTS[check_choice("dialect", "to_sql", dialect, _DIALECTS)]
    parts = list(table) if isinstance(table, list | tuple) else [table]
    if not parts or not all(isinstance(part, str) and part for part in parts):
        raise invalid("table", "to_sql", "a name, or a tuple of a schema and a name", table)

    stages = _score_stages(fitted, engine)
    outputs = _outputs(answers, engine, stages)
    names = [feature.name for feature in fitted.features]
    if taken := [name for name in names if name.lower() in map(str.lower, outputs)]:
        raise invalid("model", "to_sql", "without a feature that is named as an output", taken)
    folded = collections.Counter(name.lower() for name in names)
    if engine.name != "postgres" and (alike := [n for n in names if folded[n.lower()] > 1]):
        allowed = f"without features whose names differ only in case, which {dialect} ignores"
        raise invalid("model", "to_sql", allowed, alike)
    query = _assemble(
        engine, ".".join(engine.identifier(str(part)) for part in parts), stages, outputs
    )
    if len(answers.order) == 2:
        # JSON escapes the line breaks that would end the comment.
        label = json.dumps(fitted.classes[answers.order[1]], default=str)
        return f"-- The probability of {label}\n{query}"
    return query


def _score_stages(fitted: FittedModel, engine: _Dialect) -> list[dict[str, str]]:
    """Returns name -> expression for each stage. The last has a score for each unit."""
    terms = fitted.terms
    curves = {curve: f"{_INNER}c{index}" for index, curve in enumerate(distinct_curves(terms))}
    _check_size(terms)
    used = sorted({curve.feature for curve in curves})
    inputs = {f"{_INNER}x{f}": _input(fitted.features[f], fitted.features, engine) for f in used}
    calibrated = {
        name: _curve(fitted.features[curve.feature], curve, f"{_INNER}x{curve.feature}")
        for curve, name in curves.items()
    }

    # Along an axis, a lattice is its first vertex plus each difference times a step from 0 to 1.
    steps: dict[str, str] = {}

    def steps_of(curve: Curve, size: int) -> list[str]:
        name = curves[curve]
        clipped = f"{engine.least}({engine.greatest}({name} - {{}}, 0), 1)"
        new = {f"{name}_{at}": clipped.format(at) for at in range(size - 1)}
        steps.update(new := new if size > 2 else {name: name})
        return list(new)

    sums = [[_number(start)] for start in fitted.intercept]
    for term in terms:
        if term.values is None:
            sums[term.unit] += steps_of(term.curves[0], 2)
            continue
        differences = np.asarray(term.values, float)
        for axis in range(differences.ndim):
            differences = np.diff(differences, axis=axis, prepend=0)
        axes = [steps_of(*each) for each in zip(term.curves, differences.shape, strict=True)]
        lattice = (
            _simplex(differences, axes, engine) if term.simplex else _nested(differences, axes)
        )
        sums[term.unit].append(lattice)

    units = [f"{_INNER}s{unit}" for unit in range(len(sums))]
    stages = [inputs, calibrated, steps, dict(zip(units, map(_sum, sums), strict=True))]
    scores = list(units)
    for curve in fitted.output_curves:
        scores[curve.feature] = _curve(Feature("sum", curve.keypoints), curve, units[curve.feature])
    for function, bound in zip((engine.greatest, engine.least), fitted.bounds, strict=True):
        if math.isfinite(bound):
            scores = [f"{function}({score}, {_number(bound)})" for score in scores]
    if fitted.offset is not None:
        offset = _raw_number(fitted.features[fitted.offset], engine)
        scores = [f"{score} + {offset}" for score in scores]
    return [*filter(None, stages), {f"{_INNER}z{unit}": z for unit, z in enumerate(scores)}]


def _check_size(terms: Sequence[Term]) -> None:
    shapes = [(2,) if term.values is None else term.values.shape for term in terms]
    steps = {
        c: n - 1
        for t, s in zip(terms, shapes, strict=True)
        for c, n in zip(t.curves, s, strict=True)
    }
    weights = sum(map(math.prod, shapes)) + sum(len(curve.outputs) for curve in steps)
    sizes = {
        "weights": (weights, MAX_WEIGHTS),
        "curves and lattice steps": (sum(steps.values()), MAX_COLUMNS),
        "features in one lattice": (max(map(len, shapes), default=0), MAX_RANK),
    }
    for what, (size, most) in sizes.items():
        if size > most:
            raise ValueError(
                f"The model is too large for a query: it has {size:,} {what}, and a query takes "
                f'{most:,}. Fit it with interactions="pairs" or "none" (for a premade model, with '
                "fewer or smaller lattices), merge rare categories, or use lattice.to_onnx."
            )


def _outputs(answers: Answers, engine: _Dialect, stages: list[dict[str, str]]) -> dict[str, str]:
    """Returns the added columns by name, and appends any stages that the link needs."""
    fitted, scores = answers.fitted, list(stages[-1])
    if fitted.ordered:
        scores = ["0", *(f"({_sum(scores[: unit + 1])})" for unit in range(len(scores)))]
    if fitted.link is Link.LOGIT:
        return _two_classes(answers, [f"1 / (1 + {_exp(way + scores[0])})" for way in ("", "-")])
    if fitted.link is not Link.SOFTMAX:
        values = [_exp(score) if fitted.link is Link.LOG else score for score in scores]
        names = [f"prediction_{unit}" for unit in range(len(values))]
        return dict(zip(names if len(names) > 1 else ["prediction"], values, strict=True))

    def stage(letter: str, expressions: Iterable[str]) -> list[str]:
        stages.append({f"{_INNER}{letter}{n}": each for n, each in enumerate(expressions)})
        return list(stages[-1])

    *scores, top = stage("l", [*scores, f"{engine.greatest}({', '.join(scores)})"])
    odds = stage("e", [_exp(f"({score} - {top})") for score in scores])
    chances = [f"{each} / ({_sum(odds)})" for each in odds]
    if len(chances) == 2:
        return _two_classes(answers, chances)
    labels = fitted.classes or range(len(chances))
    best = [
        (f"{each} = 1", engine.literal(label)) for each, label in zip(odds, labels, strict=True)
    ]
    named = {f"probability_{label}": each for label, each in zip(labels, chances, strict=True)}
    return {"prediction": _case(best), **named}


def _two_classes(answers: Answers, chances: Sequence[str]) -> dict[str, str]:
    if answers.order != [1, 0]:
        return {"probability": chances[1]}
    return {"probability": chances[0], f"probability_{answers.fitted.classes[1]}": chances[1]}


def _assemble(
    engine: _Dialect, table: str, stages: Sequence[Mapping[str, str]], outputs: Mapping[str, str]
) -> str:
    """Chains the stages. Each may read the table's columns through the alias `source`."""

    def listed(columns: Mapping[str, str]) -> str:
        return ",".join(f"\n  {value} AS {name}" for name, value in columns.items())

    named = {engine.identifier(name): value for name, value in outputs.items()}
    if engine.name == "duckdb":
        # DuckDB would turn a subquery for each row into a join, so the columns are carried along.
        query, inner = f"SELECT * FROM {table}", ""
        for stage in [*stages, named]:
            query = f"SELECT source.*{inner},{listed(stage)}\nFROM ({query}) AS source"
            inner = f" EXCLUDE ({', '.join(stage)})"
        return query

    def chained(columns: str) -> str:
        names = [f"{_INNER}stage{index}" for index in range(len(stages))]
        sources = ["", *(f"\nFROM {name}" for name in names)]
        selects = [
            f"{name} AS (SELECT{listed(stage)}{source}{engine.fence})"
            for name, stage, source in zip(names, stages, sources, strict=False)
        ]
        return "(WITH " + ",\n".join(selects) + f"\nSELECT{columns}{sources[-1]})"

    if engine.name == "postgres":
        scored = f"CROSS JOIN LATERAL {chained(listed(named))} AS scored"
        return f"SELECT source.*, scored.*\nFROM {table} AS source {scored}"
    if len(named) == 1:
        (name,) = named
        return f"SELECT source.*, {chained(listed(named))} AS {name}\nFROM {table} AS source"
    # SQLite has no LATERAL, but the argument of a table function may read the row.
    array = chained(f" json_array(json_array({', '.join(named.values())}))")
    read = {name: f"json_extract(scored.value, '$[{at}]')" for at, name in enumerate(named)}
    return f"SELECT source.*,{listed(read)}\nFROM {table} AS source, json_each({array}) AS scored"


def _input(feature: Feature, features: Sequence[Feature], engine: _Dialect) -> str:
    """A feature's number or NULL, or its piece if it is looked up."""
    value = _piece(feature, engine) if is_looked_up(feature) else _raw_number(feature, engine)
    if not feature.missing_flag:
        return value
    flag = next(each for each in features if each.name == feature.missing_flag)
    gap = "0" if is_looked_up(feature) else "NULL"
    return _case([(f"{_raw_number(flag, engine)} <> 0", gap)], value)


def _raw_number(feature: Feature, engine: _Dialect) -> str:
    # SQLite would read an unknown column without its table as a string.
    column = f"source.{engine.identifier(feature.name)}"
    if feature.kind == "duration" and engine.name == "sqlite":
        allowed = f"one with durations, as {feature.name!r} holds (or fit on a number of days)"
        raise invalid("dialect", "to_sql", allowed, engine.name)
    if feature.kind in TIMES:
        if feature.kind != "duration" and engine.name != "sqlite":  # They may be ISO 8601 text.
            column = f"CAST({column} AS {'TIMESTAMP' if feature.kind == 'time' else 'TIMESTAMPTZ'})"
        return engine.seconds.format(column)
    if feature.kind != "flag":
        return engine.number.format(column)
    text = f"lower(CAST({column} AS TEXT))"  # PostgreSQL casts no flag to a float.
    return _case(
        [(f"{text} IN ('true', '1', '1.0')", "1"), (f"{text} IN ('false', '0', '0.0')", "0")]
    )


def _piece(feature: Feature, engine: _Dialect) -> str:
    if feature.kind in ("zoned time", "duration"):  # Each engine spells these in its own way.
        parse = pd.Timedelta if feature.kind == "duration" else pd.Timestamp
        times = enumerate(map(parse, feature.vocabulary), 1)
        cases = [(_number(time.value / 1e9), str(piece)) for piece, time in times]
        return _case(cases, "0", of=_raw_number(feature, engine))

    def find(text: str, pieces: Mapping[str, int]) -> str:
        return _case(((engine.literal(key), str(piece)) for key, piece in pieces.items()), of=text)

    spellings = Spellings.of(feature)
    text = f"COALESCE(CAST(source.{engine.identifier(feature.name)} AS TEXT), '')"
    trim = "btrim" if engine.name == "postgres" else "trim"
    bare, capitals = f"{trim}({text}, {engine.literal(SPACES)})", spellings.capitals
    tries = [find(text, spellings.exact), find(bare, spellings.stripped)]
    if engine.name == "sqlite":  # It folds ASCII alone, and has no translate().
        patterns = []
        for key, piece in spellings.lowered.items():
            if not key.isascii():
                letters = (
                    f"[{c}{capitals.get(c, '')}]" if c in capitals or c in "*?[" else c for c in key
                )
                patterns.append((f"{bare} GLOB {engine.literal(''.join(letters))}", str(piece)))
        tries += [find(f"lower({bare})", spellings.lowered), _case(patterns)]
    else:  # lower() would depend on the database's locale.
        small = "".join(letter * len(others) for letter, others in capitals.items())
        large, small = engine.literal("".join(capitals.values())), engine.literal(small)
        tries.append(find(f"translate({bare}, {large}, {small})", spellings.lowered))
    return f"COALESCE({', '.join(each for each in tries if each != 'NULL')}, 0)"


def _curve(feature: Feature, curve: Curve, x: str) -> str:
    pieces = cut(feature, [curve])
    bases = list(map(_number, pieces.bases[0]))
    if is_looked_up(feature):
        # DuckDB would plan a join for each IN list.
        usual = statistics.mode(bases)
        cases = [(str(piece), base) for piece, base in enumerate(bases) if base != usual]
        return f"CAST({_case(cases, usual, of=x)} AS DOUBLE PRECISION)"
    slopes = pieces.rises[0] * pieces.scales
    lines = [
        f"{base} + {_number(slope)} * ({x} - {_number(start)})" if slope else base
        for base, slope, start in zip(bases, slopes, pieces.starts, strict=True)
    ]
    cases = [(f"{x} IS NULL", lines[0])]
    for edge, line, following in zip(pieces.edges[1:], lines[1:], lines[2:], strict=False):
        if line != following:
            # Of two equal tests, that with the rounder number is safe from an inexact parser.
            tests = f"{x} < {_number(edge)}", f"{x} <= {_number(np.nextafter(edge, -np.inf))}"
            cases.append((min(tests, key=len), line))
    return f"CAST({_case(cases, lines[-1])} AS DOUBLE PRECISION)"


def _nested(differences: np.ndarray, axes: Sequence[Sequence[str]]) -> str:
    """A multilinear lattice, by Horner's rule."""
    if not axes:
        return _number(float(differences))
    first, *others = (_nested(each, axes[1:]) for each in differences)
    steps = zip(axes[0], others, differences[1:], strict=True)
    return f"({_sum([first, *(f'{step} * {other}' for step, other, d in steps if d.any())])})"


def _simplex(differences: np.ndarray, axes: Sequence[Sequence[str]], engine: _Dialect) -> str:
    """A simplex lattice has the least of some steps where a multilinear one has their product."""
    summands = []
    for vertex, difference in np.ndenumerate(differences):
        steps = [axis[at - 1] for axis, at in zip(axes, vertex, strict=True) if at]
        least = [f"{engine.least}({', '.join(steps)})"] if len(steps) > 1 else steps
        summands.append(" * ".join([_number(difference), *least]))
    return f"({_sum(summands)})"


def _sum(summands: Sequence[str]) -> str:
    """In groups, since engines limit the depth of an expression."""
    if len(summands) <= 32:
        return " + ".join(summands)
    return _sum([f"({_sum(summands[at : at + 32])})" for at in range(0, len(summands), 32)])


def _case(cases: Iterable[tuple[str, str]], otherwise: str = "NULL", of: str = "") -> str:
    listed = "".join(f" WHEN {condition} THEN {value}" for condition, value in cases)
    return f"{f'CASE {of}'.rstrip()}{listed} ELSE {otherwise} END" if listed else otherwise


def _exp(x: str) -> str:
    """PostgreSQL fails where the result is out of range."""
    return f"exp({_case([(f'{x} < -700', '-700'), (f'{x} > 700', '700')], x)})"


def _number(value: float) -> str:
    """With an exponent, since DuckDB would read a DECIMAL."""
    text = repr(float(value))
    return text if "e" in text else f"{text}e0"


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise invalid("model", "to_sql", "free of NUL characters in names and categories", text)
    return text
