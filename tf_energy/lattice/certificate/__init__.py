"""Proofs, from the weights, that a model obeys its rules."""

from tf_energy.lattice.certificate.certify import certificate_assets, certify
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
    "certificate_assets",
    "certify",
    "facts_of",
]
