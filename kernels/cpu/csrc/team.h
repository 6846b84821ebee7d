// A team of threads that runs numbered tasks.
#pragma once

#include "ledger.h"

typedef struct Team Team;

// `thread` is below the team's size, and no two tasks run with the same one at once.
typedef void Task(const void *job, int index, int thread);

// The caller of `team_run` counts as one of the threads. Gives NULL if they cannot be started.
Team *team_start(int threads);
void team_stop(Team *team);
int team_size(const Team *team);
// From now on only as many threads run as the ledger gives that entry. Not during `team_run`.
void team_share(Team *team, const Ledger *ledger, int entry);

// Returns once tasks 0 to count - 1 have run. A thread mostly runs consecutive ones.
// Only one call may be in progress.
void team_run(Team *team, Task *task, const void *job, int count);
