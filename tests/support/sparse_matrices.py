"""Random sparse matrices in JAX's formats and in SciPy's."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from oracle import normal, wide

KINDS = (BCSR, BCOO)
PADDING = 3


class Random:
    """Entries repeat, columns have any order, some rows are long and some empty."""

    def __init__(self, rng, kind, shape, entries, dtype=np.float32, index=np.int32, band=None):
        entries = entries if all(shape) else 0
        padding = PADDING if entries else 0
        self.rows = np.sort(shape[0] * rng.random(entries) ** 4).astype(int)
        self.columns = ((band or shape[1]) * rng.random(entries)).astype(int)
        if band:
            self.columns = (self.rows + self.columns) % shape[1]
        elif kind is BCOO:
            self.rows = rng.permutation(self.rows)
        values = normal(rng, entries + padding, jnp.dtype(dtype))
        places = self.rows, self.columns
        self.exact = scipy.sparse.coo_array((wide(values[:entries]), places), shape)
        self.sizes = scipy.sparse.coo_array((abs(wide(values[:entries])), places), shape)
        rows, columns = (np.append(p, [n] * padding) for p, n in zip(places, shape, strict=True))
        indices = [np.stack([rows, columns], 1)]
        if kind is BCSR:
            indices = [columns, np.searchsorted(self.rows, np.arange(shape[0] + 1))]
        self.a = kind((values, *(each.astype(index) for each in indices)), shape=shape)

    def with_values(self, values):
        leaves, structure = jax.tree.flatten(self.a)
        return structure.unflatten([values, *leaves[1:]])


def assert_product(got, matrix, x, transposed):
    """Each term may add an eps of the sums' type, and the result is rounded once."""
    exact, sizes = (m.T if transposed else m for m in (matrix.exact, matrix.sizes))
    assert got.shape == (*x.shape[:-1], exact.shape[0])
    vectors = wide(x).reshape(np.prod(x.shape[:-1], dtype=int), x.shape[-1]).T
    expected = (exact @ (vectors.conj() if transposed else vectors)).T.reshape(got.shape)
    counts = np.bincount(exact.row, minlength=exact.shape[0]) + 4
    eps = float(jnp.finfo(got.dtype).eps)
    bound = min(eps, 2**-23) * counts * (sizes @ abs(vectors)).T.reshape(got.shape)
    assert (abs(wide(got) - expected) <= bound + eps * abs(expected)).all()
