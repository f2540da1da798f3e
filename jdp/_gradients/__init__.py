"""Per-example gradients: the jaxpr interpreter, its rules, and the functions built on it."""
