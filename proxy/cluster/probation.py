"""Isolates requests that may be crashing their workers.

A crash fails every attempt on the worker, and gives each of their requests a strike. Suspects,
which have several strikes, run in small groups and then one to a worker, so that only the
culprit runs out of tries.
"""

from kvrelay.proxy.cluster.attempt import Attempt, Task
from kvrelay.proxy.cluster.workers import WorkerHandle

GROUPED_AT_STRIKES = 2
GROUP_SIZE = 16
CLEARING_TOKENS = 16  # an attempt that generates this many resets the request's tries and strikes


def is_suspect(task: Task) -> bool:
    return task.strikes >= GROUPED_AT_STRIKES


def may_join(task: Task, worker: WorkerHandle, suspects: set[Attempt]) -> bool:
    group = [attempt.task for attempt in suspects if attempt.job.id in worker.jobs]
    if any(other.strikes > GROUPED_AT_STRIKES for other in (task, *group)):
        return not group
    return len(group) < GROUP_SIZE
