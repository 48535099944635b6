"""The public names and signatures. Programs depend on them: add, but never change or remove."""

import inspect

import jax_gemv

OPTIONS = "precision=None, preferred_element_type=None, out_sharding=None, kernel=None"
PARTS = "rows=None, assume_a='general'"
SIGNATURES = {
    "matvec": f"(a, x, *, index=None, {PARTS}, {OPTIONS})",
    "vecmat": f"(x, a, *, index=None, {PARTS}, {OPTIONS})",
    "gram_matvec": f"(a, x, *, weights=None, {OPTIONS})",
    "dot_product_attention": "(query, key, value, bias=None, mask=None, *, scale=None, "
    "is_causal=False, query_seq_lengths=None, key_value_seq_lengths=None, local_window_size=None, "
    "index=None, precision=None)",
    "gemv": f"(alpha, a, x, beta=0, y=None, *, trans='N', m=None, n=None, "
    f"incx=1, incy=1, {OPTIONS})",
    "dot_general": "(lhs, rhs, dimension_numbers, precision=None, preferred_element_type=None, *, "
    "out_sharding=None)",
    "accelerate": "(fn, *, dequantize=False)",
    "quantize_model": "(fn, params, *args, format, group_size=None)",
    "quantize": "(w, format, *, group_size=None, axis=-1)",
    "load": "(path, *, like=None)",
    "save": "(path, tree)",
    "explain": "(fn, *args, device=None, **kwargs)",
    "autotune": "(fn, *args, **kwargs)",
    "QuantizedMatrix.from_codes": "(codes, scales, offsets=None, *, "
    "format, group_size=None, axis=-1)",
    "QuantizedMatrix.from_gguf": "(tensor)",
    "QuantizedMatrix.to_codes": "(self)",
    "QuantizedMatrix.dequantize": "(self, dtype=<class 'jax.numpy.float32'>)",
    "Tuning.save": "(self, path)",
    "Tuning.load": "(path)",
}


def public(value):
    return {name for name in dir(value) if not name.startswith("_")}


def test_the_public_names():
    names = {name.partition(".")[0] for name in SIGNATURES} | {"Plan"}
    assert public(jax_gemv) == set(jax_gemv.__all__) == names
    assert public(jax_gemv.Plan("xla", "", "")) == {"kernel", "reason", "copied_bytes", "source"}
    assert public(jax_gemv.Tuning) == {"save", "load"}
    assert public(jax_gemv.quantize([[1.0]], "int8")) == {
        *("codes", "scales", "offsets", "format", "group_size", "axis"),
        *("shape", "ndim", "dtype", "nbytes", "T"),
        *("from_codes", "from_gguf", "to_codes", "dequantize"),
    }


def test_the_signatures():
    for name, expected in SIGNATURES.items():
        owner, _, method = name.partition(".")
        value = getattr(jax_gemv, owner)
        signature = inspect.signature(getattr(value, method) if method else value)
        parameters = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        assert str(inspect.Signature(parameters)) == expected


def test_the_kernels_names_stay_valid():
    names = {"warp", "vectorized", "tiled_tf32", "column", "mma", "cpu_dot", "cpu_axpy", "xla"}
    names |= {"cpu_panel", "cpu_symmetric", "cpu_gram"}
    assert names <= set(jax_gemv._planning.kernels.NAMES)
