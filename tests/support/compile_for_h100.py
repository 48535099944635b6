"""Compiles whole programs for an H100 that isn't there, and prints what XLA made of them as JSON.

It runs in a process of its own, since JAX's CUDA plugin must be on the path from the start.
"""

import functools
import itertools
import json
import math
import re
import tempfile
from unittest import mock

import in_place_programs
import jax
import jax.numpy as jnp
import numpy as np
import sharded_programs
from compiled_buffers import overlaps
from jax.experimental import topologies
from llama import Llama
from llama_config import Config, rope_rates
from programs import PROGRAMS, SIZE, arguments

import jax_gemv
from jax_gemv._runtime.devices import GPUS

FORMATS = ("bfloat16", "int4")
DECODER_LAYERS = 3
H100 = GPUS["h100"]
DESCRIPTION = f"""
platform_name: "CUDA"
device_description_str: "H100"
dnn_version_info {{ major: 9 }}
gpu_device_info {{
  cuda_compute_capability {{ major: {H100.capability // 10} }}
  core_count: {H100.sms} fpus_per_core: 128 clock_rate_ghz: {H100.clock / 1e9}
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: {H100.threads_per_sm}
  block_dim_limit_x: {2**31 - 1} block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: {H100.registers_per_sm}
  registers_per_block_limit: {H100.registers_per_sm}
  shared_memory_per_block: 49152 shared_memory_per_block_optin: {H100.shared_per_block}
  shared_memory_per_core: {H100.shared_per_sm} l2_cache_size: {H100.l2_bytes}
  memory_bandwidth: {int(H100.bandwidth)} device_memory_size: {80 << 30}
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.0.0" cub_version: "3.0.0"
}}
"""
# These operations only name a buffer that exists.
FREE = {"parameter", "bitcast", "get-tuple-element", "tuple", "while"}
FUSED = re.compile(r"^%(fused_|wrapped_)\S* .*?^}", re.MULTILINE | re.DOTALL)


def report(fn, args, matrix_elements, donated=()):
    compiled = jax.jit(fn, donate_argnums=donated).lower(*args).compile()
    text = compiled.as_text()
    results = re.findall(r"= \w+\[([\d,]+)\]\S* ([\w-]+)\(", text)
    large = [
        op for shape, op in results if math.prod(map(int, shape.split(","))) >= matrix_elements
    ]
    return {
        "calls": re.findall(r'custom_call_target="jax_gemv_(\w+)"', text),
        "copies": sorted(set(large) - FREE),
        "temporaries": compiled.memory_analysis().temp_size_in_bytes,
        "small kernels": len(re.findall(r" (fusion|copy)\(", re.sub(FUSED, "", text))),
    }


def decoder_step(format, sharding, layers=DECODER_LAYERS):
    """Several tokens of SmolLM2-135M, cut down to its first layers."""
    model = Llama(Config(layers, 3, 64, 1e-5, rope_rates(64, 1e5)))

    def matrix(*shape):
        w = jnp.zeros(shape, jnp.bfloat16)
        return w if format == "bfloat16" else jax_gemv.quantize(w, format, group_size=32)

    def args():
        shapes = {"qkv": (960, 576), "output": (576, 576), "gate_up": (3072, 576)}
        shapes["down"], one = (576, 1536), jnp.zeros(1, "i4")
        layer = {name: (matrix(*shape),) for name, shape in shapes.items()}
        layer |= dict.fromkeys(("attention_norm", "mlp_norm"), jnp.ones(576))
        weights = {"embedding": matrix(49152, 576), "norm": jnp.ones(576)}
        weights["layers"] = [layer] * layers
        return weights, model.empty_cache(1, 2048), one, one, jax.random.key(0)

    place = functools.partial(jax.ShapeDtypeStruct, sharding=sharding)
    shapes = jax.tree.map(lambda v: place(v.shape, v.dtype), jax.eval_shape(args))
    return report(model.write, shapes, 576 * 576 // 2, donated=1)


def on_a_mesh():
    topology = topologies.get_topology_desc(
        platform="cuda", topology="1x1x4", target_config=DESCRIPTION
    )
    mesh = jax.sharding.Mesh(np.reshape(topology.devices, (2, 2)), ("d", "e"))
    cases = itertools.product(sharded_programs.PROGRAMS, sharded_programs.SPLITS, FORMATS)
    return {", ".join(case): sharded_programs.report(mesh, *case) for case in cases}


def many_vectors(sharding):
    """What a dot needs beside its result, for an int4 matrix that is 1 GB in f32."""
    quantize = functools.partial(jax_gemv.quantize, format="int4", group_size=32)
    args = jax.eval_shape(lambda: (quantize(jnp.zeros((65536, SIZE))), jnp.zeros((1024, SIZE))))
    args = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=sharding), args)
    return report(jax_gemv.matvec, args, math.inf)


def described(name, major, minor, sms, shared):
    text = re.sub(
        r"major: 9 }\n  core_count: \d+",
        f"major: {major} minor: {minor} }} core_count: {sms}",
        DESCRIPTION,
    )
    text = text.replace("H100", name).replace(str(H100.shared_per_block), str(shared))
    topology = topologies.get_topology_desc(platform="cuda", topology="1x1x1", target_config=text)
    return jax.sharding.SingleDeviceSharding(topology.devices[0])


def on_q4_k(shape, vectors, sharding, precision=None):
    """The types that dots read, our calls' plans, and the temporaries."""
    quantize = functools.partial(jax_gemv.quantize, format="q4_k")
    args = jax.eval_shape(lambda: (quantize(jnp.zeros(shape)), jnp.zeros((vectors, shape[1]))))
    args = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=sharding), args)
    product = functools.partial(jax_gemv.matvec, precision=precision)
    compiled = jax.jit(product).lower(*args).compile()
    text = compiled.as_text()
    types = dict(re.findall(r"%([\w.-]+) = (\w+)\[", text))
    dots = re.findall(r"(?: dot|custom-call)\(%([\w.-]+), %([\w.-]+)\)(?:, lhs|.*__cublas)", text)
    return {
        "dots": sorted({types[name] for pair in dots for name in pair}),
        "launch": {
            k: int(v) for k, v in re.findall(r"(vectors|across|ways|steps|splits) = (\d+)", text)
        },
        "temporaries": compiled.memory_analysis().temp_size_in_bytes,
    }


def kernels_beside_ours(fn, sharding):
    """In a program on a stack of 3 x 2 matrices, two vectors and a scalar."""
    shapes = ((3, 2, SIZE, SIZE), "bfloat16"), ((2, SIZE), "float32"), ((), "int32")
    args = (jax.ShapeDtypeStruct(*each, sharding=sharding) for each in shapes)
    entry = jax.jit(fn).lower(*args).compile().as_text().partition("ENTRY")[2]
    return len(re.findall(r" (fusion|copy)\(", entry))


INDICES = {
    "a constant": lambda a, x, i: jax_gemv.matvec(a, x, index=2),
    "constants": lambda a, x, i: jax_gemv.matvec(
        a.reshape(6, SIZE, SIZE), x, index=np.array([5, 0])
    ),
    "a tuple of constants": lambda a, x, i: jax_gemv.matvec(a, x, index=(1, np.array([1, 0]))),
    "a traced one beside a batch": lambda a, x, i: jax_gemv.matvec(a, x, index=i, rows=i),
}


def buffers(fn, sharding):
    args = in_place_programs.arguments()
    shapes = [jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=sharding) for v in args]
    with tempfile.TemporaryDirectory() as dump:
        lowered = jax.jit(lambda *args: fn(*args)).lower(*shapes)
        # The fusion that causes overlaps is on by default only from JAX 0.11 on.
        options = {"xla_dump_to": dump, "xla_gpu_enable_dynamic_slice_fusion": True}
        return overlaps(lowered.compile(options).as_text(), dump)


def in_place(sharding):
    """Where each program's calls read and write: as it is, and without the barriers."""

    def updating_x(stack, rows, x):
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        call = jax.ffi.ffi_call("jax_gemv_warp", like, input_output_aliases={1: 0})
        return call(stack, jnp.tanh(x), rows)

    def is_faulty(fn):
        try:
            return bool(buffers(fn, sharding)["overlaps"])
        except jax.errors.JaxRuntimeError:  # XLA also fails to compile some of those fusions.
            return None

    found = {name: buffers(fn, sharding) for name, fn in in_place_programs.programs().items()}
    with mock.patch("jax_gemv._product.lowering.lower._unfused", lambda arrays: arrays):
        uncured = [name for name, fn in in_place_programs.programs(8).items() if is_faulty(fn)]
    return {"in place": found, "uncured": uncured, "planted overlap": buffers(updating_x, sharding)}


def main():
    topology = topologies.get_topology_desc(
        platform="cuda", topology="1x1x1", target_config=DESCRIPTION
    )
    sharding, found = jax.sharding.SingleDeviceSharding(topology.devices[0]), {}
    for format in FORMATS:
        for name, (stack, fn) in PROGRAMS.items():
            found[f"{name}, {format}"] = report(
                fn, arguments(stack, format, sharding)[0], SIZE**2 // 4
            )
        found[f"decoder, {format}"] = decoder_step(format, sharding)
    found["decoder, one more layer"] = decoder_step("int4", sharding, DECODER_LAYERS + 1)
    planted = {
        "transpose": lambda a, x: jax_gemv.matvec(a.T, x, kernel="vectorized"),
        "conversion": lambda a, x: jax_gemv.matvec(a.astype(jnp.float32), x, kernel="vectorized"),
        "slice": lambda a, x: jax_gemv.matvec(a[:, 8:], x[8:]),
        "plain dot": lambda a, x: (a * x).sum(-1),
    }
    for name, fn in planted.items():
        found[f"planted {name}"] = report(fn, arguments((), "bfloat16", sharding)[0], SIZE**2 // 4)
    found["residual layers"] = report(
        lambda a, x: jax.lax.scan(lambda h, w: (jax_gemv.gemv(1, w, h, 1, h), None), x, a)[0],
        arguments((3,), "bfloat16", sharding)[0],
        SIZE**2 // 4,
    )
    found |= {"many vectors": many_vectors(sharding), "mesh": on_a_mesh()}
    found["prompt"] = on_q4_k((14336, SIZE), 512, sharding, "default")
    found["T4"] = on_q4_k((131072, SIZE), 2, described("T4", 7, 5, 40, 65536))
    found["L4"] = on_q4_k((SIZE, 14336), 4, described("L4", 8, 9, 58, 101376))
    found["indices"] = {name: kernels_beside_ours(fn, sharding) for name, fn in INDICES.items()}
    print(json.dumps(found | in_place(sharding)))


if __name__ == "__main__":
    main()
