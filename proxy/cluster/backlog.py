"""Tasks that no worker has yet. They wait here, so that any worker may turn out to serve them."""

import heapq
import itertools

from kvrelay.proxy.cluster.attempt import Task


class Backlog:
    def __init__(self) -> None:
        self.parked: list[Task] = []  # no worker could take them, so they hold up nobody
        self._line: list[tuple[int, int, int, Task]] = []
        self._tickets = itertools.count()

    def __len__(self) -> int:
        return len(self._line) + len(self.parked)

    def add(self, task: Task) -> None:
        prompt_state = task.prompt_state
        place = (prompt_state.prompt.priority, prompt_state.arrival, next(self._tickets))
        heapq.heappush(self._line, (*place, task))

    def first(self) -> Task | None:
        """The next in line, with only those of its choices that are still wanted."""
        while self._line:
            task = self._line[0][-1]
            task.choices = [choice for choice in task.choices if not choice.ended]
            if task.choices:
                return task
            self.pop()
        return None

    def pop(self) -> Task:
        return heapq.heappop(self._line)[-1]

    def unpark(self) -> None:
        parked, self.parked = self.parked, []
        for task in parked:
            self.add(task)

    def prune(self) -> None:
        """Forget tasks whose clients have gone, which may never reach the head of the line."""
        self.parked = [task for task in self.parked if _wanted(task)]
        self._line = [entry for entry in self._line if _wanted(entry[-1])]
        heapq.heapify(self._line)


def _wanted(task: Task) -> bool:
    return not all(choice.ended for choice in task.choices)
