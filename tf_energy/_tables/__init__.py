"""The one table reader: columns by name, their kinds, and the canonical form of a category.

Only `_tables.lookup`, which matches categories inside a graph, imports TensorFlow.
"""

from tf_energy._tables.categories import Category, Vocabulary, as_text, canonical, count_categories
from tf_energy._tables.columns import TIMES, Column, ColumnLike, Kind, check_kind
from tf_energy._tables.reading import (
    Table,
    as_matrix,
    check_finite,
    check_weights,
    column_names,
    is_table,
    read,
    read_column,
    select,
)

__all__ = [
    "TIMES",
    "Category",
    "Column",
    "ColumnLike",
    "Kind",
    "Table",
    "Vocabulary",
    "as_matrix",
    "as_text",
    "canonical",
    "check_finite",
    "check_kind",
    "check_weights",
    "column_names",
    "count_categories",
    "is_table",
    "read",
    "read_column",
    "select",
]
