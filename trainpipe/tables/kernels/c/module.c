/* The module that Python imports as `_native`. */

#include "native.h"

static PyMethodDef methods[] = {{"sort", sort, METH_VARARGS, NULL},   {"number", number, METH_VARARGS, NULL},
                                {"draws", draws, METH_VARARGS, NULL}, {"pool", pool, METH_VARARGS, NULL},
                                {"visit", visit, METH_VARARGS, NULL}, {"move", move, METH_VARARGS, NULL},
                                {"checksums", checksums, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, 0, methods};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
