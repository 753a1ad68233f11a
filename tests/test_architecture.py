import ast
import collections
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tf_energy

ROOT = Path(tf_energy.__file__).parent
# A package imports only those before it.
PACKAGES = ["_runtime", "_tables", "serving", "estimator", "adanet", "rbm", "lattice", "automl"]
FOLDERS = "spec ops certificate layers premade estimators fitting exports review"
IN_LATTICE = [f"lattice.{name}" for name in FOLDERS.split()]
PRIVATE_MODULES = ("keras.src", "tensorflow.python", "tensorflow.compat")
# Private, though their names do not say so.
UNDOCUMENTED = re.compile(
    r"__internal__|compat|inference_fn|call_(flat|preflattened|with_captures)"
    r"|(train|test|predict)_function"
)


def module_name(path):
    return ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__")


TREES = {module_name(path): ast.parse(path.read_text("utf-8")) for path in ROOT.rglob("*.py")}


def imports(tree):
    """Yields all that is imported, inside functions and under `TYPE_CHECKING` too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield node.module if node.module in TREES and name not in TREES else name


IMPORTS = {module: set(imports(tree)) for module, tree in TREES.items()}


def is_in(module, package):
    return f"{module}.".startswith(f"tf_energy.{package}.")


def private_uses(tree, ours):
    """Yields the private names that a module uses and that are not among `ours`."""
    yield from (name for name in imports(tree) if name.startswith(PRIVATE_MODULES))
    for node in ast.walk(tree):
        name, called = None, ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        if isinstance(node, ast.Attribute):
            name = node.attr
        elif called in ("getattr", "hasattr", "setattr"):
            name = str(getattr(node.args[1], "value", ""))
        elif called == "vars" and "optimizer" in ast.unparse(node):
            yield ast.unparse(node)
        elif called == "tf.function" and "jit_compile" in ast.unparse(node):
            yield "XLA other than through `jit`"
        if name and (
            UNDOCUMENTED.fullmatch(name) or (re.match("_[a-z]", name) and name not in ours)
        ):
            yield name


def test_every_subpackage_has_a_place_in_the_order():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} <= set(PACKAGES)


@pytest.mark.parametrize("order", [PACKAGES, IN_LATTICE, ["lattice", "rbm"], ["rbm", "adanet"]])
def test_imports_run_one_way(order):
    assert not [
        (module, used)
        for place, package in enumerate(order)
        for module in IMPORTS
        for used in IMPORTS[module]
        if is_in(module, package) and any(is_in(used, later) for later in order[place + 1 :])
    ]


def test_there_is_no_import_cycle_not_even_a_hidden_one():
    graphlib.TopologicalSorter({m: used - {m} for m, used in IMPORTS.items()}).prepare()


@pytest.mark.parametrize("package", ["lattice.spec", "_tables"])
def test_plain_data_needs_no_tensorflow(package):
    # The look-up inside a graph stands apart: nothing else here may import it.
    reached = [m for m in IMPORTS if is_in(m, package) and m != "tf_energy._tables.lookup"]
    for module in reached:
        assert not [m for m in IMPORTS[module] if m.startswith(("tensorflow", "keras"))], module
        reached += IMPORTS[module] & IMPORTS.keys() - set(reached)


def test_no_class_name_is_used_twice_but_those_of_the_original_libraries():
    nodes = (node for tree in TREES.values() for node in ast.walk(tree))
    names = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert {name for name, count in names.items() if count > 1} == {"Estimator", "Generator"}


def test_nothing_deprecated_or_unsafe_is_imported():
    banned = ("tensorflow.compat", "tf_keras", "pickle")
    assert not [(m, used) for m in IMPORTS for used in IMPORTS[m] if used.startswith(banned)]


def test_only_the_runtime_uses_what_is_private_to_other_libraries():
    outside = {module: tree for module, tree in TREES.items() if not is_in(module, "_runtime")}
    ours = {"_replace", "_asdict", "_fields", "_make"}
    for node in (node for tree in outside.values() for node in ast.walk(tree)):
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
        elif isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            ours.add(ast.unparse(node).removeprefix("self."))
    del outside["tf_energy.lattice.premade.from_tfl"]  # It reads TensorFlow Lattice's own models.
    assert not [(module, name) for module in outside for name in private_uses(TREES[module], ours)]


@pytest.mark.parametrize(
    "code",
    [
        "from keras.src import tree",
        "tf.__internal__.get_enclosing_xla_context()",
        "function.inference_fn",
        "self._loss_tracker",
        "node.operation._outbound_nodes[:] = []",
        "getattr(optimizer, '_learning_rate')",
        "vars(optimizer)",
        "model.train_function = mine",
        "tf.function(step, jit_compile=True)",
    ],
)
def test_each_kind_of_private_use_is_caught(code):
    assert list(private_uses(ast.parse(code), set()))


def test_importing_loads_no_optional_library_and_changes_no_global_state():
    # Keras loads some of these by itself if they are installed, so it goes first.
    script = """
import logging, os, sys
import keras, numpy, tensorflow
def state():
    optional = ("tensorflow_probability", "sklearn", "matplotlib", "Bio")
    return (
        {name for name in sys.modules if name.split(".")[0] in optional},
        dict(os.environ),
        keras.config.dtype_policy().name,
        numpy.random.get_state()[1].tolist(),
        logging.root.level,
    )
before = state()
import tf_energy
assert state() == before, state()[0] - before[0]
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT.parent
    )
    assert done.returncode == 0, done.stderr
