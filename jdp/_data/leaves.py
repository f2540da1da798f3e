"""Turns the pieces of a dataset into NumPy arrays that JAX will accept unchanged in meaning."""

import decimal
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jdp._types import Example, PyTree, PyTreeDef

NUMBERS = (int, float, complex, np.number, np.bool_)
_SCALARS = (*NUMBERS, decimal.Decimal)


def is_tensor(value: object) -> bool:
    """Whether `value` is a PyTorch tensor, without importing PyTorch."""
    return hasattr(type(value), "detach") and hasattr(value, "shape")


def as_array(value: Any, name: str) -> np.ndarray:
    """`value` as a numeric array. A NumPy array, memory-mapped or not, is never copied."""
    if is_tensor(value):
        value = value.detach().cpu()
        if str(value.dtype) == "torch.bfloat16":
            return value.float().numpy().astype(jnp.bfloat16)
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries, which JAX would ignore. Use `.filled(...)`.")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is ragged. Pad or crop its rows to one length.") from error
    except TypeError as error:
        raise TypeError(f"{name} cannot be read as a NumPy array: {error}") from error
    if array.dtype == object and array.size and all(isinstance(x, _SCALARS) for x in array.flat):
        plain = [float(x) if isinstance(x, decimal.Decimal) else x for x in array.flat]
        array = np.array(plain).reshape(array.shape)
    if array.dtype.kind not in "biufc" and not jnp.issubdtype(array.dtype.type, jnp.floating):
        raise TypeError(
            f"{name} holds {_offence(array)}, but JAX needs arrays of numbers. Encode it as "
            "numbers of one shape, fill in what is missing, or leave it out."
        )
    return array


def _reads_as_number(value: object) -> bool:
    try:
        float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    return True


def _offence(array: np.ndarray) -> str:
    """Describes the value that most likely keeps an array from being numeric."""
    odd = [(i, x) for i, x in enumerate(array.flat) if not isinstance(x, _SCALARS)]
    if not odd:
        return f"values of dtype {array.dtype}"
    unreadable = [(i, x) for i, x in odd if not _reads_as_number(x)]
    index, value = (unreadable or odd)[0]
    row = f" in row {np.unravel_index(index, array.shape)[0]}" if array.ndim else ""
    if value is None or type(value).__name__ == "NAType":
        return f"a missing value ({value}){row}"
    kind = type(value).__name__.removesuffix("_")
    # A few marks among numbers are shown. Other text may be private, and errors get logged.
    if kind == "str" and 0 < len(unreadable) < array.size and len(value) <= 4:
        return f"str values, such as {str(value)!r}{row}"
    return f"{kind} values (dtype {array.dtype}), as{row}" if row else f"{kind} values"


def check_range(array: np.ndarray, name: str) -> None:
    """Refuses 64-bit integers that would wrap around when JAX narrows them to 32 bits."""
    if array.dtype.kind not in "iu" or array.dtype.itemsize < 8 or not array.size:
        return
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")))
    if array.min() < limits.min or array.max() > limits.max:
        raise ValueError(
            f"{name} holds integers outside the range of {limits.dtype}, which JAX would silently "
            "wrap around. Leave them out, renumber them, make them floats, or set jax_enable_x64."
        )


def as_record(record: object, name: str) -> Example:
    """One record as a pytree of arrays. Lists of numbers are arrays, and other lists are nodes."""
    if isinstance(record, list) and _holds_numbers(record):
        return as_array(record, name)
    children, structure = split(record)
    if structure is None:
        return as_array(record, name)
    return structure.unflatten([as_record(child, name + key) for key, child in children])


def split(tree: PyTree) -> tuple[list[tuple[str, PyTree]], PyTreeDef | None]:
    """A pytree's children with their keys, and the node that joins them, or None for a leaf."""
    if isinstance(tree, (np.ndarray, *NUMBERS)):
        return [], None
    if isinstance(tree, Mapping) and jax.tree_util.all_leaves([tree]):
        tree = dict(tree)  # Such as a tokenizer's output, or an .npz file.
    if jax.tree_util.all_leaves([tree]):
        return [], None
    children, structure = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    return [(jax.tree_util.keystr(path), child) for path, child in children], structure


def _holds_numbers(values: list[object]) -> bool:
    return all(isinstance(value, NUMBERS) for value in values) or all(
        isinstance(value, list) and _holds_numbers(value) for value in values
    )
