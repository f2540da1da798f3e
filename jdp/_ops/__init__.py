"""Operators with hand-derived backward rules."""

from jdp._ops.affine import affine
from jdp._ops.bilinear import bilinear
from jdp._ops.gather import gather

__all__ = ["affine", "bilinear", "gather"]
