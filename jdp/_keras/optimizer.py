"""A Keras optimizer as an optax transformation."""

import json

import keras
import optax

from jdp._keras.objective import Arrays, Objective
from jdp._types import Json


def own(model: keras.Model) -> keras.Optimizer:
    """The optimizer without a dynamic loss scale, which follows the raw gradients' overflows."""
    is_wrapped = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    return model.optimizer.inner_optimizer if is_wrapped else model.optimizer


def transformation(
    optimizer: keras.Optimizer, objective: Objective
) -> optax.GradientTransformation:
    """Its state is the optimizer's variables, as they are now."""

    def update(grads: Arrays, state: Arrays, params: Arrays) -> tuple[Arrays, Arrays]:
        moved = objective.moved(params)
        count, scale = (
            len(params) - len(moved),
            objective.scale * (optimizer.loss_scale_factor or 1),
        )
        grads = [grad * scale for grad in grads[:count]]
        after, state = optimizer.stateless_apply(state, grads, params[:count])
        return [new - old for new, old in zip([*after, *moved], params, strict=True)], list(state)

    return optax.GradientTransformation(lambda _: [v.value for v in optimizer.variables], update)


def settings(optimizer: keras.Optimizer) -> Json:
    """What must not change before a run resumes."""
    config = {**optimizer.get_config(), "name": type(optimizer).__name__}
    if isinstance(config["learning_rate"], float) and int(optimizer.iterations.value):
        del config["learning_rate"]  # A callback may have changed it, and the checkpoint has it.
    found: Json = json.loads(json.dumps(config, default=lambda value: type(value).__name__))
    return found
