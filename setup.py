"""Builds tf_energy. The metadata is in pyproject.toml."""

from setuptools import setup

setup()
