// The two walks over nested containers that the recorder makes for every op. See graph/trees.py.
#include "module.h"

namespace graphtap {
namespace {

bool is_scalar(PyObject* tree) {
  return tree == Py_None || PyLong_CheckExact(tree) || PyBool_Check(tree) ||
         PyFloat_CheckExact(tree) || PyUnicode_CheckExact(tree);
}

// Calls `visit` on each child of a tuple, list or dict, until it returns false.
template <typename Visit>
bool for_each_child(PyObject* tree, Visit visit) {
  if (Py_EnterRecursiveCall(" in nested arguments")) return false;
  bool ok = true;
  if (PyDict_CheckExact(tree)) {
    PyObject *key, *item;
    for (Py_ssize_t at = 0; ok && PyDict_Next(tree, &at, &key, &item);)
      ok = visit(key, Ref::borrow(item).get());
  } else {
    for (Py_ssize_t i = 0; ok && i < PySequence_Fast_GET_SIZE(tree); ++i) {
      ok = visit(nullptr, Ref::borrow(PySequence_Fast_GET_ITEM(tree, i)).get());
    }
  }
  Py_LeaveRecursiveCall();
  return ok;
}

struct Mapper {
  PyObject *function, *record, *otherwise;
  bool skips_scalars;

  Ref operator()(PyObject* tree) const {
    if (is_scalar(tree))
      return skips_scalars ? Ref::borrow(tree) : Ref::steal(PyObject_CallOneArg(function, tree));
    bool is_dict = PyDict_CheckExact(tree);
    if (!is_dict && !PyTuple_CheckExact(tree) && !PyList_Check(tree)) {
      bool is_container = PyTuple_Check(tree) || PySlice_Check(tree) ||
                          Py_IS_TYPE(tree, reinterpret_cast<PyTypeObject*>(record));
      return Ref::steal(is_container
                            ? PyObject_CallFunctionObjArgs(otherwise, function, tree, nullptr)
                            : PyObject_CallOneArg(function, tree));
    }
    Ref copy = Ref::steal(is_dict ? PyDict_New() : PyList_New(0));
    bool ok = copy && for_each_child(tree, [&](PyObject* key, PyObject* child) {
                Ref item = (*this)(child);
                return item && (key ? PyDict_SetItem(copy.get(), key, item.get())
                                    : PyList_Append(copy.get(), item.get())) == 0;
              });
    return !ok ? Ref() : PyTuple_CheckExact(tree) ? Ref::steal(PyList_AsTuple(copy.get())) : copy;
  }
};

// (record class, otherwise, function, tree[, skips_scalars]). `otherwise(function, tree)` maps
// rarer containers.
PyObject* map_tree(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count < 4) return PyErr_Format(PyExc_TypeError, "map_tree() takes a function and a tree");
  return Mapper{args[2], args[0], args[1], count > 4 && args[4] == Py_True}(args[3]).release();
}

bool collect(PyObject* record, PyObject* tree, PyTypeObject* wanted, PyObject* found) {
  if (PyObject_TypeCheck(tree, wanted)) return PyList_Append(found, tree) == 0;
  auto recurse = [&](PyObject*, PyObject* child) { return collect(record, child, wanted, found); };
  if (PyTuple_Check(tree) || PyList_Check(tree) || PyDict_CheckExact(tree))
    return for_each_child(tree, recurse);
  if (PySlice_Check(tree)) {
    auto* slice = reinterpret_cast<PySliceObject*>(tree);
    return recurse(nullptr, slice->start) && recurse(nullptr, slice->stop) &&
           recurse(nullptr, slice->step);
  }
  if (!Py_IS_TYPE(tree, reinterpret_cast<PyTypeObject*>(record))) return true;
  for (const char* name : {"attributes", "entries"}) {
    Ref part = Ref::steal(PyObject_GetAttrString(tree, name));
    if (!part || !recurse(nullptr, part.get())) return false;
  }
  return true;
}

// (record class, tree, class)
PyObject* leaves(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 3 || !PyType_Check(args[2]))
    return PyErr_Format(PyExc_TypeError, "leaves() takes a tree and a class");
  Ref found = Ref::steal(PyList_New(0));
  return found && collect(args[0], args[1], reinterpret_cast<PyTypeObject*>(args[2]), found.get())
             ? found.release()
             : nullptr;
}

}  // namespace

int add_trees(PyObject* module) {
  static PyMethodDef functions[] = {{"map_tree", as_method(map_tree), METH_FASTCALL, nullptr},
                                    {"leaves", as_method(leaves), METH_FASTCALL, nullptr},
                                    {}};
  return PyModule_AddFunctions(module, functions);
}

}  // namespace graphtap
