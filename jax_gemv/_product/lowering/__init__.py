"""Turns the primitive into a kernel's call, once the device and the shapes are known."""
