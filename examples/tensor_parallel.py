"""An MLP split over several processes with `jax.distributed`. Start one command in each:

    python examples/tensor_parallel.py --processes 2 --rank 0
    python examples/tensor_parallel.py --processes 2 --rank 1

The first matrix is split by rows and the second by columns, so each device reads only its own
weights and the only communication is one sum of the output.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, P

import jax_gemv

WIDTH = 1024
HIDDEN = 4096


@jax.jit
def mlp(up: Array, down: Array, x: Array) -> Array:
    hidden = jax.nn.gelu(jax_gemv.matvec(up, x))
    return jax_gemv.matvec(down, hidden, out_sharding=P())


def main() -> None:
    parser = argparse.ArgumentParser(description="An MLP split over several processes.")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0, help="this process's number, from 0")
    parser.add_argument("--coordinator", default="127.0.0.1:29500", help="rank 0's host and port")
    parser.add_argument("--save", help="where rank 0 writes the output, as .npy")
    arguments = parser.parse_args()
    if not 0 <= arguments.rank < arguments.processes:
        parser.error(f"--rank {arguments.rank} must be from 0 to --processes minus 1")
    if arguments.processes > 1:
        jax.distributed.initialize(
            arguments.coordinator,
            arguments.processes,
            arguments.rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=arguments.coordinator,
        )

    mesh = jax.make_mesh((jax.device_count(),), ("model",), (jax.sharding.AxisType.Explicit,))
    rng = np.random.default_rng(0)  # Every process draws the same weights, and keeps its shards.

    def shard(shape: tuple[int, ...], dtype: type, spec: P) -> Array:
        whole = (rng.standard_normal(shape) / shape[-1] ** 0.5).astype(dtype)
        return jax.make_array_from_callback(shape, jax.NamedSharding(mesh, spec), whole.__getitem__)

    up = shard((HIDDEN, WIDTH), jnp.bfloat16, P("model", None))
    down = shard((WIDTH, HIDDEN), jnp.bfloat16, P(None, "model"))
    x = shard((WIDTH,), jnp.float32, P())
    with jax.set_mesh(mesh):
        plans, y = jax_gemv.explain(mlp, up, down, x), np.asarray(mlp(up, down, x))
    if arguments.rank == 0:
        print(f"On each of {mesh.size} devices:\n{plans}\ny[:4] = {y[:4]}")
        if arguments.save:
            np.save(arguments.save, y)


if __name__ == "__main__":
    main()
