"""What a task does for its own job, between turns of its loop, in place of a worker."""

from __future__ import annotations

from math import inf
from time import monotonic

from .._loops import Loop
from .dispatcher import Dispatcher
from .inline import yield_core
from .job import Job

# The longest that a caller polls. For a program that takes longer, the two wake-ups of a hand-over
# to a worker are under a tenth of the time.
POLL_SECONDS = 3e-3


async def attend(dispatcher: Dispatcher, job: Job, loop: Loop) -> None:
    """If this raises, the caller owes `Dispatcher.walk_away`."""
    if job.gathers:
        await loop.give_way()  # The other tasks that are ready add their rows.
        dispatcher.end_turn(job)
    if (launch := job.launch) is None:
        return
    is_ready = False
    if not launch.began:
        launch.issue()
        began = launch.began + launch.excused
        is_ready = dispatcher.visitors.hold(launch.variant, launch.is_ready, began, inf)
    if not is_ready and launch.variant.speed.seconds < POLL_SECONDS and dispatcher.poll(launch):
        give_up = monotonic() + POLL_SECONDS
        while dispatcher.polled is launch:
            if (is_ready := launch.is_ready()) or monotonic() > give_up:
                break
            yield_core()
            await loop.give_way()
            loop.slice_owner = 0
        is_ready = dispatcher.stop_polling(launch) and is_ready
    if is_ready:
        launch.collect()
        dispatcher.finish_here(launch, loop)
        if len(launch.jobs) > 1:  # Going on a turn before its mates, it would be batched alone.
            await loop.give_way()
    else:
        dispatcher.hand_over(launch)
    job.launch = None
