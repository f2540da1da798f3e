"""Sampling, clipping, noise and accounting. Nothing here imports the gradient rewriter."""
