"""Subnetworks, the builders that make them, and the generators that propose builders."""

from tf_energy.adanet.subnetwork.builders import Builder, Generator, SimpleGenerator, Subnetwork
from tf_energy.adanet.subnetwork.reports import MaterializedReport, Report
from tf_energy.estimator import TrainOpSpec

__all__ = [
    "Builder",
    "Generator",
    "MaterializedReport",
    "Report",
    "SimpleGenerator",
    "Subnetwork",
    "TrainOpSpec",
]
