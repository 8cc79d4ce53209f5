// One function of each calling convention, and a type with a method. Each doubles the first tensor that it gets.
#include <Python.h>

static PyObject* twice(PyObject* tensor) { return PyNumber_Add(tensor, tensor); }

static PyObject* one(PyObject* self, PyObject* x) { return twice(x); }
static PyObject* tuple(PyObject* self, PyObject* args) { return twice(PyTuple_GET_ITEM(args, 0)); }
static PyObject* fast(PyObject* self, PyObject* const* args, Py_ssize_t count) { return twice(args[0]); }
static PyObject* fast_keywords(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  return twice(args[0]);
}
static PyObject* keywords(PyObject* self, PyObject* args, PyObject* kwargs) {
  static char* names[] = {"x", NULL};
  PyObject* x;
  return PyArg_ParseTupleAndKeywords(args, kwargs, "O", names, &x) ? twice(x) : NULL;
}

// These also change Python state: the module's attribute `last`, and a list.
static PyObject* remember(PyObject* self, PyObject* x) {
  Py_ssize_t size = PyObject_Length(x);
  PyObject* last = PyObject_GetAttrString(self, "last");
  PyModule_AddIntConstant(self, "last", PyLong_AsLong(last) + size);
  Py_DECREF(last);
  return twice(x);
}
static PyObject* collect(PyObject* self, PyObject* args) {
  PyList_Append(PyTuple_GET_ITEM(args, 1), Py_None);
  return twice(PyTuple_GET_ITEM(args, 0));
}

static PyMethodDef functions[] = {
    {"remember", remember, METH_O},
    {"collect", collect, METH_VARARGS},
    {"one", one, METH_O},
    {"tuple", tuple, METH_VARARGS},
    {"fast", (PyCFunction)fast, METH_FASTCALL},
    {"fast_keywords", (PyCFunction)fast_keywords, METH_FASTCALL | METH_KEYWORDS},
    {"keywords", (PyCFunction)keywords, METH_VARARGS | METH_KEYWORDS},
    {NULL},
};
static PyMethodDef methods[] = {{"method", one, METH_O}, {NULL}};

PyMODINIT_FUNC PyInit_plain_ops(void) {
  static PyType_Slot slots[] = {{Py_tp_methods, methods}, {0}};
  static PyType_Spec doubler = {"plain_ops.Doubler", sizeof(PyObject), 0, Py_TPFLAGS_DEFAULT, slots};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "plain_ops", NULL, -1, functions};
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddObject(module, "Doubler", PyType_FromSpec(&doubler));
  return module;
}
