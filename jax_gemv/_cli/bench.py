"""Time products on this device, beside plain JAX and a read of as many bytes."""

import argparse

from jax_gemv._api.explain import explain
from jax_gemv._cli.arguments import check_shapes, positive
from jax_gemv._measure.cases import OURS, READ, Case
from jax_gemv._measure.sparse_cases import DEGREE, PATTERNS, SparseCase
from jax_gemv._measure.timing import cold_copies, compiled, race, streaming_read
from jax_gemv._product.verifying.random_operands import COMPLEX, TYPES
from jax_gemv._runtime import gpus
from jax_gemv._util.table import as_text
from jax_gemv._weights.formats import FLOATS, FORMATS

SHAPE = [4096, 4096]
USUAL = ("float32", "bfloat16", "float16", "int8", "int4", "q4_k")


def _row(case: Case | SparseCase) -> list[str]:
    with case.precision():
        a, x = case.operands()
        kernel = explain(case.ours, a, x)[0].kernel
        copies, forms = cold_copies(a), {OURS: case.ours, **case.plain_forms()}
        contenders = {name: compiled(form, copies, x) for name, form in forms.items()}
        case.check(contenders, a, x)
        nbytes = case.nbytes(a, x)
        timings = race({READ: streaming_read(nbytes), **contenders}, rounds=5)
    ours = timings[OURS]
    best = min(case.plain_forms(), key=lambda name: timings[name].seconds)
    return [
        str(case),
        kernel,
        f"{ours.seconds * 1e6:.1f} us",
        f"{nbytes / ours.seconds / 1e9:.1f}",
        f"{ours.speedup_over(timings[READ]):.0%}",
        f"{ours.speedup_over(timings[best]):.2f}x ({best})",
    ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape", type=positive, nargs=2, default=SHAPE, metavar=("ROWS", "COLUMNS")
    )
    parser.add_argument("--formats", nargs="+", type=str.lower, choices=TYPES)
    parser.add_argument("--vectors", type=positive, nargs="+", default=[1, 4], metavar="COUNT")
    parser.add_argument("--vecmat", action="store_true", help="contract down the columns")
    parser.add_argument(
        "--x-dtype", choices=[*FLOATS, *COMPLEX], default="", help="default: the matrix's, or f32"
    )
    parser.add_argument(
        "--structure",
        choices=["general", "symmetric", "hermitian", "gram"],
        default="general",
        help="an assume_a, or gram for gram_matvec",
    )
    parser.add_argument("--rows", type=positive, metavar="COUNT", help="read only so many rows")
    parser.add_argument(
        "--sparse", choices=PATTERNS, help="time a BCSR and a BCOO matrix of 262,144 rows instead"
    )


def _check(case: Case) -> None:
    is_special = case.structure != "general" or case.counted is not None
    if is_special and case.stored.quantized:
        raise ValueError(f"--structure and --rows time dense matrices, not {case.format}.")
    if case.structure == "gram" and (case.transposed or case.counted is not None):
        raise ValueError("gram_matvec has no --vecmat or --rows. Leave them out.")
    if case.structure in ("symmetric", "hermitian") and case.rows != case.columns:
        raise ValueError(f"A {case.structure} matrix is square, not {case.rows} by {case.columns}.")


def _sparse_cases(arguments: argparse.Namespace) -> list[SparseCase]:
    formats = arguments.formats or ["float32", "float64"]
    if quantized := [name for name in formats if name not in (*FLOATS, *COMPLEX)]:
        raise ValueError(f"A sparse matrix has floats or complex numbers, not {quantized[0]}.")
    is_plain = arguments.structure == "general" and arguments.shape == SHAPE
    if arguments.rows or arguments.x_dtype or not is_plain:
        raise ValueError("--sparse has no --shape, --x-dtype, --structure or --rows.")
    check_shapes([(SparseCase.size, DEGREE)], formats, arguments.vectors)
    return [
        SparseCase(arguments.sparse, format, kind, arguments.vecmat, vectors=vectors)
        for format in formats
        for kind in ("BCSR", "BCOO")
        for vectors in arguments.vectors
    ]


def _dense_cases(arguments: argparse.Namespace) -> list[Case]:
    rows, columns = arguments.shape
    usual = [name for name in USUAL if columns % (FORMATS[name].span or 1) == 0]
    if arguments.structure != "general" or arguments.rows or arguments.x_dtype:
        usual = [name for name in usual if not FORMATS[name].quantized]
    formats = arguments.formats or usual
    options = arguments.vecmat, arguments.x_dtype, arguments.structure, arguments.rows
    check_shapes([(rows, columns)], formats, arguments.vectors)
    cases = [
        Case(format, rows, columns, vectors, *options)
        for format in formats
        for vectors in arguments.vectors
    ]
    for case in cases:
        _check(case)
    return cases


def run(arguments: argparse.Namespace) -> int:
    cases = _sparse_cases(arguments) if arguments.sparse else _dense_cases(arguments)
    print(f"Timing {len(cases)} products on {gpus.default_device().name}.", flush=True)
    header = ["product", "kernel", "time", "GB/s", "of a read", "against plain JAX's best"]
    print(as_text(header, [_row(case) for case in cases]))
    return 0
