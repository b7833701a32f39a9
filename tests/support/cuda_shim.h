/* Stands in for CUDA's built-ins and for kernels/cuda/hardware.cuh, so that g++ can build the kernels. */

#include <math.h>
#include <stdint.h>
#include <string.h>

#define FUNCTION inline
#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
#define HAS_HALF_INSTRUCTIONS

struct Position {
    unsigned x;
};
extern Position threadIdx, blockIdx, blockDim;
extern char *shared_memory;

void __syncthreads();
uint32_t __shfl_xor_sync(unsigned lanes, uint32_t word, int distance);
void start_copy(void *shared, const void *global, bool present);
void finish_copies();
float unpack_float16(uint16_t bits);
uint32_t emulate_pack(bool bfloat, float low, float high);
void emulate_load(bool transposed, uint32_t *to, const uint16_t *row);
void emulate_multiply(bool bfloat, float *c, const uint32_t *a, uint32_t b0, uint32_t b1);

inline void prefetch(const void *global) { (void)*(const volatile char *)global; }
inline float quick_exp2(float x) { return exp2f(x); }
template <bool BFLOAT> uint32_t pack_halves(float low, float high) { return emulate_pack(BFLOAT, low, high); }
template <bool TRANSPOSED> void load_matrices(uint32_t (&to)[4], const uint16_t *row) {
    emulate_load(TRANSPOSED, to, row);
}
template <bool BFLOAT> void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulate_multiply(BFLOAT, c, a, b0, b1);
}

/* Calls a kernel with parameters as the driver takes them: an array of pointers to their values. */
template <class... Parameters> void call(void (*kernel)(Parameters...), void **values) {
    struct InOrder { /* Braces evaluate from left to right, which a call's arguments need not. */
        InOrder(void (*kernel)(Parameters...), Parameters... parameters) { kernel(parameters...); }
    };
    InOrder{kernel, *(Parameters *)*values++...};
}

template <class... Parameters> constexpr int count_parameters(void (*)(Parameters...)) {
    return sizeof...(Parameters);
}
