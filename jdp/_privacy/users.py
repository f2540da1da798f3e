"""Groups rows by user, so that a plan samples, clips and protects whole users."""

import hashlib
import numbers
import uuid
from typing import Any

import jax
import numpy as np

from jdp import _checks
from jdp._factored.batch import Records
from jdp._privacy import leaves, sources


class Users(sources.Source):
    """A dataset with one row for each user, in order of first appearance. See `by_user`."""

    unit = "user"

    def __init__(self, records: sources.Source, owners: np.ndarray, max_records: int):
        self.max_records = max_records
        self.holds_arrays = records.holds_arrays
        self._records = records
        self._order = np.argsort(owners, kind="stable")
        self._counts = np.bincount(owners)
        self._starts = np.cumsum(self._counts) - self._counts

    def __len__(self) -> int:
        return len(self._counts)

    def __repr__(self) -> str:
        return f"Users(max_records={self.max_records})"

    def take(self, positions: np.ndarray) -> Records:
        """Each user's records. Spare slots repeat that user's first record, and are masked."""
        positions = np.asarray(positions, np.intp)
        slots = np.arange(self.max_records)
        mask = slots < self._counts[positions, None]
        rows = self._order[self._starts[positions, None] + slots * mask]
        distinct, index = np.unique(rows.ravel(), return_inverse=True)
        index = index.reshape(rows.shape)
        return Records(jax.tree.map(lambda leaf: leaf[index], self._records.take(distinct)), mask)

    def digest(self) -> str | None:
        """A hash of the grouping, the cap and, if they can be read repeatably, the records."""
        state = hashlib.sha256(f"{self.max_records} {self._records.digest()}".encode())
        for table in (self._counts, self._order):
            state.update(table.astype("<i8").tobytes())
        return state.hexdigest()


def by_user(data: Any, user_ids: Any, *, max_records: int) -> Users:
    """Groups the rows of `data` by user, for user-level privacy.

    Pass the result wherever data goes. The plan's `dataset_size` is then its length, the number
    of users, and `batch_size` counts users too. The loss still takes one record.

    Args:
        data: The records, in any form that `fit` accepts.
        user_ids: One integer or string for each row of `data`, in any order. A pandas Series is
            read by position.
        max_records: The most records used from one user: the first ones, in the order of `data`.
            Memory and time grow with it. Choose it without looking at the private data.

    Guarantee: a user's row of the result depends on that user's records alone, and their gradients
    are averaged before clipping. So ε covers adding or removing everything that one user holds,
    provided that no person has two ids. The number of users is treated as public.
    """
    max_records = _checks.integer("max_records", max_records)
    owners = _owners(user_ids)
    if isinstance(data, Users):
        raise TypeError("data is already grouped by user. Pass the records themselves.")
    records = sources.as_source(data, len(owners))
    if len(records) != len(owners):
        raise ValueError(
            f"user_ids must have one id for each of the {len(records)} rows of data, but it has "
            f"{len(owners)}."
        )
    return Users(records, owners, max_records)


def _owners(user_ids: Any) -> np.ndarray:
    """Numbers the users from zero, in order of first appearance."""
    if leaves.is_tensor(user_ids):
        user_ids = leaves.as_array(user_ids, "user_ids")
    # Left to choose a dtype for a list, NumPy would turn a NaN among strings into "nan".
    ids = np.asarray(user_ids, None if hasattr(user_ids, "dtype") else object)
    if ids.ndim != 1 or not ids.size:
        raise ValueError(f"user_ids must have one id for each row, but its shape is {ids.shape}.")
    if ids.dtype.kind in "iuUS":
        _, first, inverse = np.unique(ids, return_index=True, return_inverse=True)
        return np.argsort(np.argsort(first))[inverse]

    values = ids.tolist()
    first_kind = _kind(values[0])
    for row, value in enumerate(values):
        kind = _kind(value)
        if kind is None:
            raise ValueError(
                f"user_ids[{row}] is {value!r}, but each id must be an integer or a string. A row "
                "without a user cannot be protected: give it an id, or remove it."
            )
        if kind is not first_kind:
            raise TypeError(
                f"user_ids mixes types, as in {values[0]!r} and {value!r}, so one user might be "
                "counted as two. Convert the ids to one type."
            )
    seen: dict[Any, int] = {}
    return np.array([seen.setdefault(value, len(seen)) for value in values])


def _kind(value: Any) -> type | None:
    for kind in (str, bytes, uuid.UUID):
        if isinstance(value, kind):
            return kind
    whole = isinstance(value, float | np.floating) and value.is_integer()
    return int if whole or isinstance(value, numbers.Integral) else None
