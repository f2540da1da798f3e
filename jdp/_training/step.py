"""The private update, compiled once for each shape of batch."""

import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.stages import Compiled

from jdp._factored.batch import Batch
from jdp._gradients.constants import trace
from jdp._privacy import metrics
from jdp._privacy import state as private_state
from jdp._training import sizing
from jdp._training.placement import Placement
from jdp._types import Array, Function, OptState, Params, PyTree

# With AVX-512 this nearly halves the time of the noise, and leaves its values as they are.
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


Ready = tuple[Compiled, list[Array]]
"""A compiled step, and the constants that are its first argument."""


class News(NamedTuple):
    """What a step has to tell, in buffers that the next one does not use up."""

    unnoted: Array
    """The state's notes, negated: the same values could share the state's buffer."""
    metrics: dict[str, Array]


Outcome = tuple[Params, OptState, News]


class Room(NamedTuple):
    """Asks for the largest microbatch with which a batch of `rows` fits in a device's memory."""

    rows: int
    free: int


def _as_traced(original: Array, placed: Array) -> Array | jax.ShapeDtypeStruct:
    """The type that a constant had in the trace, which names no mesh if it lay on none."""
    traced = jax.typeof(original)
    if not traced.sharding.mesh.empty:
        return placed
    return jax.ShapeDtypeStruct(traced.shape, traced.dtype, weak_type=traced.weak_type)


@dataclasses.dataclass(eq=False)
class Step:
    """Compiles updates that return parameters and state laid out as they were given.

    They use up the state, and with `donate_params` the parameters too.
    """

    gradient: Callable[[int | None, Array, PyTree], Function]
    """For a microbatch size, a step and the frozen arrays."""
    optimizer: optax.GradientTransformation
    placement: Placement
    size: int | Room | None
    frozen: PyTree
    takes_key: bool
    donate_params: bool
    _programs: dict[tuple[int, int | None], Ready] = dataclasses.field(default_factory=dict)
    _constants: dict[Hashable, tuple[object, Array]] = dataclasses.field(default_factory=dict)

    def compiled(self, params: Params, state: OptState, batch: Batch) -> Callable[..., Outcome]:
        """A function of these arguments that gives the next two, and the news."""
        if isinstance(self.size, Room):
            self.size = self._fitting_size(self.size, params, state, batch)
        executable, constants = self._program(params, state, batch, self.size)
        return functools.partial(executable, (constants, self.frozen))

    def _fitting_size(self, room: Room, params: Params, state: OptState, batch: Batch) -> int:
        def resized(leaf: Array) -> jax.ShapeDtypeStruct:
            shape, sharding = (room.rows, *leaf.shape[1:]), self.placement.batch_sharding
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=sharding)

        like = jax.tree.map(resized, batch)
        program = functools.partial(self._program, params, state, like)
        size = sizing.largest(lambda n: program(n)[0], room.rows, self.placement.shards, room.free)
        self._programs = {key: found for key, found in self._programs.items() if key[1] == size}
        logging.getLogger("jdp").info("microbatch_size='auto' chose %d rows.", size)
        return size

    def _program(self, params: Params, state: OptState, batch: Batch, size: int | None) -> Ready:
        key = batch.mask.shape[0], size
        if key not in self._programs:
            self._programs[key] = self._compile(params, state, batch, size)
        return self._programs[key]

    def _update(
        self, size: int | None, frozen: PyTree, params: Params, state: OptState, batch: Batch
    ) -> Outcome:
        # Any key will do: the batch mixes in a secret seed for the step, and each record's id.
        key = jax.random.key(0) if self.takes_key else None
        step = private_state.find(state).steps
        grads = self.gradient(size, step, frozen)(params, batch, key=key, state=state)
        updates, after = self.optimizer.update(grads, state, params)
        news = News(~private_state.find(after).rule, metrics.at_step(after, step))
        return optax.apply_updates(params, updates), after, news

    def _place(self, constant: Array) -> Array:
        """Puts a closed-over array on the devices, once for all shapes of batch."""
        identity: Hashable
        if isinstance(constant, Array):
            identity, kept = id(constant), constant  # An id is valid only while its object lives.
        else:  # Each trace wraps, and may convert, a NumPy array anew.
            content = hashlib.sha256(np.asarray(constant).tobytes()).digest()
            identity, kept = (jax.typeof(constant), content), None
        if identity not in self._constants:
            name = f"An array of shape {np.shape(constant)} that the loss closes over"
            self._constants[identity] = kept, self.placement.put(constant, name, copy=False)
        return self._constants[identity][1]

    def _compile(self, params: Params, state: OptState, batch: Batch, size: int | None) -> Ready:
        with self.placement.context():
            program = trace(
                functools.partial(self._update, size), self.frozen, params, state, batch
            )
        constants = [self._place(constant) for constant in program.consts]

        def private_step(fixed: tuple[list[Array], PyTree], *args: PyTree) -> Outcome:
            return program._replace(consts=fixed[0])(fixed[1], *args)

        fixed, *layout = jax.tree.map(
            lambda x: x.sharding, ((constants, self.frozen), params, state)
        )
        devices: set[jax.Device] = self.placement.replicated.device_set
        jitted = jax.jit(
            private_step,
            in_shardings=(fixed, *layout, None),
            out_shardings=(*layout, self.placement.replicated),
            donate_argnums=(1, 2) if self.donate_params else (2,),
            compiler_options=_CPU_OPTIONS if all(d.platform == "cpu" for d in devices) else None,
        )
        types = list(map(_as_traced, program.consts, constants))
        with self.placement.context():
            return jitted.lower((types, self.frozen), params, state, batch).compile(), constants
