"""A run that is killed again and again ends as an unbroken one does."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import chex
import pytest
import tiny_run


def committed(path):
    return json.loads((path / "jdp-checkpoint.json").read_text())["step"]


def is_saving(path):
    """Whether a step is being written that the manifest does not name yet."""
    steps = [int(folder.name.removeprefix("jdp-step-")) for folder in path.glob("jdp-step-*")]
    return max(steps, default=0) > committed(path)


@pytest.mark.slow
@pytest.mark.parametrize("kills", [8, pytest.param(20, marks=pytest.mark.exhaustive)])
def test_a_run_that_is_killed_many_times_ends_as_an_unbroken_one(kills, tmp_path):
    path, rng, mid_save = tmp_path / "run", random.Random(0), 0
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command, saved = [sys.executable, tiny_run.__file__, path], 0
    for attempt in range(kills):
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as child:
            try:
                assert int(child.stdout.readline()) == saved + 1
                for _ in range(rng.randrange(5)):
                    child.stdout.readline()
                if attempt % 2:
                    while child.poll() is None and not is_saving(path):
                        time.sleep(0.001)
                time.sleep(rng.uniform(0, 0.01 if attempt % 2 else 0.08))
            finally:
                child.kill()
        assert child.returncode == -signal.SIGKILL
        assert committed(path) >= saved
        saved, mid_save = committed(path), mid_save + is_saving(path)
    print(f"{mid_save} kills were in mid-save, and the last left step {saved}.")
    assert mid_save >= kills // 6 and saved > 0

    resumed, unbroken = tiny_run.long_run(checkpoint_dir=path), tiny_run.long_run()
    chex.assert_trees_all_equal(resumed.params, unbroken.params)
    chex.assert_trees_all_equal(resumed.opt_state, unbroken.opt_state)
    assert resumed.report == unbroken.report
