"""Private training on one device, on several, or in several processes, with the same code.

    python examples/distributed.py                            # every device of this machine
    python examples/distributed.py --cpu-devices 8 --fsdp     # eight virtual ones
    python examples/distributed.py --coordinator 127.0.0.1:9911 --processes 2 --process-id 0 &
    python examples/distributed.py --coordinator 127.0.0.1:9911 --processes 2 --process-id 1

With the same --secret, all of these give the same model, within rounding. With --checkpoint-dir,
which every process must see, a stopped run resumes on any number of devices. The data is synthetic.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jdp

FEATURES, HIDDEN, CLASSES = 32, 192, 4


def make_data(size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    centres = np.random.default_rng(0).normal(size=(CLASSES, FEATURES)) / 2
    rng = np.random.default_rng(seed)
    labels = rng.integers(CLASSES, size=size, dtype=np.int32)
    return (centres[labels] + rng.normal(size=(size, FEATURES))).astype(np.float32), labels


def make_params() -> dict[str, np.ndarray]:
    """The same in every process."""
    up = np.random.default_rng(0).normal(size=(HIDDEN, FEATURES)) / np.sqrt(FEATURES)
    return {"up": up.astype(np.float32), "down": np.zeros((HIDDEN, CLASSES), np.float32)}


def logits(params: Any, x: jax.Array) -> jax.Array:
    return jnp.tanh(x @ params["up"].T) @ params["down"]


def loss(params: Any, example: Any) -> jax.Array:
    x, y = example
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, x), y)


@jax.jit
def accuracy(params: Any, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.mean(logits(params, x).argmax(-1) == y)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--coordinator", help="host:port, at which process 0 listens")
    parser.add_argument("--processes", type=int, help="their number; a cluster may supply it")
    parser.add_argument("--process-id", type=int, help="from 0; a cluster may supply it")
    parser.add_argument("--cpu-devices", type=int, help="virtual CPU devices in this process")
    parser.add_argument("--fsdp", action="store_true", help="split the parameters too")
    parser.add_argument("--checkpoint-dir")
    parser.add_argument("--secret", type=int, help="fixes the noise, for experiments only")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    if args.cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            cluster_detection_method=None if args.process_id is None else "deactivate",
            coordinator_bind_address=args.coordinator,
        )

    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))
    if args.fsdp and HIDDEN % mesh.size:
        raise SystemExit(f"--fsdp splits {HIDDEN} hidden units, which {mesh.size} does not divide.")
    params = jax.device_put(make_params(), NamedSharding(mesh, P("data") if args.fsdp else P()))

    plan = jdp.Plan(dataset_size=8192, batch_size=512, epochs=4, epsilon=2.0, delta=1e-5)
    result = jdp.fit(
        loss,
        params,
        make_data(plan.dataset_size, seed=1),
        optax.adam(1e-2),
        plan,
        clip=1.0,
        checkpoint_dir=args.checkpoint_dir,
        secret=args.secret,
    )

    score = float(accuracy(result.params, *make_data(2048, seed=2)))  # Every process takes part.
    if jax.process_index() == 0:
        print(result.report)
        print(f"devices: {mesh.size}, processes: {jax.process_count()}, accuracy: {score:.4f}")


if __name__ == "__main__":
    main()
