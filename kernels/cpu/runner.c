/* Runs a recording. Its calls come in waves: those of one wave are independent, and follow the wave before.
 * Each thread has a share of each wave, the same in every step so that its data stay in its cache. When that
 * is done it takes from the others' shares, so a slow or absent thread delays nothing that it has not begun. */

#include <sched.h>
#include <stdatomic.h>

#ifdef _OPENMP
int omp_get_thread_num(void);
#else
#define omp_get_thread_num() 0
#endif

#define SPINS_BEFORE_YIELDING 2000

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

static void make_calls(const Call *calls, int64_t first, int64_t last, char *own) {
    for (const Call *call = calls + first; call < calls + last; call++)
        call->stage(call->arguments, call->shared, own, call->first, call->last);
}

/* Makes the calls of one share that no thread has claimed, and counts them. A cursor only ever rises. */
static int64_t drain(const Call *calls, Counter *cursor, int64_t first, int64_t last, char *own) {
    int64_t made = 0;
    for (int64_t seen = cursor->value; MAX(first, seen) < last; seen = cursor->value) {
        int64_t next = MAX(first, seen);
        if (!atomic_compare_exchange_weak(&cursor->value, &seen, next + 1)) continue;
        make_calls(calls, next, next + 1, own);
        made++;
    }
    return made;
}

static void await(Counter *done, int64_t calls) {
    for (int64_t spins = 0; done->value < calls; spins++) {
        if (spins > SPINS_BEFORE_YIELDING) sched_yield();
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
}

static void work(const Recording *recording, int64_t thread, Counter *cursors, Counter *done) {
    const int64_t threads = recording->threads;
    char *own = recording->own + thread * recording->own_bytes;
    for (int64_t wave = 0; wave < recording->waves; wave++) {
        const int64_t *shares = recording->shares + wave * threads, start = shares[0], end = shares[threads];
        if (shares[1] == end) { /* Too little to share: the first thread makes these calls in order. */
            if (thread) continue;
            await(done, start);
            make_calls(recording->calls, start, end, own);
            done->value += end - start;
            continue;
        }
        await(done, start);
        for (int64_t turn = 0; turn < threads; turn++) {
            int64_t owner = (thread + turn) % threads;
            int64_t made = drain(recording->calls, cursors + owner, shares[owner], shares[owner + 1], own);
            if (made) done->value += made;
            if (done->value >= end) break;
        }
    }
}

void NAME(0)(const Recording *recording) {
    if (recording->threads == 1) {
        make_calls(recording->calls, 0, recording->shares[recording->waves], recording->own);
        return;
    }
    Counter cursors[recording->threads], done = {0};
    for (int64_t thread = 0; thread < recording->threads; thread++) atomic_init(&cursors[thread].value, 0);
#pragma omp parallel num_threads(recording->threads)
    work(recording, omp_get_thread_num(), cursors, &done);
}
