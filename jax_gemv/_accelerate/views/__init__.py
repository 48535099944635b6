"""Arrays described as a way to read another array, and how to compute with them."""
