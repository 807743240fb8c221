"""What a job waits for outside its queue: the futures among its arguments, and other outcomes."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._errors import InvalidArgument
from .._futures import Callbacks, Outcome, Promise, run_all
from .._pjrt import arrays
from .job import Job
from .launch import as_error
from .workers import Workers

if TYPE_CHECKING:
    from .dispatcher import Dispatcher


@dataclasses.dataclass(slots=True, eq=False)
class Input:
    """One of a job's conditions. It is a dependent of `source`, and so is called when that ends."""

    dispatcher: Dispatcher
    job: Job
    source: Outcome[Any]
    indices: Sequence[int] = ()  # Of the job's values that are promises...
    leaves: Sequence[int] = ()  # ...of these leaves of the source.

    def __call__(self) -> Callbacks:
        if self.source.error is not None:
            return self.dispatcher.cancel(self.job, self.source.error)
        try:
            values = []
            if self.indices and (signature := self.job.signature):
                leaves = self.source.leaves()
                values = signature.accept(self.indices, [leaves[i] for i in self.leaves])
            return self.dispatcher.release(self, values)
        except InvalidArgument as error:
            return self.dispatcher.cancel(self.job, as_error(error))


def promised_inputs(dispatcher: Dispatcher, job: Job, first: int) -> list[Input]:
    """One for each future that the job's values from index `first` on wait for."""
    values = job.values
    wanted: dict[Outcome[Any], list[int]] = {}
    for index in range(first, len(values)):
        if type(value := values[index]) is Promise:
            if value.source in wanted:
                wanted[value.source].append(index)
            else:
                wanted[value.source] = [index]
    return [
        Input(dispatcher, job, source, indices, [values[i].index for i in indices])
        for source, indices in wanted.items()
    ]


def readiness(given: list[Any], workers: Workers) -> Outcome[None]:
    """Ends when JAX has computed some arrays, with an error if it could not."""
    ready: Outcome[None] = Outcome()

    def wait() -> None:
        try:
            arrays.block_until_ready(given)
        except Exception as error:
            run_all(ready.settle(None, as_error(error)))
        else:
            run_all(ready.settle())

    if all(map(arrays.is_ready, given)):
        wait()
    else:
        workers.start(wait)
    return ready
