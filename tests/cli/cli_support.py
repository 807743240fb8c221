"""Runs the command in this process, which saves a second of imports each time."""

import contextlib
import io
import subprocess

import jax
import pytest

from pjrt_async._cli import main


def invoke(*arguments):
    """Anything but an exit, which users would see as a traceback, is raised."""
    jax.devices()  # From here on, --cpu-devices cannot change the devices of other tests.
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as exit_,
    ):
        main([str(argument) for argument in arguments])
    return subprocess.CompletedProcess(arguments, exit_.value.code, out.getvalue(), err.getvalue())
