"""The private update, compiled once for each shape of batch."""

import functools
import hashlib
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.stages import Compiled

from jdp._factored.batch import Batch
from jdp._privacy import state as private_state
from jdp._training import sizing
from jdp._training.constants import trace
from jdp._training.placement import Placement

# With AVX-512 this nearly halves the time of the noise, and leaves its values as they are.
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


class Room(NamedTuple):
    """Asks for the largest microbatch with which a batch of `rows` fits in a device's memory."""

    rows: int
    free_bytes: int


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
        gradient: Callable[[int | None], Callable[..., Any]],
        optimizer: optax.GradientTransformation,
        placement: Placement,
        microbatch_size: int | Room | None,
        *,
        takes_key: bool,
        donate_params: bool,
    ):
        self._gradient, self._optimizer, self._placement = gradient, optimizer, placement
        self._takes_key, self._donated = takes_key, (1, 2) if donate_params else (2,)
        self._size = microbatch_size
        self._programs: dict[tuple[int, int | None], tuple[Compiled, list[jax.Array]]] = {}
        self._constants: dict[Any, tuple[Any, jax.Array]] = {}

    def compiled(self, params: Any, state: Any, batch: Batch) -> Callable[..., Any]:
        """A function of these arguments that gives the next two, and the state's notes negated."""
        if isinstance(self._size, Room):
            self._size = self._fitting_size(self._size, params, state, batch)
        executable, constants = self._program(params, state, batch, self._size)
        return functools.partial(executable, constants)

    def _fitting_size(self, room: Room, params: Any, state: Any, batch: Batch) -> int:
        def resized(leaf: jax.Array) -> jax.ShapeDtypeStruct:
            shape, sharding = (room.rows, *leaf.shape[1:]), self._placement.batch_sharding
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)

        like = jax.tree.map(resized, batch)
        size = sizing.largest(
            lambda size: self._program(params, state, like, size)[0],
            room.rows,
            self._placement.shards,
            room.free_bytes,
        )
        self._programs = {key: found for key, found in self._programs.items() if key[1] == size}
        logging.getLogger("jdp").info("microbatch_size='auto' chose %d rows.", size)
        return size

    def _program(
        self, params: Any, state: Any, batch: Batch, size: int | None
    ) -> tuple[Compiled, list[jax.Array]]:
        key = batch.mask.shape[0], size
        if key not in self._programs:
            self._programs[key] = self._compile(params, state, batch, size)
        return self._programs[key]

    def _update(
        self, size: int | None, params: Any, state: Any, batch: Batch
    ) -> tuple[Any, Any, jax.Array]:
        # Any key will do: the batch mixes in a secret seed for the step, and each record's id.
        key = jax.random.key(0) if self._takes_key else None
        grads = self._gradient(size)(params, batch, key=key, state=state)
        updates, after = self._optimizer.update(grads, state, params)
        noted = ~private_state.find(after).rule  # In a buffer that is not donated.
        return optax.apply_updates(params, updates), after, noted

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

    def _compile(
        self, params: Any, state: Any, batch: Batch, size: int | None
    ) -> tuple[Compiled, list[jax.Array]]:
        with self._placement.context():
            program = trace(functools.partial(self._update, size), params, state, batch)
        constants = [self._place(constant) for constant in program.consts]

        def private_step(constants: list[jax.Array], *args: Any) -> Any:
            return program._replace(consts=constants)(*args)

        layout = jax.tree.map(lambda leaf: leaf.sharding, (params, state))
        is_cpu = all(device.platform == "cpu" for device in self._placement.replicated.device_set)
        jitted = jax.jit(
            private_step,
            in_shardings=([constant.sharding for constant in constants], *layout, None),
            out_shardings=(*layout, self._placement.replicated),
            donate_argnums=self._donated,
            compiler_options=_CPU_OPTIONS if is_cpu else None,
        )
        types = list(map(_as_traced, program.consts, constants))
        with self._placement.context():
            return jitted.lower(types, params, state, batch).compile(), constants
