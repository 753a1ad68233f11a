"""AdaNet over a pool of Keras models, boosted trees and lattice estimators."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import keras
import tensorflow as tf

from tf_energy import _logits
from tf_energy._checks import invalid
from tf_energy._losses import Link
from tf_energy.adanet.ensemble import ConvexEnsembler, Ensembler, Strategy
from tf_energy.adanet.estimator import Estimator
from tf_energy.adanet.fitted_members import FittedBuilder, fits_itself
from tf_energy.adanet.preprocessing import Preprocessing
from tf_energy.adanet.selection import Evaluator
from tf_energy.adanet.subnetwork import Builder, Generator, Subnetwork
from tf_energy.estimator import Head, Loss, RunConfig, graphs, minimize
from tf_energy.estimator.evaluation import MetricFunction
from tf_energy.estimator.features import arrange_for
from tf_energy.estimator.heads import Targets
from tf_energy.estimator.inputs import Input, Logits, Symbolic, Variable
from tf_energy.estimator.train_ops import TrainOp
from tf_energy.estimator.user_code import call_with_declared

if TYPE_CHECKING:
    from sklearn.base import BaseEstimator

_OutputReader = Callable[[Symbolic], Symbolic]
_OWNER = "AutoEnsembleEstimator"
_RESHAPING = (keras.layers.Flatten, keras.layers.Reshape, keras.layers.Identity)
_LINKS = {"sigmoid": Link.LOGIT, "softmax": Link.SOFTMAX}


@dataclasses.dataclass(frozen=True)
class AutoEnsembleSubestimator:
    """A model of the pool, with options.

    Attributes:
        estimator: A Keras model, or a scikit-learn estimator of XGBoost or `tf_energy.lattice`. It
            is never changed: each iteration trains a copy of a model, and a search fits one copy
            of an estimator that is not fitted yet.
        train_input_fn: Input of its own, for bagging. Mixture weights still see the shared input.
        prediction_only: Whether it keeps its weights and never trains.
        warm_start: Whether copies start from its weights, instead of new random ones. Layers
            that are not trainable keep their weights either way.

    >>> trained = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    >>> pool = {
    ...     "as_it_is": AutoEnsembleSubestimator(trained, prediction_only=True),
    ...     "tuned": AutoEnsembleSubestimator(trained, warm_start=True),
    ... }
    """

    estimator: keras.Model | BaseEstimator
    train_input_fn: Input | None = None
    prediction_only: bool = False
    warm_start: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if fits_itself(self.estimator):
            return
        if not isinstance(self.estimator, keras.Model):
            allowed = "made of Keras models, and XGBoost's and `tf_energy.lattice`'s estimators"
            raise invalid("candidate_pool", _OWNER, allowed, self.estimator)
        if (self.prediction_only or self.warm_start) and not self.estimator.built:
            allowed = "a built model, as its weights are to be used"
            raise invalid("estimator", "AutoEnsembleSubestimator", allowed, self.estimator)


_Member: TypeAlias = "keras.Model | BaseEstimator | AutoEnsembleSubestimator"
_Pool: TypeAlias = Mapping[str, _Member] | Sequence[_Member]


class AutoEnsembleEstimator(Estimator):
    """Learns an ensemble from a pool of Keras models, boosted trees and lattice estimators.

    A compiled model trains with its own optimizer and loss, any other with Adam and the head's.

    Args:
        head: The task.
        candidate_pool: A dict of models or `AutoEnsembleSubestimator`s, taken in order of name; a
            list, named by class and place; or a function of `config` and `iteration_number`
            (either may be left out) that returns one of these.
        max_iteration_steps: The most steps in one iteration.
        ensemblers: By default a `ConvexEnsembler`, which solves for the mixture weights.
        ensemble_strategies: As for `Estimator`.
        logits_fn: Maps a model's symbolic outputs to logits. By default they are the outputs, or
            the output named `logits`; for a head with classes, probabilities become logits.
        last_layer_fn: Maps a model's outputs to its last layer. By default the logits.
        evaluator: As for `Estimator`.
        metric_fn: As for `Estimator`.
        force_grow: As for `Estimator`.
        adanet_loss_decay: As for `Estimator`.
        **options: The keyword arguments of `Estimator`, such as `max_iterations` and `model_dir`.

    >>> import numpy as np
    >>> from tf_energy import estimator
    >>> rows = estimator.Arrays({"x": np.arange(32.0)}, np.arange(32) > 15)
    >>> pool = {"linear": keras.Sequential([keras.layers.Dense(1)])}
    >>> search = AutoEnsembleEstimator(estimator.BinaryClassHead(), pool, 5, max_iterations=1)
    >>> search.train(rows).architecture
    [(0, 'linear')]
    """

    def __init__(
        self,
        head: Head,
        candidate_pool: _Pool | Callable[..., _Pool],
        max_iteration_steps: int | None,
        ensemblers: Iterable[Ensembler] | None = None,
        ensemble_strategies: Iterable[Strategy] | None = None,
        logits_fn: _OutputReader | None = None,
        last_layer_fn: _OutputReader | None = None,
        evaluator: Evaluator | None = None,
        metric_fn: MetricFunction | None = None,
        force_grow: bool = False,
        adanet_loss_decay: float | None = None,
        **options: Any,
    ) -> None:
        is_function = callable(candidate_pool) and not isinstance(candidate_pool, keras.Model)
        pool = cast(Callable[..., _Pool], candidate_pool) if is_function else _named(candidate_pool)
        super().__init__(
            head,
            _PoolGenerator(pool, head, logits_fn, last_layer_fn, evaluator is None),
            max_iteration_steps,
            # Checkpoints know the default ensembler by this name.
            ensemblers or [ConvexEnsembler(name="complexity_regularized")],
            ensemble_strategies,
            evaluator,
            metric_fn=metric_fn,
            force_grow=force_grow,
            adanet_loss_decay=adanet_loss_decay,
            **options,
        )


@dataclasses.dataclass
class _PoolGenerator(Generator):
    pool: dict[str, AutoEnsembleSubestimator] | Callable[..., _Pool]
    head: Head
    logits_fn: _OutputReader | None
    last_layer_fn: _OutputReader | None
    holds_out: bool

    def generate_candidates(  # type: ignore[override]
        self, iteration_number: int, config: RunConfig
    ) -> Sequence[Builder]:
        pool = self.pool
        if callable(pool):
            made = call_with_declared(pool, config=config, iteration_number=iteration_number)
            pool = _named(made)
        return [
            FittedBuilder(name, each.estimator, self.head, each.train_input_fn, self.holds_out)
            if fits_itself(each.estimator)
            else _ModelBuilder(name, each, self)
            for name, each in pool.items()
        ]


def _named(pool: object) -> dict[str, AutoEnsembleSubestimator]:
    def wrap(member: _Member) -> AutoEnsembleSubestimator:
        is_wrapped = isinstance(member, AutoEnsembleSubestimator)
        return member if is_wrapped else AutoEnsembleSubestimator(member)

    if not isinstance(pool, Mapping | list | tuple) or not pool:
        raise invalid("candidate_pool", _OWNER, "a dict or list with at least one model", pool)
    if isinstance(pool, Mapping):
        return {name: wrap(pool[name]) for name in sorted(pool)}
    return {f"{type(m.estimator).__name__}{place}": m for place, m in enumerate(map(wrap, pool))}


class _ModelBuilder(Builder):
    def __init__(self, name: str, member: AutoEnsembleSubestimator, pool: _PoolGenerator) -> None:
        self.name, self._member, self._pool = name, member, pool
        self.train_input_fn = None if member.prediction_only else member.train_input_fn

    def build_subnetwork(  # type: ignore[override]
        self, features: Symbolic, preprocessing: Preprocessing
    ) -> Subnetwork:
        member, original, pool = self._member, self._member.estimator, self._pool
        is_scaled = preprocessing.learned is not None and _takes_any_scale(original, features)
        keeps_outputs = pool.logits_fn or getattr(original, "loss", None)
        linear = [] if keeps_outputs else _needless_activations(original, pool.head)
        model = _copy_layers(original, linear)
        inputs = preprocessing.inputs(features) if is_scaled else arrange_for(model, features)
        outputs, self._scaled = model(inputs), None
        if is_scaled and not keeps_outputs and _is_linear_dense(original.layers[-1]):
            outputs, self._scaled = preprocessing.logits(outputs), preprocessing.loss
        _copy_weights(original, model, member.prediction_only or member.warm_start)
        if isinstance(outputs, list | tuple) and len(outputs) == 1:
            (outputs,) = outputs
        if pool.logits_fn:
            logits = pool.logits_fn(outputs)
        else:
            logits = _default_logits(outputs, model, inputs, original, pool.head)
        last_layer = pool.last_layer_fn(outputs) if pool.last_layer_fn else logits
        return Subnetwork(last_layer, logits, 0.0, shared={"model": model, "outputs": outputs})

    def build_subnetwork_train_op(  # type: ignore[override]
        self, subnetwork: Subnetwork, loss: Loss, var_list: Sequence[Variable]
    ) -> TrainOp:
        if self._member.prediction_only:
            return None
        original = self._member.estimator
        optimizer = getattr(original, "optimizer", None) or "adam"
        if not getattr(original, "loss", None):
            return minimize(optimizer, self._scaled(loss) if self._scaled else loss, var_list)
        shared, row_losses = cast(dict, subnetwork.shared), _compiled_loss(original)

        def own_loss() -> tf.Tensor:
            outputs = graphs.fill(shared["outputs"], loss.forward().values)
            return loss.batch.mean(row_losses(outputs, loss.batch.targets), shared["model"].losses)

        return minimize(optimizer, own_loss, var_list)


def _takes_any_scale(model: keras.Model, features: Symbolic) -> bool:
    """Whether a model has left its input open and starts with a `Dense`, on rows of a table."""
    is_open = isinstance(model, keras.Sequential) and not model.built and bool(model.layers)
    is_table = all(len(tensor.shape) <= 2 for tensor in tf.nest.flatten(features))
    return is_open and is_table and type(model.layers[0]) is keras.layers.Dense


def _is_linear_dense(layer: keras.Layer) -> bool:
    return type(layer) is keras.layers.Dense and layer.activation is keras.activations.linear


def _default_logits(
    outputs: Symbolic, model: keras.Model, inputs: Symbolic, original: keras.Model, head: Head
) -> Symbolic:
    """Reads logits from the outputs of a copy, undoing probabilities for heads with classes."""
    if isinstance(outputs, Mapping) and "logits" in outputs:
        return outputs["logits"]
    if all(own.classes is None for own in head.readers(None)):
        return head.logits_from(model, outputs)
    bounded, losses = _logits.bounded_outputs(model, model, inputs), _losses_of(original)
    activations = _final_activations(model)

    def undo(output: keras.KerasTensor, key: str | None) -> keras.KerasTensor:
        heads = head.readers(key)
        loss = _logits.cross_entropy(losses.get(key) if isinstance(losses, Mapping) else losses)
        own_bounds = bounded[key] if key and isinstance(bounded, Mapping) else bounded
        is_probability = all(tf.nest.flatten(own_bounds)) or (loss and not loss.from_logits)
        if not is_probability or tf.nest.is_nested(output) or not heads:
            return output
        link = activations.get(key, (None, None))[1] or (loss and loss.link)
        ends = [0, *itertools.accumulate(own.logits_dimension for own in heads)]
        parts = [output] if len(heads) == 1 else keras.ops.split(output, ends[1:-1], axis=1)
        parts = [
            part if own.classes is None else _logits.to_logits(part, link or own.loss.link)
            for part, own in zip(parts, heads, strict=True)
        ]
        return keras.ops.concatenate(parts, axis=1) if len(parts) > 1 else parts[0]

    if isinstance(outputs, Mapping):
        return {key: undo(output, key) for key, output in outputs.items()}
    return undo(outputs, None)


def _losses_of(model: keras.Model) -> object:
    loss = getattr(model, "loss", None)
    return loss[0] if isinstance(loss, list | tuple) else loss


def _loss_name(loss: object) -> str:
    """Returns the name of the function behind one of Keras's own losses, else nothing."""
    function = getattr(loss, "fn", loss)
    name = getattr(function, "__name__", "")
    return name if getattr(keras.losses, name, None) is function else ""


def _compiled_loss(model: keras.Model) -> Callable[[Logits, Targets], tf.Tensor]:
    """Returns `(outputs, targets)` -> the `(batch,)` weighted losses that `model` trains on."""
    factors = (model.get_compile_config() or {}).get("loss_weights")
    factors = factors if isinstance(factors, Mapping) else {}
    losses = _losses_of(model)

    def row_losses(outputs: Logits, targets: Targets | Mapping[str, Targets]) -> tf.Tensor:
        outputs = outputs if isinstance(outputs, Mapping) else {"logits": outputs}
        chosen = losses
        if not isinstance(chosen, Mapping):
            chosen = dict.fromkeys(targets if isinstance(targets, Mapping) else ["logits"], losses)
        total = 0.0
        for key, function in chosen.items():
            own = targets[key] if isinstance(targets, Mapping) else targets
            function = keras.losses.get(function)
            labels, width = own.labels, outputs[key].shape[-1]
            if _loss_name(function).startswith("categorical") and labels.shape[-1] == 1 < width:
                labels = tf.one_hot(tf.cast(labels[:, 0], tf.int32), width)
            function = function.call if isinstance(function, keras.Loss) else function
            rows = function(tf.cast(labels, outputs[key].dtype), outputs[key])
            rows = tf.reduce_mean(rows, axis=list(range(1, rows.shape.rank)))
            total += factors.get(key, 1.0) * rows * tf.cast(own.weights, rows.dtype)
        return total

    return row_losses


def _copy_layers(model: keras.Model, linear: Collection[keras.Operation] = ()) -> keras.Model:
    """Returns a model of the same structure with new weights, which may not be built yet.

    The copies of the layers and operations in `linear` lose their activation.
    """
    if not isinstance(model, keras.Sequential | keras.Function):
        return type(model).from_config(model.get_config())
    copied = keras.models.clone_model(model, clone_function=lambda own: _copy_layer(own, linear))
    if not model.trainable:
        copied.trainable = False
    return copied


def _copy_weights(original: keras.Model, copied: keras.Model, trainable_too: bool) -> None:
    """Gives a built copy the weights that do not train, such as frozen layers' or else all."""
    if original.built:
        for source, target in zip(original.weights, copied.weights, strict=True):
            if source is not target and (trainable_too or not source.trainable):
                target.assign(source.numpy())


def _final_activations(model: keras.Model) -> dict[str | None, tuple[keras.Operation, Link | None]]:
    """Returns the last call behind each output, and its link if it is a sigmoid or softmax.

    The key is the output's name, or `None` for a lone output.
    """
    found = _last_in(model)
    is_named = isinstance(model, keras.Function) and isinstance(model.output, Mapping)
    keys = sorted(model.output) if is_named else [None]
    names = [getattr(getattr(op, "activation", type(op)), "__name__", "").lower() for op in found]
    finals = zip(found, map(_LINKS.get, names), strict=True)
    return dict(zip(keys, finals, strict=True)) if len(keys) == len(found) else {}


def _needless_activations(model: keras.Model, head: Head) -> list[keras.Operation]:
    """Returns the sigmoids and softmaxes to leave out. If undone, saturated ones never train."""
    finals = _final_activations(model)
    nodes = graphs.walk(getattr(model, "outputs", None))[0]
    read = [t for n in nodes if not isinstance(n.operation, _RESHAPING) for t in n.input_tensors]
    return [
        operation
        for output, (operation, link) in finals.items()
        if link
        and "logits" not in finals
        and {own.classes is not None for own in head.readers(output)} == {True}
        and not isinstance(operation, keras.layers.RNN)
        and all(_behind(tensor) is not operation for tensor in read)
    ]


def _last_in(operation: keras.Operation) -> list[keras.Operation]:
    if isinstance(operation, keras.Sequential):
        layers = [layer for layer in operation.layers if not isinstance(layer, _RESHAPING)]
        return _last_in(layers[-1]) if layers else []
    if isinstance(operation, keras.Function):
        return [_behind(output) for output in operation.outputs]
    return [operation]


def _behind(tensor: keras.KerasTensor) -> keras.Operation:
    node = graphs.node_of(tensor)
    if isinstance(node.operation, _RESHAPING):
        return _behind(node.input_tensors[0])
    found = dict(zip(map(id, node.outputs), _last_in(node.operation), strict=False))
    return found.get(id(tensor), node.operation)


def _copy_layer(layer: keras.Operation, linear: Collection[keras.Operation]) -> keras.Operation:
    if isinstance(layer, keras.Model):
        return _copy_layers(layer, linear)
    if layer in linear:
        if not hasattr(layer, "activation"):
            return keras.layers.Activation("linear", name=layer.name)
        if "activation" in (config := layer.get_config()):
            return type(layer).from_config(config | {"activation": "linear"})
    # These hold what `adapt` found, or a Python function, and never train. So they are shared.
    layers = keras.layers
    fixed = layers.Lambda | layers.Normalization | layers.Discretization | layers.TextVectorization
    if isinstance(layer, fixed | layers.StringLookup | layers.IntegerLookup):
        return layer
    return type(layer).from_config(layer.get_config())
