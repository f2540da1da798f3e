"""Differentially private training for any JAX model."""

__version__ = "0.1.0"
