"""The public tables of the accuracy benchmark, with their splits and monotone features."""

import dataclasses
from pathlib import Path

import pandas as pd


@dataclasses.dataclass(frozen=True)
class Table:
    """Files whose last column is the label. With one file, every fifth row is held out."""

    files: tuple[str, ...]
    increasing: tuple[str, ...] = ()
    decreasing: tuple[str, ...] = ()
    regression: bool = False
    drop_duplicates: bool = False

    @property
    def monotonicity(self) -> dict[str, int]:
        return dict.fromkeys(self.increasing, 1) | dict.fromkeys(self.decreasing, -1)

    def load(self, folder: Path) -> list[tuple[pd.DataFrame, pd.Series]]:
        """Returns the features and labels of the training split and of the test split."""
        frames = [pd.read_csv(folder / name) for name in self.files]
        if len(frames) == 1:
            rows = (
                frames[0].drop_duplicates(ignore_index=True) if self.drop_duplicates else frames[0]
            )
            frames = [rows[rows.index % 5 != 0], rows[rows.index % 5 == 0]]
        return [(frame.iloc[:, :-1], frame.iloc[:, -1]) for frame in frames]


TABLES = {
    "compas": Table(
        ("compas_train.csv", "compas_test.csv"),
        ("priors_count", "juv_fel_count", "juv_misd_count", "juv_other_count"),
    ),
    "heart": Table(("heart_train.csv", "heart_test.csv"), ("trestbps", "chol")),
    "adult": Table(
        ("adult_train.csv.gz", "adult_test.csv.gz"),
        ("education_num", "capital_gain", "hours_per_week"),
    ),
    "credit": Table(("credit_default.csv.gz",), ("PAY_0",), ("LIMIT_BAL",)),
    "law": Table(("law_school.csv.gz",), ("lsat", "ugpa")),
    "auto_mpg": Table(
        ("auto_mpg_train.csv", "auto_mpg_test.csv"),
        decreasing=("displacement", "horsepower", "weight"),
        regression=True,
    ),
    "wine": Table(
        ("wine_quality.csv",),
        ("alcohol",),
        ("volatile_acidity",),
        regression=True,
        drop_duplicates=True,
    ),
}
