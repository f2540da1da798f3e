"""The warning for a slip that a sound program could also make."""

import sys
import warnings

_LIBRARIES = ("jdp", "jax", "optax", "flax", "contextlib")


class PrivacyWarning(UserWarning):
    """A slip that may void the guarantee or waste the budget. Its text gives the cause and the fix.

    To stop at the first one, call `warnings.simplefilter("error", jdp.PrivacyWarning)`.
    """

    __module__ = "jdp"


def flag(*messages: str) -> None:
    """Gives each message as a warning, at the line of the user's code that led here."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    for message in messages:
        warnings.warn(message, PrivacyWarning, stacklevel=level)
