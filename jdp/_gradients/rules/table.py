"""The one table from primitive to rule."""

from collections.abc import Callable
from typing import Any

from jax import lax
from jax.extend.core import Primitive, primitives

from jdp._gradients.lazy import Settings, Value
from jdp._gradients.rules import arithmetic, convolution, lookups, pooling, products, shapes

Rule = Callable[[dict[str, Any], list[Value], list[Value], Settings], list[Value]]


class _Table(dict[Any, Rule]):
    def find(self, primitive: Primitive) -> Rule | None:
        return self.get(primitive) or self.get(primitive.name)


RULES = _Table(
    {
        lax.dot_general_p: products.dot_general,
        lax.conv_general_dilated_p: convolution.convolution,
        lax.select_and_scatter_add_p: pooling.max_pool_gradient,
        lax.scatter_add_p: lookups.scatter_add,
        lax.scatter_p: lookups.scatter,
        lax.dynamic_update_slice_p: lookups.dynamic_update_slice,
        primitives.add_jaxvals_p: arithmetic.add,
        lax.add_p: arithmetic.add,
        lax.sub_p: arithmetic.subtract,
        lax.neg_p: arithmetic.negate,
        lax.mul_p: arithmetic.multiply,
        lax.div_p: arithmetic.divide,
        lax.select_n_p: arithmetic.select,
        lax.reduce_sum_p: arithmetic.reduce_sum,
        lax.convert_element_type_p: arithmetic.cast,
        lax.copy_p: arithmetic.identity,
        lax.device_put_p: arithmetic.identity,
        lax.sharding_constraint_p: arithmetic.identity,
        primitives.name_p: arithmetic.identity,
        lax.transpose_p: shapes.transpose,
        lax.reshape_p: shapes.reshape,
        lax.squeeze_p: shapes.reshape,
        lax.broadcast_in_dim_p: shapes.broadcast,
        lax.rev_p: shapes.reverse,
        lax.slice_p: shapes.slice_,
        lax.split_p: shapes.split,
        lax.unstack_p: shapes.unstack,
        lax.pad_p: shapes.pad,
        lax.concatenate_p: shapes.concatenate,
        lax.stack_p: shapes.stack,
        # JAX does not export these two, so they go by name. The sharding tests notice a change.
        "reshard": arithmetic.identity,
        "pvary": arithmetic.identity,
    }
)
