"""`Tuning`: measured plans, as a value that is applied with `with`."""

import functools
import os
import threading
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from jax_gemv._planning import tuning_file
from jax_gemv._planning.heuristic import Candidate, restore
from jax_gemv._planning.problem import Problem
from jax_gemv._planning.tuning_entry import Choice, Entry, key_of
from jax_gemv._runtime import gpus, native, settings
from jax_gemv._runtime.devices import Cpu, Gpu, Other
from jax_gemv._util.table import Rows, Tabular


class _Entered(threading.local):
    def __init__(self) -> None:
        self.stack: list[ExitStack] = []


_entered = _Entered()


class Tuning(Tabular):
    """The plans that `autotune` measured. It prints as a table; the constructor is private.

    Within `with tuning:` its plans replace the heuristic's in this thread, also in functions
    compiled before. `JAX_GEMV_TUNING=path` applies a saved one to a whole process.

    Example:
        >>> a, x = jnp.ones((512, 512)), jnp.ones(512)
        >>> jax_gemv.autotune(jax_gemv.matvec, a, x).save("tuning.json")
        >>> with jax_gemv.Tuning.load("tuning.json"):
        ...     y = jax_gemv.matvec(a, x)
    """

    def __init__(self, _entries: Iterable[Entry] = ()) -> None:
        self._entries = list(_entries)
        self._by_key: dict[Hashable, list[Entry]] = {}
        for entry in reversed(self._entries):
            self._by_key.setdefault(key_of(entry.device, entry.problem), []).append(entry)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes versioned JSON, atomically: a reader sees the old file or the new one."""
        tuning_file.write(path, self._entries)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Tuning":
        """Reads a saved tuning, and warns of entries that this machine will skip."""
        entries = tuning_file.read(path)
        devices = native.cpu(), gpus.default_device()
        here = {name: d for d in devices if not isinstance(d, Other) for name in d.names}
        if foreign := sorted({entry.device for entry in entries} - here.keys()):
            warnings.warn(
                f"{path}: skipping the entries for {', '.join(foreign)}, since this machine has "
                f"{', '.join(dict.fromkeys(d.name for d in devices))}. Tune again here.",
                stacklevel=2,
            )
        for entry in entries:
            device = here.get(entry.device)
            if device is None:
                continue
            best = entry.choices[0]
            if restore(best.kernel, best.params, entry.problem, device) is None:
                warnings.warn(
                    f"{path}: skipping {best.kernel} {best.params} for {entry.problem}, which is "
                    "no longer a valid plan. Tune again.",
                    stacklevel=2,
                )
        return cls(entries)

    def __enter__(self) -> "Tuning":
        stack = ExitStack()
        stack.enter_context(settings.tuning((self, *(settings.tuning.value or ()))))
        _entered.stack.append(stack)
        return self

    def __exit__(self, *exception: Any) -> None:
        _entered.stack.pop().close()

    def _table(self) -> tuple[Sequence[str], Rows]:
        header = ("product", "heuristic", "µs", "best", "µs", "speed-up")
        return header, [_row(entry) for entry in self._entries]


def _row(entry: Entry) -> Sequence[str]:
    best = entry.choices[0]
    return (
        str(entry.problem),
        entry.heuristic_kernel,
        f"{entry.heuristic_seconds * 1e6:.1f}",
        f"{best.kernel} " + " ".join(f"{name}={value}" for name, value in best.params.items()),
        f"{best.seconds * 1e6:.1f}",
        f"{entry.heuristic_seconds / best.seconds:.2f}x",
    )


def pinned(device: Cpu | Gpu, picked: Mapping[Problem, Candidate]) -> Tuning:
    """A tuning that runs each problem as its candidate. It holds no measurements."""
    entries = []
    for problem, candidate in picked.items():
        choice = Choice(candidate.kernel, dict(candidate.launch.params), candidate.launch.seconds)
        entries.append(Entry(device.name, problem, (choice,), choice.kernel, choice.seconds))
    return Tuning(entries)


@functools.cache
def _process_tunings() -> tuple[Tuning, ...]:
    path = os.environ.get("JAX_GEMV_TUNING")
    return (Tuning.load(path),) if path else ()


def _in_force() -> tuple[Tuning, ...]:
    return *(settings.tuning.value or ()), *_process_tunings()


def entries_in_force() -> list[Entry]:
    """All that `tuned` can draw on, the innermost tuning first."""
    return [entry for tuning in _in_force() for entry in tuning._entries]


def tuned(problem: Problem, device: Cpu | Gpu) -> Candidate | None:
    """The first launch that fits, from the innermost tuning's entry that is most like the problem.

    The kernel itself says what fits, so no file can name an unsafe launch.
    """
    for tuning in _in_force():
        keys = (key_of(name, problem) for name in dict.fromkeys(device.names))
        entries = [entry for key in keys for entry in tuning._by_key.get(key, [])]
        for entry in sorted(entries, key=lambda entry: entry.likeness(problem), reverse=True):
            for choice in entry.choices_for(problem):
                if candidate := restore(choice.kernel, choice.params, problem, device):
                    return candidate
    return None
