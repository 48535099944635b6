"""Matrix-vector products for JAX at the speed of memory.

>>> jax_gemv.matvec(jnp.eye(2), jnp.array([3.0, 4.0]))
Array([3., 4.], dtype=float32)
"""

import pkgutil as _pkgutil

# In the checkout's folder, Python imports this source; it then finds the installed binaries.
__path__ = _pkgutil.extend_path(__path__, __name__)

from jax_gemv._accelerate.accelerate import accelerate
from jax_gemv._accelerate.quantize_model import quantize_model
from jax_gemv._api.dot_general import dot_general
from jax_gemv._api.explain import explain
from jax_gemv._api.gemv import gemv
from jax_gemv._api.matvec import matvec, vecmat
from jax_gemv._composites.attention.api import dot_product_attention
from jax_gemv._composites.gram_matvec import gram_matvec
from jax_gemv._measure.autotuning import autotune
from jax_gemv._planning.tuning import Tuning
from jax_gemv._product.explaining.plan import Plan
from jax_gemv._quantized import QuantizedMatrix
from jax_gemv._runtime import native as _native
from jax_gemv._weights.checkpoints.load import load
from jax_gemv._weights.checkpoints.save import save
from jax_gemv._weights.quantize import quantize

__all__ = [
    "Plan",
    "QuantizedMatrix",
    "Tuning",
    "accelerate",
    "autotune",
    "dot_general",
    "dot_product_attention",
    "explain",
    "gemv",
    "gram_matvec",
    "load",
    "matvec",
    "quantize",
    "quantize_model",
    "save",
    "vecmat",
]

_native.start()
