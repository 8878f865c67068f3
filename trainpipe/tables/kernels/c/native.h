/* The definitions that the files of the C kernel share. Tensors arrive as addresses, which their Python
 * callers have checked. */

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* A VECTORIZED function is compiled once for each kind of processor. All versions give the same bits. */
#if !defined(__x86_64__) || !defined(__GLIBC__) || defined(__clang__)
#define VECTORIZED
#elif __GNUC__ >= 12
#define VECTORIZED __attribute__((target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define VECTORIZED __attribute__((target_clones("avx2", "default")))
#endif

#define INLINE __attribute__((always_inline)) static inline

enum { FLOAT32, FLOAT16, BFLOAT16 };
/* A row is prefetched this many ids before it is needed. */
enum { AHEAD = 32 };
enum { BYTES_A_LINE = 64, FLOATS_A_LINE = 16, FLOATS_A_THREAD = 1 << 15 };

/* A key has an id's row in its upper half, and the id's place among all ids in the lower. */
INLINE int64_t row_of(uint64_t key) { return key >> 32; }
INLINE uint32_t place_of(uint64_t key) { return (uint32_t)key; }

/* `mix` and `draw` must give the same numbers as ../../random.py. */
INLINE uint64_t mix(uint64_t value) {
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9u;
    value = (value ^ value >> 27) * 0x94D049BB133111EBu;
    return value ^ value >> 31;
}

INLINE uint32_t draw(uint64_t mixed_key, uint64_t column) { return mix(mixed_key + column * 0x9E3779B97F4A7C15u) >> 40; }

/* Python calls these entry points. */
#define ENTRY(name) __attribute__((visibility("hidden"))) PyObject *name(PyObject *self, PyObject *args)
ENTRY(sort);
ENTRY(number);
ENTRY(draws);
ENTRY(move);
ENTRY(checksums);
ENTRY(pool);
ENTRY(visit);
