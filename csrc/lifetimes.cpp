// Finds the objects whose end a program might notice. replay/resume/pieces.py asks before each
// replay of a piece.
#include "cpython.h"

namespace graphtap {
namespace {

constexpr int kDepth = 3, kMostParts = 32;

struct Search {
  PyObject *closed, *found;  // a tuple of classes, and a list
  int depth, parts_left;
};

bool is_closed(const Search& search, PyTypeObject* type) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(search.closed); ++i) {
    auto* closed = reinterpret_cast<PyTypeObject*>(PyTuple_GET_ITEM(search.closed, i));
    if (PyType_IsSubtype(type, closed)) return true;
  }
  return false;
}

bool is_watched(PyObject* object) {
  static PyObject* const finaliser = PyUnicode_InternFromString("__del__");
  PyTypeObject* type = Py_TYPE(object);
  return cpython::lookup(type, finaliser) ||
         (PyType_SUPPORTS_WEAKREFS(type) && *PyObject_GET_WEAKREFS_LISTPTR(object));
}

// A visitproc: it returns 1 once its holder has had its share, and -1 on an error.
int visit(PyObject* object, void* of_holder) {
  Search& search = *static_cast<Search*>(of_holder);
  if (search.parts_left-- == 0) return 1;
  if (PyType_Check(object) || PyModule_Check(object)) return 0;
  if (is_watched(object)) return PyList_Append(search.found, object);
  if (!PyObject_IS_GC(object) || is_closed(search, Py_TYPE(object))) return 0;
  // The items of a plain container all count, even at the last level.
  const bool is_plain =
      PyDict_CheckExact(object) || PyList_CheckExact(object) || PyTuple_CheckExact(object);
  if (search.depth < (is_plain ? 0 : 1)) return 0;
  Search inside = {search.closed, search.found, search.depth - 1, is_plain ? -1 : kMostParts};
  return Py_TYPE(object)->tp_traverse(object, visit, &inside) < 0 ? -1 : 0;
}

// watched_within(thing, closed): those with a __del__ or a weak reference, among the thing and what
// it holds. It does not look inside instances of the classes in `closed`.
PyObject* watched_within(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 2 || !PyTuple_Check(args[1]))
    return PyErr_Format(PyExc_TypeError, "expected an object and a tuple of classes");
  Ref found = Ref::steal(PyList_New(0));
  Search search = {args[1], found.get(), kDepth, -1};
  return found && visit(args[0], &search) == 0 ? found.release() : nullptr;
}

}  // namespace

int add_lifetimes(PyObject* module) {
  static PyMethodDef functions[] = {
      {"watched_within", as_method(watched_within), METH_FASTCALL, nullptr}, {}};
  return PyModule_AddFunctions(module, functions);
}

}  // namespace graphtap
