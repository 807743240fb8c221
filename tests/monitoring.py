"""What the tests of metrics share: pages of metrics, and the programs that read them."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import time

import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import PATIENCE, ROOT

OUTCOMES = ("succeeded", "failed", "cancelled", "expired", "rejected")


def tool(name):
    """The path of a program that .ci/run installs."""
    path = shutil.which(name) or shutil.which(name, path=ROOT / ".tools" / "usr" / "bin")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return path


def promtool(*arguments, **settings):
    command = [tool("promtool"), *arguments]
    done = subprocess.run(command, capture_output=True, timeout=PATIENCE, **settings)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


class Page:
    """One scrape. Names are without the package's prefix."""

    def __init__(self, text, parse=text_string_to_metric_families):
        self.kinds, self.samples = {}, {}
        for family in parse(text):
            for name, labels, value, *_ in family.samples:
                if name.startswith("pjrt_async_"):
                    key = name.removeprefix("pjrt_async_"), frozenset(labels.items())
                    assert key not in self.samples, f"{key} is there twice"
                    self.kinds[key[0]], self.samples[key] = family.type, value

    def __call__(self, name, **labels):
        """The value of the one series that has these labels."""
        (value,) = (self.samples[name, frozenset(x.items())] for x in self.series(name, **labels))
        return value

    def series(self, name, **labels):
        return [dict(k) for n, k in self.samples if n == name and k >= labels.items()]

    def outcomes(self, **labels):
        counts = {outcome: self("jobs_total", outcome=outcome, **labels) for outcome in OUTCOMES}
        return {outcome: count for outcome, count in counts.items() if count}

    def gauges(self):
        return {key: x for key, x in self.samples.items() if self.kinds[key[0]] == "gauge"}

    def steady(self):
        """Without what changes while no job runs."""
        moving = "device_memory_used", "device_memory_capacity", "event_loop_lag"
        return {key: x for key, x in self.samples.items() if not key[0].startswith(moving)}

    def fallen_since(self, earlier):
        counts = earlier.samples.keys() - earlier.gauges().keys()
        return [key for key in counts if self.samples[key] < earlier.samples[key]]


def scrape(registry):
    return Page(prometheus_client.generate_latest(registry).decode())


def eventually(get):
    """The first true value of `get()`, for what another process gives no signal of."""
    deadline = time.monotonic() + PATIENCE
    while not (value := get()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


class Server:
    """A process that writes its address to its log."""

    def __init__(self, command, log, **settings):
        self._log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command, stdout=file, stderr=file, start_new_session=True, **settings
            )

    def wait_for(self, pattern, times=1):
        """The matches of `pattern` in the log, once there are enough."""

        def matches():
            ended, log = self.process.poll() is not None, self._log.read_text()
            found = re.findall(pattern, log)
            assert len(found) >= times or not ended, log
            return found if len(found) >= times else None

        return eventually(matches)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)  # With its workers.
        self.process.wait()
        print(self._log.read_text())  # Shown if the test has failed.
