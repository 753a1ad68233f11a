import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tf_energy

ROOT = Path(tf_energy.__file__).parent
MAY_IMPORT = {
    "_tables": set(),
    "_runtime": set(),
    "serving": set(),
    "estimator": {"serving"},
    "adanet": {"estimator", "serving"},
    "lattice": {"adanet", "estimator", "serving"},
    "rbm": {"estimator", "serving"},
    "automl": {"lattice", "adanet", "estimator", "serving"},
}


def imports(folder):
    """Yields each file with the dotted name of everything that it imports, at any depth."""
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)


def test_every_subpackage_has_a_place_in_the_order():
    assert {path.parent.name for path in ROOT.glob("*/__init__.py")} == set(MAY_IMPORT)


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    used = {
        name.split(".")[1] for _, name in imports(ROOT / package) if name.startswith("tf_energy.")
    }
    assert used & set(MAY_IMPORT) - {package, "_tables", "_runtime"} <= MAY_IMPORT[package]


def test_nothing_private_or_deprecated_is_imported():
    banned = ("keras.src", "tensorflow.python", "tensorflow.compat", "tf_keras", "pickle")
    assert [
        pair
        for pair in imports(ROOT)
        if pair[1].startswith(banned) and pair[0].name != "internals.py"
    ] == []


def test_private_attributes_of_other_libraries_are_read_in_few_places():
    nodes = [
        (path, node)
        for path in ROOT.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
    ]
    attributes = [(path, node) for path, node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.name for _, node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {node.id for _, node in nodes if isinstance(node, ast.Name)}
    readers = {
        path.relative_to(ROOT).as_posix()
        for path, node in attributes
        if re.match("_[a-z]", node.attr)
        and node.attr not in ours | {"_replace", "_asdict"}
        and ast.unparse(node.value) not in ("self", "cls")
    }
    assert readers <= {"_runtime/internals.py", "lattice/premade/from_tfl.py"}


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
