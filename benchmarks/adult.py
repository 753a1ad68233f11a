"""The demo's flow on UCI Adult (Kohavi and Becker), with its string columns and empty cells."""

import argparse
from pathlib import Path

import pandas as pd

from tf_energy import demo

INCREASING = ("education_num", "capital_gain", "hours_per_week")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, help="holds adult_{train,test}.csv.gz, label last")
    parser.add_argument("--export-dir", help="keep the exported model in this folder")
    arguments = parser.parse_args()

    train, test = (pd.read_csv(arguments.data_dir / f"adult_{s}.csv.gz") for s in ("train", "test"))
    monotonicity = dict.fromkeys(INCREASING, "increasing")
    demo.run(train, test, train.columns[-1], monotonicity, arguments.export_dir)


if __name__ == "__main__":
    main()
