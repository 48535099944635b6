"""Finds the line of the user's code in which a product was written."""

import contextlib
import os
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import jax
from jax.interpreters import mlir

from jax_gemv._product.explaining.plan import amending
from jax_gemv._util.jax_internals import frames

_PACKAGE = Path(__file__).parents[2]
_OURS = os.path.join(_PACKAGE, ""), os.path.join(os.path.dirname(jax.__file__), "")
_ENTRIES = os.path.join(_PACKAGE, "_accelerate", ""), os.path.join(_PACKAGE, "_api", "explain")
_STANDARD = sysconfig.get_path("stdlib")


def _source(calls: Sequence[tuple[str, int]]) -> str:
    """The user's line in the traced function; failing that, a library's; or else the caller's."""
    fallback = ""
    for file, line in calls:
        if fallback and file.startswith(_ENTRIES):
            break
        is_library = "-packages" + os.sep in file
        if file.startswith((*_OURS, "<frozen")) or (file.startswith(_STANDARD) and not is_library):
            continue
        if not is_library:
            return f"{file}:{line}"
        fallback = fallback or f"{file}:{line}"
    return fallback


def with_sources(ctx: mlir.LoweringRuleContext) -> contextlib.AbstractContextManager[None]:
    """Gives the plans that are recorded meanwhile the line of what is being lowered."""
    return amending(lambda plans: [replace(plan, source=_source(frames(ctx))) for plan in plans])
