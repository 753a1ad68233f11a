"""Restricted Boltzmann machines: units, models, gauges, training, sampling and likelihood."""

import importlib
from typing import TYPE_CHECKING

from tf_energy.rbm.annealing import ais, aise, anneal, raise_
from tf_energy.rbm.arrays import onehot_decode, onehot_encode
from tf_energy.rbm.constructors import (
    BinaryRBM,
    BinaryStandardizedRBM,
    CenteredBinaryRBM,
    GaussianRBM,
    HopfieldRBM,
    SpinRBM,
    SpinStandardizedRBM,
    gumbel_to_potts,
    potts_to_gumbel,
)
from tf_energy.rbm.diagnostics import History, SampleCheck, check_samples
from tf_energy.rbm.estimation import Estimate, Evidence, evidence
from tf_energy.rbm.files import load, save
from tf_energy.rbm.gauges import (
    center,
    center_from_data,
    center_hidden_from_data,
    center_visible_from_data,
    recenter,
    rescale_activations,
    rescale_hidden,
    rescale_hidden_activations,
    rescale_weights,
    restandardize,
    standardize,
    standardize_from_data,
    standardize_hidden_from_v,
    standardize_visible_from_data,
    uncenter,
    unstandardize,
    zerosum,
    zerosum_gradient,
)
from tf_energy.rbm.gradients import Gradient, regularize
from tf_energy.rbm.initialization import initialize, initialize_w
from tf_energy.rbm.keras_layer import KerasLayer
from tf_energy.rbm.layers import (
    Binary,
    Discrete,
    ExponentialFamily,
    Gaussian,
    Layer,
    Potts,
    PottsGumbel,
    ReLU,
    Spin,
    dReLU,
    nsReLU,
    pReLU,
    xReLU,
)
from tf_energy.rbm.metropolis_chains import (
    cold_metropolis,
    metropolis,
    metropolis_trajectory,
    sample_clamped,
)
from tf_energy.rbm.model import RBM, CenteredRBM, StandardizedRBM, mirror
from tf_energy.rbm.sequences import (
    Alignment,
    Contacts,
    SimulatedFamily,
    compare_statistics,
    contact_precision,
    contact_scores,
    effective_couplings,
    fit_family,
    mutation_scores,
    predict_contacts,
    read_alignment,
    read_contacts,
    sample_sequences,
    score_variants,
    simulate_family,
    top_contacts,
    unit_importance,
)
from tf_energy.rbm.serving import for_serving
from tf_energy.rbm.tempering import TemperedSamples, parallel_tempering, trajectory_tempering
from tf_energy.rbm.training import DivergenceError, PTTState, TrainingState, pcd, ptt
from tf_energy.rbm.truncated_normal import sample_truncated_normal, truncated_normal_meanvar

if TYPE_CHECKING:
    from tf_energy.rbm import plots as plots
    from tf_energy.rbm.probability import GibbsKernel, RBMDistribution
    from tf_energy.rbm.scikit import RBMTransformer

__all__ = [
    "RBM",
    "Alignment",
    "Binary",
    "BinaryRBM",
    "BinaryStandardizedRBM",
    "CenteredBinaryRBM",
    "CenteredRBM",
    "Contacts",
    "Discrete",
    "DivergenceError",
    "Estimate",
    "Evidence",
    "ExponentialFamily",
    "Gaussian",
    "GaussianRBM",
    "GibbsKernel",
    "Gradient",
    "History",
    "HopfieldRBM",
    "KerasLayer",
    "Layer",
    "PTTState",
    "Potts",
    "PottsGumbel",
    "RBMDistribution",
    "RBMTransformer",
    "ReLU",
    "SampleCheck",
    "SimulatedFamily",
    "Spin",
    "SpinRBM",
    "SpinStandardizedRBM",
    "StandardizedRBM",
    "TemperedSamples",
    "TrainingState",
    "ais",
    "aise",
    "anneal",
    "center",
    "center_from_data",
    "center_hidden_from_data",
    "center_visible_from_data",
    "check_samples",
    "cold_metropolis",
    "compare_statistics",
    "contact_precision",
    "contact_scores",
    "dReLU",
    "effective_couplings",
    "evidence",
    "fit_family",
    "for_serving",
    "gumbel_to_potts",
    "initialize",
    "initialize_w",
    "load",
    "metropolis",
    "metropolis_trajectory",
    "mirror",
    "mutation_scores",
    "nsReLU",
    "onehot_decode",
    "onehot_encode",
    "pReLU",
    "parallel_tempering",
    "pcd",
    "potts_to_gumbel",
    "predict_contacts",
    "ptt",
    "raise_",
    "read_alignment",
    "read_contacts",
    "recenter",
    "regularize",
    "rescale_activations",
    "rescale_hidden",
    "rescale_hidden_activations",
    "rescale_weights",
    "restandardize",
    "sample_clamped",
    "sample_sequences",
    "sample_truncated_normal",
    "save",
    "score_variants",
    "simulate_family",
    "standardize",
    "standardize_from_data",
    "standardize_hidden_from_v",
    "standardize_visible_from_data",
    "top_contacts",
    "trajectory_tempering",
    "truncated_normal_meanvar",
    "uncenter",
    "unit_importance",
    "unstandardize",
    "xReLU",
    "zerosum",
    "zerosum_gradient",
]

_LAZY = {"GibbsKernel": "probability", "RBMDistribution": "probability", "RBMTransformer": "scikit"}


def __getattr__(name: str) -> object:
    """Loads what needs TensorFlow Probability, scikit-learn or Matplotlib on first use."""
    if name in _LAZY:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    if name == "plots":
        return importlib.import_module(f"{__name__}.plots")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
