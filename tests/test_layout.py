"""The rules of the source's layout that import-linter cannot hold."""

import ast
import graphlib
import re
import sys
from importlib import metadata
from pathlib import Path

import grimp
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from fitprof.session.collectors import COLLECTORS

SOURCE = Path(__file__).parents[1] / "src"
TREES = {file.relative_to(SOURCE): ast.parse(file.read_text()) for file in SOURCE.rglob("*.py")}


def nodes(*kinds):
    walked = ((file, node) for file, tree in TREES.items() for node in ast.walk(tree))
    return [(file, node) for file, node in walked if isinstance(node, kinds)]


def test_each_module_and_class_says_what_it_is():
    found = nodes(ast.Module, ast.ClassDef)
    assert [(f, getattr(n, "name", "")) for f, n in found if not ast.get_docstring(n)] == []


def test_only_the_loops_read_a_trainer():
    named = nodes(ast.Name, ast.Attribute)
    files = {f for f, n in named if re.fullmatch("_?trainer", getattr(n, "id", "") or n.attr)}
    assert {file.parts[1] for file in files} == {"loops", "app", "private"}


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("fitprof", cache_dir=None)
    inner = graph.modules - {"fitprof"}  # which names the public API for type checkers
    imports = {name: graph.find_modules_directly_imported_by(name) & inner for name in inner}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == inner


def test_all_that_is_imported_is_declared():
    imported = {alias.name for _, node in nodes(ast.Import) for alias in node.names}
    imported |= {node.module for _, node in nodes(ast.ImportFrom)}
    packages = {name.partition(".")[0] for name in imported} - {"fitprof", *sys.stdlib_module_names}
    declared = {canonicalize_name(Requirement(line).name) for line in metadata.requires("fitprof")}
    owners = metadata.packages_distributions()
    assert [p for p in packages if not declared & set(map(canonicalize_name, owners[p]))] == []


def test_no_collector_knows_another():
    graph = grimp.build_graph("fitprof", cache_dir=None)
    homes = {kind.__module__ for kind in COLLECTORS}
    assert {(a, b) for a in homes for b in homes - {a} if graph.chain_exists(a, b)} == set()


def test_only_the_scheduler_decides_a_steps_kind():
    written = (n for n in nodes(ast.Attribute) if isinstance(n[1].ctx, ast.Store))
    of_step = ((file, node) for file, node in written if ast.unparse(node.value) == "step")
    files = {str(file) for file, node in of_step if node.attr in ("kind", "owner", "window")}
    assert files == {str(Path("fitprof/session/scheduler.py"))}
