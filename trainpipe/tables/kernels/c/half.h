/* Rows of float16 and bfloat16: to float32, and back with the stochastic rounding of ../../random.py. */

INLINE uint32_t bits_of(float value) { return (union { float f; uint32_t u; }){.f = value}.u; }
INLINE float float_of(uint32_t bits) { return (union { uint32_t u; float f; }){.u = bits}.f; }

/* This converts by hand, as not every compiler has a float16 type, and without branches, so that loops
 * vectorise. */
INLINE float from_float16(uint32_t half) {
    const uint32_t size = half & 0x7FFF, subnormal = -(size < 0x400), infinite = -(size >= 0x7C00);
    const uint32_t normal = ((size << 13) + (112 << 23)) | (infinite & 0x7F800000);
    return float_of((bits_of((int32_t)size * 0x1p-24f) & subnormal) | (normal & ~subnormal) | (half & 0x8000) << 16);
}

INLINE void widen(const uint16_t *restrict row, int64_t dtype, int64_t width, float *restrict values) {
    if (dtype == BFLOAT16)
        for (int64_t j = 0; j < width; j++) values[j] = float_of((uint32_t)row[j] << 16);
    else
        for (int64_t j = 0; j < width; j++) values[j] = from_float16(row[j]);
}

INLINE uint16_t round_to_float16(float value, uint32_t drawn) {
    const uint32_t size = bits_of(value) & 0x7FFFFFFF, chance = drawn >> 11;
    const uint32_t subnormal = -(size < 113 << 23), large = -(size >= 143 << 23);
    /* Below 2^-14 the numbers are 2^-24 apart. Above, the chance carries into the bits that stay. */
    const uint32_t small = (int32_t)(float_of(size & subnormal) * 0x1p24f + (int32_t)chance * 0x1p-13f);
    const uint32_t normal = ((size + chance - (112 << 23)) >> 13 & ~large) | (large & 0x7C00) | (size > 0x7F800000);
    return (small & subnormal) | (normal & ~subnormal) | (bits_of(value) >> 16 & 0x8000);
}

/* A NaN is handled separately, because the carry could turn it into zero. */
INLINE uint16_t round_to_bfloat16(float value, uint32_t drawn) {
    return value != value ? 0x7FC0 : (bits_of(value) + (drawn >> 8)) >> 16;
}
