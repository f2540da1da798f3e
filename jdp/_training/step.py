"""The private update, compiled once for each shape of batch."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jdp._factored.batch import Batch
from jdp._privacy import state as private_state
from jdp._training.constants import trace
from jdp._training.placement import Placement


def _as_traced(original: Any, placed: jax.Array) -> Any:
    """The type that a constant had in the trace, which names no mesh if it lay on none."""
    traced = jax.typeof(original)
    if not traced.sharding.mesh.empty:
        return placed
    return jax.ShapeDtypeStruct(traced.shape, traced.dtype, weak_type=traced.weak_type)


class Step:
    """Compiles updates that return parameters and state laid out as they were given.

    They use up the state, and with `donate_params` the parameters too.
    """

    def __init__(
        self,
        gradient: Callable[..., Any],
        optimizer: optax.GradientTransformation,
        placement: Placement,
        *,
        takes_key: bool,
        donate_params: bool,
    ):
        self._gradient, self._optimizer, self._placement = gradient, optimizer, placement
        self._takes_key, self._donated = takes_key, (1, 2) if donate_params else (2,)
        self._compiled: dict[int, Callable[..., Any]] = {}
        self._constants: dict[Any, tuple[Any, jax.Array]] = {}

    def compiled(self, params: Any, state: Any, batch: Batch) -> Callable[..., Any]:
        """A function of these arguments that gives the next two, and a scalar to wait on."""
        rows = len(batch.mask)
        if rows not in self._compiled:
            self._compiled[rows] = self._compile(params, state, batch)
        return self._compiled[rows]

    def _update(self, params: Any, state: Any, batch: Batch) -> tuple[Any, Any, jax.Array]:
        # Any key will do: the batch mixes in a secret seed for the step, and each record's id.
        key = jax.random.key(0) if self._takes_key else None
        grads = self._gradient(params, batch, key=key, state=state)
        updates, after = self._optimizer.update(grads, state, params)
        done = jnp.negative(private_state.find(after).steps)  # In a buffer that is not donated.
        return optax.apply_updates(params, updates), after, done

    def _place(self, constant: Any) -> jax.Array:
        """Puts a closed-over array on the devices, once for all shapes of batch."""
        identity: Any
        if isinstance(constant, jax.Array):
            identity, kept = id(constant), constant  # An id is valid only while its object lives.
        else:  # Each trace wraps, and may convert, a NumPy array anew.
            content = hashlib.sha256(np.asarray(constant).tobytes()).digest()
            identity, kept = (jax.typeof(constant), content), None
        if identity not in self._constants:
            name = f"An array of shape {np.shape(constant)} that the loss closes over"
            self._constants[identity] = kept, self._placement.put(constant, name, copy=False)
        return self._constants[identity][1]

    def _compile(self, params: Any, state: Any, batch: Batch) -> Callable[..., Any]:
        with self._placement.context():
            program = trace(self._update, params, state, batch)
        constants = [self._place(constant) for constant in program.consts]

        def private_step(constants: list[jax.Array], *args: Any) -> Any:
            return program._replace(consts=constants)(*args)

        layout = jax.tree.map(lambda leaf: leaf.sharding, (params, state))
        jitted = jax.jit(
            private_step,
            in_shardings=([constant.sharding for constant in constants], *layout, None),
            out_shardings=(*layout, self._placement.replicated),
            donate_argnums=self._donated,
        )
        types = list(map(_as_traced, program.consts, constants))
        with self._placement.context():
            executable = jitted.lower(types, params, state, batch).compile()
        return lambda *args: executable(constants, *args)
