"""Protein and nucleic-acid families: from an alignment to contacts, mutants and new sequences."""

from tf_energy.rbm.sequences.alignment import Alignment
from tf_energy.rbm.sequences.couplings import contact_scores, effective_couplings, top_contacts
from tf_energy.rbm.sequences.family import fit_family, sample_sequences
from tf_energy.rbm.sequences.mutations import mutation_scores
from tf_energy.rbm.sequences.reading import read_alignment
from tf_energy.rbm.sequences.simulation import SimulatedFamily, simulate_family
from tf_energy.rbm.sequences.statistics import Agreement, Comparison, compare_statistics

__all__ = [
    "Agreement",
    "Alignment",
    "Comparison",
    "SimulatedFamily",
    "compare_statistics",
    "contact_scores",
    "effective_couplings",
    "fit_family",
    "mutation_scores",
    "read_alignment",
    "sample_sequences",
    "simulate_family",
    "top_contacts",
]
