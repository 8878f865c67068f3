/* KeyIndex's search in C, one id at a time. key_index.py is the only caller, and has the same in NumPy. */

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdint.h>

enum { EMPTY = -1, AHEAD = 16 };

static inline uint64_t first_cell(int64_t id, int bits) {
    return (uint64_t)(id ^ id >> 32) * 0x9E3779B97F4A7C15u >> (64 - bits);
}

/* probe(cells, bits, known, size, ids, found, numbers, adds): writes into `found` the cell of each id, or the empty
 * one at which the search ends, and into `numbers` what that holds. If `adds`, a new id takes the cell and the next
 * number. Returns the new size. */
static PyObject *probe(PyObject *self, PyObject *args) {
    Py_buffer cell_buffer, known_buffer, id_buffer, found_buffer, number_buffer;
    long long size;
    int bits, adds;
    if (!PyArg_ParseTuple(args, "w*iw*Ly*w*w*p", &cell_buffer, &bits, &known_buffer, &size, &id_buffer, &found_buffer,
                          &number_buffer, &adds))
        return NULL;
    int32_t *cells = cell_buffer.buf;
    int64_t *known = known_buffer.buf, *found = found_buffer.buf, *numbers = number_buffer.buf;
    const int64_t *ids = id_buffer.buf, count = id_buffer.len / sizeof *ids;
    for (int64_t i = 0; i < count; i++) {
        /* A search reads a cell, and then the id that the cell names. Both lie at random in memory. */
        if (i + 2 * AHEAD < count) __builtin_prefetch(cells + first_cell(ids[i + 2 * AHEAD], bits));
        if (i + AHEAD < count) __builtin_prefetch(known + cells[first_cell(ids[i + AHEAD], bits)]);
        uint64_t at = first_cell(ids[i], bits);
        while (cells[at] != EMPTY && (cells[at] < 0 || known[cells[at]] != ids[i])) at = (at + 1) & ((1ull << bits) - 1);
        if (adds && cells[at] == EMPTY) {
            known[size] = ids[i];
            cells[at] = size++;
        }
        found[i] = at, numbers[i] = cells[at];
    }
    PyBuffer_Release(&cell_buffer), PyBuffer_Release(&known_buffer);
    PyBuffer_Release(&id_buffer), PyBuffer_Release(&found_buffer), PyBuffer_Release(&number_buffer);
    return PyLong_FromLongLong(size);
}

static PyMethodDef methods[] = {{"probe", probe, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_probe", NULL, 0, methods};

PyMODINIT_FUNC PyInit__probe(void) { return PyModule_Create(&module); }
