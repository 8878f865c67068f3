/* The sparse table update on a CPU. `sort` orders the ids by row. `visit` sums each row's gradients, and then
 * either steps the row while it is in the cache or adds to the norm. native.py is the only caller. */

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORIZED
#endif

enum { NORM_ONLY, SGD, ADAGRAD, ROWWISE_ADAGRAD };
enum { RADIX_BITS = 11, AHEAD = 12, FLOATS_A_VECTOR = 8, FLOATS_A_LINE = 16, FLOATS_A_THREAD = 1 << 15 };

/* A key has an id's row in its upper half, and the id's place among all ids in the lower. */
static inline int64_t row_of(uint64_t key) { return key >> 32; }
static inline uint32_t place_of(uint64_t key) { return (uint32_t)key; }

/* The gradients of consecutive bags: see BagGradients. Python writes each field as an int64. */
typedef struct {
    int64_t values, reached, bags;
} Piece;

typedef struct {
    const uint64_t *keys;
    const int64_t *lengths;
    int64_t count, bags, width;
    const float *weights; /* of the ids, or NULL */
    const Piece *pieces;
    int rule;
    float eps, scale, *table, *state;
    double *squares;     /* NORM_ONLY adds to these, one a shard, in place of stepping `table` */
    const int64_t *ends; /* the row at which each shard ends */
    const float *rates;
    int threads;
} Job;

/* A radix sort. It is stable, so a row's gradients are always added in one order. */
static void sort_by_row(uint64_t *result, uint64_t *spare, int64_t count, int64_t rows) {
    const uint64_t mask = (1 << RADIX_BITS) - 1;
    uint64_t *keys = result;
    for (int shift = 32; (rows - 1) >> (shift - 32); shift += RADIX_BITS) {
        uint32_t starts[(1 << RADIX_BITS) + 1] = {0};
        for (int64_t i = 0; i < count; i++) starts[(keys[i] >> shift & mask) + 1]++;
        for (uint64_t digit = 0; digit < mask; digit++) starts[digit + 1] += starts[digit];
        for (int64_t i = 0; i < count; i++) spare[starts[keys[i] >> shift & mask]++] = keys[i];
        uint64_t *sorted = spare;
        spare = keys;
        keys = sorted;
    }
    if (keys != result) memcpy(result, keys, count * sizeof *keys);
}

/* Fails on an id that is out of range. */
static int make_keys(const int64_t *ids, int64_t count, int64_t rows, uint64_t *keys) {
    for (int64_t i = 0; i < count; i++) {
        if (ids[i] < 0 || ids[i] >= rows) return 0;
        keys[i] = (uint64_t)ids[i] << 32 | (uint64_t)i;
    }
    return 1;
}

/* sources[i] is the gradient of id i's bag, or NULL if none reached it. Fails if the lengths do not add up. */
static int find_sources(const Job *job, const float **sources) {
    int64_t i = 0, bag = 0;
    for (const Piece *piece = job->pieces; bag < job->bags; piece++) {
        const float *values = (const float *)piece->values, *reached = (const float *)piece->reached;
        for (int64_t n = 0; n < piece->bags; n++, bag++) {
            if (job->lengths[bag] < 0 || job->lengths[bag] > job->count - i) return 0;
            const float *gradient = !reached || reached[n] ? values + n * job->width : NULL;
            for (const int64_t end = i + job->lengths[bag]; i < end; i++) sources[i] = gradient;
        }
    }
    return i == job->count;
}

/* In eight partial sums, so that the compiler can use vectors without reordering anything. */
static inline float sum_of_squares(const float *restrict values, int64_t width) {
    float partial[FLOATS_A_VECTOR] = {0}, total = 0;
    int64_t j = 0;
    for (; j + FLOATS_A_VECTOR <= width; j += FLOATS_A_VECTOR)
        for (int k = 0; k < FLOATS_A_VECTOR; k++) partial[k] += values[j + k] * values[j + k];
    for (; j < width; j++) total += values[j] * values[j];
    for (int k = 0; k < FLOATS_A_VECTOR; k++) total += partial[k];
    return total;
}

/* The rules of the files in ../optim. */
static inline void step_row(const Job *job, int64_t row, float rate, const float *restrict sum) {
    const int64_t width = job->width;
    const float eps = job->eps;
    float *restrict weight = job->table + row * width;
    if (job->rule == ADAGRAD) {
        float *restrict state = job->state + row * width;
        for (int64_t j = 0; j < width; j++) {
            state[j] += sum[j] * sum[j];
            weight[j] -= rate * (sum[j] / (sqrtf(state[j]) + eps));
        }
        return;
    }
    if (job->rule == ROWWISE_ADAGRAD) {
        job->state[row] += sum_of_squares(sum, width) / (float)width;
        rate /= sqrtf(job->state[row]) + eps;
    }
    for (int64_t j = 0; j < width; j++) weight[j] -= rate * sum[j];
}

/* Rows lie at random in memory, so the processor cannot guess the next ones. Unless this is inlined first, GCC
 * takes it for a function without effect, and drops the call. */
__attribute__((always_inline)) static inline void fetch_ahead(const Job *job, uint64_t key, const float **sources) {
    const int64_t row = row_of(key), width = job->width;
    const float *gradient = sources[place_of(key)];
    if (!gradient) return;
    for (int64_t j = 0; j < width; j += FLOATS_A_LINE) {
        __builtin_prefetch(gradient + j);
        if (job->rule != NORM_ONLY) __builtin_prefetch(job->table + row * width + j, 1);
        if (job->rule == ADAGRAD) __builtin_prefetch(job->state + row * width + j, 1);
    }
    if (job->rule == ROWWISE_ADAGRAD) __builtin_prefetch(job->state + row, 1);
}

/* `sum` is room for one row. */
VECTORIZED static void visit_rows(const Job *job, const uint64_t *keys, int64_t count, const float **sources,
                                  float *restrict sum) {
    const int64_t width = job->width;
    const float scale = job->scale;
    int64_t shard = 0;
    for (int64_t i = 0; i < count;) {
        const int64_t row = row_of(keys[i]);
        int touched = 0;
        for (; i < count && row_of(keys[i]) == row; i++) {
            if (i + AHEAD < count) fetch_ahead(job, keys[i + AHEAD], sources);
            const float *restrict gradient = sources[place_of(keys[i])];
            if (!gradient) continue;
            const float weight = job->weights ? job->weights[place_of(keys[i])] : 1.0f;
            if (touched)
                for (int64_t j = 0; j < width; j++) sum[j] += weight * gradient[j];
            else
                for (int64_t j = 0; j < width; j++) sum[j] = weight * gradient[j];
            touched = 1;
        }
        if (!touched) continue;
        while (row >= job->ends[shard]) shard++;
        if (job->rule == NORM_ONLY) {
            job->squares[shard] += sum_of_squares(sum, width);
            continue;
        }
        if (scale != 1)
            for (int64_t j = 0; j < width; j++) sum[j] *= scale;
        step_row(job, row, job->rates[shard], sum);
    }
}

/* Where a thread's share begins. No row is split, so the result does not depend on the threads. */
static int64_t share_start(const Job *job, int share, int shares) {
    int64_t i = job->count * share / shares;
    while (0 < i && i < job->count && row_of(job->keys[i]) == row_of(job->keys[i - 1])) i++;
    return i;
}

static void visit_all(const Job *job, const float **sources, float *sums, int64_t stride) {
    /* The norm is one sum over all rows, whose rounding would depend on the threads. */
    if (job->rule == NORM_ONLY || job->count * job->width / FLOATS_A_THREAD < job->threads || job->threads == 1) {
        visit_rows(job, job->keys, job->count, sources, sums);
        return;
    }
#pragma omp parallel for num_threads(job->threads)
    for (int share = 0; share < job->threads; share++) {
        const int64_t start = share_start(job, share, job->threads), end = share_start(job, share + 1, job->threads);
        visit_rows(job, job->keys + start, end - start, sources, sums + share * stride);
    }
}

static PyObject *sort(PyObject *self, PyObject *args) {
    long long ids, count, rows, keys;
    if (!PyArg_ParseTuple(args, "LLLL", &ids, &count, &rows, &keys)) return NULL;
    uint64_t *spare = malloc((count + 1) * sizeof *spare);
    if (!spare) return PyErr_NoMemory();
    int in_range;
    Py_BEGIN_ALLOW_THREADS
    in_range = make_keys((const int64_t *)ids, count, rows, (uint64_t *)keys);
    if (in_range && count) sort_by_row((uint64_t *)keys, spare, count, rows);
    Py_END_ALLOW_THREADS
    free(spare);
    if (!in_range) return PyErr_Format(PyExc_IndexError, "an id is out of range");
    Py_RETURN_NONE;
}

static PyObject *visit(PyObject *self, PyObject *args) {
    Job job;
    long long keys, weights, lengths, table, state;
    Py_ssize_t ignored;
    if (!PyArg_ParseTuple(args, "LLLLLy#LiffLLy#y#i", &keys, &job.count, &weights, &lengths, &job.bags, &job.pieces,
                          &ignored, &job.width, &job.rule, &job.eps, &job.scale, &table, &state, &job.ends, &ignored,
                          &job.rates, &ignored, &job.threads))
        return NULL;
    job.keys = (uint64_t *)keys, job.weights = (float *)weights, job.lengths = (int64_t *)lengths;
    job.table = (float *)table, job.squares = (double *)table, job.state = (float *)state;

    const int64_t stride = job.width + 2 * FLOATS_A_LINE; /* the threads' sums share no cache line */
    const float **sources = malloc(job.count * sizeof *sources + job.threads * stride * sizeof(float));
    if (!sources) return PyErr_NoMemory();
    int adds_up;
    Py_BEGIN_ALLOW_THREADS
    adds_up = find_sources(&job, sources);
    if (adds_up) visit_all(&job, sources, (float *)(sources + job.count), stride);
    Py_END_ALLOW_THREADS
    free(sources);
    if (!adds_up) return PyErr_Format(PyExc_IndexError, "the lengths do not add up to the number of ids");
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"sort", sort, METH_VARARGS, NULL}, {"visit", visit, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
