"""Tasks that repeat for as long as a node or a worker runs, and outlive their errors."""

import logging
import threading
import time
from collections.abc import Callable

from dicomnode.node.logs import cause_of

TICK_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 60.0

log = logging.getLogger(__name__)


class Dismissed(Exception):
    """This process must not go on. The message says why."""


class Backoff:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.seconds, self._until = 0.0, 0.0

    def lengthen(self) -> None:
        self.seconds = min(max(2 * self.seconds, 1.0), LONGEST_PAUSE_SECONDS)
        self._until = time.monotonic() + self.seconds

    @property
    def is_over(self) -> bool:
        return time.monotonic() >= self._until


class Loops:
    def __init__(self, stopping: threading.Event) -> None:
        self._stopping = stopping
        self._threads: list[threading.Thread] = []
        self.faults: dict[str, str] = {}  # of each task whose last turn failed
        self.dismissal = ""

    def start(self, name: str, task: Callable[[], object], every: float | None = None) -> None:
        thread = threading.Thread(target=self._repeat, args=(name, task, every or TICK_SECONDS), daemon=True)
        thread.start()
        self._threads.append(thread)

    def stop(self) -> None:
        self._stopping.set()
        deadline = time.monotonic() + 5
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _repeat(self, name: str, task: Callable[[], object], every: float) -> None:
        pause, after_error = 0.0, Backoff()
        while not self._stopping.wait(pause):
            try:
                task()
            except Dismissed as why:
                self.dismissal = str(why)
                self._stopping.set()
            except Exception as error:  # a full disk or a database that is down passes
                after_error.lengthen()
                self.faults[name], pause = cause_of(error), min(after_error.seconds, 10)
                log.exception("An error in %s, which will be tried again", name, extra={"event": "error"})
            else:
                if self.faults.pop(name, None):
                    log.info("The error in %s has passed", name, extra={"event": "recovered"})
                after_error.reset()
                pause = every
