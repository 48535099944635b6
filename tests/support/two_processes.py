"""One of two processes that share a product in the emulator: `coordinator rank fault`."""

import contextlib
import sys

import jax
import numpy as np
import planted

import jax_gemv
from jax_gemv._planning.heuristic import candidates
from jax_gemv._planning.tuning import pinned

coordinator, rank, fault = sys.argv[1:]
jax.distributed.initialize(coordinator, 2, int(rank), shutdown_timeout_seconds=10)
sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "d"), jax.P(None, "d"))
a, x = np.ones((64, 1024), "bfloat16"), np.ones(1024, np.float32)
with contextlib.ExitStack() as stack:
    stack.enter_context(planted.fault(fault))
    if fault == "tuning":
        found = jax_gemv.explain(jax_gemv.matvec, a, x)[0]._decision
        launch = candidates(found.problem, found.device)[1]
        stack.enter_context(pinned(found.device, {found.problem: launch}))
    a = jax.make_array_from_callback(a.shape, sharding, a.__getitem__)
    print(jax.jit(lambda a, x: jax_gemv.matvec(a, x).sum())(a, x))
