"""The names under which quantized matrices are pickled and exported. They stay for good."""

import json
from typing import Any

import jax

from jax_gemv._weights.quantized_matrix import (
    ExtendedMatrix,
    QuantizedMatrix,
    TypedExtendedMatrix,
    TypedMatrix,
)
from jax_gemv._weights.reshaped_matrix import ReshapedMatrix

_MATRICES = (QuantizedMatrix, ExtendedMatrix, TypedMatrix, TypedExtendedMatrix)


def _static_fields(text: bytes) -> tuple[Any, ...]:
    return tuple(tuple(field) if isinstance(field, list) else field for field in json.loads(text))


# `ReshapedMatrix` is pickled under the name of its own module, which therefore stays too.
for _class in _MATRICES:
    _class.__module__ = __name__
for _exported in (*_MATRICES, ReshapedMatrix):
    jax.export.register_pytree_node_serialization(
        _exported,
        serialized_name=f"jax_gemv.{_exported.__name__}",
        serialize_auxdata=lambda fields: json.dumps(fields).encode(),
        deserialize_auxdata=_static_fields,
    )
