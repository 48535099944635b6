"""The tuning file: a stored format, which docs/tuning.md describes."""

import contextlib
import dataclasses
import json
import math
import os
import re
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jax_gemv._planning.kernels.cpu import FLOAT, INTEGER, methods_of
from jax_gemv._planning.problem import Accuracy, Problem
from jax_gemv._planning.tuning_entry import Choice, Entry
from jax_gemv._runtime.devices import Cpu
from jax_gemv._util import atomic
from jax_gemv._weights.formats import BLOCK, FLOATS, FORMATS, SCALE_BYTES

VERSION = 3
_KIND = "jax-gemv tuning"
_SEARCHED_BYTES = 2**24
_SIZES = ("outputs", "depth", "row_stride", "matrix_stride", "vectors", "batch")
_TYPES = ("x_dtype", "out_dtype", "sum_dtype")
_OTHERS = ("transposed", "group_size", "scale_dtype", "accuracy", "in_place", "structure")


def _record(entry: Entry) -> dict[str, Any]:
    """The problem's fields are listed, so that a new one in `Problem` doesn't change the file."""
    problem = {name: getattr(entry.problem, name) for name in (*_SIZES, *_TYPES, *_OTHERS)}
    return {
        "device": entry.device,
        "problem": {"format": entry.problem.format.name, **problem},
        "choices": [dataclasses.asdict(choice) for choice in entry.choices],
        "heuristic_kernel": entry.heuristic_kernel,
        "heuristic_seconds": entry.heuristic_seconds,
    }


def check_writable(path: str | os.PathLike[str]) -> Path:
    """Returns the file to write. What is there must be empty or a tuning file, even a cut one."""
    with _naming(path):
        target = atomic.check_writable(path)
        if target.exists() and target.stat().st_size and not _is_tuning_file(target):
            raise ValueError(
                "it exists, and is no tuning file. Choose another name, or remove it first."
            )
    return target


def _is_tuning_file(path: Path) -> bool:
    with path.open("rb") as file:
        text = file.read(_SEARCHED_BYTES).decode("ascii", "ignore")
    text = text.replace("\0", "")  # An editor may have saved it as UTF-16.
    return text.lstrip().startswith("{") and bool(re.search(rf'"kind"\s*:\s*"{_KIND}"', text))


@contextlib.contextmanager
def _naming(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"Can't write the tuning file {path}: {error.strerror}.") from error
    except ValueError as error:
        raise ValueError(f"Can't write the tuning file {path}: {error}") from None


def write(path: str | os.PathLike[str], entries: Iterable[Entry]) -> None:
    target = check_writable(path)
    stored = [_record(entry) for entry in entries]
    text = json.dumps({"kind": _KIND, "version": VERSION, "entries": stored}, indent=1) + "\n"
    with _naming(path), atomic.replacing(target) as draft:
        draft.write_text(text, encoding="utf-8")


def read(path: str | os.PathLike[str]) -> list[Entry]:
    try:
        document = json.loads(Path(path).read_bytes())
        kind = _field(document, "kind", str)
        _require(kind == _KIND, f"its 'kind' is {kind!r}, not {_KIND!r}")
        version = _field(document, "version", int)
        if version <= VERSION:
            _require(version >= 1, f"there is no version {version}")
            records = _field(document, "entries", list)
            return [_READERS[version](record) for record in records]
    except OSError as error:
        raise ValueError(f"Can't read the tuning file {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"Can't read {path} as a tuning file: {error}. Make a new one with jax_gemv.autotune."
        ) from error
    raise ValueError(
        f"The tuning file {path} has format version {version}, which is newer than the "
        f"{VERSION} that this jax-gemv reads. Upgrade jax-gemv, or tune again."
    )


def _require(condition: bool, cause: str) -> None:
    if not condition:
        raise ValueError(cause)


def _field(record: Any, name: str, kind: type) -> Any:
    _require(isinstance(record, dict) and name in record, f"{name!r} is missing")
    value = record[name]
    fits = type(value) is kind or (kind is float and type(value) is int)
    _require(fits, f"{name!r} must be of type {kind.__name__}, not {value!r}")
    return value


def _one_of(record: Any, name: str, choices: Iterable[str]) -> Any:
    value = _field(record, name, str)
    _require(value in choices, f"{name!r} has the unknown value {value!r}")
    return value


def _positive(record: Any, name: str, kind: type) -> Any:
    value = _field(record, name, kind)
    _require(0 < value < 2**63 and math.isfinite(value), f"{name!r} is out of range: {value}")
    return value


def _problem(record: Any) -> Problem:
    format = FORMATS[_one_of(record, "format", FORMATS)]
    group_size = _positive(record, "group_size", int) if format.quantized else 0
    _require(group_size % BLOCK == 0, f"'group_size' is no multiple of {BLOCK}: {group_size}")
    return Problem(
        format=format,
        **{name: _positive(record, name, int) for name in _SIZES},
        **{name: _one_of(record, name, FLOATS) for name in _TYPES},
        transposed=_field(record, "transposed", bool),
        group_size=group_size,
        scale_dtype=_one_of(record, "scale_dtype", SCALE_BYTES) if format.quantized else "",
        accuracy=_one_of(record, "accuracy", typing.get_args(Accuracy)),
        in_place=_field(record, "in_place", bool),
        structure=_one_of(record, "structure", ("general", "gram")),
    )


def _choice(record: Any) -> Choice:
    params = _field(record, "params", dict)
    return Choice(
        kernel=_field(record, "kernel", str),
        params={name: _field(params, name, int) for name in params},
        seconds=_positive(record, "seconds", float),
    )


def _entry(record: Any) -> Entry:
    choices = tuple(map(_choice, _field(record, "choices", list)))
    _require(bool(choices), "'choices' is empty")
    return Entry(
        device=_field(record, "device", str),
        problem=_problem(_field(record, "problem", dict)),
        choices=choices,
        heuristic_kernel=_field(record, "heuristic_kernel", str),
        heuristic_seconds=_positive(record, "heuristic_seconds", float),
    )


def _second_entry(record: Any) -> Entry:
    """Version 2 has only general products."""
    problem = _field(record, "problem", dict) | {"structure": "general"}
    return _entry(record | {"problem": problem})


def _first_entry(record: Any) -> Entry:
    """Version 1 has one choice, among the entry's own fields, and no sum's type or method."""
    problem = _field(record, "problem", dict)
    sum_dtype = "float64" if problem.get("format") == "float64" else "float32"
    problem = problem | {"sum_dtype": sum_dtype}
    entry = _second_entry(record | {"problem": problem, "choices": [record]})
    (choice,), cpu = entry.choices, re.fullmatch(r"cpu \((\w+), (\d+) threads\)", entry.device)
    if choice.kernel != "cpu_dot" or cpu is None:
        return entry
    # The kernel of that release chose by this rule.
    best = methods_of(entry.problem, Cpu(cpu[1], int(cpu[2])))[0]
    most = 1 if best != INTEGER else 2 if entry.problem.format.bits == 8 else 3
    method = best if min(choice.params.get("vectors", 1), entry.problem.vectors) <= most else FLOAT
    choice = dataclasses.replace(choice, params=choice.params | {"method": method})
    return dataclasses.replace(entry, choices=(choice,))


_READERS = {1: _first_entry, 2: _second_entry, 3: _entry}
