/* The functions that work on ids alone. `sort` orders them by row, `number` finds the distinct ones, and
 * `draws` makes random numbers from them. */

#include "native.h"

enum { MOST_DIGIT_BITS = 11 };

/* Sorts the ids with a radix sort, which is stable, so a row's gradients are always added in one order.
 * Returns 0 if an id is out of range. */
static int sort_by_row(const int64_t *ids, int64_t count, int64_t rows, uint64_t *result, uint64_t *spare) {
    int bits = 1;
    while ((rows - 1) >> bits > 0) bits++;
    const int passes = (bits + MOST_DIGIT_BITS - 1) / MOST_DIGIT_BITS, digit_bits = (bits + passes - 1) / passes;
    const uint64_t mask = (1 << digit_bits) - 1;
    uint64_t *keys = passes % 2 ? spare : result, *sorted = passes % 2 ? result : spare;
    for (int64_t i = 0; i < count; i++) {
        if (ids[i] < 0 || ids[i] >= rows) return 0;
        keys[i] = (uint64_t)ids[i] << 32 | (uint64_t)i;
    }
    for (int shift = 32; shift < 32 + bits; shift += digit_bits) {
        uint32_t starts[(1 << MOST_DIGIT_BITS) + 1];
        memset(starts, 0, (mask + 2) * sizeof *starts);
        for (int64_t i = 0; i < count; i++) starts[(keys[i] >> shift & mask) + 1]++;
        for (uint64_t digit = 0; digit < mask; digit++) starts[digit + 1] += starts[digit];
        for (int64_t i = 0; i < count; i++) sorted[starts[keys[i] >> shift & mask]++] = keys[i];
        uint64_t *used = keys;
        keys = sorted;
        sorted = used;
    }
    return 1;
}

ENTRY(sort) {
    long long ids, count, rows, keys;
    if (!PyArg_ParseTuple(args, "LLLL", &ids, &count, &rows, &keys)) return NULL;
    uint64_t *spare = malloc((count + 1) * sizeof *spare);
    if (!spare) return PyErr_NoMemory();
    int in_range;
    Py_BEGIN_ALLOW_THREADS
    in_range = sort_by_row((const int64_t *)ids, count, rows, (uint64_t *)keys, spare);
    Py_END_ALLOW_THREADS
    free(spare);
    if (!in_range) return PyErr_Format(PyExc_IndexError, "an id is out of range");
    Py_RETURN_NONE;
}

/* Numbers the distinct ids as they come, in a hash table with linear probing. Returns how many there are, or -1 as
 * soon as there are more than `most`. An entry is a number plus one, or 0 if it is free. */
static int64_t number_ids(const int64_t *ids, int64_t count, int64_t most, int64_t *distinct, int64_t *places,
                          uint32_t *entries, int bits) {
    const uint64_t mask = ((uint64_t)1 << bits) - 1;
    int64_t found = 0;
    for (int64_t i = 0; i < count; i++) {
        uint64_t at = (uint64_t)ids[i] * 0x9E3779B97F4A7C15u >> (64 - bits);
        while (entries[at] && distinct[entries[at] - 1] != ids[i]) at = (at + 1) & mask;
        if (!entries[at]) {
            if (found == most) return -1;
            distinct[found] = ids[i];
            entries[at] = ++found;
        }
        places[i] = entries[at] - 1;
    }
    return found;
}

ENTRY(number) {
    long long ids, count, most, distinct, places, found;
    if (!PyArg_ParseTuple(args, "LLLLL", &ids, &count, &most, &distinct, &places)) return NULL;
    int bits = 1;
    /* At least half of the entries stay free. */
    while (((int64_t)1 << bits) < 2 * most) bits++;
    uint32_t *entries = calloc((size_t)1 << bits, sizeof *entries);
    if (!entries) return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    found = number_ids((int64_t *)ids, count, most, (int64_t *)distinct, (int64_t *)places, entries, bits);
    Py_END_ALLOW_THREADS
    free(entries);
    return PyLong_FromLongLong(found);
}

VECTORIZED static void draw_rows(uint64_t salt, const int64_t *keys, int64_t count, int64_t column, int64_t width,
                                 float scale, float shift, float *restrict result) {
    for (int64_t i = 0; i < count; i++, result += width) {
        const uint64_t key = mix(keys[i] ^ salt);
        for (int64_t j = 0; j < width; j++) result[j] = (int32_t)draw(key, column + j) * scale + shift;
    }
}

/* Writes a row of ../../random.py's draws for each key, times `scale` and plus `shift`. */
ENTRY(draws) {
    long long salt, keys, count, column, width, result;
    float scale, shift;
    if (!PyArg_ParseTuple(args, "LLLLLffL", &salt, &keys, &count, &column, &width, &scale, &shift, &result)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    draw_rows(salt, (int64_t *)keys, count, column, width, scale, shift, (float *)result);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}
