"""`autotune`: searches each product's launches on the real device."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax

from jax_gemv._api.explain import NO_PRODUCT, decisions
from jax_gemv._measure import timing
from jax_gemv._measure.trial import Trial
from jax_gemv._planning.heuristic import Candidate, candidates, restore
from jax_gemv._planning.kernels.cpu_sweeps import TWO_PRODUCTS
from jax_gemv._planning.problem import Problem
from jax_gemv._planning.tuning import Tuning
from jax_gemv._planning.tuning_entry import Choice, Entry
from jax_gemv._runtime import gpus, settings
from jax_gemv._runtime.devices import Cpu, Gpu

LEAST_GAIN = 0.03
"""A smaller gain is taken for noise, however steady the samples."""
DEVIATIONS = 2
"""How many of the two plans' median deviations a gain must exceed."""
MOST_STEPS = 3
"""How far the search may walk from the launches that the heuristic lists."""

Measured = list[tuple[Candidate, timing.Timing]]


def autotune(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Tuning:
    """Finds the products in `fn(*args, **kwargs)`, and measures which plan runs each fastest.

    Every candidate, `xla` too, runs on cold random weights, and then the best one's neighbours,
    however the heuristic ranks them. One whose result is wrong is dropped with a warning, or
    raises if it is the heuristic's. That stays unless another wins by more than the noise. `fn`
    itself is never run, so `args` may be `jax.ShapeDtypeStruct`s, as for `explain`. Products with
    a forced kernel are skipped, and so are the CPU's symmetric products.

    Example:
        >>> a, x = jnp.ones((512, 512)), jnp.ones(512)
        >>> with jax_gemv.autotune(jax_gemv.matvec, a, x):
        ...     jax_gemv.explain(jax_gemv.matvec, a, x)[0].reason.startswith("tuned")
        True
    """
    from tqdm import tqdm

    found = {
        replace(d.problem, cutoff=""): d.device
        for d in decisions(fn, *args, **kwargs)
        if not d.is_forced and d.problem.structure in ("general", "gram")
    }
    if not found:
        skipped = "It skips forced and symmetric ones, and those that only XLA can compute."
        warnings.warn(f"autotune found no product to tune. {skipped} {NO_PRODUCT}", stacklevel=2)
    return Tuning(_entry(*pair) for pair in tqdm(found.items(), "Tuning", leave=False))


def _wins(found: timing.Timing, baseline: timing.Timing) -> bool:
    noise = DEVIATIONS * (found.noise + baseline.noise)
    return found.speedup_over(baseline) > 1 + max(noise, LEAST_GAIN)


def _neighbours(candidate: Candidate, problem: Problem, device: Cpu | Gpu) -> Iterator[Candidate]:
    """The launches that fit, with one parameter halved or doubled."""
    params = dict(candidate.launch.params)
    for name, value in params.items():
        for changed in (value // 2, value * 2):
            if neighbour := restore(candidate.kernel, params | {name: changed}, problem, device):
                yield neighbour


def _search(trial: Trial) -> Measured:
    usual, *others = candidates(trial.problem, trial.device)
    listed = [usual, *(each for each in others if not trial.writes_out_the_matrix(each))]
    known = {str(candidate): candidate for candidate in listed}
    contenders = trial.contenders(listed)
    if str(usual) not in contenders:
        raise ArithmeticError(
            f"The heuristic's plan for {trial.problem}, {usual}, gives a wrong result on "
            f"{trial.device.name}. Pass kernel='xla', and report this."
        )
    timings, centre = timing.race(contenders), None
    for _ in range(MOST_STEPS):
        ours = [name for name in timings if known[name].kernel not in ("xla", TWO_PRODUCTS.name)]
        best = min(ours, key=lambda name: timings[name].seconds, default=None)
        if best is None or (centre is not None and not _wins(timings[best], timings[centre])):
            break
        centre = best
        near = {str(each): each for each in _neighbours(known[best], trial.problem, trial.device)}
        contenders |= trial.contenders(each for name, each in near.items() if name not in known)
        known |= near
        timings = timing.race(contenders)  # Only the timings of one race can be compared.
    return [(known[name], found) for name, found in timings.items()]


def measure(problem: Problem, device: Cpu | Gpu) -> Measured:
    """The time of each launch that was tried and is right, the heuristic's own first."""
    home = (gpus.homes() if isinstance(device, Gpu) else jax.local_devices(backend="cpu"))[0]
    with (
        settings.verifies(False),  # The trial checks each result itself.
        jax.set_mesh(None),
        jax.default_device(home),
        jax.disable_jit(False),
        jax.enable_x64(problem.sum_dtype == "float64"),
        jax.transfer_guard("allow"),
    ):
        return _search(Trial(problem, device))


def _entry(problem: Problem, device: Cpu | Gpu) -> Entry:
    (usual, baseline), *others = measure(problem, device)
    others.sort(key=lambda pair: pair[1].seconds)
    winners = [pair for pair in others if _wins(pair[1], baseline)]
    choices: dict[str, Choice] = {}
    for candidate, found in (*winners, (usual, baseline), *others):
        choice = Choice(candidate.kernel, dict(candidate.launch.params), found.seconds)
        choices.setdefault(candidate.kernel, choice)
    return Entry(device.name, problem, tuple(choices.values()), usual.kernel, baseline.seconds)
