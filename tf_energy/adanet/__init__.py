"""AdaNet: ensembles that grow one subnetwork at a time."""

from tf_energy.adanet import ensemble, replay, simple_dnn, subnetwork
from tf_energy.adanet.auto_ensemble import AutoEnsembleEstimator, AutoEnsembleSubestimator
from tf_energy.adanet.ensemble import Ensemble, MixtureWeightType, WeightedSubnetwork
from tf_energy.adanet.estimator import Estimator
from tf_energy.adanet.preprocessing import Preprocessing
from tf_energy.adanet.selection import Evaluator, ReportMaterializer
from tf_energy.adanet.subnetwork import Subnetwork
from tf_energy.estimator import Summary

__all__ = [
    "AutoEnsembleEstimator",
    "AutoEnsembleSubestimator",
    "Ensemble",
    "Estimator",
    "Evaluator",
    "MixtureWeightType",
    "Preprocessing",
    "ReportMaterializer",
    "Subnetwork",
    "Summary",
    "WeightedSubnetwork",
    "ensemble",
    "replay",
    "simple_dnn",
    "subnetwork",
]
