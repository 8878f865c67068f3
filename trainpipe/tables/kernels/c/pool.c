/* `pool` sums bags of rows in float32, whatever the rows' dtype. */

#include "native.h"

#include "half.h"

/* The sums of this many columns fit in a processor's registers. */
enum { MOST_COLUMNS = 128 };

typedef struct {
    const char *rows;
    const int64_t *ids, *lengths;
    /* This has a weight for each id, or is NULL. */
    const float *weights;
    float *sums;
    int64_t row_count, dtype, width, count, bags;
    int64_t features; /* The bags come feature by feature, and the sums have the features side by side. */
} Job;

/* Pools `columns` columns, from `first` on, of the bags from `bag` to `end`. Their ids begin at `i`. */
INLINE void pool_columns(const Job *job, int64_t bag, int64_t end, int64_t i, int64_t first, const int64_t columns,
                         const int64_t dtype) {
    const int64_t bytes = dtype == FLOAT32 ? 4 : 2, stride = job->width * bytes, count = job->count, *ids = job->ids;
    const char *rows = job->rows + first * bytes;
    const int64_t batch = job->bags / job->features;
    int64_t feature = batch ? bag / batch : 0, sample = bag - feature * batch;
    for (; bag < end; bag++) {
        float sum[MOST_COLUMNS], widened[MOST_COLUMNS];
        for (int64_t j = 0; j < columns; j++) sum[j] = 0;
        for (const int64_t last = i + job->lengths[bag]; i < last; i++) {
            const char *later = rows + ids[i + AHEAD < count ? i + AHEAD : i] * stride, *stored = rows + ids[i] * stride;
            for (int64_t at = 0; at < columns * bytes; at += BYTES_A_LINE) __builtin_prefetch(later + at, 0, 2);
            if (dtype != FLOAT32) widen((const uint16_t *)stored, dtype, columns, widened);
            const float *row = dtype == FLOAT32 ? (const float *)stored : widened;
            const float weight = job->weights ? job->weights[i] : 1.0f;
            for (int64_t j = 0; j < columns; j++) sum[j] += weight * row[j];
        }
        float *result = job->sums + (sample * job->features + feature) * job->width + first;
        for (int64_t j = 0; j < columns; j++) result[j] = sum[j];
        if (++sample == batch) {
            sample = 0;
            feature++;
        }
    }
}

/* The loops over a row are short, so it pays to have the compiler unroll them for the usual widths. */
VECTORIZED static void pool_bags(const Job *job, int64_t bag, int64_t end, int64_t i) {
    for (int64_t first = 0; first < job->width; first += MOST_COLUMNS) {
        const int64_t columns = job->width - first < MOST_COLUMNS ? job->width - first : MOST_COLUMNS;
        if (job->dtype != FLOAT32) pool_columns(job, bag, end, i, first, columns, job->dtype);
        else if (columns == 16) pool_columns(job, bag, end, i, first, 16, FLOAT32);
        else if (columns == 32) pool_columns(job, bag, end, i, first, 32, FLOAT32);
        else if (columns == 64) pool_columns(job, bag, end, i, first, 64, FLOAT32);
        else if (columns == 128) pool_columns(job, bag, end, i, first, 128, FLOAT32);
        else pool_columns(job, bag, end, i, first, columns, FLOAT32);
    }
}

/* Returns whether every id is in range and the lengths add up. */
VECTORIZED static int is_sound(const Job *job) {
    const uint64_t *ids = (const uint64_t *)job->ids, *lengths = (const uint64_t *)job->lengths;
    /* As unsigned, a negative number counts as a huge one. */
    uint64_t faults = 0, total = 0;
    for (int64_t i = 0; i < job->count; i++) faults |= ids[i] >= (uint64_t)job->row_count;
    for (int64_t bag = 0; bag < job->bags; bag++) {
        faults |= lengths[bag] > (uint64_t)job->count;
        total += lengths[bag];
    }
    return !faults && total == (uint64_t)job->count;
}

static void pool_all(const Job *job, int threads) {
    if (threads == 1 || job->count * job->width / FLOATS_A_THREAD < threads) {
        pool_bags(job, 0, job->bags, 0);
        return;
    }
#pragma omp parallel for num_threads(threads)
    for (int share = 0; share < threads; share++) {
        /* A thread takes the bags that begin in its share of the ids. The last thread takes all that are
         * left. */
        int64_t bag = 0, i = 0;
        while (i < job->count * share / threads) i += job->lengths[bag++];
        int64_t end = share + 1 == threads ? job->bags : bag;
        for (int64_t at = i; end < job->bags && at < job->count * (share + 1) / threads;) at += job->lengths[end++];
        pool_bags(job, bag, end, i);
    }
}

ENTRY(pool) {
    Job job;
    long long rows, ids, weights, lengths, sums;
    int threads, sound;
    if (!PyArg_ParseTuple(args, "LLLLLLLLLLLi", &rows, &job.row_count, &job.dtype, &job.width, &ids, &job.count,
                          &weights, &lengths, &job.bags, &job.features, &sums, &threads))
        return NULL;
    job.rows = (char *)rows, job.ids = (int64_t *)ids, job.weights = (float *)weights;
    job.lengths = (int64_t *)lengths, job.sums = (float *)sums;
    Py_BEGIN_ALLOW_THREADS
    if ((sound = is_sound(&job))) pool_all(&job, threads);
    Py_END_ALLOW_THREADS
    if (!sound) return PyErr_Format(PyExc_IndexError, "an id is out of range, or the lengths do not add up");
    Py_RETURN_NONE;
}
