/* The inner loops of layers. They work on quads, which are four int16 in the arena. */

#if defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 8)
#define UNROLLED _Pragma("GCC unroll 16")
#define NOT_UNROLLED _Pragma("GCC unroll 1") /* it would cost flash, and gain little */
#else
#define UNROLLED
#define NOT_UNROLLED
#endif

#if defined(__GNUC__)
/* The value is worked out here, into one register, and the compiler assumes nothing about it. */
#define IN_REGISTER(value) __asm__ volatile("" : "+r"(value))
#else
#define IN_REGISTER(value) (void)0
#endif

#if HAS_DSP

#define QUADS_AT_ONCE 12

typedef uint32_t __attribute__((may_alias)) pair;
typedef uint64_t __attribute__((may_alias)) two_pairs;
typedef struct {
    int32_t pairs[2];
} quad;

INLINE quad load_quad(const int16_t *from) {
    quad loaded;
#if defined(__thumb2__) && !defined(__clang__)
    /* Left to itself, GCC splits these loads, or moves them up until it runs out of registers. */
    __asm__ volatile("ldrd %0, %1, %2"
                     : "=r"(loaded.pairs[0]), "=r"(loaded.pairs[1])
                     : "m"(*(const two_pairs *)(const void *)from));
#else
    for (int i = 0; i < 2; i++) loaded.pairs[i] = (int32_t)((const pair *)(const void *)from)[i];
#endif
    return loaded;
}

INLINE void store_pair(int16_t *to, uint32_t halves) { *(pair *)(void *)to = halves; }

INLINE uint32_t less_in_halves(uint32_t halves, uint32_t amount) {
    return (uint32_t)__ssub16((int32_t)halves, (int32_t)(amount * 0x10001));
}

INLINE uint32_t dot_quad(uint32_t sum, quad x, quad w) {
    const int32_t first = __smlad(x.pairs[0], w.pairs[0], (int32_t)sum);
    sum = (uint32_t)__smlad(x.pairs[1], w.pairs[1], first);
    IN_REGISTER(sum);
    return sum;
}

INLINE uint32_t dot_pairs(uint32_t sum, const int16_t *x, uint32_t first, uint32_t second) {
    const quad w = {.pairs = {(int32_t)first, (int32_t)second}};
    return dot_quad(sum, load_quad(x), w);
}

/* Two pixels times two channels: 16 products, from 4 loads and 8 SMLAD. */
INLINE void multiply_quads(uint32_t *sums, const int16_t *x0, const int16_t *x1, const int16_t *w) {
    const quad left = load_quad(x0), right = load_quad(x1);
    UNROLLED for (int channel = 0; channel < 2; channel++) {
        const quad weights = load_quad(w + 4 * channel);
        sums[channel] = dot_quad(sums[channel], left, weights);
        sums[2 + channel] = dot_quad(sums[2 + channel], right, weights);
    }
}

INLINE uint32_t mac_lane(uint32_t sum, quad x, quad w, int lane) {
    const int32_t a = x.pairs[lane / 2], b = w.pairs[lane / 2];
    sum = (uint32_t)(lane % 2 ? __smlatt(a, b, (int32_t)sum) : __smlabb(a, b, (int32_t)sum));
    IN_REGISTER(sum);
    return sum;
}

#else

#define QUADS_AT_ONCE 4

typedef const int16_t *quad;

INLINE quad load_quad(const int16_t *from) { return from; }

INLINE void store_pair(int16_t *to, uint32_t halves) {
    to[0] = (int16_t)halves;
    to[1] = (int16_t)(halves >> 16);
}

INLINE uint32_t less_in_halves(uint32_t halves, uint32_t amount) {
    return amount ? (halves + (0x8000 - amount) * 0x10001) ^ 0x80008000 : halves;
}

INLINE uint32_t dot_pairs(uint32_t sum, const int16_t *x, uint32_t first, uint32_t second) {
    sum = mac(mac(sum, x[0], (int16_t)first), x[1], (int16_t)(first >> 16));
    return mac(mac(sum, x[2], (int16_t)second), x[3], (int16_t)(second >> 16));
}

INLINE void multiply_quads(uint32_t *sums, quad left, quad right, quad w) {
    UNROLLED for (int lane = 0; lane < 4; lane++) {
        /* Inputs have no sign, and a Cortex-M0 loads such values faster. */
        const int32_t x[2] = {(uint16_t)left[lane], (uint16_t)right[lane]};
        UNROLLED for (int i = 0; i < 4; i++) {
            const int pixel = i % 2, channel = i / 2;
            uint32_t sum = mac(sums[2 * pixel + channel], x[pixel], w[4 * channel + lane]);
            IN_REGISTER(sum);
            sums[2 * pixel + channel] = sum;
        }
    }
}

INLINE uint32_t mac_lane(uint32_t sum, quad x, quad w, int lane) {
    sum = mac(sum, (uint16_t)x[lane], w[lane]);
    IN_REGISTER(sum);
    return sum;
}

#endif

/* Four bytes as a quad, in the order 0, 2, 1, 3. The weights are stored to match. */
INLINE void widen(int16_t *to, uint32_t bytes) {
    store_pair(to, bytes & 0x00FF00FF);
    store_pair(to + 2, bytes >> 8 & 0x00FF00FF);
}

/* What was added to weights of this width, so that they are stored without a sign. */
INLINE uint32_t raised_by(int bits) { return bits < 16 ? UINT32_C(1) << (bits - 1) : 0; }

INLINE int32_t words_for(int32_t count, int bits) {
    return (int32_t)(((uint32_t)count * (uint32_t)bits + 31) / 32);
}

/* The lowest bits of both halves. Held in a register, it shifts and masks in one instruction. */
INLINE uint32_t mask_of(int bits) {
    uint32_t mask = ((UINT32_C(1) << bits) - 1) * 0x10001;
    IN_REGISTER(mask);
    return mask;
}

/* Two raised weights. The words' low halves are one stream of bits, and the high ones another. */
INLINE uint32_t pair_at(const uint32_t *words, int index, int bits, uint32_t mask) {
    const int word = index * bits / 16, start = index * bits % 16, first = least(bits, 16 - start);
    const uint32_t low = ((UINT32_C(1) << first) - 1) * 0x10001;
    if (first == bits) return words[word] >> start & mask;
    return (words[word] >> start & low) | (words[word + 1] << first & mask & ~low);
}

/* To every other quad, so that two channels take turns. It goes on to a multiple of 32 weights. */
INLINE void unpack_row(const uint32_t *restrict words, int bits, int32_t count,
                       int16_t *restrict to) {
    const uint32_t mask = mask_of(bits);
    do {
        UNROLLED for (int i = 0; i < 16; i++)
            store_pair(to + i / 2 * 8 + i % 2 * 2,
                       less_in_halves(pair_at(words, i, bits, mask), raised_by(bits)));
        words += bits;
        to += 64;
    } while ((count -= 32) > 0);
}

/* For weights that are used once. x has zeros up to a multiple of 32, and its sum is `total`. */
INLINE uint32_t dot_row(const uint32_t *words, int bits, int32_t count, const int16_t *x,
                        uint32_t total) {
    const uint32_t mask = mask_of(bits);
    uint32_t sum = 0 - total * raised_by(bits);
    do {
        UNROLLED for (int i = 0; i < 16; i += 2) {
            const uint32_t first = pair_at(words, i, bits, mask);
            sum = dot_pairs(sum, x + 2 * i, first, pair_at(words, i + 1, bits, mask));
        }
        words += bits;
        x += 32;
    } while ((count -= 32) > 0);
    return sum;
}

/* What one output reads of a tile: rows of runs of quads. The distances count int16. */
struct walk {
    int32_t next_pixel, rows, next_row, runs, next_run, quads;
};

INLINE void multiply_run(uint32_t *sums, const int16_t *x, int32_t next_pixel, const int16_t *w,
                         int quads) {
    UNROLLED for (int i = 0; i < quads; i++)
        multiply_quads(sums, x + 4 * i, x + next_pixel + 4 * i, w + 8 * i);
}

/* The sums of two channels along a row of a tile, two pixels at a time. */
INLINE void multiply_dense(const int16_t *tile, const int16_t *weights, const int32_t *bias,
                           int32_t *to, int32_t pixels, const struct walk walk) {
    const int32_t rest = walk.quads % QUADS_AT_ONCE, most = walk.quads - rest;
    const int32_t along = (walk.runs - 1) * walk.next_run;
    do {
        uint32_t sums[4];
        const int16_t *x = tile, *w = weights;
        IN_REGISTER(x);
        IN_REGISTER(w);
        UNROLLED for (int i = 0; i < 4; i++) sums[i] = (uint32_t)bias[i % 2];
        NOT_UNROLLED for (int32_t row = 0; row < walk.rows; row++) {
            NOT_UNROLLED for (int32_t run = 0; run < walk.runs; run++) {
                NOT_UNROLLED for (int32_t done = 0; done < most; done += QUADS_AT_ONCE) {
                    multiply_run(sums, x, walk.next_pixel, w, QUADS_AT_ONCE);
                    x += 4 * QUADS_AT_ONCE;
                    w += 8 * QUADS_AT_ONCE;
                    IN_REGISTER(x);
                    IN_REGISTER(w);
                }
                multiply_run(sums, x, walk.next_pixel, w, rest);
                w += 8 * rest;
                x += run + 1 < walk.runs ? walk.next_run - 4 * most : 0;
            }
            x += row + 1 < walk.rows ? walk.next_row - along - 4 * most : 0;
        }
        UNROLLED for (int i = 0; i < 4; i++) *to++ = (int32_t)sums[i];
        tile += pixels > 2 ? 2 * walk.next_pixel : 0;
    } while ((pixels -= 2) > 0);
}

/* The sums of four channels along a row of a tile. */
INLINE void multiply_depthwise(const int16_t *tile, const int16_t *weights, const int32_t *bias,
                               int32_t *to, int32_t pixels, const struct walk walk) {
    NOT_UNROLLED for (int32_t pixel = 0; pixel < pixels; pixel++) {
        uint32_t sums[4];
        IN_REGISTER(weights);
        UNROLLED for (int i = 0; i < 4; i++) sums[i] = (uint32_t)bias[i];
        UNROLLED for (int32_t row = 0; row < walk.rows; row++) {
            const int16_t *x = tile + pixel * walk.next_pixel + row * walk.next_row;
            IN_REGISTER(x);
            UNROLLED for (int32_t run = 0; run < walk.runs; run++) {
                const quad values = load_quad(x + run * walk.next_run);
                const quad w = load_quad(weights + 8 * (row * walk.runs + run));
                UNROLLED for (int i = 0; i < 4; i++)
                    sums[i] = mac_lane(sums[i], values, w, i % 2 * 2 + i / 2);
            }
        }
        UNROLLED for (int i = 0; i < 4; i++) *to++ = (int32_t)sums[i];
    }
}
