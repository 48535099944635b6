"""Products with JAX's own `BCSR` and `BCOO` matrices."""
