"""Settings that must be in place before JAX starts its backend."""

import os

import jax
from hypothesis import settings

os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_num_cpu_devices", 8)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
