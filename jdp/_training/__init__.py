"""`fit`, its checks and checkpoints, and the audit."""
