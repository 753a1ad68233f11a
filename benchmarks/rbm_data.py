"""The workloads of the RBM benchmarks. Imports only NumPy, so that the peers can use it too."""

import gzip
from pathlib import Path
from typing import NamedTuple

import numpy as np

BATCH = 128
LEARNING_RATE = 0.01
SWEEPS = 100
SCORED_ROWS = 10_000
AMINO_ACIDS = "-ACDEFGHIKLMNPQRSTVWY"


class Workload(NamedTuple):
    """A data set, and the hidden units and Gibbs sweeps to train on it with."""

    data: str
    hidden: int
    steps: int

    @property
    def potts(self) -> bool:
        return self.data != "mnist"

    def rows(self, folder: Path) -> np.ndarray:
        """Pixels as float32, or sequences as integer codes."""
        return (
            mnist(folder, "train")[:SCORED_ROWS]
            if self.data == "mnist"
            else family(folder, self.data)
        )


WORKLOADS = {
    "binary 784 x 500, 1 step": Workload("mnist", 500, 1),
    "binary 784 x 500, 10 steps": Workload("mnist", 500, 10),
    "Potts 53 x 21 x 100, 10 steps": Workload("kunitz_PF00014", 100, 10),
    "binary 784 x 64, 1 step": Workload("mnist", 64, 1),
    "binary 784 x 2000, 1 step": Workload("mnist", 2000, 1),
    "Potts 31 x 21 x 300, 3 steps": Workload("ww_PF00397", 300, 3),
}
BINARY, BINARY_10, POTTS = list(WORKLOADS)[:3]


def mnist(folder: Path, split: str) -> np.ndarray:
    """Binarized digits, `(n, 784)`."""
    with np.load(folder / "images" / "mnist.npz") as archive:
        return np.unpackbits(archive[split], axis=1).astype(np.float32)


def family(folder: Path, name: str) -> np.ndarray:
    """An alignment with one line for each sequence, as codes `(n, sites)`."""
    text = gzip.decompress((folder / "alignments" / f"{name}.fasta.gz").read_bytes()).decode()
    sequences = [line for line in text.splitlines() if not line.startswith(">")]
    return np.array([list(map(AMINO_ACIDS.index, sequence)) for sequence in sequences])
