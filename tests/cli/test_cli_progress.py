"""The bar that counts compiled shapes."""

import contextlib
import io
import re

import pytest
from cli_support import invoke

from pjrt_async._cli import main

COMMAND = ["run", "jax.numpy:square", "--arg", "s32[1,3]", "--batch-sizes", "1,2,4"]
SHOW_CURSOR, ERASE_LINE = "\x1b[?25h", "\x1b[2K"


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def on_a_terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    for name in ("TTY_COMPATIBLE", "TTY_INTERACTIVE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)

    def run(arguments):
        with contextlib.redirect_stderr(Terminal()) as screen, pytest.raises(SystemExit):
            main(arguments)
        return screen.getvalue()

    return run


def test_a_terminal_gets_a_bar_that_is_wiped_and_a_pipe_gets_none(
    on_a_terminal, capsys, monkeypatch
):
    drawn = on_a_terminal(COMMAND)
    assert re.search("Compiling .*3/3", drawn)
    assert SHOW_CURSOR in drawn
    assert drawn.endswith(ERASE_LINE)
    monkeypatch.setenv("FORCE_COLOR", "1")
    piped = invoke(*COMMAND)
    assert (piped.stdout, piped.stderr) == (capsys.readouterr().out, "")


def test_an_error_comes_after_the_bar_has_gone(on_a_terminal):
    drawn = on_a_terminal(["run", "jax.numpy:matmul", "--arg", "f32[2]", "--arg", "f32[3]"])
    assert drawn.rpartition(ERASE_LINE)[2].startswith("pjrt-async: error: ")
