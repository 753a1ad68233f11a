"""What runs in a training step: the loss, train ops, and the usual one, `minimize`."""

from __future__ import annotations

import dataclasses
import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import keras
import tensorflow as tf

from tf_energy._checks import invalid
from tf_energy._runtime import internals
from tf_energy._runtime.compiler import Nested, NestedTensors
from tf_energy._runtime.distribution import end_to_end, split_like
from tf_energy._runtime.steps import defer
from tf_energy._weights import apply_constraints
from tf_energy.estimator.heads import Head, Targets
from tf_energy.estimator.hooks import Hook
from tf_energy.estimator.inputs import Logits, Variable

OptimizerLike: TypeAlias = (
    str | keras.optimizers.Optimizer | Callable[[], keras.optimizers.Optimizer]
)
TrainOp: TypeAlias = str | keras.optimizers.Optimizer | Callable[[], object] | None
_ELEMENTWISE = ("Adadelta", "Adagrad", "Adam", "Adamax", "RMSprop", "SGD")
_PER_VARIABLE_OPTIONS = ("clipnorm", "weight_decay", "use_ema", "gradient_accumulation_steps")
# Beyond this many numbers, copying them in each step would cost more than is saved.
_MAX_NUMBERS = 2**16


@dataclasses.dataclass(frozen=True)
class TrainOpSpec:
    """How one subnetwork or ensemble trains.

    Attributes:
        train_op: A Keras optimizer, a function without arguments that takes one training step, or
            `None`. A function is traced once and then runs inside the compiled loop, so it must
            consist of TensorFlow operations. Every variable that it uses goes into checkpoints.
        chief_hooks: Hooks to run on the chief worker.
        hooks: Hooks to run on all workers.

    >>> from tf_energy import estimator
    >>> spec = TrainOpSpec(keras.optimizers.Adam(), hooks=[estimator.EarlyStopping()])
    """

    train_op: TrainOp
    chief_hooks: Iterable[Hook] | None = None
    hooks: Iterable[Hook] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "chief_hooks", tuple(self.chief_hooks or ()))
        object.__setattr__(self, "hooks", tuple(self.hooks or ()))


class Batch(NamedTuple):
    """One replica's rows in a training step.

    Attributes:
        inputs: What the model reads.
        targets: The head's labels and weights.
        share: Each row's part in the mean over all replicas.
    """

    inputs: NestedTensors
    targets: Targets
    share: tf.Tensor

    def mean(self, row_losses: tf.Tensor, penalties: Iterable[tf.Tensor | float] = ()) -> tf.Tensor:
        """Returns this replica's part of the mean of `(batch,)` losses plus the penalties."""
        loss = tf.reduce_sum(row_losses * tf.cast(self.share, row_losses.dtype))
        replicas = tf.distribute.get_strategy().num_replicas_in_sync
        for penalty in penalties:
            penalty = tf.cast(penalty, loss.dtype)
            penalty = penalty if penalty.shape.rank == 0 else tf.reduce_sum(penalty)
            loss += penalty if replicas == 1 else penalty / replicas
        return loss


class Forward(NamedTuple):
    """One forward pass: the scalar loss, the logits, and other values by their symbols' `id`."""

    loss: tf.Tensor
    logits: Logits
    values: Mapping[int, tf.Tensor] = {}


class Loss:
    """The loss on the current batch. Call it inside a train op, under a `tf.GradientTape`.

    It includes all penalties. Under a strategy it is this replica's part, so gradients add up.
    """

    def __init__(self) -> None:
        self._step = threading.local()  # Each replica is traced in a thread of its own.

    def __call__(self) -> tf.Tensor:
        """Runs the model and returns its scalar loss."""
        return self.forward().loss

    def forward(self) -> Forward:
        """Runs the model and returns its `loss` and `logits`, for a train op with its own loss."""
        result = self._current().forward()
        # A pass inside a `tf.cond` is of no use outside it.
        if result.loss.graph is self._step.graph:
            self._step.passes.append(result)
        return result

    @property
    def batch(self) -> Batch:
        """The current batch."""
        return self._current().batch

    def labels(self) -> Nested[tf.Tensor]:
        """Returns the current `(batch, width)` labels, or a dict of them for a `MultiHead`."""
        return Head.labels_of(self.batch.targets)

    def run_step(self, train_op: TrainOp, forward: Callable[[], Forward], batch: Batch) -> Forward:
        """Runs `train_op`, and returns the pass that it made before it changed any weight."""
        state = vars(self._step)
        state.update(forward=forward, batch=batch, graph=tf.constant(0).graph, passes=[])
        try:
            if callable(train_op):
                train_op()
            return state["passes"][0] if state["passes"] else forward()
        finally:
            state.clear()

    def _current(self) -> threading.local:
        if not vars(self._step):
            raise RuntimeError(
                "The loss and labels exist only during a training step. Use them inside the "
                "function that you return as the train op, or return "
                "`tf_energy.estimator.minimize(optimizer, loss, var_list)`."
            )
        return self._step


def new_optimizer(optimizer: OptimizerLike, owner: str) -> keras.optimizers.Optimizer:
    """Returns an unused optimizer from a name, a factory, or an optimizer to copy."""
    made = optimizer
    if isinstance(optimizer, str):
        made = keras.optimizers.get(optimizer)
    elif isinstance(optimizer, keras.optimizers.Optimizer):
        allowed = "a function that makes it, as this one cannot be copied from its config"
        if internals.has_decay_exclusions(optimizer):
            raise invalid("optimizer", owner, f"{allowed} (`exclude_from_weight_decay`)", optimizer)
        try:
            made = type(optimizer).from_config(optimizer.get_config())
        except (NotImplementedError, TypeError, ValueError) as error:
            raise invalid("optimizer", owner, allowed, optimizer) from error
    elif callable(optimizer):
        made = optimizer()
    if not isinstance(made, keras.optimizers.Optimizer):
        allowed = "a Keras optimizer, its name, or a function that makes one"
        raise invalid("optimizer", owner, allowed, made)
    return made


class FlatVariables:
    """Stands in for `variables` before an optimizer, as one variable.

    A Keras optimizer adds dozens of operations to the graph for each variable, and tracing and
    compiling those takes longer than training a small network. An optimizer that treats every
    number by itself gives the same result on all the variables laid end to end.

    Attributes:
        variable: The one `(numbers,)` variable that the optimizer sees.
    """

    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._variables = variables
        size = sum(math.prod(variable.shape) for variable in variables)
        self.variable = keras.Variable("zeros", (size,), variables[0].dtype, name="flat")

    @staticmethod
    def suit(optimizer: keras.optimizers.Optimizer, variables: Sequence[Variable]) -> bool:
        """Whether the update would be the same, and quicker."""
        return (
            any(type(optimizer) is getattr(keras.optimizers, name) for name in _ELEMENTWISE)
            and not optimizer.built
            and not any(getattr(optimizer, option) for option in _PER_VARIABLE_OPTIONS)
            and len(variables) > 1
            and all(isinstance(variable, keras.Variable) for variable in variables)
            and len({variable.dtype for variable in variables}) == 1
            and sum(math.prod(variable.shape) for variable in variables) <= _MAX_NUMBERS
        )

    def load(self, gradients: Sequence[tf.Tensor | None]) -> tf.Tensor:
        """Takes up the variables' values, and returns their gradients end to end."""
        self.variable.assign(end_to_end([variable.value for variable in self._variables]))
        pairs = zip(gradients, self._variables, strict=True)
        return end_to_end(
            [tf.zeros(v.shape, v.dtype) if g is None else tf.convert_to_tensor(g) for g, v in pairs]
        )

    def store(self) -> None:
        """Hands the updated values back, through the variables' constraints."""
        pieces = split_like(self.variable.value, [variable.value for variable in self._variables])
        for variable, piece in zip(self._variables, pieces, strict=True):
            variable.value.assign(piece)
        apply_constraints(self._variables)


class Minimize:
    """A train op that takes one optimizer step and applies the variables' constraints.

    With `may_flatten`, the optimizer may be built on one variable that stands in for `var_list`.
    """

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        loss: Callable[[], tf.Tensor],
        var_list: list[Variable],
        may_flatten: bool = False,
    ) -> None:
        self.optimizer, self._loss, self._var_list = optimizer, loss, var_list
        flattens = may_flatten and FlatVariables.suit(optimizer, var_list)
        self._flat = FlatVariables(var_list) if flattens else None
        if not optimizer.built:  # Variables made inside the step would have it traced twice.
            optimizer.build([self._flat.variable] if self._flat else var_list)

    def __call__(self) -> None:
        """Takes the step."""
        with tf.GradientTape() as tape:
            loss = self.optimizer.scale_loss(tf.convert_to_tensor(self._loss()))
        gradients = tape.gradient(loss, self._var_list)
        used = [index for index, found in enumerate(gradients) if found is not None]

        def update(found: list[tf.Tensor]) -> None:
            if self._flat:
                every = map(dict(zip(used, found, strict=True)).get, range(len(self._var_list)))
                self._apply([self._flat.load(list(every))], [self._flat.variable])
                self._flat.store()
            elif used:
                self._apply(found, [self._var_list[index] for index in used])

        if not defer(update, found := [gradients[index] for index in used]):
            update(found)

    def _apply(self, gradients: list[tf.Tensor], variables: list[Variable]) -> None:
        optimizer = self.optimizer
        replica = tf.distribute.get_replica_context()
        clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
        if clips and replica.num_replicas_in_sync > 1:
            # Keras clips each replica's part and then sums. So one replica brings the whole.
            first = tf.equal(replica.replica_id_in_sync_group, 0)
            sums = replica.all_reduce("SUM", [tf.convert_to_tensor(g) for g in gradients])
            gradients = [total * tf.cast(first, total.dtype) for total in sums]
        optimizer.apply(gradients, variables)

    def finish(self) -> None:
        """Ends training: an optimizer with `use_ema` puts its averages in place."""
        if getattr(self.optimizer, "inner_optimizer", self.optimizer).use_ema:
            self.optimizer.finalize_variable_values(self._var_list)
            apply_constraints(self._var_list)


def minimize(
    optimizer: OptimizerLike, loss: Callable[[], tf.Tensor], var_list: Sequence[Variable]
) -> Minimize | None:
    """Makes the train op that lowers `loss()` by one optimizer step, and applies constraints.

    Args:
        optimizer: A Keras optimizer, which is copied; its name; or a function that makes one.
        loss: Computes the scalar loss, as the `loss` given to builders and ensemblers does.
        var_list: The variables to update.

    Returns:
        A function without arguments that takes the step, or `None` if `var_list` is empty.

    >>> x = keras.Variable(4.0)
    >>> step = minimize(keras.optimizers.SGD(0.25), lambda: x * x, [x])
    >>> step()
    >>> float(x)
    2.0
    """
    made = new_optimizer(optimizer, "minimize")
    return Minimize(made, loss, list(var_list), may_flatten=True) if len(var_list) else None


def as_spec(
    returned: TrainOp | TrainOpSpec, loss: Loss, var_list: Sequence[Variable], owner: str
) -> TrainOpSpec:
    """Returns what a builder or ensembler gave as a spec. An optimizer means `minimize`."""
    spec = returned if isinstance(returned, TrainOpSpec) else TrainOpSpec(returned)
    if isinstance(spec.train_op, str | keras.optimizers.Optimizer):
        return dataclasses.replace(spec, train_op=minimize(spec.train_op, loss, var_list))
    if spec.train_op is not None and not callable(spec.train_op):
        allowed = "a function that takes one step, an optimizer, None or a TrainOpSpec of one"
        raise invalid("train_op", owner, allowed, spec.train_op)
    return spec
