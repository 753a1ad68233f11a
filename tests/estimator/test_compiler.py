import tensorflow as tf

from tf_energy.estimator.compiler import Compiler, structure_of

SIGNATURE = [tf.TensorSpec([], tf.int32)]


def counter(name, step=1.0, shape=(), operation=tf.add):
    variable = tf.Variable(tf.ones(shape), name=name)

    def body(index):
        with tf.name_scope(name):
            variable.assign(operation(variable, step))
        return (index + 1,)

    def loop(count):
        return tf.while_loop(lambda index: index < count, body, (0,))[0]

    return variable, tf.function(loop, autograph=False).get_concrete_function(*SIGNATURE)


def test_only_names_and_variables_may_differ_between_equal_graphs():
    changes = [{}, {"step": 2.0}, {"shape": (2,)}, {"operation": tf.subtract}]
    graphs = [counter("a", **change) for change in changes] + [counter("b")]
    digests = [structure_of(graph) for _, graph in graphs]
    assert len(set(digests)) == 4
    assert digests[0] == digests[-1]


def test_a_shared_executable_updates_its_callers_variables():
    compiler, (first, graph), (second, equal) = Compiler(), counter("a"), counter("b")
    calls = [compiler.compile(each, SIGNATURE) for each in (graph, equal)]
    for call, count in zip(calls, (2, 5), strict=True):
        call(tf.constant(count))
    assert (first.numpy(), second.numpy(), len(compiler._kept)) == (3, 6, 1)
