"""Holds a launch to float64 on small seeded operands, before a program relies on it."""
