// Reads that run none of the user's Python, for guards. Each gives MISSING where there is nothing
// to read, and accepts any object, since a guard may meet one of another type than it was made for.
#include <algorithm>
#include <vector>

#include "cpython.h"

namespace graphtap {
namespace {

PyObject* or_missing(PyObject* borrowed) {
  return borrowed ? Py_NewRef(borrowed) : PyErr_Occurred() ? nullptr : Py_NewRef(missing());
}

PyObject* wrong_arguments() {
  return PyErr_Format(PyExc_TypeError, "wrong arguments for a getter");
}

PyObject* item(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 2) return wrong_arguments();
  return or_missing(PyDict_Check(args[0]) ? PyDict_GetItemWithError(args[0], args[1]) : nullptr);
}

PyObject* type_attribute(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 2 || !PyType_Check(args[0]) || !PyUnicode_Check(args[1])) return wrong_arguments();
  return or_missing(cpython::lookup(reinterpret_cast<PyTypeObject*>(args[0]), args[1]));
}

PyObject* type_attributes(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 2 || !PyType_Check(args[0]) || !PyTuple_Check(args[1])) return wrong_arguments();
  Ref found = Ref::steal(PyTuple_New(PyTuple_GET_SIZE(args[1])));
  for (Py_ssize_t i = 0; found && i < PyTuple_GET_SIZE(args[1]); ++i) {
    auto* type = reinterpret_cast<PyTypeObject*>(args[0]);
    PyTuple_SET_ITEM(found.get(), i,
                     or_missing(cpython::lookup(type, PyTuple_GET_ITEM(args[1], i))));
  }
  return found.release();
}

PyObject* instance_dict(PyObject*, PyObject* object) {
  bool has_one = cpython::has_instance_dict(Py_TYPE(object)) && !PyType_Check(object);
  return has_one ? PyObject_GenericGetDict(object, nullptr) : Py_NewRef(missing());
}

// Whether its __dict__ holds anything. This does not make one, as reading it would.
PyObject* has_attributes(PyObject*, PyObject* object) {
  PyObject** field = cpython::dict_field(object);
  return PyBool_FromLong(field && *field && PyDict_GET_SIZE(*field));
}

PyObject* cell_contents(PyObject*, PyObject* cell) {
  return or_missing(PyCell_Check(cell) ? PyCell_GET(cell) : nullptr);
}

// Unlike getattr, these raise no audit event, whose hooks are Python.
template <PyObject* (*get)(PyObject*)>
PyObject* function_field(PyObject*, PyObject* function) {
  if (!PyFunction_Check(function)) return Py_NewRef(missing());
  PyObject* field = get(function);
  return Py_NewRef(field ? field : Py_None);
}

PyObject* version_of(PyObject*, PyObject* object) {
  if (!PyDict_Check(object) && !PyType_Check(object)) return wrong_arguments();
  cpython::track(object);
  return PyLong_FromUnsignedLongLong(cpython::version_of(object));
}

// distinct(pinned ids, *objects): whether no object is there twice, or has its id in the set.
PyObject* distinct(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count < 1 || !PyAnySet_Check(args[0])) return wrong_arguments();
  std::vector<PyObject*> objects(args + 1, args + count);
  std::sort(objects.begin(), objects.end());
  if (std::adjacent_find(objects.begin(), objects.end()) != objects.end()) Py_RETURN_FALSE;
  if (PySet_GET_SIZE(args[0]) == 0) Py_RETURN_TRUE;
  for (PyObject* object : objects) {
    Ref id = Ref::steal(PyLong_FromVoidPtr(object));
    int found = id ? PySet_Contains(args[0], id.get()) : -1;
    if (found) return found < 0 ? nullptr : Py_NewRef(Py_False);
  }
  Py_RETURN_TRUE;
}

// builtin_of(module, name): the function as the compiled module defined it, or None.
PyObject* builtin_of(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 2 || !PyModule_Check(args[0]) || !PyUnicode_Check(args[1])) return wrong_arguments();
  const PyModuleDef* module = PyModule_GetDef(args[0]);
  for (PyMethodDef* method = module ? module->m_methods : nullptr; method && method->ml_name;
       ++method) {
    if (PyUnicode_CompareWithASCIIString(args[1], method->ml_name)) continue;
    Ref module_name = Ref::steal(PyModule_GetNameObject(args[0]));
    return module_name ? PyCFunction_NewEx(method, args[0], module_name.get()) : nullptr;
  }
  Py_RETURN_NONE;
}

PyObject* make_tuple(PyObject*, PyObject* const* args, Py_ssize_t count) {
  PyObject* tuple = PyTuple_New(count);
  for (Py_ssize_t i = 0; tuple && i < count; ++i) PyTuple_SET_ITEM(tuple, i, Py_NewRef(args[i]));
  return tuple;
}

}  // namespace

Field field_behind(PyObject* getter, PyObject* object, PyObject* result) {
  if (getter == reinterpret_cast<PyObject*>(&PyType_Type)) return {&object->ob_type, result};
  const PyCFunction code = PyCFunction_Check(getter) ? PyCFunction_GET_FUNCTION(getter) : nullptr;
  if (code == instance_dict && !PyType_Check(object)) return {cpython::dict_field(object), result};
  if (code == cell_contents && PyCell_Check(object))
    return {&reinterpret_cast<PyCellObject*>(object)->ob_ref, result};
  if (!PyFunction_Check(object)) return {};
  const auto* function = reinterpret_cast<PyFunctionObject*>(object);
  PyObject* const content = result == Py_None ? nullptr : result;
  if (code == function_field<PyFunction_GetCode>) return {&function->func_code, content};
  if (code == function_field<PyFunction_GetDefaults>) return {&function->func_defaults, content};
  return {};
}

int add_getters(PyObject* module) {
  static PyMethodDef functions[] = {
      {"item", as_method(item), METH_FASTCALL, nullptr},
      {"type_attribute", as_method(type_attribute), METH_FASTCALL, nullptr},
      {"type_attributes", as_method(type_attributes), METH_FASTCALL, nullptr},
      {"instance_dict", instance_dict, METH_O, nullptr},
      {"has_attributes", has_attributes, METH_O, nullptr},
      {"cell_contents", cell_contents, METH_O, nullptr},
      {"function_code", function_field<PyFunction_GetCode>, METH_O, nullptr},
      {"function_defaults", function_field<PyFunction_GetDefaults>, METH_O, nullptr},
      {"function_kwdefaults", function_field<PyFunction_GetKwDefaults>, METH_O, nullptr},
      {"version_of", version_of, METH_O, nullptr},
      {"distinct", as_method(distinct), METH_FASTCALL, nullptr},
      {"builtin_of", as_method(builtin_of), METH_FASTCALL, nullptr},
      {"make_tuple", as_method(make_tuple), METH_FASTCALL, nullptr},
      {},
  };
  return PyModule_AddObjectRef(module, "MISSING", missing()) < 0
             ? -1
             : PyModule_AddFunctions(module, functions);
}

}  // namespace graphtap
