"""Matrix-vector products for JAX at the speed of memory.

>>> jax_gemv.matvec(jnp.eye(2), jnp.array([3.0, 4.0]))
Array([3., 4.], dtype=float32)
"""

import pkgutil as _pkgutil

# In the checkout's folder, Python imports this source; it then finds the installed binaries.
__path__ = _pkgutil.extend_path(__path__, __name__)

from . import _native
from ._accelerate import accelerate
from ._api import matvec, vecmat
from ._autotune import autotune
from ._blas import gemv
from ._dot_general import dot_general
from ._explain import explain
from ._plan import Plan
from ._quantize import quantize
from ._quantized import QuantizedMatrix
from ._tuning import Tuning

__all__ = [
    "Plan",
    "QuantizedMatrix",
    "Tuning",
    "accelerate",
    "autotune",
    "dot_general",
    "explain",
    "gemv",
    "matvec",
    "quantize",
    "vecmat",
]

_native.start()
