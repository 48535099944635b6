"""Tells a model's weights from its other matrices, by where their products and rows go."""
