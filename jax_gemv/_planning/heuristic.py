"""Lists the ways to run a problem, and ranks them: by rules on a CPU, else by estimates."""

from collections.abc import Mapping
from dataclasses import dataclass

from jax_gemv._planning.kernels import kernels_of
from jax_gemv._planning.kernels.base import Launch
from jax_gemv._planning.kernels.cpu_rules import preferences
from jax_gemv._planning.problem import Problem
from jax_gemv._runtime.devices import Cpu, Gpu


@dataclass(frozen=True)
class Candidate:
    kernel: str
    launch: Launch

    def __str__(self) -> str:
        params = ", ".join(f"{name}={value}" for name, value in self.launch.params.items())
        return f"{self.kernel}({params})"


def candidates(problem: Problem, device: Cpu | Gpu) -> list[Candidate]:
    """The best first. Never empty, since `xla` or two products serve everything."""
    found = [
        Candidate(kernel.name, launch)
        for kernel in kernels_of(device, problem.structure)
        if kernel.refusal(problem, device) is None
        for launch in kernel.launches(problem, device)
    ]
    if isinstance(device, Gpu):
        return sorted(found, key=lambda candidate: candidate.launch.seconds)
    order = [*dict(preferences(problem, device)), *(candidate.kernel for candidate in found)]
    return sorted(found, key=lambda candidate: order.index(candidate.kernel))


def restore(
    name: str, params: Mapping[str, int], problem: Problem, device: Cpu | Gpu
) -> Candidate | None:
    """That launch of that kernel, however it ranks, if it fits the problem and the device."""
    for kernel in kernels_of(device, problem.structure):
        if kernel.name == name and kernel.refusal(problem, device) is None:
            launch = kernel.restore(problem, device, params)
            return None if launch is None else Candidate(name, launch)
    return None


def refusal(name: str, problem: Problem, device: Cpu | Gpu) -> str | None:
    """Why the kernel of this name can't serve, or None if it can."""
    for kernel in kernels_of(device, problem.structure):
        if kernel.name == name:
            return kernel.refusal(problem, device)
    return f"runs on {'a GPU' if isinstance(device, Cpu) else 'the CPU'}, not on {device.name}"


def reason(ranked: list[Candidate], problem: Problem, device: Cpu | Gpu) -> str:
    """One line on why the first candidate won."""
    best = ranked[0]
    if isinstance(device, Cpu):
        why = dict(preferences(problem, device))[best.kernel]
        return f"{why}; {best.launch.note}"
    rival = next((other for other in ranked if other.kernel != best.kernel), None)
    if rival is None:
        return best.launch.note
    ratio = rival.launch.seconds / best.launch.seconds if best.launch.seconds else 1
    return f"{best.launch.note}; {rival.kernel} is estimated to take {ratio:.2f}x as long"
