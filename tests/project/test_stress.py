"""A short version of `make stress`, in a process of its own: it counts all threads and arrays."""

import pytest
from support import ROOT, python

pytestmark = pytest.mark.slow

pytest.importorskip("trio")
pytest.importorskip("uvloop")


# One seed closes its runtime normally, and the other by an exception.
@pytest.mark.parametrize(("seed", "switch_interval"), [(0, 5e-3), (1, 1e-6)])
def test_mixed_jobs_from_every_loop_and_from_threads(seed, switch_interval):
    options = [
        "--jobs=3000",
        "--closes=0",
        f"--seed={seed}",
        f"--switch-interval={switch_interval}",
    ]
    done = python("-W", "error", "-m", "tests.stress", *options, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
