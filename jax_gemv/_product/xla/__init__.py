"""Products in plain JAX, for XLA to compute."""
