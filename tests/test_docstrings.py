"""Every public class and function gives its arguments and result, and many show an example."""

import enum
import importlib
import inspect
import re

import pytest

PACKAGES = [
    "tf_energy.adanet",
    "tf_energy.adanet.ensemble",
    "tf_energy.adanet.plots",
    "tf_energy.adanet.replay",
    "tf_energy.adanet.simple_dnn",
    "tf_energy.adanet.subnetwork",
    "tf_energy.automl",
    "tf_energy.estimator",
    "tf_energy.lattice",
    "tf_energy.lattice.configs",
    "tf_energy.lattice.estimators",
    "tf_energy.lattice.explain",
    "tf_energy.lattice.layers",
    "tf_energy.lattice.plots",
    "tf_energy.lattice.premade",
    "tf_energy.lattice.premade_lib",
    "tf_energy.lattice.subnetworks",
    "tf_energy.rbm",
    "tf_energy.rbm.plots",
    "tf_energy.rbm.sequences",
    "tf_energy.serving",
    *(
        f"tf_energy.lattice.{name}_layer"
        for name in ("categorical_calibration", "kronecker_factored_lattice", "lattice")
    ),
    *(f"tf_energy.lattice.{name}_layer" for name in ("linear", "pwl_calibration", "rtl")),
]


def public_names():
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        own = [
            name
            for name, value in vars(package).items()
            if name[0] != "_" and getattr(value, "__module__", None) == package.__name__
        ]
        for value in (getattr(package, name) for name in getattr(package, "__all__", own)):
            if inspect.isclass(value) or inspect.isfunction(value):
                found[f"{value.__module__}.{value.__name__}"] = value
    return found


NAMES = public_names()


def text_of(value):
    """The docstring as `help` shows it. A class does not pass with that of its base."""
    if inspect.isclass(value):
        constructor = vars(value).get("__init__")
        return f"{value.__doc__ or ''}\n{getattr(constructor, '__doc__', None) or ''}"
    return value.__doc__ or ""


def faults_of(value):
    text = text_of(value)
    if not text.strip():
        return ["no docstring"]
    if inspect.isclass(value) and issubclass(value, enum.Enum | BaseException):
        return []
    signature = inspect.signature(value)
    faults = [
        f"`{name}` is not described"
        for name, parameter in signature.parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and not re.search(rf"^\s+(\w+, )*{name}(, \w+)*( \(.*\))?:", text, re.MULTILINE)
    ]
    has_result = inspect.isfunction(value) and signature.return_annotation not in (None, "None")
    if has_result and not re.search("^ *(Returns|Yields):", text, re.MULTILINE):
        faults.append("no `Returns:`")
    return faults


@pytest.mark.parametrize("name", NAMES)
def test_a_public_name_gives_its_arguments_and_result(name):
    assert not faults_of(NAMES[name])


def test_half_of_the_public_names_show_an_example():
    shown = [name for name, value in NAMES.items() if ">>> " in text_of(value)]
    assert len(shown) >= len(NAMES) / 2
