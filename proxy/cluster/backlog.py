"""The proxy's queue of unrouted tasks. They are bound to no worker, so any may serve them."""

from bisect import bisect_left, insort

from kvrelay.proxy.cluster.attempt import Task


class Backlog:
    def __init__(self) -> None:
        self.parked: list[Task] = []  # tasks with no route, set aside so as not to block the queue
        self._queue: list[Task] = []  # ordered by `_sort_key`

    def __len__(self) -> int:
        return len(self._queue) + len(self.parked)

    def add(self, task: Task) -> None:
        insort(self._queue, task, key=_sort_key)

    def first(self, after: Task | None = None) -> Task | None:
        """The head of the queue, or the next task of a later request than `after`'s.

        Its choices that have ended are left out.
        """
        place = 0
        if after is not None:
            priority, request, _ = _sort_key(after)
            place = bisect_left(self._queue, (priority, request + 1, 0), key=_sort_key)
        while place < len(self._queue):
            task = self._queue[place]
            task.choices = [choice for choice in task.choices if not choice.ended]
            if task.choices:
                return task
            del self._queue[place]
        return None

    def remove(self, task: Task) -> None:
        del self._queue[bisect_left(self._queue, _sort_key(task), key=_sort_key)]

    def unpark(self) -> None:
        parked, self.parked = self.parked, []
        for task in parked:
            self.add(task)

    def prune(self) -> None:
        """Forget tasks whose clients have gone, which may never reach the head of the queue."""
        self.parked = [task for task in self.parked if _wanted(task)]
        self._queue = [task for task in self._queue if _wanted(task)]


def _sort_key(task: Task) -> tuple[int, int, int]:
    """Unique, as a prompt has one task at a time."""
    state = task.prompt_state
    return state.prompt.priority, state.request, state.arrival


def _wanted(task: Task) -> bool:
    return not all(choice.ended for choice in task.choices)
