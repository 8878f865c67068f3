/* `move` copies rows from scattered places to scattered places, with no buffer between them. */

#include "native.h"

typedef struct {
    char *rows;
    const int64_t *chosen;
    int64_t row_count;
} Side;

static int in_range(const Side *side, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        if (side->chosen[i] < 0 || side->chosen[i] >= side->row_count) return 0;
    return 1;
}

static void move_rows(const Side *source, const Side *target, int64_t count, int64_t bytes) {
    for (int64_t i = 0; i < count; i++) {
        for (int64_t at = 0; i + AHEAD < count && at < bytes; at += BYTES_A_LINE) {
            __builtin_prefetch(source->rows + source->chosen[i + AHEAD] * bytes + at, 0, 2);
            __builtin_prefetch(target->rows + target->chosen[i + AHEAD] * bytes + at, 1, 2);
        }
        memmove(target->rows + target->chosen[i] * bytes, source->rows + source->chosen[i] * bytes, bytes);
    }
}

ENTRY(move) {
    long long source_rows, source_count, from, target_rows, target_count, to, count, bytes;
    if (!PyArg_ParseTuple(args, "LLLLLLLL", &source_rows, &source_count, &from, &target_rows, &target_count, &to, &count,
                          &bytes))
        return NULL;
    const Side source = {(char *)source_rows, (int64_t *)from, source_count};
    const Side target = {(char *)target_rows, (int64_t *)to, target_count};
    if (!in_range(&source, count) || !in_range(&target, count))
        return PyErr_Format(PyExc_IndexError, "a row is out of range");
    Py_BEGIN_ALLOW_THREADS
    move_rows(&source, &target, count, bytes);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}
