"""The training loop, its checkpoints, and the audit that drives it."""
