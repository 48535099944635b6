"""What a product runs on."""

from dataclasses import dataclass

ISAS = {
    "portable": "portable",
    "neon": "portable",
    "neon_i8mm": "portable",
    "avx2": "avx2",
    "avx_vnni": "avx2",
    "avx512bw": "avx2",
    "avx512": "avx512",
}
"""The instruction sets, the weaker first. Each goes with the one that a processor which has it got
before it existed, since stored tunings are named after that."""


@dataclass(frozen=True)
class Cpu:
    isa: str
    """The instruction set in use, one of `ISAS`."""
    threads: int
    xla_has_amx: bool = False
    """Whether XLA multiplies bf16 matrices on matrix units, which no kernel of ours does."""
    cores: int = 0
    """How many the process may run on, if a quota or slower cores leave it fewer threads."""

    @property
    def name(self) -> str:
        return f"cpu ({self.isa}, {self.threads} threads)"

    @property
    def names(self) -> tuple[str, ...]:
        """Under which tunings for this machine may be stored."""
        return self.name, f"cpu ({ISAS[self.isa]}, {self.cores or self.threads} threads)"


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    """The compute capability times ten: 90 for sm_90."""
    sms: int
    threads_per_sm: int
    blocks_per_sm: int
    registers_per_sm: int
    shared_per_sm: int
    shared_per_block: int
    """The most that a block can opt in to, in bytes."""
    l2_bytes: int
    bandwidth: float
    """The datasheet's bytes per second."""
    clock: float
    """Cycles per second."""
    verifies: bool = False
    """Whether it is at hand, and each launch is to prove itself on it before its first use."""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)


@dataclass(frozen=True)
class Other:
    """A device without kernels, on which every product goes to XLA."""

    name: str
    reason: str
    is_cpu: bool = False
    """Whether XLA's CPU back end may run the product."""
    is_exported: bool = False
    is_cuda: bool = False
    """Whether it is a GPU that the kernels can't serve. Our partitioner still works there."""


Device = Cpu | Gpu | Other


def is_cpu(device: Device | None) -> bool:
    return isinstance(device, Cpu) or (isinstance(device, Other) and device.is_cpu)


def is_exported(device: Device | None) -> bool:
    return isinstance(device, Other) and device.is_exported


# From NVIDIA's datasheets and the CUDA programming guide's table of limits.
GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("a100", 80, 108, 2048, 32, 65536, 167936, 166912, 40 << 20, 2.039e12, 1.41e9),
        Gpu("l4", 89, 58, 1536, 24, 65536, 102400, 101376, 48 << 20, 0.3e12, 2.04e9),
        Gpu("h100", 90, 132, 2048, 32, 65536, 233472, 232448, 50 << 20, 3.352e12, 1.98e9),
        Gpu("h200", 90, 132, 2048, 32, 65536, 233472, 232448, 60 << 20, 4.8e12, 1.98e9),
        Gpu("b200", 100, 148, 2048, 32, 65536, 233472, 232448, 126 << 20, 7.7e12, 1.965e9),
        Gpu("rtx5090", 120, 170, 1536, 24, 65536, 102400, 101376, 96 << 20, 1.792e12, 2.407e9),
    )
}
ANY_GPU = Gpu("any GPU", 80, 108, 1536, 16, 65536, 102400, 101376, 40 << 20, 2.039e12, 1.41e9)
"""An A100 with the lowest limits of any GPU that has kernels, which are those of sm_86."""
