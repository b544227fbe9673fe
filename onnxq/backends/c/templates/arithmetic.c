/* Rescaling. As on every compiler in use, >> must keep a sign, and casts must wrap. */
typedef char shifts_keep_the_sign[-2 >> 1 == -1 ? 1 : -1];

#if defined(__GNUC__)
#define INLINE static inline __attribute__((always_inline, unused))
#define SEPARATE static __attribute__((noinline)) /* it gets all the registers */
#define KEEP_LOOP __asm__ volatile("")            /* or it may become a call of memset or memcpy */
#define RARELY(condition) __builtin_expect(condition, 0)
#else
#define INLINE static inline
#define SEPARATE static
#define KEEP_LOOP (void)0
#define RARELY(condition) (condition)
#endif

#if defined(__GNUC__) && defined(__ARM_FEATURE_SIMD32) && !defined(__ARM_BIG_ENDIAN) && \
    (__GNUC__ >= 10 || defined(__clang__))
#include <arm_acle.h>
#define HAS_DSP 1
#else
#define HAS_DSP 0
#endif

INLINE int32_t least(int32_t a, int32_t b) { return a < b ? a : b; }

INLINE int32_t greatest(int32_t a, int32_t b) { return a > b ? a : b; }

INLINE int inside(int32_t position, int32_t size) { return (uint32_t)position < (uint32_t)size; }

/* sum + a x b. Sums are unsigned, so that they wrap as the reference's do. */
INLINE uint32_t mac(uint32_t sum, int32_t a, int32_t b) { return sum + (uint32_t)a * (uint32_t)b; }

INLINE int32_t clamp(int32_t value, int32_t low, int32_t high) {
#if HAS_DSP
    if (low == 0 && high == 255) return (int32_t)__usat(value, 8);
    if (low == -128 && high == 127) return __ssat(value, 8);
#endif
    return least(greatest(value, low), high);
}

/* value x 2^-shift, rounded half to even. */
INLINE int64_t rounding_shift(int64_t value, int32_t shift) {
    if (shift == 0) return value;
    return (value + ((INT64_C(1) << (shift - 1)) - 1) + (value >> shift & 1)) >> shift;
}

/* Beyond these bounds a value is clamped anyway. */
INLINE int32_t narrow(int64_t value) {
    return value < -512 ? -512 : value > 512 ? 512 : (int32_t)value;
}

/* sum x multiplier x 2^-shift, rounded, plus the zero point. */
INLINE int32_t rescale_any(int32_t sum, int32_t multiplier, int32_t shift, int32_t zero) {
    return narrow(rounding_shift((int64_t)sum * multiplier, shift)) + zero;
}

/* The same for a shift of 33 more than is given, which leaves only the product's high word. */
INLINE int32_t rescale_with_ties(int32_t sum, int32_t multiplier, int32_t shift, int32_t zero) {
    const int64_t product = (int64_t)sum * multiplier;
    int32_t high = (int32_t)(product >> 32);
    /* Above an even integer, the product is taken as 1 less, so that a half rounds down. */
    if (RARELY((uint32_t)product == 0)) high -= ~(high >> shift >> 1) & 1;
    return ((high >> shift) + 1 + 2 * zero) >> 1;
}

/* And where no result that escapes the clamp can lie halfway between two integers. */
INLINE int32_t rescale(int32_t sum, int32_t multiplier, int32_t shift, int32_t zero) {
    return (((int32_t)((int64_t)sum * multiplier >> 32) >> shift) + 1 + 2 * zero) >> 1;
}

/* The sum of an Add has at most 41 bits. */
INLINE int32_t rescale_add(int64_t sum, int32_t shift, int32_t zero) {
    const int64_t value = rounding_shift(sum, shift);
    return (shift > 10 ? (int32_t)value : narrow(value)) + zero;
}
