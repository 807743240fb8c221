"""Python objects that the command line names as `module:name` or `file.py:name`."""

from __future__ import annotations

import ast
import importlib
import operator
import os
import pathlib
import re
import sys
from typing import Any

from .._errors import InvalidArgument


def is_reference(text: str) -> bool:
    """A file of that very name wins."""
    return bool(re.fullmatch(r"([\w.]+|.+\.py):[\w.]+", text)) and not os.path.exists(text)


def refuse_unnamed(flag: str, text: str) -> None:
    """Python would otherwise be reported as a bad program, or as bad weights."""
    where = text.removesuffix(":")
    if not where.endswith(".py") or "://" in where:
        return
    try:
        body = ast.parse(pathlib.Path(where).read_bytes()).body
    except (OSError, SyntaxError, ValueError, RecursionError):
        body = []  # Importing it will say why.
    names = [node.name for node in body if isinstance(node, ast.FunctionDef)]
    assigned = (target for node in body if isinstance(node, ast.Assign) for target in node.targets)
    names += [target.id for target in assigned if isinstance(target, ast.Name)]
    public = ", ".join(dict.fromkeys(name for name in names if not name.startswith("_")))
    raise InvalidArgument(
        f"{flag}: expected {where}:NAME, got {text} with no name"
        + (f"; it defines {public}" if public else "")
    )


def resolve(flag: str, text: str) -> Any:
    where, _, name = text.rpartition(":")
    folder, module = pathlib.Path(), where
    if where.endswith(".py"):
        if not os.path.isfile(where):
            raise InvalidArgument(f"{flag}: cannot read {where}: no such file")
        folder, module = pathlib.Path(where).parent, pathlib.Path(where).stem
    sys.path.insert(0, str(folder.absolute()))  # As Python does, so it can import its neighbours.
    try:
        found = importlib.import_module(module)
    except (Exception, SystemExit) as error:  # A module's own code can raise anything.
        cause = f"{type(error).__name__}: {error}"
        raise InvalidArgument(f"{flag}: cannot import {where}: {cause}") from None
    origin = getattr(found, "__file__", None)
    if module != where and os.path.realpath(origin or "") != os.path.realpath(where):
        raise InvalidArgument(f"{flag}: cannot import {where}: another module is named {module!r}")
    try:
        return operator.attrgetter(name)(found)
    except AttributeError:
        raise InvalidArgument(f"{flag}: expected a name that {where} has, got {name!r}") from None
