"""The private update, compiled once for each shape of batch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jdp._factored.batch import Batch
from jdp._gradients import compat
from jdp._privacy import state as private_state
from jdp._training.placement import Placement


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
        self._constants: dict[int, tuple[Any, jax.Array]] = {}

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
        """Programs for different shapes share one copy. Keeping the original keeps its id valid."""
        source = getattr(constant, "val", constant)  # JAX wraps NumPy arrays anew for each trace.
        if id(source) not in self._constants:
            name = f"An array of shape {jnp.shape(constant)} that the loss closes over"
            self._constants[id(source)] = source, self._placement.put(constant, name, copy=False)
        return self._constants[id(source)][1]

    def _compile(self, params: Any, state: Any, batch: Batch) -> Callable[..., Any]:
        with self._placement.context():
            program = compat.trace(self._update, params, state, batch)
        constants = [self._place(constant) for constant in program.consts]

        def private_step(constants: list[jax.Array], *args: Any) -> Any:
            return program._replace(consts=constants)(*args)

        layout = jax.tree.map(lambda leaf: leaf.sharding, (params, state))
        jitted = jax.jit(
            private_step,
            out_shardings=(*layout, self._placement.replicated),
            donate_argnums=self._donated,
        )
        with self._placement.context():
            executable = jitted.lower(constants, params, state, batch).compile()
        return lambda *args: executable(constants, *args)
