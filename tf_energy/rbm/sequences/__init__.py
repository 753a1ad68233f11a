"""Protein and nucleic-acid families: from an alignment to contacts, mutants and new sequences."""

from tf_energy.rbm.sequences.alignment import Alignment
from tf_energy.rbm.sequences.contacts import (
    contact_precision,
    contact_scores,
    effective_couplings,
    predict_contacts,
    top_contacts,
)
from tf_energy.rbm.sequences.family import fit_family, sample_sequences, unit_importance
from tf_energy.rbm.sequences.mutations import mutation_scores, score_variants
from tf_energy.rbm.sequences.reading import read_alignment
from tf_energy.rbm.sequences.simulation import SimulatedFamily, simulate_family
from tf_energy.rbm.sequences.statistics import Agreement, Comparison, compare_statistics
from tf_energy.rbm.sequences.structures import Contacts, read_contacts

__all__ = [
    "Agreement",
    "Alignment",
    "Comparison",
    "Contacts",
    "SimulatedFamily",
    "compare_statistics",
    "contact_precision",
    "contact_scores",
    "effective_couplings",
    "fit_family",
    "mutation_scores",
    "predict_contacts",
    "read_alignment",
    "read_contacts",
    "sample_sequences",
    "score_variants",
    "simulate_family",
    "top_contacts",
    "unit_importance",
]
