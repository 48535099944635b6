"""Errors about files: each says where the fault lies, from the file down to the tensor."""

import contextlib
import json
import reprlib
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_REQUIRED = object()


@contextlib.contextmanager
def within(place: object) -> Iterator[None]:
    """Puts `place` before the message of what goes wrong inside, which becomes a `ValueError`."""
    try:
        yield
    except OSError as error:
        raise ValueError(f"{place}: {error.strerror or error}.") from error
    except RecursionError:
        raise ValueError(f"{place}: its values are nested too deeply.") from None
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from error.__cause__


def first_bytes(path: Path) -> bytes:
    """The start of a file, unless it is one of the things that a failed download leaves."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError("it is not a regular file.")
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise ValueError("the file is empty. Download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return start


def cut_short(what: str, end: int, size: int) -> ValueError:
    return ValueError(
        f"{what} ends at byte {end}, but the file has only {size}. It is cut short or damaged: "
        "download it again."
    )


def json_object(text: str | bytes) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except ValueError as error:
        raise ValueError(f"it is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise ValueError(f"it holds {reprlib.repr(document)}, not a JSON object.")
    return document


def json_file(path: Path) -> dict[str, Any]:
    """Empty if there is no such file. A link that leads nowhere is an error."""
    if not path.exists() and not path.is_symlink():
        return {}
    with within(path.name):
        first_bytes(path)
        return json_object(path.read_bytes())


def field(record: dict[str, Any], key: str, kind: type, default: Any = _REQUIRED) -> Any:
    """A value of the given type from a header or a config. JSON's null counts as absent."""
    value = record.get(key)
    if value is None and default is _REQUIRED:
        raise ValueError(f"{key!r} is missing.")
    if value is not None and type(value) is not kind:
        raise ValueError(f"{key!r} is {reprlib.repr(value)}, but must be of type {kind.__name__}.")
    return default if value is None else value


def sizes(record: dict[str, Any], key: str, count: int | None = None) -> tuple[int, ...]:
    """A list of integers that aren't negative."""
    values = field(record, key, list)
    if count not in (None, len(values)) or any(type(n) is not int or n < 0 for n in values):
        wanted = f"{count} sizes" if count else "sizes"
        raise ValueError(f"{key!r} is {reprlib.repr(values)}, but must be a list of {wanted}.")
    return tuple(values)
