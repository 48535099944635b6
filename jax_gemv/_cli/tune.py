"""Make a tuning file for given shapes, to be applied by JAX_GEMV_TUNING."""

import argparse
import itertools
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_gemv._api.explain import decisions, explain
from jax_gemv._api.matvec import matvec, vecmat
from jax_gemv._cli.arguments import check_shapes, positive
from jax_gemv._measure.autotuning import autotune
from jax_gemv._planning.tuning_file import check_writable
from jax_gemv._product.verifying.random_operands import random_matrix
from jax_gemv._weights.checks import check_group_size
from jax_gemv._weights.formats import FLOATS, FORMATS


def _shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d*)[x×,]([1-9]\d*)", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not ROWSxCOLUMNS, such as 4096x4096")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shapes", nargs="+", type=_shape, metavar="ROWSxCOLUMNS")
    parser.add_argument(
        "--format", nargs="+", type=str.lower, choices=FORMATS, default=["bfloat16"]
    )
    parser.add_argument("--x-dtype", choices=FLOATS, default="float32", help="default: float32")
    parser.add_argument("--vectors", nargs="+", type=positive, default=[1], help="default: 1")
    parser.add_argument("--group-size", type=positive, help="default: one scale per output")
    parser.add_argument("--vecmat", action="store_true", help="tune vecmat instead of matvec")
    parser.add_argument(
        "-o", "--output", type=Path, default="tuning.json", help="default: tuning.json"
    )


def run(arguments: argparse.Namespace) -> int:
    check_writable(arguments.output)
    axis = -2 if arguments.vecmat else -1
    for format in arguments.format:
        is_turned = arguments.vecmat and FORMATS[format].quantized
        stored = [shape[::-1] if is_turned else shape for shape in arguments.shapes]
        check_shapes(stored, [format], arguments.vectors)

    def quantized(format: str, outputs: int, depth: int) -> Any:
        """The shapes of a matrix that is quantized along the contraction."""
        group_size = None if FORMATS[format].span else arguments.group_size
        if group_size is not None:
            check_group_size(group_size, depth)
        row = random_matrix(np.random.default_rng(0), format, (1, depth), group_size)
        return jax.tree.map(lambda v: jax.ShapeDtypeStruct((outputs, v.shape[1]), v.dtype), row)

    def operands(shape: tuple[int, int], format: str, vectors: int) -> tuple[Any, Any]:
        x = jax.ShapeDtypeStruct((vectors, shape[axis]), arguments.x_dtype)
        if not FORMATS[format].quantized:
            return jax.ShapeDtypeStruct(shape, format), x
        return (
            quantized(format, *shape[::-1]).T if arguments.vecmat else quantized(format, *shape)
        ), x

    def products(pairs: list[tuple[Any, Any]]) -> list[jax.Array]:
        return [vecmat(x, a) if arguments.vecmat else matvec(a, x) for a, x in pairs]

    with jax.enable_x64():
        cases = itertools.product(arguments.shapes, arguments.format, arguments.vectors)
        pairs = [operands(*case) for case in cases]
        if not decisions(products, pairs):
            raise ValueError(f"there is nothing to tune: {explain(products, pairs)[0].reason}")
        tuning = autotune(products, pairs)
    tuning.save(arguments.output)
    print(f"{tuning}\n\nSaved. Apply it with JAX_GEMV_TUNING={arguments.output}")
    return 0
