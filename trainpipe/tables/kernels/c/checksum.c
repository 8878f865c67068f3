/* `checksums` gives each row of a matrix the number that ../../store/checksums.py describes. */

#include "native.h"

INLINE void add_rows(const char *rows, int64_t count, const int64_t words, const uint64_t *restrict keys,
                     uint64_t *restrict sums) {
    for (int64_t row = 0; row < count; row++) {
        const char *bytes = rows + 4 * row * words;
        uint64_t sum = 0;
        for (int64_t j = 0; j < words; j++) {
            int32_t word;
            memcpy(&word, bytes + 4 * j, sizeof word); /* Half-precision rows need not be aligned for a word. */
            sum += (uint64_t)(int64_t)word * keys[j];
        }
        sums[row] += sum;
    }
}

/* The loop over a row is short, so it pays to have the compiler unroll it for the usual widths. */
VECTORIZED static void add_rows_of_any_width(const char *rows, int64_t count, int64_t words, const uint64_t *keys,
                                             uint64_t *sums) {
    switch (words) {
    case 1: add_rows(rows, count, 1, keys, sums); break;
    case 16: add_rows(rows, count, 16, keys, sums); break;
    case 32: add_rows(rows, count, 32, keys, sums); break;
    default: add_rows(rows, count, words, keys, sums);
    }
}

ENTRY(checksums) {
    long long rows, count, words, keys, sums;
    int threads;
    if (!PyArg_ParseTuple(args, "LLLLLi", &rows, &count, &words, &keys, &sums, &threads)) return NULL;
    if (count * words / FLOATS_A_THREAD < threads) threads = 1;
    Py_BEGIN_ALLOW_THREADS
#pragma omp parallel for num_threads(threads)
    for (int share = 0; share < threads; share++) {
        const int64_t start = count * share / threads, end = count * (share + 1) / threads;
        add_rows_of_any_width((char *)rows + 4 * start * words, end - start, words, (uint64_t *)keys,
                              (uint64_t *)sums + start);
    }
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}
