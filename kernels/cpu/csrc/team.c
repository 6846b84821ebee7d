// A team of threads that runs numbered tasks.
//
// Each thread has its own tasks, and takes from the far end of the others' when its own run out.
// A job waits for its tasks, never for the threads, so one that is asleep or has lost its
// core to another process delays nothing unless it is in the middle of a task. So threads can also
// leave and join between two tasks, as the team's share of the host's cores changes.
#include "team.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "reserve.h"

#define SPIN_NS 200000    // spans the gaps between the jobs of a step
#define POLITE_NS 20000   // from here on, a spinning helper offers its core to others
#define NO_CORE_NS 100000  // how often a team with no core looks for one
#define STACK_BYTES (1 << 20)
#define OWN_LINE _Alignas(128)

typedef struct {
    OWN_LINE _Atomic uint64_t tasks;  // the next task in the low half, the end in the high half
    Team *team;
    pthread_t handle;
} Thread;

struct Team {
    int size;
    pthread_mutex_t lock;
    pthread_cond_t posted, finished, grown;
    const Ledger *ledger;  // NULL: all the threads may always run
    int entry;             // its own
    OWN_LINE atomic_uint jobs_posted;
    atomic_bool stopping;
    atomic_int active;  // threads from this one on stay asleep
    Task *task;
    const void *job;
    OWN_LINE atomic_int unfinished;
    OWN_LINE atomic_int helpers_asleep;
    atomic_bool caller_asleep;
    Thread threads[];
};

// Tasks round to nearest and flush subnormals, whatever mode a library has left the thread in.
#if defined(__x86_64__)
#define FLOAT_MODE 0x9fc0
static uint64_t swap_float_mode(uint64_t mode) {
    uint32_t old, new = (uint32_t)mode;
    __asm__ volatile("stmxcsr %0; ldmxcsr %1" : "=m"(old) : "m"(new) : "memory");
    return old;
}
static void relax(void) { __asm__ volatile("pause"); }
#elif defined(__aarch64__)
#define FLOAT_MODE (1 << 24)
static uint64_t swap_float_mode(uint64_t mode) {
    uint64_t old;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(old) : "r"(mode) : "memory");
    return old;
}
static void relax(void) { __asm__ volatile("isb"); }
#else
#define FLOAT_MODE 0
static uint64_t swap_float_mode(uint64_t mode) { return mode; }
static void relax(void) {}
#endif

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void wake(Team *team, pthread_cond_t *condition) {
    // Passing through the lock makes sure that whoever has decided to sleep is waiting by now.
    pthread_mutex_lock(&team->lock);
    pthread_mutex_unlock(&team->lock);
    pthread_cond_broadcast(condition);
}

// Gives a task's index, or -1.
static int claim(Thread *owner, bool from_end) {
    uint64_t tasks = atomic_load(&owner->tasks);
    for (;;) {
        uint32_t next = (uint32_t)tasks, end = (uint32_t)(tasks >> 32);
        if (next >= end) return -1;
        uint64_t rest = from_end ? tasks - ((uint64_t)1 << 32) : tasks + 1;
        if (atomic_compare_exchange_weak(&owner->tasks, &tasks, rest))
            return (int)(from_end ? end - 1 : next);
    }
}

// The caller does this before each of its tasks. It waits while the team has no core.
static void follow_share(Team *team) {
    if (!team->ledger) return;
    int share;
    while (!(share = ledger_share(team->ledger, team->entry, team->size, now_ns()))) {
        atomic_store(&team->active, 1);  // helpers finish their tasks, and then sleep
        nanosleep(&(struct timespec){.tv_nsec = NO_CORE_NS}, NULL);
    }
    int before = atomic_load(&team->active);
    if (share != before) atomic_store(&team->active, share);
    if (share > before) wake(team, &team->grown);
}

static bool may_work(Team *team, int thread) {
    if (!thread) follow_share(team);
    return thread < atomic_load_explicit(&team->active, memory_order_relaxed);
}

// The job is read only after a claim: it cannot end, or be replaced, until that task is reported.
static void work(Team *team, int thread) {
    int done = 0;
    bool allowed = thread < atomic_load(&team->active);
    for (int i = 0; i < team->size; i++) {
        Thread *owner = &team->threads[(thread + i) % team->size];
        for (int index; allowed && (index = claim(owner, i > 0)) >= 0; done++) {
            team->task(team->job, index, thread);
            allowed = may_work(team, thread);
        }
    }
    if (done && atomic_fetch_sub(&team->unfinished, done) == done &&
        atomic_load(&team->caller_asleep))
        wake(team, &team->finished);
}

static void await_share(Team *team, int thread) {
    pthread_mutex_lock(&team->lock);
    while (thread >= atomic_load(&team->active) && !atomic_load(&team->stopping))
        pthread_cond_wait(&team->grown, &team->lock);
    pthread_mutex_unlock(&team->lock);
}

static void await_job(Team *team, int thread, unsigned seen) {
    for (int64_t start = now_ns(), waited = 0; waited < SPIN_NS; waited = now_ns() - start) {
        if (atomic_load(&team->jobs_posted) != seen || thread >= atomic_load(&team->active)) return;
        if (waited > POLITE_NS) sched_yield();
        relax();
    }
    pthread_mutex_lock(&team->lock);
    atomic_fetch_add(&team->helpers_asleep, 1);
    while (atomic_load(&team->jobs_posted) == seen) pthread_cond_wait(&team->posted, &team->lock);
    atomic_fetch_sub(&team->helpers_asleep, 1);
    pthread_mutex_unlock(&team->lock);
}

// The caller never yields, which could cost it a time slice in every job. It sleeps instead, and
// so frees a core for the helper that it is waiting for.
static void await_tasks(Team *team) {
    for (int64_t start = now_ns(); now_ns() - start < SPIN_NS; relax())
        if (!atomic_load(&team->unfinished)) return;
    pthread_mutex_lock(&team->lock);
    atomic_store(&team->caller_asleep, true);
    while (atomic_load(&team->unfinished)) pthread_cond_wait(&team->finished, &team->lock);
    atomic_store(&team->caller_asleep, false);
    pthread_mutex_unlock(&team->lock);
}

static void post(Team *team) {
    atomic_fetch_add(&team->jobs_posted, 1);
    if (atomic_load(&team->helpers_asleep)) wake(team, &team->posted);
}

static void *help(void *argument) {
    Thread *self = argument;
    Team *team = self->team;
    swap_float_mode(FLOAT_MODE);
    int thread = (int)(self - team->threads);
    for (unsigned seen = 0;;) {
        await_job(team, thread, seen);
        if (thread >= atomic_load(&team->active)) await_share(team, thread);
        seen = atomic_load(&team->jobs_posted);
        if (atomic_load(&team->stopping)) return NULL;
        work(team, thread);
    }
}

void team_run(Team *team, Task *task, const void *job, int count) {
    uint64_t mode = swap_float_mode(FLOAT_MODE);
    follow_share(team);
    if (count <= 1 || team->size == 1) {
        for (int index = 0; index < count; index++) task(job, index, 0);
    } else {
        team->task = task;
        team->job = job;
        atomic_store(&team->unfinished, count);
        uint64_t size = (uint64_t)atomic_load(&team->active), start = 0;
        for (uint64_t i = 0; i < size; i++) {
            uint64_t end = ((uint64_t)count * (i + 1) + size - 1) / size;
            atomic_store_explicit(&team->threads[i].tasks, end << 32 | start, memory_order_release);
            start = end;
        }
        post(team);
        work(team, 0);
        await_tasks(team);
    }
    swap_float_mode(mode);
}

Team *team_start(int threads) {
    size_t bytes = sizeof(Team) + (size_t)threads * sizeof(Thread);
    Team *team = reserve_bytes(bytes);
    if (!team) return NULL;
    memset(team, 0, bytes);
    pthread_mutex_init(&team->lock, NULL);
    pthread_cond_init(&team->posted, NULL);
    pthread_cond_init(&team->finished, NULL);
    pthread_cond_init(&team->grown, NULL);
    atomic_store(&team->active, threads);

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    // Helpers inherit this mask, so signals go to threads whose waits they should interrupt.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (team->size = 1; team->size < threads; team->size++) {
        Thread *owner = &team->threads[team->size];
        owner->team = team;
        if (pthread_create(&owner->handle, &attributes, help, owner)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    if (team->size == threads) return team;
    team_stop(team);
    return NULL;
}

void team_stop(Team *team) {
    if (!team) return;
    atomic_store(&team->stopping, true);
    post(team);
    wake(team, &team->grown);
    for (int i = 1; i < team->size; i++) pthread_join(team->threads[i].handle, NULL);
    pthread_cond_destroy(&team->grown);
    pthread_cond_destroy(&team->finished);
    pthread_cond_destroy(&team->posted);
    pthread_mutex_destroy(&team->lock);
    free(team);
}

void team_share(Team *team, const Ledger *ledger, int entry) {
    team->ledger = ledger;
    team->entry = entry;
}

int team_size(const Team *team) { return team->size; }
