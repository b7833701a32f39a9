/* Runs a recording. Its calls come in waves: those of one wave are independent, and follow the wave before.
 * Each thread has a share of each wave, the same in every step so that its data stay in its cache. When that
 * is done it takes from the others' shares, so an absent thread delays nothing that it has not begun.
 *
 * That is why the threads are our own. An OpenMP region waits for all of its threads, which costs whole time
 * slices, milliseconds for every step, as soon as another program wants one of the cores. */

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#define SPINS_BEFORE_YIELDING 1000
#define SPINS_BEFORE_SLEEPING 3000

typedef struct {
    void (*stage)(STAGE_PARAMETERS);
    const void *arguments;
    char *shared;
    int64_t first, last;
} Call;

typedef struct {
    const Call *calls;
    const int64_t *shares; /* Thread t's share of wave w starts at call shares[w * threads + t]. */
    int64_t waves, threads;
    char *own;
    int64_t own_bytes;
} Recording;

/* Two cache lines each, since processors fetch lines in pairs. */
typedef struct {
    _Alignas(128) _Atomic int64_t value;
} Counter;

/* One recording runs at a time. `step` is odd while it does, and a helper may look at it only if it has
 * counted itself as `inside` and then seen that its step is still the current one. */
static const Recording *current;
static Counter step, inside, sleeping, done, cursors[MOST_THREADS];
static int64_t helpers;
static pthread_mutex_t bed = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t alarm_bell = PTHREAD_COND_INITIALIZER;

static void rest(int64_t spins) {
    if (spins > SPINS_BEFORE_YIELDING) sched_yield();
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
}

static void make_calls(const Call *calls, int64_t first, int64_t last, char *own) {
    for (const Call *call = calls + first; call < calls + last; call++)
        call->stage(call->arguments, call->shared, own, call->first, call->last);
}

/* Makes the calls of one share that no thread has claimed. A cursor only ever rises. */
static void drain(Counter *cursor, int64_t first, int64_t last, char *own) {
    int64_t made = 0;
    for (int64_t seen = cursor->value; MAX(first, seen) < last; seen = cursor->value) {
        int64_t next = MAX(first, seen);
        if (!atomic_compare_exchange_weak(&cursor->value, &seen, next + 1)) continue;
        make_calls(current->calls, next, next + 1, own);
        made++;
    }
    if (made) done.value += made;
}

/* Whether the step is still running once `calls` are done. A helper gives up its core only from outside. */
static int await_calls(int64_t calls, int64_t thread, int64_t my_step) {
    for (int64_t spins = 0; done.value < calls; spins++) {
        int leaves = thread && spins > SPINS_BEFORE_YIELDING;
        if (leaves) inside.value--;
        rest(spins);
        if (leaves) inside.value++;
        if (leaves && step.value != my_step) return 0;
    }
    return 1;
}

static void work(int64_t thread, int64_t my_step) {
    const int64_t threads = current->threads;
    char *own = current->own + thread * current->own_bytes;
    for (int64_t wave = 0; wave < current->waves; wave++) {
        const int64_t *shares = current->shares + wave * threads, start = shares[0], end = shares[threads];
        const int is_serial = shares[1] == end; /* Too little to share: the first thread goes in order. */
        if (is_serial && thread) continue;
        if (!await_calls(start, thread, my_step)) return;
        if (is_serial) {
            make_calls(current->calls, start, end, own);
            done.value += end - start;
            continue;
        }
        for (int64_t turn = 0; turn < threads && (turn == 0 || done.value < end); turn++) {
            int64_t owner = (thread + turn) % threads;
            drain(cursors + owner, shares[owner], shares[owner + 1], own);
        }
    }
}

static int64_t await_step_after(int64_t last) {
    for (int64_t spins = 0; spins < SPINS_BEFORE_SLEEPING && step.value == last; spins++) rest(spins);
    if (step.value == last) {
        pthread_mutex_lock(&bed);
        for (sleeping.value++; step.value == last;) pthread_cond_wait(&alarm_bell, &bed);
        sleeping.value--;
        pthread_mutex_unlock(&bed);
    }
    return step.value;
}

static void *help(void *number) {
    for (int64_t thread = (intptr_t)number, my_step = 0;;) {
        my_step = await_step_after(my_step);
        if (my_step % 2 == 0) continue;
        inside.value++;
        if (step.value == my_step && thread < current->threads) work(thread, my_step);
        inside.value--;
    }
}

/* A forked child has none of its parent's threads. */
static void forget_helpers(void) {
    helpers = 0, inside.value = 0, sleeping.value = 0;
    pthread_mutex_init(&bed, 0);
    pthread_cond_init(&alarm_bell, 0);
}

__attribute__((constructor)) static void prepare(void) { pthread_atfork(0, 0, forget_helpers); }

void NAME(0)(const Recording *recording) {
    const int64_t threads = recording->threads, calls = recording->shares[recording->waves * threads];
    if (threads == 1) {
        make_calls(recording->calls, 0, calls, recording->own);
        return;
    }
    /* If a thread cannot be started, the others do its share. */
    for (pthread_t id; helpers < threads - 1;) pthread_create(&id, 0, help, (void *)(intptr_t)++helpers);
    current = recording;
    done.value = 0;
    for (int64_t thread = 0; thread < threads; thread++) cursors[thread].value = 0;
    const int64_t my_step = ++step.value;
    if (sleeping.value) {
        pthread_mutex_lock(&bed);
        pthread_cond_broadcast(&alarm_bell);
        pthread_mutex_unlock(&bed);
    }
    work(0, my_step);
    await_calls(calls, 0, my_step);
    step.value++;
    for (int64_t spins = 0; inside.value; spins++) rest(spins);
}
