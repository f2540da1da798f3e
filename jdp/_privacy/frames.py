"""Reads data frames and their columns, from any library that Narwhals knows."""

import jax
import numpy as np

from jdp._privacy import leaves

_SIGNS = ("to_numpy", "collect", "__arrow_c_stream__")


def is_frame(value: object) -> bool:
    """Whether `value` is a table or a column of one."""
    if not any(hasattr(type(value), name) for name in _SIGNS):
        return False  # Without the import, which takes a tenth of a second.
    from narwhals import dependencies

    kinds = dependencies.is_into_dataframe, dependencies.is_into_series
    is_arrow = hasattr(value, "__arrow_c_array__")
    return is_arrow or dependencies.is_polars_lazyframe(value) or any(f(value) for f in kinds)


def _columns(frame: object, name: str) -> dict[str, np.ndarray] | np.ndarray:
    """A table's columns under their names, or the values of a single column."""
    import narwhals as nw

    if hasattr(frame, "__arrow_c_array__"):
        if not hasattr(frame, "schema"):
            return np.asarray(frame)
        frame = nw.from_arrow(frame, backend="pyarrow").to_native()
    labels = None
    if nw.dependencies.is_pandas_dataframe(frame):  # Its labels need not be distinct.
        labels, frame = list(frame.columns), frame.set_axis(range(frame.shape[1]), axis=1)
    found = nw.from_native(frame, allow_series=True)  # type: ignore[call-overload]
    if isinstance(found, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame, which has no rows yet. Pass {name}.collect().")
    if isinstance(found, nw.Series):
        return found.to_numpy()
    columns: dict[str, np.ndarray] = {}
    for label, column in zip(labels or found.columns, found.iter_columns(), strict=True):
        key = f"{name}[{label!r}]"
        columns[key + f" (column {len(columns)})" * (key in columns)] = column.to_numpy()
    return columns


def as_array(frame: object, name: str) -> np.ndarray:
    """A column as a vector, or a table as a matrix of the dtype that holds all its columns."""
    found = _columns(frame, name)
    if not isinstance(found, dict):
        return leaves.as_array(found, name)
    if not found:
        raise ValueError(f"{name} has no columns.")
    columns = {key: leaves.as_array(column, key) for key, column in found.items()}
    matrix = np.column_stack(list(columns.values()))
    if matrix.dtype.kind == "f":
        dtype = jax.dtypes.canonicalize_dtype(matrix.dtype)
        for key, column in columns.items():
            with np.errstate(invalid="ignore"):
                is_whole = column.dtype.kind in "iu"
                if is_whole and (column.astype(dtype).astype(column.dtype) != column).any():
                    raise ValueError(
                        f"{key} holds integers that would be rounded to {dtype} beside the other "
                        "columns. Pass that column apart, as in (frame[others], frame[column]), "
                        "or cast it to floats if rounding does no harm."
                    )
    return matrix
