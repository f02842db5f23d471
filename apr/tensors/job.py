"""Running the chunks of one operation on a few threads."""

import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple, TypeVar

from apr.constants import KIB, MIB
from apr.quant.threads import thread_count

Progress = Callable[[int, int], object]
"""Called with the bytes done and the bytes in all, always on the caller's thread."""

Result = TypeVar("Result")

_BYTES_WORTH_A_THREAD = 512 * KIB
_BYTES_WORTH_A_CALL = 16 * KIB
_RESULTS_WAITING_PER_THREAD = 8
# Where order does not matter, a thread takes this much at once. Two that fill the same fresh huge page
# would both have it cleared.
_STRETCH = 12 * MIB


class Task(NamedTuple):
    """A range of some subject, such as one chunk of a tensor."""

    subject: Any
    start: int
    stop: int


class Job:
    """The threads and the progress report that a caller asked for."""

    def __init__(self, threads: int | None = None, progress: Progress | None = None) -> None:
        if progress is not None and not callable(progress):
            raise TypeError(f"progress must be a function of (bytes done, bytes in all), not {progress!r}")
        self.threads = thread_count(threads)
        self.progress = progress

    def part(self, done: int, total: int) -> "Job":
        """A job whose progress counts as a part of this one's, after `done` bytes."""
        report = self.progress
        return Job(self.threads, report and (lambda more, _: report(done + more, total)))

    def run(
        self,
        tasks: Iterable[Task],
        total: int,
        work: Callable[[Task], Result],
        then: Callable[[Task, Result], None] | None = None,
    ) -> None:
        """Call `work` on every task, and `then` on each result, one at a time and in the tasks' order.

        `total` is the tasks' size in bytes. Of several errors, that of the earliest task is raised, so the
        thread count does not change it. No thread outlives the call.
        """
        count = max(1, min(self.threads, total // _BYTES_WORTH_A_THREAD))
        stretch = 0 if then else min(_STRETCH, total // (4 * count))
        run = _Run(tasks, work, then, count * _RESULTS_WAITING_PER_THREAD, stretch)
        report = self.progress
        helpers = []
        try:
            for _ in range(count - 1):
                helper = threading.Thread(target=run.loop, name="apr")
                helper.start()
                helpers.append(helper)
            # The caller works too, so it sees Ctrl-C within one chunk.
            run.loop(report and (lambda done: report(done, total)))
        finally:
            run.stop()
            for helper in helpers:
                helper.join()
        if run.errors:
            try:
                raise run.errors[min(run.errors)]
            finally:
                run.errors.clear()
        if report:
            report(total, total)


class _Run(Generic[Result]):
    def __init__(
        self,
        tasks: Iterable[Task],
        work: Callable[[Task], Result],
        then: Callable[[Task, Result], None] | None,
        window: int,
        stretch: int,
    ) -> None:
        self._tasks = iter(tasks)
        self._work = work
        self._then = then
        self._window = window
        self._stretch = stretch
        self._changed = threading.Condition()
        self._waiting: dict[int, tuple[Task, Result]] = {}
        self._taken = self._delivered = self._bytes_done = 0
        self._stopped = self._interrupted = False
        self.errors: dict[int, BaseException] = {}

    def stop(self, *, at_once: bool = False) -> None:
        """Tasks that were taken still run, as one may hold an earlier error, unless it must be `at_once`."""
        with self._changed:
            self._stopped = True
            self._interrupted |= at_once
            self._changed.notify_all()

    def loop(self, report: Callable[[int], object] | None = None) -> None:
        index = done = 0
        try:
            while stretch := self._take(done):
                done = 0
                for index, task in stretch:
                    if self._interrupted:
                        return
                    if report:
                        report(self._bytes_done + done)
                    self._deliver(index, task, self._work(task))
                    done += task.stop - task.start
        except BaseException as error:
            self.errors[index if isinstance(error, Exception) else -1] = error
            self.stop(at_once=not isinstance(error, Exception))

    def _take(self, done: int) -> list[tuple[int, Task]]:
        """Count `done` bytes as finished, and take the next tasks with their numbers."""
        stretch, size = [], 0
        with self._changed:
            self._bytes_done += done
            while self._then and not self._stopped and self._taken - self._delivered >= self._window:
                self._changed.wait()
            for task in () if self._stopped else self._tasks:
                stretch.append((self._taken, task))
                self._taken += 1
                size += task.stop - task.start + _BYTES_WORTH_A_CALL
                if size >= self._stretch:
                    break
        return stretch

    def _deliver(self, index: int, task: Task, result: Result) -> None:
        """Leave an early result for the thread whose turn it is, so that nobody waits for a slow chunk."""
        if self._then is None:
            return
        with self._changed:
            if index != self._delivered:
                self._waiting[index] = (task, result)
                return
        ready: tuple[Task, Result] | None = (task, result)
        while ready:
            self._then(*ready)
            with self._changed:
                self._delivered += 1
                ready = self._waiting.pop(self._delivered, None)
                self._changed.notify_all()
