"""Takes jobs from their callers, through the scheduler, to the devices and back."""

from .accounts import Accounts
from .dispatcher import Dispatcher
from .inline import Route
from .job import USUAL, Job, Rider, Terms
from .launch import Launch, as_error
from .variant import FLAT, ON_HOST, TREE, Home, Queue, Variant

__all__ = [
    "FLAT",
    "ON_HOST",
    "TREE",
    "USUAL",
    "Accounts",
    "Dispatcher",
    "Home",
    "Job",
    "Launch",
    "Queue",
    "Rider",
    "Route",
    "Terms",
    "Variant",
    "as_error",
]
