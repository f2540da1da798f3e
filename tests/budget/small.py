"""Budgets on full batches, whose accounting has a closed form and so takes no time."""

import jdp

SIZE = 64
TERMS = {"dataset_size": SIZE, "batch_size": SIZE, "steps": 3, "epsilon": 4.0, "delta": 1e-5}


def budget(**changes):
    return jdp.Budget(**TERMS | {"statistics": 0.5} | changes)


def large(size, **changes):
    return budget(dataset_size=size, batch_size=size, delta=1e-7, **changes)
