/* Runs a grid on one processor, with a fiber for each thread of a block.
 *
 * A warp's lanes take turns at every warp-wide instruction, and a warp runs on alone until a barrier. So
 * warps are as far out of step as they may be, and a missing barrier gives wrong results.
 * cuda_shim.h and numbers.h come before this file. */

#include <stdlib.h>
#include <ucontext.h>

#include <vector>

Position threadIdx, blockIdx, blockDim;
char *shared_memory;

enum Meeting { SHUFFLE, LOAD, MULTIPLY, BARRIER, EXIT };
struct Copy {
    void *to;
    const void *from;
};
struct Fiber {
    void *resume[5];
    bool started, parity;
    Meeting waiting;
    std::vector<Copy> copies;
};
union Offer {
    uint32_t word;
    const uint16_t *row;
    struct {
        float a[8], b[4];
    };
};

constexpr unsigned HOST = 1024, STACK_BYTES = 256 << 10;
static Fiber fibers[HOST + 1];
static Offer offers[2][32]; /* Two sets, as a lane may offer again before the others have read. */
static void (*kernel)(void **);
static void **parameters;
static const char *fault;

static void meet(Meeting meeting);

static void run_fiber() {
    for (;;) {
        kernel(parameters);
        if (!fibers[threadIdx.x].copies.empty()) fault = "a thread ended with copies in flight";
        meet(EXIT);
    }
}

/* swapcontext makes a system call at every switch, so contexts only start the fibers. */
__attribute__((noinline)) static void enter(Fiber &fiber) {
    if (fiber.started) __builtin_longjmp(fiber.resume, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, run_fiber, 0);
    fiber.started = true;
    setcontext(&context);
}

__attribute__((noinline)) static void switch_to(unsigned next) {
    if (__builtin_setjmp(fibers[threadIdx.x].resume)) return;
    threadIdx.x = next;
    enter(fibers[next]);
}

static void meet(Meeting meeting) {
    const unsigned self = threadIdx.x, first = meeting < BARRIER ? self & ~31 : 0;
    fibers[self].waiting = meeting;
    if (fibers[self & ~31].waiting != meeting || fibers[first].waiting != meeting)
        fault = "threads diverged at a barrier or a warp-wide instruction";
    const bool last = self + 1 == (meeting < BARRIER ? first + 32 : blockDim.x);
    switch_to(fault || (last && meeting == EXIT) ? HOST : last ? first : self + 1);
}

/* What went wrong, if anything. */
extern "C" const char *launch(void (*function)(void **), unsigned blocks, unsigned threads,
                              unsigned shared_bytes, void **values) {
    kernel = function, parameters = values, fault = nullptr;
    blockDim.x = threads;
    shared_memory = (char *)malloc(shared_bytes);
    fibers[HOST].started = true;
    for (blockIdx.x = blocks; blockIdx.x-- && !fault;) {
        memset(shared_memory, 0xff, shared_bytes);
        for (unsigned thread = 0; thread < threads; thread++) fibers[thread].parity = false;
        threadIdx.x = HOST;
        switch_to(0);
    }
    if (fault)
        for (Fiber &fiber : fibers) fiber = {};
    free(shared_memory);
    return fault;
}

/* Kernels are built with -fsanitize=alignment, since a GPU refuses what this processor would allow. */
extern "C" void __ubsan_handle_type_mismatch_v1(void *, void *) {
    fault = "a misaligned access";
    switch_to(HOST);
}

static const Offer *exchange(Meeting meeting, const Offer &offer) {
    Offer *all = offers[fibers[threadIdx.x].parity ^= 1];
    all[threadIdx.x % 32] = offer;
    meet(meeting);
    return all;
}

void __syncthreads() { meet(BARRIER); }

uint32_t __shfl_xor_sync(unsigned, uint32_t word, int distance) {
    return exchange(SHUFFLE, {.word = word})[threadIdx.x % 32 ^ distance].word;
}

/* The target holds NaNs until the copy is awaited. */
void start_copy(void *shared, const void *global, bool present) {
    if (((uintptr_t)shared | (uintptr_t)global) % 16) fault = "a misaligned copy";
    memset(shared, 0xff, 16);
    fibers[threadIdx.x].copies.push_back({shared, present ? global : nullptr});
}

void finish_copies() {
    for (Copy copy : fibers[threadIdx.x].copies)
        copy.from ? memcpy(copy.to, copy.from, 16) : memset(copy.to, 0, 16);
    fibers[threadIdx.x].copies.clear();
}

float unpack_float16(uint16_t bits) { return widen_float16(bits); }

uint32_t emulate_pack(bool bfloat, float low, float high) {
    auto narrow = bfloat ? narrow_bfloat16 : narrow_float16;
    return narrow(low) | (uint32_t)narrow(high) << 16;
}

void emulate_load(bool transposed, uint32_t *to, const uint16_t *row) {
    if ((uintptr_t)row % 16) fault = "a misaligned matrix row";
    const Offer *lanes = exchange(LOAD, {.row = row});
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0; i < 4; i++, lanes += 8) {
        auto at = [&](int e) -> uint32_t {
            return transposed ? lanes[2 * t + e].row[g] : lanes[g].row[2 * t + e];
        };
        to[i] = at(0) | at(1) << 16;
    }
}

void emulate_multiply(bool bfloat, float *c, const uint32_t *a, uint32_t b0, uint32_t b1) {
    auto widen = [&](uint16_t bits) { return bfloat ? widen_bfloat16(bits) : widen_float16(bits); };
    Offer offer;
    for (int i = 0; i < 8; i++) offer.a[i] = widen(a[i / 2] >> i % 2 * 16);
    for (int i = 0; i < 4; i++) offer.b[i] = widen((i < 2 ? b0 : b1) >> i % 2 * 16);
    const Offer *lanes = exchange(MULTIPLY, offer);
    for (int i = 0; i < 4; i++) {
        const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
        for (int k = 0; k < 16; k++)
            c[i] += lanes[row % 8 * 4 + k % 8 / 2].a[k / 8 * 4 + row / 8 * 2 + k % 2] *
                    lanes[column * 4 + k % 8 / 2].b[k / 8 * 2 + k % 2];
    }
}
