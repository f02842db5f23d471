"""Objects that share a job and keep their state between calls: one in this process, or one on each worker."""

import os
import pickle
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, TypeVar, TypeVarTuple

from apr.errors import UsageError
from apr.tensors.job import Job

if TYPE_CHECKING:
    from concurrent.futures import Executor

Member = TypeVar("Member")
Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

DEVICES = ("cpu", "cuda", "mps")

_SECONDS_BETWEEN_CHECKS = 1  # of whether a busy worker is still there
_MOST_LOSSES = 3  # of one member during one call
_SECONDS_FOR_A_WORKER = 60  # to join a cluster that has none


class Hardware(NamedTuple):
    """Where a model runs. Without a `device`, it is CUDA if torch has that."""

    device: str | None = None
    client: Any = None  # of a Dask cluster

    @classmethod
    def of(cls, device: object, executor: "Executor | None", *, needs_dask: bool = False) -> "Hardware":
        """Check the options. Only Dask's executor can keep a task on a worker, so no other runs a model."""
        name = None if device is None else str(device).lower()
        if name not in (None, *DEVICES):
            raise UsageError(f"device must be one of {', '.join(DEVICES)}, not {device!r}")
        client = getattr(executor, "_client", None)
        if needs_dask and executor is not None and client is None:
            raise TypeError("to run a model, executor must be Dask's client.get_executor()")
        return cls(name, client)


class Team(Generic[Member]):
    """A team of one member, in this process. It has the interface of a cluster's team."""

    size = 1

    def __init__(self, member: Member) -> None:
        self._member = member

    def ask_each(
        self, method: Callable[..., Result], arguments: Sequence[tuple[Any, ...]]
    ) -> Iterator[Result]:
        """Call a method that changes no state on the first few members, each with its own arguments."""
        return (method(self._member, *own) for own in arguments)

    def ask(self, method: Callable[[Member, *Arguments], Result], *args: *Arguments) -> Iterator[Result]:
        """Call a method that changes no state on every member."""
        return self.ask_each(method, [args] * self.size)

    def tell(self, method: Callable[[Member, *Arguments], Result], *args: *Arguments) -> Result:
        """Call a method that changes the state of every member, and return the first one's result."""
        return next(self.ask_each(method, [args]))

    @contextmanager
    def summarized_as(
        self, method: Callable[..., object], arguments: Callable[[], tuple[Any, ...]]
    ) -> Iterator[None]:
        """Name one call that has the effect of all in the block. A new member makes that one instead."""
        yield


@contextmanager
def team_for(
    client: Any, count: int, here: Callable[[], Member], there: Callable[[slice, Job], Member]
) -> Iterator[Team[Member]]:
    """Yield a team for `count` items. On a cluster, `there` makes each worker's member for its items."""
    if client is None:
        yield Team(here())
        return
    team = _ClusterTeam(client, count, there)
    try:
        yield team
    finally:
        team.close()


class _Seat:
    """Holds a member on its worker, as the result of a task. Dask frees it if the client goes away."""

    def __init__(self) -> None:
        self.member: Any = None
        self.told = -1  # how many calls have changed its state

    def __reduce__(self) -> NoReturn:
        # A worker that is short of memory spills to its disk the results that it can pickle. A seat would
        # come back as a stale copy, and its member may hold an encrypted model's keys.
        raise TypeError("a team's member must stay in its worker's memory")


class _LostError(Exception):
    """A member's worker is gone, or has been restarted."""


def _call(seat: _Seat, told: int, changes: bool, call: bytes) -> Any:
    if seat.told != told:
        raise _LostError
    method, arguments = pickle.loads(call)
    result = method(seat.member, *arguments)
    seat.told += changes
    return result


def _take_seat(seat: _Seat, told: int, threads: int, opening: bytes, history: list[bytes]) -> None:
    # Dask sets these to 1, since it expects a task on each thread. torch reads them when it is imported.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
    make, items = pickle.loads(opening)
    seat.member = make(items, Job(threads))
    for method, arguments in map(pickle.loads, history):
        method(seat.member, *arguments)
    seat.told = told


class _Remote:
    """One member of a cluster's team. Its tasks may run only on its own worker."""

    def __init__(self, client: Any, items: slice) -> None:
        self._client, self.items = client, items
        self.worker: str | None = None
        self._seat: Any = None

    def move_to(self, worker: str) -> None:
        self.leave()
        self.worker = worker
        self._seat = self._client.submit(_Seat, workers=[worker], pure=False)

    def leave(self) -> None:
        if self._seat is not None:
            with suppress(OSError, RuntimeError):  # The scheduler may be gone.
                self._seat.cancel()

    def submit(self, function: Callable[..., Any], *arguments: object) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            return self._client.submit(function, self._seat, *arguments, workers=[self.worker], pure=False)

    def result_of(self, future: Any) -> Any:
        from concurrent.futures import CancelledError

        while True:
            try:
                return future.result(timeout=_SECONDS_BETWEEN_CHECKS)
            except TimeoutError:
                if future.status == "error":  # The task itself timed out, or has failed just now.
                    raise future.exception() from None
                if self.worker not in self._client.nthreads():
                    raise _LostError from None
            except CancelledError:
                raise ConnectionError("the cluster cancelled the job; its scheduler may be lost") from None


class _ClusterTeam(Team[Member]):
    """One member on each worker. One that is lost is made again on another, from the calls so far."""

    def __init__(self, client: Any, count: int, make: Callable[[slice, Job], Member]) -> None:
        self._client, self._make = client, make
        self._history: list[bytes] = []
        self._told = 0
        self.size = min(count, len(self._workers()))
        cuts = [count * number // self.size for number in range(self.size + 1)]
        self._members = [_Remote(client, slice(*ends)) for ends in pairwise(cuts)]
        for member, future in [(member, self._seat(member)) for member in self._members]:
            with suppress(_LostError):  # The first call will make it again.
                member.result_of(future)

    def ask_each(
        self, method: Callable[..., Result], arguments: Sequence[tuple[Any, ...]]
    ) -> Iterator[Result]:
        return self._run([pickle.dumps((method, own)) for own in arguments], changes=False)

    def tell(self, method: Callable[[Member, *Arguments], Result], *args: *Arguments) -> Result:
        call = pickle.dumps((method, args))
        results: list[Result] = list(self._run([call] * self.size, changes=True))
        self._history.append(call)
        self._told += 1
        return results[0]

    @contextmanager
    def summarized_as(
        self, method: Callable[..., object], arguments: Callable[[], tuple[Any, ...]]
    ) -> Iterator[None]:
        before = len(self._history)
        yield
        self._history[before:] = [pickle.dumps((method, arguments()))]

    def close(self) -> None:
        for member in self._members:
            member.leave()

    def _run(self, calls: list[bytes], *, changes: bool) -> Iterator[Any]:
        tasks = [
            (member, (_call, self._told, changes, call))
            for member, call in zip(self._members, calls, strict=False)
        ]
        futures = [member.submit(*task) for member, task in tasks]
        for member, task in tasks:
            try:
                yield member.result_of(futures.pop(0))
            except _LostError:
                yield self._repeat_elsewhere(member, task)

    def _repeat_elsewhere(self, member: _Remote, task: tuple[Any, ...]) -> Any:
        for _ in range(_MOST_LOSSES):
            with suppress(_LostError):
                member.result_of(self._seat(member))
                return member.result_of(member.submit(*task))
        raise ConnectionError(f"{_MOST_LOSSES} workers in a row were lost; they may have too little memory")

    def _seat(self, member: _Remote) -> Any:
        """Start making a member on the worker that has the fewest, and return that task's future."""
        threads = self._workers()
        taken = [other.worker for other in self._members if other is not member]
        member.move_to(worker := min(sorted(threads), key=taken.count))
        opening = pickle.dumps((self._make, member.items))
        return member.submit(_take_seat, self._told, threads[worker], opening, self._history)

    def _workers(self) -> dict[str, int]:
        """Return each worker's number of threads, by its address."""
        self._client.wait_for_workers(1, timeout=_SECONDS_FOR_A_WORKER)
        return dict(self._client.nthreads())
