"""The code in the docstrings, the README, the manual and the notebooks runs as it is written."""

import doctest
import re

import doc_tables
import gguf
import jax
import libraries
import nbclient
import nbformat
import numpy as np
import pytest
from processes import ROOT

import jax_gemv
from jax_gemv._measure import timing

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
NOTEBOOKS = ["tour", "speed", pytest.param("decoding", marks=pytest.mark.model), "solvers"]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def need_libraries(code):
    for name in libraries.NAMES:
        if re.search(rf"(import|from) {name}\b", code):
            libraries.library("flax.nnx" if name == "flax" else name)


@pytest.fixture
def users_folder(cpu, tmp_path, monkeypatch):
    """A working folder with the model.gguf that the examples open."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-4)
    monkeypatch.setattr(timing, "MAX_TOTAL_BYTES", 1 << 20)
    kind, writer = gguf.GGMLQuantizationType.Q4_0, gguf.GGUFWriter("model.gguf", "llama")
    writer.add_tensor("w", gguf.quants.quantize(np.ones((8, 64), np.float32), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.every_case
@pytest.mark.parametrize("name", jax_gemv.__all__)
def test_each_public_name_has_examples_that_run(users_folder, name):
    names = {"jax": jax, "jnp": jax.numpy, "jax_gemv": jax_gemv, "gguf": gguf}
    runner = doctest.DocTestRunner(verbose=False)
    for test in doctest.DocTestFinder().find(getattr(jax_gemv, name), module=False, globs=names):
        runner.run(test)
    assert runner.tries > 0 and runner.failures == 0


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_a_pages_code_runs(users_folder, page):
    code = "\n".join(blocks(page))
    need_libraries(code)
    exec(compile(code, page.name, "exec"), {"__name__": page.stem})


def test_the_measured_tables_are_those_of_the_stored_results():
    texts = [page.read_text("utf-8") for page in PAGES]
    names = re.findall(r"<!-- table: (?!machine )(.*) -->", "".join(texts))
    assert set(names) == set(doc_tables.TABLES)
    assert [doc_tables.with_tables(text) for text in texts] == texts, "run `make tables`"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"


@pytest.mark.parametrize("name", NOTEBOOKS)
@pytest.mark.thorough
def test_a_notebook_runs_at_small_sizes_and_is_stored_with_its_plots(name, monkeypatch):
    def plots(notebook):
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return sum("image/png" in output.get("data", {}) for output in outputs)

    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", as_version=4)
    assert "site-packages" not in nbformat.writes(notebook), "it stores a warning, with its path"
    need_libraries(nbformat.writes(notebook))
    stored = plots(notebook)
    monkeypatch.setenv("SMALL", "1")
    nbclient.execute(notebook, cwd=str(ROOT / "notebooks"), timeout=900)
    assert plots(notebook) == stored > 0
