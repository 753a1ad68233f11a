"""Modules that come apart into a structure and tensors, so that the maths can be pure.

A *view* is a layer or model whose attributes are tensors instead of variables. It has all the
methods of its class and costs nothing to make, so gauges, annealing and training map views to
views inside compiled loops, and one compiled function serves every model of the same structure.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Generic, NamedTuple, Self, TypeVar

import tensorflow as tf

from tf_energy._runtime import cached, jit

T = TypeVar("T")
Module = TypeVar("Module", bound="Parametrized")


class ModuleSpec(NamedTuple, Generic[Module]):
    """All of a module but its numbers. Hashable."""

    kind: type[Module]
    constants: tuple[tuple[str, Hashable], ...]
    fields: tuple[tuple[str, ModuleSpec[Parametrized] | None], ...]

    def view(self, tensors: Iterable[tf.Tensor]) -> Module:
        """Returns the view that holds `tensors`, given in the order of `Parametrized.leaves`."""
        remaining = iter(tensors)
        fields = {
            name: child.view(remaining) if child else next(remaining) for name, child in self.fields
        }
        return self.kind.view(**dict(self.constants), **fields)


class Parametrized(tf.Module):
    """The base of layers and models."""

    def _field_names(self) -> tuple[str, ...]:
        """The attributes that hold variables or other such modules."""
        raise NotImplementedError

    def _constants(self) -> dict[str, Hashable]:
        """Further attributes that the maths reads. They must be hashable."""
        return {}

    def _variable(self, name: str, value: tf.Tensor) -> tf.Variable:
        return tf.Variable(value, name=name)

    @classmethod
    def view(cls, **attributes: object) -> Self:
        """Returns an instance that holds the given tensors, unchecked and untracked."""
        view = object.__new__(cls)
        view.__dict__.update(attributes)
        return view

    def replace(self, **changes: object) -> Self:
        """Returns a view with some fields changed."""
        return self.view(**self._constants(), **{**dict(self._fields()), **changes})

    def structure(self) -> ModuleSpec[Self]:
        """Returns what `leaves` leaves out."""
        fields = tuple(
            (name, value.structure() if isinstance(value, Parametrized) else None)
            for name, value in self._fields()
        )
        return ModuleSpec(type(self), tuple(self._constants().items()), fields)

    def leaves(self) -> list[tf.Variable | tf.Tensor]:
        """Returns every variable, or every tensor of a view, in a fixed order."""
        return [
            leaf
            for _, value in self._fields()
            for leaf in (value.leaves() if isinstance(value, Parametrized) else [value])
        ]

    def map(self, function: Callable[[tf.Variable | tf.Tensor], tf.Tensor]) -> Self:
        """Returns a view with `function` applied to every leaf."""
        return self.structure().view([function(leaf) for leaf in self.leaves()])

    def snapshot(self) -> Self:
        """Returns a view of the present values."""
        return self.map(tf.convert_to_tensor)

    def astype(self, dtype: tf.DType) -> Self:
        """Returns a view of the present values in another float type."""
        return self.map(lambda leaf: tf.cast(leaf, dtype))

    def copy(self) -> Self:
        """Returns an equal module with variables of its own."""
        module = self.view(**self._constants())
        tf.Module.__init__(module)
        for name, value in self._fields():
            nested = isinstance(value, Parametrized)
            owned = value.copy() if nested else self._variable(name, tf.convert_to_tensor(value))
            setattr(module, name, owned)
        return module

    def assign(self, source: Self) -> Self:
        """Takes the values of a module of the same structure, and returns itself."""
        variables, values = self.leaves(), source.snapshot().leaves()
        for variable, value in zip(variables, values, strict=True):
            variable.shape.assert_is_compatible_with(value.shape)
        assign_all(variables, values)
        return self

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(vars(self).get(name), tf.Variable) and not isinstance(value, tf.Variable):
            raise TypeError(f"`{name}` of {self!r} is a variable: use `.{name}.assign(values)`.")
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self.copy()

    def _fields(self) -> Iterator[tuple[str, Parametrized | tf.Variable | tf.Tensor]]:
        return ((name, getattr(self, name)) for name in self._field_names())


def assign_all(variables: Iterable[tf.Variable], values: Iterable[tf.Tensor]) -> None:
    """Gives each variable its value."""
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value, read_value=False)


def run(
    function: Callable[..., T],
    *arguments: Parametrized | tf.Tensor,
    differentiable: bool = True,
    **static: Hashable,
) -> T:
    """Returns `function(*arguments, **static)`, compiled unless a graph is being built already.

    Layers and models arrive as views.
    """
    if not tf.executing_eagerly() or tf.config.functions_run_eagerly():
        read = tf.convert_to_tensor if differentiable else tf.stop_gradient
        views = [x.map(read) if isinstance(x, Parametrized) else read(x) for x in arguments]
        return function(*views, **static)
    structures = tuple([x.structure() if isinstance(x, Parametrized) else None for x in arguments])
    tensors = [
        leaf.value() if isinstance(leaf, tf.Variable) else leaf  # Faster than a general conversion.
        for x in arguments
        for leaf in (x.leaves() if isinstance(x, Parametrized) else [x])
    ]

    def flat(*tensors: tf.Tensor) -> T:
        remaining = iter(tensors)
        arguments = [each.view(remaining) if each else next(remaining) for each in structures]
        return function(*arguments, **static)

    key = function, structures, differentiable, *static.items()
    return cached(key, lambda: jit(flat, differentiable=differentiable))(*tensors)
