"""The one SavedModel exporter, for TensorFlow Serving."""

from tf_energy.serving.exporter import export
from tf_energy.serving.spec import Servable, ServingSpec, Signature

__all__ = ["Servable", "ServingSpec", "Signature", "export"]
