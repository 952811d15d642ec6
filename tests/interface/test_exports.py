"""The names that the docs show, and what type checkers see of them."""

import ast
from pathlib import Path
from pkgutil import resolve_name

import pytest

import eigh_autotune
from eigh_autotune.solvers import SOLVERS

INIT = Path(eigh_autotune.__file__)


def test_every_solver_is_imported_by_name_in_a_typed_package():
    statements = [node for node in ast.parse(INIT.read_text()).body if isinstance(node, ast.ImportFrom)]
    imported = {alias.name for node in statements for alias in node.names}
    assert {solver.__name__ for solver in SOLVERS} <= imported == set(eigh_autotune.__all__)
    assert INIT.with_name("py.typed").exists()


@pytest.mark.parametrize(
    "name", ["accuracy:measure", "accuracy:exact_values", "accuracy:promise", "families:generate", "solvers.sdc:SDC"]
)
def test_the_modules_that_the_docs_show_are_where_they_say(name):
    assert callable(resolve_name(f"eigh_autotune.{name}"))
