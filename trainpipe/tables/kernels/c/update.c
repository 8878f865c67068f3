/* The sparse table update. `visit` goes through ids that are sorted by row, and sums each row's gradients. Then it
 * either steps the row while it is in the cache, or adds to the norm. */

#include "native.h"

#include "half.h"

enum { FLOATS_A_VECTOR = 8 };

/* The gradients of consecutive bags: see BagGradients. Python writes each field as an int64. */
typedef struct {
    int64_t values, stride, reached, bags;
} Piece;

/* A shard's ShardStep, and the row at which it ends. */
typedef struct {
    int64_t end, salt, key_shift, column;
    double rate, root_scale, shrink;
} Step;

/* The rows, and the formula of ../../optim/base.py. A moment that the optimizer lacks is NULL. */
typedef struct {
    char *rows;
    float *first, *second;
    const int64_t *keys;
    int64_t dtype, row_wise;
    float scale, l2, take_first, keep, take, eps;
} Table;

typedef struct {
    const uint64_t *keys;
    const int64_t *lengths;
    int64_t count, bags, width;
    /* This has a weight for each id, or is NULL. */
    const float *weights;
    const Piece *pieces;
    const Step *steps;
    /* If this is set, each shard's squared norm is added to it, and `table` is not stepped. */
    double *squares;
    Table table;
    int threads;
} Job;

/* Sets sources[i] to the gradient of id i's bag, or NULL if the backward did not reach that bag. Returns 0
 * if the lengths do not add up. */
static int find_sources(const Job *job, const float **sources) {
    int64_t i = 0, bag = 0;
    for (const Piece *piece = job->pieces; bag < job->bags; piece++) {
        const float *values = (const float *)piece->values, *reached = (const float *)piece->reached;
        for (int64_t n = 0; n < piece->bags; n++, bag++) {
            if (job->lengths[bag] < 0 || job->lengths[bag] > job->count - i) return 0;
            const float *gradient = !reached || reached[n] ? values + n * piece->stride : NULL;
            for (const int64_t end = i + job->lengths[bag]; i < end; i++) sources[i] = gradient;
        }
    }
    return i == job->count;
}

/* This keeps eight partial sums, so that the compiler can use vectors without reordering anything. */
INLINE float sum_of_squares(const float *restrict values, int64_t width) {
    float partial[FLOATS_A_VECTOR] = {0}, total = 0;
    int64_t j = 0;
    for (; j + FLOATS_A_VECTOR <= width; j += FLOATS_A_VECTOR)
        for (int k = 0; k < FLOATS_A_VECTOR; k++) partial[k] += values[j + k] * values[j + k];
    for (; j < width; j++) total += values[j] * values[j];
    for (int k = 0; k < FLOATS_A_VECTOR; k++) total += partial[k];
    return total;
}

INLINE void narrow(const Table *table, const Step *step, int64_t row, int64_t width, const float *restrict values) {
    uint16_t *restrict stored = (uint16_t *)table->rows + row * width;
    const uint64_t key = mix((table->keys ? table->keys[row] : row + step->key_shift) ^ step->salt);
    const int64_t column = step->column;
    if (table->dtype == FLOAT16)
        for (int64_t j = 0; j < width; j++) stored[j] = round_to_float16(values[j], draw(key, column + j));
    else
        for (int64_t j = 0; j < width; j++) stored[j] = round_to_bfloat16(values[j], draw(key, column + j));
}

/* Steps one row and its state, and overwrites `gradient`. */
INLINE void apply_formula(const Table *table, const Step *step, int64_t row, int64_t width, float *restrict weight,
                          float *restrict gradient) {
    const float l2 = table->l2, take_first = table->take_first, keep = table->keep, take = table->take;
    const float eps = table->eps, root_scale = step->root_scale, shrink = step->shrink;
    float rate = step->rate;
    if (l2)
        for (int64_t j = 0; j < width; j++) gradient[j] += l2 * weight[j];
    float *restrict second = table->second && !table->row_wise ? table->second + row * width : NULL;
    if (second) {
        for (int64_t j = 0; j < width; j++) second[j] = keep * second[j] + take * (gradient[j] * gradient[j]);
    } else if (table->second) {
        table->second[row] = keep * table->second[row] + take * (sum_of_squares(gradient, width) / (float)width);
        rate /= root_scale * sqrtf(table->second[row]) + eps;
    }
    if (table->first) {
        float *restrict first = table->first + row * width;
        for (int64_t j = 0; j < width; j++) gradient[j] = first[j] += take_first * (gradient[j] - first[j]);
    }
    if (second)
        for (int64_t j = 0; j < width; j++) gradient[j] /= root_scale * sqrtf(second[j]) + eps;
    for (int64_t j = 0; j < width; j++) weight[j] = shrink * weight[j] - rate * gradient[j];
}

/* Steps a row of any dtype by the gradient in `sum`, which must have room for a second row behind it. */
INLINE void step_row(const Table *table, const Step *step, int64_t row, int64_t width, float *sum) {
    if (table->dtype == FLOAT32) {
        apply_formula(table, step, row, width, (float *)table->rows + row * width, sum);
        return;
    }
    widen((const uint16_t *)table->rows + row * width, table->dtype, width, sum + width);
    apply_formula(table, step, row, width, sum + width, sum);
    narrow(table, step, row, width, sum + width);
}

/* Rows lie at random in memory, so the processor cannot guess the next ones. Unless this is inlined first, GCC
 * takes it for a function without effect, and drops the call. */
INLINE void fetch_ahead(const Job *job, const uint64_t *key, const float **sources, int64_t width) {
    const Table *table = &job->table;
    const int64_t row = row_of(*key), bytes = table->dtype == FLOAT32 ? 4 : 2;
    const float *gradient = sources[place_of(*key)];
    for (int64_t j = 0; gradient && j < width; j += FLOATS_A_LINE) __builtin_prefetch(gradient + j);
    if (!table->rows || row == row_of(key[-1])) return;
    for (int64_t j = 0; j < width; j += FLOATS_A_LINE) {
        __builtin_prefetch(table->rows + (row * width + j) * bytes, 1, 2);
        if (table->first) __builtin_prefetch(table->first + row * width + j, 1, 2);
        if (table->second && !table->row_wise) __builtin_prefetch(table->second + row * width + j, 1, 2);
    }
    if (table->row_wise) __builtin_prefetch(table->second + row, 1, 2);
}

/* Sums each row's gradients, and steps the row or adds to the norm. `sum` is scratch space for two rows. */
INLINE void visit_rows_of_width(const Job *job, const uint64_t *keys, int64_t count, const float **sources,
                                float *restrict sum, const int64_t width) {
    const float scale = job->table.scale;
    int64_t shard = 0;
    for (int64_t i = 0; i < count;) {
        const int64_t row = row_of(keys[i]);
        int touched = 0;
        for (; i < count && row_of(keys[i]) == row; i++) {
            if (i + AHEAD < count) fetch_ahead(job, keys + i + AHEAD, sources, width);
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
        while (row >= job->steps[shard].end) shard++;
        if (job->squares) {
            job->squares[shard] += sum_of_squares(sum, width);
            continue;
        }
        if (scale != 1)
            for (int64_t j = 0; j < width; j++) sum[j] *= scale;
        step_row(&job->table, job->steps + shard, row, width, sum);
    }
}

/* The loops over a row are short, so it pays to have the compiler unroll them for the usual widths. */
VECTORIZED static void visit_rows(const Job *job, const uint64_t *keys, int64_t count, const float **sources,
                                  float *sum) {
    switch (job->width) {
    case 16: visit_rows_of_width(job, keys, count, sources, sum, 16); break;
    case 32: visit_rows_of_width(job, keys, count, sources, sum, 32); break;
    case 64: visit_rows_of_width(job, keys, count, sources, sum, 64); break;
    case 128: visit_rows_of_width(job, keys, count, sources, sum, 128); break;
    default: visit_rows_of_width(job, keys, count, sources, sum, job->width);
    }
}

/* Returns where a thread's share begins. No row is split, so the result does not depend on the threads. */
static int64_t share_start(const Job *job, int share, int shares) {
    int64_t i = job->count * share / shares;
    while (0 < i && i < job->count && row_of(job->keys[i]) == row_of(job->keys[i - 1])) i++;
    return i;
}

static void visit_all(const Job *job, const float **sources, float *sums, int64_t stride) {
    /* The norm is one sum over all rows, whose rounding would depend on the threads. */
    if (job->squares || job->count * job->width / FLOATS_A_THREAD < job->threads || job->threads == 1) {
        visit_rows(job, job->keys, job->count, sources, sums);
        return;
    }
#pragma omp parallel for num_threads(job->threads)
    for (int share = 0; share < job->threads; share++) {
        const int64_t start = share_start(job, share, job->threads), end = share_start(job, share + 1, job->threads);
        visit_rows(job, job->keys + start, end - start, sources, sums + share * stride);
    }
}

ENTRY(visit) {
    Job job;
    long long keys, weights, lengths, squares;
    const Table *table;
    Py_ssize_t ignored;
    if (!PyArg_ParseTuple(args, "LLLLLy#Ly#Ly#i", &keys, &job.count, &weights, &lengths, &job.bags, &job.pieces,
                          &ignored, &job.width, &job.steps, &ignored, &squares, &table, &ignored, &job.threads))
        return NULL;
    job.keys = (uint64_t *)keys, job.weights = (float *)weights, job.lengths = (int64_t *)lengths;
    job.squares = (double *)squares, job.table = *table;

    /* The padding keeps the threads' sums out of each other's cache lines. */
    const int64_t stride = 2 * job.width + 2 * FLOATS_A_LINE;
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
