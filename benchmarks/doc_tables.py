"""Writes the measured tables of the README and the manual, from benchmarks/results.

    python benchmarks/doc_tables.py

A table goes between a line `<!-- table: NAME -->` and the next `<!-- end -->`. The name
`machine PART` gives what that part was measured on.
"""

import json
import re
import textwrap
from pathlib import Path

from cpu_report import CACHED, PLAIN, Result, Results, markdown, ms, read, shown, table, time_of
from parts import decoders, generation, sparse

from cpu import MODULES
from jax_gemv._measure.cases import OURS, READ

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SQUARE, ROUNDED = " matvec 4096x4096", ", 16 bits"


def machine(about: dict[str, str]) -> str:
    versions = [f"{name} {value}" for name, value in about.items() if value[0].isdecimal()]
    text = (
        f"Measured on an {about['processor']} as `{about['device']}`, with {', '.join(versions)}."
    )
    return textwrap.fill(text, 100)


def headline(results: Results) -> str:
    rows = []
    for label, case in ("bf16", f"bfloat16{SQUARE}"), ("`q4_k`", f"q4_k{SQUARE}{ROUNDED}"):
        ours, plain, peer = (
            ms(results["formats"][case].best(n), " ms") for n in (OURS, PLAIN, "ggml")
        )
        rows.append([f"One 4096 × 4096 product, {label}", ours, plain, f"{peer} in ggml"])
    for label, mix, step in (
        ("Reading a prompt of 512 tokens", "Q4_K_M", "prompt, "),
        ("Decoding after it", "Q4_K_M", ""),
        ("The same", "BF16", ""),
    ):
        result = results["generation"][f"135M {mix}"]
        names = OURS, generation.PEER
        ours, peer = (generation.rate(step + n, " tokens/s")(result) for n in names)
        rows.append([f"{label}, SmolLM2-135M {mix}", ours, "", f"{peer} in llama.cpp"])
    result = results["styles"][decoders.HEADLINE]
    rates = (generation.rate(name, " tokens/s")(result) for name in (decoders.SCANNED, PLAIN))
    rows.append(["An ordinary JAX decoder in bf16, under `accelerate`", *rates, ""])
    result = results["sparse_solvers"]["CG, poisson2d, float32"]
    ours, plain, peer = (ms(result.best(name), " ms") for name in (OURS, PLAIN, sparse.PEER))
    rows.append(
        [
            "50 steps of sparse CG, under `accelerate`",
            ours,
            plain,
            f"{peer} in SciPy, on one thread",
        ]
    )
    return markdown(["", "jax-gemv", "Plain JAX", "Others"], rows)


def format_speeds(results: Results) -> str:
    def ratios(result: Result | None) -> list[str]:
        if result is None:
            return ["", ""]
        return [shown(result.figure("streaming"), ".0%"), shown(result.figure("ggml"), ".2f", "×")]

    rows = [
        [
            re.sub(r"^\w+", r"`\g<0>`", case.replace(SQUARE, "")),
            ms(result.best(OURS)),
            *ratios(result),
            shown(result.best(CACHED) / result.best(OURS), ".0%"),
            *ratios(results["avx2"].get(case)),
        ]
        for case, result in results["formats"].items()
    ]
    header = ["Format", "Milliseconds", "Of a read's speed", "Against ggml", "Arithmetic alone"]
    return markdown([*header, "AVX2: of a read's", "AVX2: against ggml"], rows)


def sweep(results: Results) -> str:
    goals = [goal for result in results["sweep"].values() for goal in result.goals]
    rows = []
    for label, is_xla in (("One of our kernels", False), ("XLA, as `jnp`'s do", True)):
        ratios = sorted(goal.figure for goal in goals if ("xla" in goal.name) == is_xla)
        cells = (f"{ratios[i]:.2f}×" for i in (0, len(ratios) // 2, -1))
        rows.append([label, str(len(ratios)), *cells])
    return markdown(["They run on", "Products", "Slowest", "Median", "Fastest"], rows)


def quantization_table(folder: Path) -> str:
    rows = []
    for name, found in json.loads((folder / "quantization.json").read_text())["formats"].items():
        error = found["error"]
        fallback = f" with `{error['fallback']}`" if error["fallback"] else ""
        rows.append(
            [
                re.sub(r"^\w+", r"`\g<0>`", name),
                shown(error["ours"]["bits"], ".2f"),
                shown(error["ours"]["rms_error"], ".2%"),
                shown(error["llama_cpp"] and error["llama_cpp"]["rms_error"], ".2%"),
                shown(error["ours"]["kl"], ".2g") + fallback,
                shown(found["time"]["ratio"], ".1f", "×"),
            ]
        )
    header = ["Format", "Bits", "RMS error", "llama.cpp's", "KL", "Quantizing"]
    return markdown(header, rows)


_TIMES = {"Read": time_of(READ), "jax-gemv": time_of(OURS), "Plain JAX": time_of(PLAIN)}
_TIMES |= {name: time_of(name) for name in ("NumPy", "PyTorch", "ggml")}
TABLES = {"products": table("peers", "Case", _TIMES), "headline": headline, "sweep": sweep}
TABLES |= {"format speeds": format_speeds, "formats": lambda _: quantization_table(RESULTS)}
for module in MODULES:
    TABLES |= module.TABLES


def with_tables(text: str) -> str:
    machines, results = read(RESULTS)

    def fill(match: re.Match[str]) -> str:
        name = match[1]
        part = name.removeprefix("machine ")
        text = TABLES[name](results) if part == name else machine(machines[part])
        return f"<!-- table: {name} -->\n{text}\n<!-- end -->"

    return re.sub(r"<!-- table: ([\w ]+) -->\n.*?<!-- end -->", fill, text, flags=re.DOTALL)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(with_tables(page.read_text("utf-8")), "utf-8")
