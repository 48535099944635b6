"""The package's folders, and what each may import."""

import ast
import collections
import graphlib

import libraries
import pytest
from processes import ROOT

FOLDERS = ["_util", "_weights", "_runtime", "_planning", "_product", "_sparse", "_api"]
FOLDERS += ["_composites", "_accelerate", "_measure", "_cli"]
WAY_BACK = ("_weights/quantized_matrix.py", "jax_gemv._api.matvec")
"""`QuantizedMatrix.__matmul__` is a product."""
PACKAGE = ROOT / "jax_gemv"


def imports(path, top_only=False):
    tree = ast.parse(path.read_text("utf-8"))
    for node in tree.body if top_only else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            module = ".".join((*package, *filter(None, [node.module])))
            for alias in node.names:
                is_module = (ROOT / module.replace(".", "/") / f"{alias.name}.py").exists()
                is_module |= module in ("jax", "jax_gemv")
                yield f"{module}.{alias.name}" if is_module else module


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_folder_imports_only_from_those_before_it(folder):
    allowed, files = FOLDERS[: FOLDERS.index(folder) + 1], list((PACKAGE / folder).rglob("*.py"))
    wrong = {
        (path.relative_to(PACKAGE).as_posix(), name)
        for path in files
        for name in imports(path)
        if name.partition(".")[0] == "jax_gemv"
        and name.partition(".")[2].split(".")[0] not in allowed
    }
    assert len(files) > 1 and wrong <= {WAY_BACK}


def test_every_module_and_test_is_in_a_known_folder():
    def folders(parent):
        return {path.relative_to(parent).parts[0] for path in parent.glob("*/**/*.py")}

    assert folders(PACKAGE) == set(FOLDERS)
    assert not list(ROOT.glob("tests/test_*.py"))
    assert folders(ROOT / "tests") == {f[1:] for f in FOLDERS} | {"support", "native", "project"}


def test_no_folder_has_more_than_14_modules():
    sources = [*PACKAGE.rglob("*.py"), *ROOT.glob("benchmarks/**/*.py")]
    counts = collections.Counter(path.parent for path in sources if path.stem != "__init__")
    assert {folder.name for folder, count in counts.items() if count > 14} == set()


def test_no_modules_import_each_other_in_a_circle():
    graph = {}
    for path in PACKAGE.glob("*/**/*.py"):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        is_way_back = path == PACKAGE / WAY_BACK[0]
        graph[name] = set(imports(path, top_only=is_way_back)) - {name}
    assert graph["jax_gemv._accelerate.accelerate"] & graph.keys()
    graphlib.TopologicalSorter(graph).prepare()  # It raises, and names the circle.


def test_two_modules_alone_import_jaxs_private_parts():
    found = {
        path.name
        for path in PACKAGE.rglob("*.py")
        if any(name.startswith("jax._src") for name in imports(path))
    }
    assert found == {"jax_internals.py", "jax_partitioner.py"}


def test_no_test_file_needs_another_library_to_be_collected():
    found = [
        (path.name, name)
        for path in ROOT.glob("tests/**/*.py")
        for name in imports(path, top_only=True)
        if name.partition(".")[0] in libraries.NAMES
    ]
    assert found == []


def test_a_broken_library_skips_its_test_unless_the_versions_are_locked(tmp_path, monkeypatch):
    (tmp_path / "broken.py").write_text("raise AttributeError('jax has no such thing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("CI", "")
    with pytest.raises(pytest.skip.Exception, match="no such thing"):
        libraries.library("broken")
    monkeypatch.setenv("CI", "1")
    with pytest.raises(AttributeError):
        libraries.library("broken")
