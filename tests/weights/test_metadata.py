"""A checkpoint's `.metadata` is the file's own or an error, and never a default or another's."""

import pickle

import jax
import numpy as np
import pytest
from checkpoint_files import write_folder, write_gguf
from processes import ROOT

from jax_gemv import accelerate, load, save

SAMPLES = ROOT / "tests" / "data" / "0.1.0"


@pytest.fixture
def checkpoint(tmp_path):
    def checkpoint(**config):
        return load(write_folder(tmp_path / "model", {"w": np.ones(2, "f4")}, config))

    return checkpoint


def double(tree):
    return jax.tree.map(lambda w: 2 * w, tree)


@pytest.mark.parametrize("transform", [jax.jit, accelerate, jax.grad, jax.vmap])
def test_reading_it_in_a_transformation_raises(checkpoint, transform):
    def model(c):
        return c["w"].sum() * c.metadata.get("rope_theta", 1e4)

    with pytest.raises(TypeError, match="Read it outside"):
        transform(model)(checkpoint(rope_theta=1e5))


@pytest.mark.parametrize("transform", [jax.jit, accelerate])
def test_each_result_has_its_own_arguments_metadata(checkpoint, tmp_path, transform):
    first, second, step = checkpoint(name="a"), checkpoint(name="b"), transform(double)
    assert [step(c).metadata["name"] for c in (first, second, first)] == ["a", "b", "a"]
    step(first).metadata["name"] = "changed in a result"
    assert step(first).metadata == first.metadata == {"name": "a"}
    first.metadata["name"] = "c"
    assert step(first).metadata == {"name": "c"}
    assert step(checkpoint(name="a")).metadata == {"name": "a"}

    save(tmp_path / "saved", step(second))
    assert load(tmp_path / "saved").metadata == {"name": "b"}


def test_a_loop_carries_it(checkpoint):
    result = jax.lax.fori_loop(0, 3, lambda _, c: double(c), checkpoint(name="a"))
    assert result.metadata == {"name": "a"} and result["w"].tolist() == [8, 8]


def test_a_call_neither_traces_again_nor_compares_a_vocabularys_text(tmp_path):
    class Token(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            raise AssertionError("A token was compared.")

    path = write_gguf(tmp_path / "m", {"w": (np.ones(2, "f4"), "F32")}, {"tokens": ["ab c", "d e"]})
    first, second, traces = load(path), load(path), []
    assert first.metadata["tokens"][0] is second.metadata["tokens"][0]
    first.metadata["more"] = second.metadata["more"] = [Token("a")]
    step = jax.jit(lambda c: traces.append(1) or double(c))
    assert step(step(first)).metadata["tokens"] == step(second).metadata["tokens"]
    assert traces == [1]


def test_mapping_over_two_checkpoints_with_other_metadata_says_what_to_do(checkpoint):
    first, second = checkpoint(name="a"), checkpoint(name="b")
    with pytest.raises(ValueError, match=r"dict\(checkpoint\)"):
        jax.tree.map(np.add, first, second)
    assert jax.tree.map(np.add, first, checkpoint(name="a")).metadata == {"name": "a"}


def test_a_serialized_export_takes_any_metadata_and_invents_none(checkpoint, tmp_path):
    first, second = checkpoint(name="a"), checkpoint(name="b")
    step = jax.jit(double)
    result = jax.export.deserialize(jax.export.export(step)(first).serialize()).call(second)
    assert result["w"].tolist() == [2, 2]
    for use in lambda: step(result).metadata, lambda: save(tmp_path / "saved", result):
        with pytest.raises(ValueError, match="came from a serialized export"):
            use()
    result.metadata = second.metadata
    assert pickle.loads(pickle.dumps(result)).metadata == {"name": "b"}


def test_the_first_releases_pickle_and_export_of_a_checkpoint_open():
    checkpoint, structure = pickle.loads((SAMPLES / "checkpoint.pickle").read_bytes())
    assert checkpoint.metadata == {"name": "a"} and structure == jax.tree.structure(checkpoint)
    exported = jax.export.deserialize(bytearray((SAMPLES / "exported-checkpoint.bin").read_bytes()))
    assert exported.call(checkpoint)["w"].tolist() == [2, 2]
