"""`save` and `Tuning.save` destroy only what they were meant to, and leave no drafts for good."""

import errno
import fcntl
import signal

import checkpoint_files as files
import numpy as np
import pytest
import safetensors.numpy
from checkpoint_files import write_folder, write_gguf, write_layer, write_safetensors
from processes import python

from jax_gemv import Tuning, load, save

TREE = {"a": np.ones(2, "f4"), "b": np.zeros(2, "f4")}
NEW = {name: array + 5 for name, array in TREE.items()}
WRITERS = {"save": lambda path: save(path, TREE), "tuning": lambda path: Tuning().save(path)}
both_writers = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


def kept(path, write, message):
    before, names = path.read_bytes(), set(path.parent.iterdir())
    with pytest.raises(ValueError, match=f"{path.name}: .*{message}"):
        write(path)
    assert path.read_bytes() == before and set(path.parent.iterdir()) == names


def test_save_never_writes_over_or_as_gguf(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", {"w": (TREE["a"], "F32")})
    kept(path, lambda path: save(path, load(path)), "not GGUF")
    kept(path.rename(tmp_path / "blob"), WRITERS["save"], "is no safetensors file")
    with pytest.raises(ValueError, match="not GGUF"):
        save(tmp_path / "new.GGUF", TREE)


@both_writers
@pytest.mark.parametrize("content", [b'{"model_type": "llama"}', b"PK\3\4 a zip", b'12345678{"a"'])
def test_a_file_of_another_kind_is_kept(tmp_path, write, content):
    (path := tmp_path / "file").write_bytes(content)
    kept(path, write, "it exists, and is no")


def test_neither_writer_replaces_the_others_file(tmp_path):
    for first, second in list(WRITERS.values()), list(WRITERS.values())[::-1]:
        first(path := tmp_path / str(id(first)))
        kept(path, second, "it exists, and is no")


@both_writers
def test_a_write_protected_file_is_kept(tmp_path, write):
    write(path := tmp_path / "file")
    path.chmod(0o444)
    kept(path, write, "write-protected")


@both_writers
def test_an_empty_file_and_its_own_cut_one_are_replaced_with_their_permissions(tmp_path, write):
    (path := tmp_path / ("n" * 255)).touch(0o600)
    write(path)
    whole = path.read_bytes()
    path.write_bytes(whole[:-4])
    (link := tmp_path / "link").symlink_to(path)
    write(link)
    assert path.read_bytes() == whole and path.stat().st_mode & 0o777 == 0o600


def test_another_programs_safetensors_are_replaced_only_by_what_it_can_read(tmp_path, rng):
    folder = write_layer(tmp_path, *files.gptq(rng)[:2])
    path = folder / "model.safetensors"
    kept(path, lambda path: save(path, load(folder)), "only jax_gemv could read")
    save(path, TREE)
    np.testing.assert_equal(safetensors.numpy.load_file(path), TREE)


def test_a_shard_and_a_file_in_the_hubs_cache_are_kept(tmp_path):
    shard = min(write_folder(tmp_path, TREE, {}, shards=2).glob("*.safetensors"))
    kept(shard, WRITERS["save"], r"one of the shards in model\.safetensors\.index\.json")
    (link := tmp_path / "link").symlink_to(write_safetensors(tmp_path / "blob", NEW))
    kept(link, WRITERS["save"], "a link to .*blob")


def test_a_sharded_folder_gives_what_was_saved_into_it(tmp_path):
    save(write_folder(tmp_path, TREE, {}, shards=2) / "model.safetensors", NEW)
    np.testing.assert_equal({name: np.asarray(w) for name, w in load(tmp_path).items()}, NEW)


ENDED_WHILE_WRITING = """
import os, signal, sys, numpy, safetensors.numpy, jax_gemv

def write_half(tensors, file, metadata):
    file.with_name(".tmpAbCdEf").write_bytes(b"half")  # As safetensors does.
    os.kill(os.getpid(), signal.SIGTERM)

safetensors.numpy.save_file = write_half
jax_gemv.save(sys.argv[1], {"w": numpy.ones(2)})
"""


def test_the_next_save_to_a_path_removes_what_a_killed_one_left(tmp_path):
    path, other = tmp_path / "saved", tmp_path / "other"
    assert python("-c", ENDED_WHILE_WRITING, path, check=False).returncode == -signal.SIGTERM
    left = set(tmp_path.iterdir())
    save(other, TREE)
    assert left and set(tmp_path.iterdir()) == left | {other}
    save(path, TREE)
    assert set(tmp_path.iterdir()) == {path, other}


@pytest.mark.parametrize("has_locks", [True, False])
def test_a_draft_that_is_being_written_is_left_alone(tmp_path, monkeypatch, has_locks):
    path, save_file = tmp_path / "saved", safetensors.numpy.save_file

    def overtaken(tensors, file, metadata):
        save_file(tensors, file, metadata)
        monkeypatch.setattr(safetensors.numpy, "save_file", save_file)
        save(path, TREE)

    def unsupported(file, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(safetensors.numpy, "save_file", overtaken)
    save(path, NEW)
    assert load(path)["a"].tolist() == [6, 6] and list(tmp_path.iterdir()) == [path]
