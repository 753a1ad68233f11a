"""Ensembles, the ensemblers that learn them, and the strategies that group subnetworks."""

from tf_energy.adanet.ensemble.ensemblers import Ensembler, MeanEnsemble, MeanEnsembler
from tf_energy.adanet.ensemble.mixture import Mixture, MixtureWeightType
from tf_energy.adanet.ensemble.strategies import (
    AllStrategy,
    Candidate,
    GrowStrategy,
    SoloStrategy,
    Strategy,
)
from tf_energy.adanet.ensemble.weighted import (
    ComplexityRegularized,
    ComplexityRegularizedEnsembler,
    ConvexEnsembler,
    WeightedSubnetwork,
)
from tf_energy.adanet.subnetwork import Ensemble
from tf_energy.estimator import TrainOpSpec

__all__ = [
    "AllStrategy",
    "Candidate",
    "ComplexityRegularized",
    "ComplexityRegularizedEnsembler",
    "ConvexEnsembler",
    "Ensemble",
    "Ensembler",
    "GrowStrategy",
    "MeanEnsemble",
    "MeanEnsembler",
    "Mixture",
    "MixtureWeightType",
    "SoloStrategy",
    "Strategy",
    "TrainOpSpec",
    "WeightedSubnetwork",
]
