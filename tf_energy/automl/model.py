"""The winning ensemble as one Keras model on raw columns, and the layers around its members."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Self, cast

import keras
import numpy as np
import tensorflow as tf

from tf_energy._checks import stored_arguments
from tf_energy._losses import Link
from tf_energy.adanet.ensemble import Mixture
from tf_energy.adanet.preprocessing import ColumnCodes, Encoding, NetworkInput
from tf_energy.adanet.trees import Trees
from tf_energy.lattice.premade.frozen import FrozenModel
from tf_energy.lattice.premade.table_model import TableModel
from tf_energy.lattice.serialization import Configurable, register
from tf_energy.serving import ServingSpec

FORMAT_VERSION = 1


@register
class BoundedCodes(keras.Layer):
    """Maps an encoded table to the codes that trees and networks read.

    A number stays inside its training range, and a gap that training never met is the median.

    Args:
        columns: Scales the numbers and keeps the commonest categories.
        limits: The lowest and the highest code of each feature.
    """

    def __init__(
        self, columns: ColumnCodes, limits: Sequence[Sequence[float]], **kwargs: object
    ) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.columns, self.limits = columns, np.array(limits, np.float32)
        self._fills = np.array(
            [np.nan if e.codes or e.gaps else 0 for e in columns.encodings], np.float32
        )
        self.built = True

    @classmethod
    def learned(cls, encodings: Sequence[Encoding], encoded: np.ndarray) -> Self:
        """Returns the layer for these training rows."""
        columns = ColumnCodes(encodings)
        codes = np.nan_to_num(columns(list(map(tf.constant, encoded.T[: len(encodings)]))))
        return cls(columns, [codes.min(axis=0), codes.max(axis=0)])

    def call(self, encoded: tf.Tensor) -> tf.Tensor:
        """Returns the `(batch, features)` codes."""
        count = len(self._fills)  # An offset comes after the features.
        codes = self.columns(tf.unstack(encoded[:, :count], count, axis=1))
        return tf.where(tf.math.is_nan(codes), self._fills, tf.clip_by_value(codes, *self.limits))

    def get_config(self) -> dict[str, object]:
        """Returns the arguments of this layer."""
        own = {"columns": self.columns.get_config(), "limits": self.limits.tolist()}
        return super().get_config() | own

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> Self:
        """Returns the layer that `get_config` described."""
        columns = ColumnCodes.from_config(cast(dict, config["columns"]))
        return super().from_config({**config, "columns": columns})


class EncodingLayer(Configurable, keras.Layer):
    """A member that reads the codes through its `encoder`, which is stored as a bare config."""

    encoder: NetworkInput

    def get_config(self) -> dict[str, object]:
        """Returns the arguments of this layer."""
        return super().get_config() | {"encoder": self.encoder.get_config()}

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> Self:
        """Returns the layer that `get_config` described."""
        encoder = NetworkInput.from_config(cast(dict, config["encoder"]))
        return super().from_config({**config, "encoder": encoder})


@register
class GroupEffects(Configurable, keras.Layer):
    """Maps the encoded table and its codes to `(batch, units)`, which is 0 for a new group.

    Args:
        columns: Those whose values together name a group.
        trend: The column of the codes along which each group has a slope.
        shape: The numbers of groups and of units.
        **kwargs: For `keras.Layer`.
    """

    def __init__(
        self, columns: Sequence[int], trend: int, shape: Sequence[int], **kwargs: object
    ) -> None:
        super().__init__(**kwargs | {"autocast": False})
        self.columns, self.trend, self.shape = np.array(columns, np.int32), trend, tuple(shape)
        self.keys = self.add_weight(shape[:1], "zeros", "int64", trainable=False, name="keys")
        self.lines = self.add_weight(
            (shape[0], 2, shape[1]), "zeros", trainable=False, name="lines"
        )
        self.built = True

    def call(self, encoded: tf.Tensor, codes: tf.Tensor) -> tf.Tensor:
        """Returns each row's effect."""
        wanted, count = group_keys(encoded, self.columns), self.keys.shape[0]
        # XLA's own search would compare every row with every key.
        places = tf.zeros_like(wanted, tf.int32)
        for power in reversed(range(count.bit_length())):
            later = tf.minimum(places + 2**power, count - 1)
            places = tf.where(tf.gather(self.keys, later) <= wanted, later, places)
        intercepts, slopes = tf.unstack(tf.gather(self.lines, places), axis=1)
        x = tf.cast(codes[:, self.trend, None], self.dtype)
        effects = intercepts + slopes * tf.where(tf.math.is_nan(x), tf.zeros_like(x), x)
        is_known = tf.equal(tf.gather(self.keys, places), wanted)
        return effects * tf.cast(is_known[:, None], self.dtype)


def group_keys(encoded: tf.Tensor, columns: np.ndarray) -> tf.Tensor:
    """A `(batch,)` hash of some columns. Stored models depend on it."""
    values = tf.cast(tf.gather(encoded, columns, axis=1), tf.float32)
    # A gap has many spellings, among them the code -1 of an unseen category, and 0 has two.
    values = tf.where(tf.math.is_nan(values), -1.0, values)
    bits = tf.where(tf.equal(values, 0), 0, tf.bitcast(values, tf.int32))
    factors = [pow(0x9E3779B97F4A7C15, place + 1, 2**62) for place in range(len(columns))]
    return tf.reduce_sum(tf.cast(bits, tf.int64) * np.array(factors, np.int64), axis=1)


@register
class TableEnsemble(TableModel):
    """Maps a raw table to `(batch, units)`: logits for classes, and otherwise predictions.

    Args:
        lattices: Gives scores before the link. Its encoder reads the table for all members.
        codes: Makes the input of `members`.
        members: The trees and networks.
        mixture: Weighs the lattices, the members, and the offset if there is one.
        link: The loss's link.
        floor: The lowest prediction, if there is one.
        effects: What each known group adds, if rows came in groups.
        name: The model's name.
    """

    def __init__(
        self,
        lattices: FrozenModel,
        codes: BoundedCodes,
        members: Sequence[keras.Layer],
        mixture: Mixture,
        link: str = Link.IDENTITY,
        floor: float | None = None,
        effects: GroupEffects | None = None,
        name: str = "adanet",
    ) -> None:
        super().__init__(lattices.encoder, dtype=lattices.dtype, name=name)
        self.lattices, self.codes, self.members = lattices, codes, list(members)
        self.mixture, self.link, self.floor, self.effects = mixture, Link(link), floor, effects
        self.units, self.trainable, self.built = lattices.units, False, True
        trees = [math.prod(each.roots.shape) for each in members if isinstance(each, Trees)]
        self.row_cost = lattices.row_cost + sum(trees) + 2048 * (len(members) - len(trees))

    def compute_outputs(self, encoded: tf.Tensor) -> tf.Tensor:
        """Maps the encoded table to `(batch, units)`."""
        codes = self.codes(encoded)
        scores = [self.lattices.compute_outputs(encoded), *(each(codes) for each in self.members)]
        if len(self.mixture.mixture_weights) > len(scores):
            scores.append(encoded[:, -1:])
        mixed = self.mixture([tf.cast(each, self.dtype) for each in scores])
        if self.effects is not None:
            mixed += self.effects(encoded, codes)
        if self.link is Link.LOG:
            return tf.exp(mixed)
        return mixed if self.floor is None else tf.maximum(mixed, self.floor)

    def serving_spec(self) -> ServingSpec:
        """Tells `tf_energy.export` to serve this model from raw columns."""
        return dataclasses.replace(
            self.lattices.serving_spec(),
            predict=lambda columns: {"output": self(self.encoder.from_served(columns))},
            reference=lambda table: {"output": self(self.encoder.read_example(table))},
            variables=self.weights,
            assets={},
        )

    def get_config(self) -> dict[str, object]:
        """Returns the arguments of this model."""
        layers = {name: getattr(self, name) for name in ("lattices", "codes", "mixture", "effects")}
        return {
            "format_version": FORMAT_VERSION,
            "layers": keras.saving.serialize_keras_object(layers | {"members": list(self.members)}),
            "link": self.link.value,
            "floor": self.floor,
            "name": self.name,
        }

    @classmethod
    def from_config(cls, config: Mapping[str, object], custom_objects: object = None) -> Self:
        """Returns a model that is ready for the weights of the one that gave this config."""
        arguments = stored_arguments(cls.__name__, config, FORMAT_VERSION)
        arguments = keras.saving.deserialize_keras_object(arguments)
        return cls(**arguments.pop("layers"), **arguments)
