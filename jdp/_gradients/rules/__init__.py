"""Rules that map terms to terms, by family of primitive.

A rule takes an equation's parameters, its inputs, its outputs as JAX computed them, and the
settings. It returns the outputs with their terms, or raises `Declined`.
"""
