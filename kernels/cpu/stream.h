/* Stores that bypass the cache, for results too large to stay in it. They write a line without reading it. */

#ifdef __x86_64__
typedef float Aligned __attribute__((vector_size(VECTOR_BYTES), may_alias));
typedef float Unaligned __attribute__((vector_size(VECTOR_BYTES), may_alias, aligned(1)));
#ifdef __AVX__
#define STREAM_INSTRUCTION "vmovntps %1, %0"
#else
#define STREAM_INSTRUCTION "movntps %1, %0"
#endif

/* Lines that are only partly covered get ordinary stores. */
FUNCTION void stream(void *target, const void *source, int64_t bytes) {
    char *to = target;
    const char *from = source;
    int64_t head = -(uintptr_t)to % 64, tail = (uintptr_t)(to + bytes) % 64;
    if (bytes < 64) head = bytes, tail = 0;
    if (head) __builtin_memcpy(to, from, head);
    for (int64_t at = head; at < bytes - tail; at += 64)
        UNROLLED for (int part = 0; part < 64; part += VECTOR_BYTES) {
            Aligned data = *(const Unaligned *)(from + at + part);
            __asm__ volatile(STREAM_INSTRUCTION : "=m"(*(Aligned *)(to + at + part)) : "x"(data));
        }
    if (tail) __builtin_memcpy(to + bytes - tail, from + bytes - tail, tail);
}

FUNCTION void end_streams(void) { __asm__ volatile("sfence" ::: "memory"); }
#else
#define stream __builtin_memcpy
#define end_streams()
#endif
