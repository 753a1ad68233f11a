import gc
import multiprocessing
import sys
import threading
import warnings
import weakref
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from tensorflow.python.eager import context

from tests.estimator.problems import PLAIN
from tf_energy import estimator, export, lattice, rbm
from tf_energy._runtime import as_input, compiler, internals, jit, map_blocks, padded_size
from tf_energy._runtime.steps import repeat

SIGNATURE = [tf.TensorSpec([], tf.int32)]


def counter(name, step=1.0, shape=(), operation=tf.add):
    variable = tf.Variable(tf.ones(shape), name=name)

    def body(index):
        with tf.name_scope(name):
            variable.assign(operation(variable, step))
        return (index + 1,)

    def loop(count):
        return tf.while_loop(lambda index: index < count, body, (0,))[0]

    return variable, jit(loop).trace(*SIGNATURE)


def test_only_names_and_variables_may_differ_between_equal_graphs():
    changes = [{}, {"step": 2.0}, {"shape": (2,)}, {"operation": tf.subtract}]
    graphs = [counter("a", **change) for change in changes] + [counter("b")]
    digests = [compiler._Executable(trace.graph) for _, trace in graphs]
    assert len(set(digests)) == 4
    assert digests[0] == digests[-1]


def test_a_shared_executable_updates_its_callers_variables_and_keeps_none_alive():
    (first, trace), (second, equal) = counter("a"), counter("b")
    trace(2)
    executable, handle = trace._executable, weakref.ref(first.handle)
    assert first.numpy() == 3
    del first, trace
    gc.collect()
    equal(5)
    assert (second.numpy(), handle()) == (6, None)
    assert equal._executable is executable


def test_xla_gets_no_tracebacks_to_keep_and_a_freed_executable_leaves_no_function():
    def count_tracebacks(function):
        return sum(len(f.graph_debug_info.name_to_trace_id) for f in (function, *function.children))

    _, trace = counter("a")
    bare = compiler._Executable(trace.graph).function
    assert count_tracebacks(bare) == 0 < count_tracebacks(trace.graph.inference_fn)
    names = {each.name.decode() for each in (bare, *bare.children)}
    assert len(names) == 3 and names <= set(context.context().list_function_names())
    del bare
    assert not names & set(context.context().list_function_names())


def test_constants_given_as_inputs_do_not_compile_anew():
    def scaled(factors):
        return jit(lambda x: x * as_input(np.float32(factors))).trace(tf.TensorSpec([2]))

    first, second = scaled([1, 2]), scaled([3, 4])
    assert first(tf.ones(2)).numpy().tolist() == [1, 2]
    assert second(tf.ones(2)).numpy().tolist() == [3, 4]
    assert first._executable is second._executable


def test_what_xla_refuses_runs_once_as_a_graph_and_is_logged_once(caplog):
    calls = tf.Variable(0)

    def step(x):
        calls.assign_add(1)
        return {"y": tf.strings.length(tf.strings.as_string(x)), "z": None}

    function = jit(step)
    assert [function(np.int32([n]))["y"].numpy()[0] for n in (5, 500)] == [1, 3]
    (line,) = [record.getMessage() for record in caplog.records if record.name == "tf_energy"]
    assert calls.numpy() == 2 and "AsString" in line and "\n" not in line


def test_gradients_pass_through_a_call():
    weight = tf.Variable(2.0)
    with tf.GradientTape() as tape:
        y = jit(lambda x: weight * weight * x)(tf.constant(3.0))
    assert tape.gradient(y, weight).numpy() == 12


def test_a_custom_gradient_works_as_long_as_its_graph_and_does_not_keep_it_alive():
    doubling = tf.custom_gradient(lambda x: (tf.identity(x), lambda up: 2 * up + 0 * x))
    trace = jit(lambda x: repeat(2, lambda _, y: doubling(y), x), xla=False).trace(
        tf.TensorSpec([])
    )
    gc.collect()
    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(1.0))
        y = trace(x)
    assert tape.gradient(y, x).numpy() == 4
    unused = jit(lambda x: repeat(2, lambda _, y: doubling(y), x)).trace(tf.TensorSpec([]))
    graph = weakref.ref(unused.graph.graph)
    del unused
    gc.collect()
    assert graph() is None


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_full_cache_frees_its_executables_and_they_still_run(monkeypatch):
    def code_maps():
        return Path("/proc/self/maps").read_text().count(" r-xp 00000000 00:0")

    functions = [jit(lambda x, n=n: tf.sin(x) + n) for n in range(5)]
    for function in functions[:4]:
        function(tf.zeros(3))
    before = code_maps()
    monkeypatch.setattr(compiler, "_MAX_OPERATIONS", 0)
    functions[4](tf.zeros(3))
    assert code_maps() <= before - 3
    assert functions[2](tf.zeros(3)).numpy().tolist() == [2, 2, 2]


def test_a_full_cache_keeps_its_latest_entries(monkeypatch):
    made = [compiler.cached(("entry", n), object) for n in range(20)]
    monkeypatch.setattr(compiler, "_MAX_OPERATIONS", -1)
    jit(tf.cos)(tf.zeros(3))
    assert compiler.cached(("entry", 19), object) is made[19]
    assert compiler.cached(("entry", 0), object) is not made[0]


def test_one_large_executable_does_not_fill_the_cache(monkeypatch):
    freed = []
    monkeypatch.setattr(compiler, "_cache", compiler._Cache())
    monkeypatch.setattr(compiler, "_MAX_OPERATIONS", 250)
    monkeypatch.setattr(internals, "free_executables", lambda: freed.append(None))
    jit(lambda x: tf.add_n([x * n for n in range(150)]))(tf.zeros(3))
    for function in (tf.sin, tf.cos):
        jit(function)(tf.zeros(3))
    assert not freed
    jit(tf.exp)(tf.zeros(3))
    assert freed


def test_nothing_is_freed_under_a_thread_that_runs_tensorflow():
    inside, may_leave = threading.Event(), threading.Event()
    wait = lambda: tf.py_function(lambda: inside.set() or may_leave.wait(), [], tf.bool)  # noqa: E731
    (thread := threading.Thread(target=wait)).start()
    inside.wait()
    freed = internals.free_executables()
    may_leave.set()
    thread.join()
    assert not freed


def in_forked_child(function):
    """Returns the child's result, or the text of its error."""
    forking = multiprocessing.get_context("fork")
    receiver, sender = forking.Pipe()

    def run():
        try:
            sender.send(function())
        except RuntimeError as error:
            sender.send(str(error))

    with warnings.catch_warnings(action="ignore"):
        (child := forking.Process(target=run)).start()
    answered = receiver.poll(30)
    child.kill()
    assert answered, "the child hangs"
    return receiver.recv()


def test_a_forked_child_is_refused_by_every_family():
    x, machine = np.random.default_rng(0).random((64, 2), "float32"), rbm.BinaryRBM(2, 2)
    premade = lattice.premade.from_data(lattice.configs.CalibratedLinearConfig(), x, x.sum(1))
    network = keras.Sequential([keras.layers.Dense(1)])
    trained = estimator.Estimator(network, estimator.RegressionHead(), config=PLAIN)
    trained.train(rows := estimator.Arrays(x, x[:, 0]), steps=1)
    for call in (
        lambda: premade.predict(x),
        lambda: premade(x),
        lambda: trained.evaluate(rows),
        lambda: machine.free_energy(x),
        lambda: rbm.pcd(machine, x > 0.5, iters=1),
        lambda: export(premade, "unused"),
    ):
        assert "spawn" in in_forked_child(call)


@given(st.integers(0, 700), st.sampled_from([64, 256]), st.booleans(), st.booleans())
def test_blocks_give_every_row_in_few_shapes(rows, block, is_free, is_tensor):
    x, sizes = np.arange(2.0 * rows).reshape(rows, 2), set()

    def numbered(part, first):
        sizes.add(len(part))
        return {"x": part, "row": first + np.arange(len(part))}

    result = map_blocks(numbered, tf.constant(x) if is_tensor else x, block, block * is_free)
    np.testing.assert_array_equal(result["x"], x)
    np.testing.assert_array_equal(result["row"], np.arange(rows))
    assert len(sizes) <= 2 - is_free


@given(st.integers(65, 10**8))
def test_padding_wastes_a_fifth_at_most_and_is_the_same_in_a_graph(rows):
    assert rows <= padded_size(rows) == padded_size(tf.constant(rows)).numpy() <= 1.25 * rows
