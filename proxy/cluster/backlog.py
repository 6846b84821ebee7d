"""The proxy's queue of unrouted tasks. They are bound to no worker, so any may serve them."""

import heapq
import itertools

from kvrelay.proxy.cluster.attempt import Task


class Backlog:
    def __init__(self) -> None:
        self.parked: list[Task] = []  # tasks with no route, set aside so as not to block the queue
        self._queue: list[tuple[int, int, int, Task]] = []
        self._tie_breakers = itertools.count()

    def __len__(self) -> int:
        return len(self._queue) + len(self.parked)

    def add(self, task: Task) -> None:
        prompt_state = task.prompt_state
        sort_key = (prompt_state.prompt.priority, prompt_state.arrival, next(self._tie_breakers))
        heapq.heappush(self._queue, (*sort_key, task))

    def first(self) -> Task | None:
        """The head of the queue, without its choices that have ended."""
        while self._queue:
            task = self._queue[0][-1]
            task.choices = [choice for choice in task.choices if not choice.ended]
            if task.choices:
                return task
            self.pop()
        return None

    def pop(self) -> Task:
        return heapq.heappop(self._queue)[-1]

    def unpark(self) -> None:
        parked, self.parked = self.parked, []
        for task in parked:
            self.add(task)

    def prune(self) -> None:
        """Forget tasks whose clients have gone, which may never reach the head of the queue."""
        self.parked = [task for task in self.parked if _wanted(task)]
        self._queue = [entry for entry in self._queue if _wanted(entry[-1])]
        heapq.heapify(self._queue)


def _wanted(task: Task) -> bool:
    return not all(choice.ended for choice in task.choices)
