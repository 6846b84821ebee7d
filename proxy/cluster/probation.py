"""Keeps apart the requests that workers have died under.

A request that kills its worker takes its neighbours' attempts with it. Those with several strikes
run in small groups, and then one to a worker, so that only the culprit runs out of tries.
"""

from kvrelay.proxy.cluster.attempt import Attempt, Task
from kvrelay.proxy.cluster.workers import WorkerHandle

GROUPED_AT_STRIKES = 2
GROUP_SIZE = 16
CLEARING_TOKENS = 16  # an attempt that gets this far wipes the request's record


def is_suspect(task: Task) -> bool:
    return task.strikes >= GROUPED_AT_STRIKES


def may_join(task: Task, worker: WorkerHandle, suspects: set[Attempt]) -> bool:
    group = [attempt.task for attempt in suspects if attempt.job.id in worker.jobs]
    if any(member.strikes > GROUPED_AT_STRIKES for member in (task, *group)):
        return not group
    return len(group) < GROUP_SIZE
