"""Chooses the cases that `make test` runs: a few of each test. `make test-all` runs them all."""

import collections
import re
import zlib

CASES = 2
"""For each test. Most of a case's time goes into compiling it, which nothing can share."""
EXAMPLES = 3
"""For each property."""
LEFT_OUT = ("thorough", "model")
"""The marks of the tests that aren't run at all."""


def _traits(item):
    """The parts of a case's name, such as its back end, its format and its layout."""
    return set(re.split(r"[-\[\]]", item.name.removeprefix(item.originalname)))


def _varied(cases):
    """Each next case differs most from those before. Every kind of device comes first."""
    if cases[0].get_closest_marker("every_case"):
        return cases
    cases = sorted(cases, key=lambda item: zlib.crc32(item.name.encode()))
    chosen, seen = [], set()

    def novelty(item):
        new = _traits(item) - seen
        return bool(new & {"emulator", "gpu", "cpu"}), len(new)

    while cases and len(chosen) < CASES:
        chosen.append(best := max(cases, key=novelty))
        cases.remove(best)
        seen |= _traits(best)
    return chosen


def selection(items):
    by_test = collections.defaultdict(list)
    for item in items:
        if not any(map(item.get_closest_marker, (*LEFT_OUT, "slow"))):
            by_test[item.path, item.originalname].append(item)
    chosen = {item for cases in by_test.values() for item in _varied(cases)}
    return [item for item in items if item in chosen]
