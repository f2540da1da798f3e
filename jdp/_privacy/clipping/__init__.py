"""Clipping rules, and the sum that keeps to them. Pickles name the rules by this package."""

from jdp._privacy.clipping.adaptive import Adaptive
from jdp._privacy.clipping.automatic import Automatic
from jdp._privacy.clipping.flat import Clip, as_rule
from jdp._privacy.clipping.per_layer import PerLayer
from jdp._privacy.clipping.rule import Rule, groups_of

__all__ = ["Adaptive", "Automatic", "Clip", "PerLayer", "Rule", "as_rule", "groups_of"]
