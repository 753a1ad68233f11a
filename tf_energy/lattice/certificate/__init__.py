"""Proofs, from the weights, that a model obeys its rules."""

from tf_energy.lattice.certificate.certify import certify, certify_for_export
from tf_energy.lattice.certificate.records import (
    Certificate,
    Entry,
    Facts,
    Scope,
    Span,
    Status,
    facts_of,
)
from tf_energy.lattice.certificate.signals import affine_limits

__all__ = [
    "Certificate",
    "Entry",
    "Facts",
    "Scope",
    "Span",
    "Status",
    "affine_limits",
    "certify",
    "certify_for_export",
    "facts_of",
]
