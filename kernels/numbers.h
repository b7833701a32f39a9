/* Arithmetic that C and CUDA lack, written without branches so that loops over it vectorise.
 * The includer defines FUNCTION, the qualifiers of an inlined function, and the fixed-width integers. */

#define REINTERPRET(name, From, To) \
    FUNCTION To name(From x) { union { From from; To to; } both; both.from = x; return both.to; }
REINTERPRET(float_bits, float, uint32_t)
REINTERPRET(bits_float, uint32_t, float)

/* A 16-bit float is held as a float: `widen` loads it, `narrow` stores it, `round` does both. */

FUNCTION float widen_bfloat16(uint16_t bits) { return bits_float((uint32_t)bits << 16); }

FUNCTION float round_bfloat16(float x) {
    uint32_t bits = float_bits(x);
    uint32_t nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    return bits_float((x != x ? bits | 0x400000 : nearest_even) & 0xffff0000);
}

FUNCTION uint16_t narrow_bfloat16(float x) { return (uint16_t)(float_bits(round_bfloat16(x)) >> 16); }

FUNCTION float widen_float16(uint16_t bits) {
    int32_t size = bits & 0x7fff;
    uint32_t normal = ((uint32_t)size << 13) + (size >= 0x7c00 ? 224u << 23 : 112u << 23);
    uint32_t subnormal = float_bits((float)size * 5.9604644775390625e-8f); /* 2^-24 */
    return bits_float((size < 0x400 ? subnormal : normal) | ((uint32_t)bits & 0x8000) << 16);
}

FUNCTION float round_float16(float x) {
    /* Adding 2^13 times the leading bit pushes the surplus bits off the end. */
    int32_t exponent = float_bits(x) & 0x7f800000;
    exponent = exponent < 113 << 23 ? 113 << 23 : exponent;
    exponent = exponent > 143 << 23 ? 143 << 23 : exponent;
    float shifter = bits_float(exponent + (13 << 23));
    float size = (fabsf(x) + shifter) - shifter;
    return bits_float((size > 65504.0f ? 0x7f800000 : float_bits(size)) | (float_bits(x) & 0x80000000));
}

FUNCTION uint16_t narrow_float16(float x) {
    int32_t size = float_bits(x) & 0x7fffffff;
    uint32_t normal = ((uint32_t)size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    uint32_t subnormal = float_bits(fabsf(x) + 0.5f) - float_bits(0.5f);
    uint32_t beyond = size > 0x7f800000 ? 0x7e00 : 0x7c00;
    uint32_t bits = size < 113 << 23 ? subnormal : size < 143 << 23 ? normal : beyond;
    return (uint16_t)(bits | (float_bits(x) >> 16 & 0x8000));
}

/* Rounding to odd keeps in the last bit that something was dropped, so a second rounding is still right. */

FUNCTION float odd_float(double x) {
    float nearest = (float)x, dropped = (float)((fabs(x) - fabs((double)nearest)) * 1e60);
    return bits_float((float_bits(nearest) - (dropped < 0)) | (fabsf(dropped) > 0));
}

FUNCTION double odd_double(int64_t x) {
    int64_t odd = (x | ((x & 0x7ff) + 0x7ff)) & ~(int64_t)0x7ff;
    return (double)((uint64_t)x + (1ULL << 53) < 1ULL << 54 ? x : odd);
}

#define SATURATE(integer, Real, lowest, highest)                                          \
    FUNCTION integer##_t integer##_from_##Real(Real x) {                                  \
        Real inside = (x > (Real)(lowest)) & (x < (Real)(highest)) ? x : 0;               \
        integer##_t whole = x <= (Real)(lowest) ? (lowest) : (integer##_t)inside;         \
        return x >= (Real)(highest) ? (highest) : whole;                                  \
    }
#define SATURATE_FROM(Real)                              \
    SATURATE(uint8, Real, 0, 255)                        \
    SATURATE(int8, Real, -128, 127)                      \
    SATURATE(int16, Real, -32768, 32767)                 \
    SATURATE(int32, Real, -2147483647 - 1, 2147483647)   \
    SATURATE(int64, Real, -9223372036854775807LL - 1, 9223372036854775807LL)
SATURATE_FROM(float)
SATURATE_FROM(double)

/* Wraps. A negative exponent gives the integer part of the true power, and 0 for a base of 0. */
FUNCTION int64_t power_integer(int64_t base, int64_t exponent) {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    uint64_t power = 1, square = (uint64_t)base;
    for (; exponent; exponent >>= 1, square *= square)
        if (exponent & 1) power *= square;
    return (int64_t)power;
}

/* Unrolled, since a loop inside a loop keeps the outer one from vectorising. */
#if defined __CUDACC__ || defined __clang__
#define UNROLLED _Pragma("unroll")
#else
#define UNROLLED _Pragma("GCC unroll 64")
#endif

/* The polynomial at `t`, where `step` is a multiply-add, with its coefficients from the highest power down. */
#define POLYNOMIAL(Real, result, step, t, ...)                                         \
    Real result;                                                                       \
    {                                                                                  \
        const Real terms[] = {__VA_ARGS__};                                            \
        result = terms[0];                                                             \
        UNROLLED for (int i = 1; i < (int)(sizeof terms / sizeof *terms); i++)         \
            result = step(result, t, terms[i]);                                        \
    }
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c))

/* With s = |x| + 4, both i0e(x) sqrt(s) and i1e(x) sqrt(s) s / x are smooth in t = 1 - 8 / s on all of
 * [-1, 1]. The coefficients are their truncated Chebyshev series in t, multiplied out. */
#define BESSEL(name, Real, order, ...)                                                 \
    FUNCTION Real name(Real x) {                                                       \
        double size = fabs((double)x), s = size + 4, t = 1 - 8 / s;                    \
        POLYNOMIAL(double, smooth, MULTIPLY_ADD, t, __VA_ARGS__)                       \
        double odd = size > 1e30 ? copysign(1.0, (double)x) : x / s;                   \
        return (Real)(smooth / sqrt(s) * (order ? odd : 1));                           \
    }

BESSEL(bessel_i0ef, float, 0,
    2.6982213876e-03, 9.1340528706e-04, -1.6210332764e-02, -6.9753590904e-03, 4.3083526470e-02,
    2.4388315303e-02, -6.6667090802e-02, -5.2949809780e-02, 6.6146812735e-02, 8.3558607579e-02,
    -4.3651862543e-02, -1.1109229227e-01, 2.5912513367e-02, 1.4650488698e-01, -6.8182798921e-02,
    -1.8123103754e-01, 3.4084462087e-01, -3.5714146718e-01, 3.3000768335e-01, -3.4650410941e-01,
    5.8548984790e-01)

BESSEL(bessel_i0e, double, 0,
    5.1952176083066275e-03, -3.5048949288802094e-03, -6.9973256450690996e-02, 3.6234423326848432e-02,
    4.3953507126619307e-01, -1.6575487176959058e-01, -1.7083512186347984e+00, 4.2777835264897740e-01,
    4.5946752852797275e+00, -6.2513601799451057e-01, -9.0560829783779315e+00, 2.9769059947217419e-01,
    1.3508416964013199e+01, 8.0770565345307943e-01, -1.5524534757792377e+01, -2.2006281247897976e+00,
    1.3871715168317818e+01, 2.9334345039021303e+00, -9.6850653146999282e+00, -2.5703080867212873e+00,
    5.3297247044059262e+00, 1.5919525400019507e+00, -2.3715529572491296e+00, -7.4696850850108454e-01,
    8.8607595384567506e-01, 3.1607026238645325e-01, -2.5428625940614230e-01, -1.3270148695691009e-01,
    9.0172395221820179e-03, 1.5208580646414097e-02, 3.5181896945678068e-02, 5.4512211518556390e-02,
    1.6967254531436479e-02, -4.8612655963640311e-02, -6.8496089998823367e-02, -7.9017312171942855e-03,
    7.3977985973049970e-02, 6.6173983452225416e-02, -4.7611527563250211e-02, -1.0680300938652859e-01,
    2.6909527929957967e-02, 1.4585232136993359e-01, -6.8317704846100877e-02, -1.8117510766880898e-01,
    3.4085363362863147e-01, -3.5714371375478343e-01, 3.3000745308760748e-01, -3.4650408232501040e-01,
    5.8548984886449806e-01)

BESSEL(bessel_i1ef, float, 1,
    -2.7018521939e-03, -2.9802139753e-03, 1.4872245013e-02, 1.8729853261e-02, -3.4004555787e-02,
    -5.3469991386e-02, 3.8053716376e-02, 9.3183980907e-02, -8.3600726689e-03, -1.1450468257e-01,
    -4.6360864520e-02, 1.1522256826e-01, 1.0665206109e-01, -1.2868104169e-01, -1.6586770667e-01,
    2.4859176241e-01, 1.4564081258e-01, -7.2720048547e-01, 1.1403799081e+00, -1.2494206106e+00,
    1.0111674477e+00)

BESSEL(bessel_i1e, double, 1,
    -8.8473690095761375e-03, 8.4780883327147268e-04, 1.1398733719120925e-01, -2.6542522481847537e-03,
    -6.8594931788016633e-01, -3.2140701285753769e-02, 2.5572027463633336e+00, 2.9316231550375060e-01,
    -6.6025925226943816e+00, -1.1887671800527915e+00, 1.2500946069562275e+01, 3.0362786493038629e+00,
    -1.7921020529586301e+01, -5.4237651048542812e+00, 1.9806682718958303e+01, 7.0943112590212012e+00,
    -1.7044300804323161e+01, -6.9387114483163748e+00, 1.1500125533445374e+01, 5.1201958805086738e+00,
    -6.1579176278687191e+00, -2.8810967259282916e+00, 2.6853909368053674e+00, 1.2896611446966666e+00,
    -9.6916377431029521e-01, -5.0663830692302536e-01, 2.4642420770162210e-01, 1.6488932839071693e-01,
    1.1365530980091607e-03, 6.7767448791068857e-03, -1.0186352942448261e-02, -5.9547720852997241e-02,
    -5.4903595759757957e-02, 1.2888885996758661e-02, 7.7460022737743023e-02, 6.2587727852067690e-02,
    -3.4311497133137296e-02, -1.0611470772710035e-01, -3.6834223184407100e-02, 1.1393221889278737e-01,
    1.0458076183854226e-01, -1.2859682031962827e-01, -1.6561045517930376e-01, 2.4859365411924256e-01,
    1.4562456948304892e-01, -7.2720090770427392e-01, 1.1403803068478660e+00, -1.2494206015846867e+00,
    1.0111674460396818e+00)
