"""Optional packages, imported by the tests that need them and not when a file is collected."""

import importlib

import pytest


def package(name):
    """The module. Only the calling test is skipped if it is missing, or broken by a new JAX."""
    try:
        return importlib.import_module(name)
    except Exception as error:
        pytest.skip(f"{name} does not import: {error!r}", allow_module_level=True)
