"""Walks through a jaxpr, and makes its products read their matrices in place."""
