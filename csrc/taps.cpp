// Diverts calls of compiled functions at the callee, so that it does not matter who calls. See
// recorder/extensions.py.
#include <dlfcn.h>
#ifdef __APPLE__
#include <mach-o/dyld.h>
#else
#include <link.h>
#endif

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "module.h"

namespace graphtap {
namespace {

struct Tap {
  Ref function;
  vectorcallfunc vectorcall = nullptr;  // as it was
  Ref twin;                             // of a builtin function: an untapped copy
  PyMethodDef* real = nullptr;
  PyMethodDef definition = {};
};

// Taps are shared by all threads, and last while any thread has a hook.
auto& taps = *new std::unordered_map<PyObject*, Tap>;
int hook_count = 0;
thread_local std::vector<PyObject*> hooks;

bool is_method(PyObject* object) { return Py_IS_TYPE(object, &PyMethodDescr_Type); }

bool is_nanobind(PyObject* object) {
  if (!PyType_HasFeature(Py_TYPE(object), Py_TPFLAGS_HAVE_VECTORCALL)) return false;
  std::string_view name = Py_TYPE(object)->tp_name;
  return name == "nanobind.nb_func" || name == "nanobind.nb_method";
}

vectorcallfunc& vectorcall_of(PyObject* object) {
  return *reinterpret_cast<vectorcallfunc*>(reinterpret_cast<char*>(object) +
                                            Py_TYPE(object)->tp_vectorcall_offset);
}

// The hook is off while it runs, so its own call of the function goes to the next hook out, or to
// the function.
PyObject* call_hook(PyObject* function, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  Ref positional = Ref::steal(PyTuple_New(count)), keywords = Ref::steal(PyDict_New());
  if (!positional || !keywords) return nullptr;
  for (Py_ssize_t i = 0; i < count; ++i) PyTuple_SET_ITEM(positional.get(), i, Py_NewRef(args[i]));
  for (Py_ssize_t i = 0; names && i < PyTuple_GET_SIZE(names); ++i) {
    if (PyDict_SetItem(keywords.get(), PyTuple_GET_ITEM(names, i), args[count + i]) < 0)
      return nullptr;
  }
  PyObject* hook = hooks.back();
  hooks.pop_back();
  PyObject* result =
      PyObject_CallFunctionObjArgs(hook, function, positional.get(), keywords.get(), nullptr);
  hooks.push_back(hook);
  return result;
}

PyObject* call_tapped(PyObject* function, PyObject* const* args, size_t count, PyObject* names) {
  constexpr size_t kCountBits = SIZE_MAX >> 8;  // nanobind keeps a flag of its own beside CPython's
  if (!hooks.empty()) return call_hook(function, args, count & kCountBits, names);
  const Tap& tap = taps.at(function);
  Ref twin = tap.twin;  // another thread may end the tap during the call
  return twin ? PyObject_Vectorcall(twin.get(), args, count, names)
              : tap.vectorcall(function, args, count, names);
}

PyObject* call_method(PyObject* method, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  return hooks.empty() ? PyObject_Vectorcall(method, args, count, names)
                       : call_hook(method, args, count, names);
}

// Binding a C type's method copies its definition, so that cannot be changed: the type gets a
// stand-in.
bool put_in_type(PyObject* method, PyObject* entry) {
  if (PyDict_SetItem(PyDescr_TYPE(method)->tp_dict, PyDescr_NAME(method), entry) < 0) return false;
  PyType_Modified(PyDescr_TYPE(method));
  return true;
}

bool install(PyObject* function, Tap& tap) {
  tap.function = Ref::borrow(function);
  if (is_method(function)) {
    static PyMethodDef definition = {"method", as_method(call_method),
                                     METH_FASTCALL | METH_KEYWORDS, nullptr};
    Ref caller = Ref::steal(PyCFunction_New(&definition, function));
    Ref stand_in = caller ? Ref::steal(PyInstanceMethod_New(caller.get())) : Ref();
    return stand_in && put_in_type(function, stand_in.get());
  }
  if (PyCFunction_Check(function)) {
    // Cython and specialised bytecode call a builtin's C function directly, unless it claims no
    // calling convention.
    auto* builtin = reinterpret_cast<PyCFunctionObject*>(function);
    tap.twin = Ref::steal(PyCMethod_New(builtin->m_ml, builtin->m_self, builtin->m_module,
                                        PyCFunction_GET_CLASS(function)));
    if (!tap.twin) return false;
    PyObject_GC_UnTrack(tap.twin.get());  // or the next search would find it, and tap it too
    tap.real = std::exchange(builtin->m_ml, &tap.definition);
    tap.definition = *tap.real;
    tap.definition.ml_flags &=
        ~(METH_VARARGS | METH_FASTCALL | METH_KEYWORDS | METH_NOARGS | METH_O);
  }
  tap.vectorcall = std::exchange(vectorcall_of(function), call_tapped);
  return true;
}

void restore(PyObject* function, const Tap& tap) {
  if (is_method(function)) {
    if (!put_in_type(function, function)) PyErr_WriteUnraisable(function);
    return;
  }
  vectorcall_of(function) = tap.vectorcall;
  if (!tap.real) return;
  // pybind11 frees and replaces the docstring when it adds an overload.
  if (tap.real->ml_doc != tap.definition.ml_doc) tap.real->ml_doc = tap.definition.ml_doc;
  reinterpret_cast<PyCFunctionObject*>(function)->m_ml = tap.real;
}

void* address_of(PyObject* object) {
  if (PyCFunction_Check(object)) return reinterpret_cast<void*>(PyCFunction_GET_FUNCTION(object));
  if (is_method(object)) {
    return reinterpret_cast<void*>(
        reinterpret_cast<PyMethodDescrObject*>(object)->d_method->ml_meth);
  }
  if (!is_nanobind(object)) return nullptr;
  auto found = taps.find(object);
  return reinterpret_cast<void*>(found == taps.end() ? vectorcall_of(object)
                                                     : found->second.vectorcall);
}

// The path of the library that holds a compiled function's code, or None for any other object.
PyObject* library_of(PyObject*, PyObject* object) {
  static auto& by_page =
      *new std::unordered_map<uintptr_t, Ref>;  // dladdr searches a whole symbol table
  void* address = address_of(object);
  if (!address) Py_RETURN_NONE;
  Ref& path = by_page[reinterpret_cast<uintptr_t>(address) >> 12];
  if (!path) {
    Dl_info info;
    path = dladdr(address, &info) ? Ref::steal(PyUnicode_DecodeFSDefault(info.dli_fname))
                                  : Ref::borrow(Py_None);
  }
  return Py_XNewRef(path.get());
}

// (paths, hidden) -> the functions compiled into these libraries, among all that the collector
// knows and `hidden`. No other thread may run while we hold those objects: a tuple that it is
// filling must have no second owner.
PyObject* functions_in(PyObject*, PyObject* args) {
  PyObject *paths, *hidden;
  if (!PyArg_ParseTuple(args, "O!O!", &PySet_Type, &paths, &PyList_Type, &hidden)) return nullptr;
  Ref found = Ref::steal(PyList_New(0)), gc = Ref::steal(PyImport_ImportModule("gc"));
  Ref known =
      found && gc ? Ref::steal(PyObject_CallMethod(gc.get(), "get_objects", nullptr)) : Ref();
  Ref objects = known ? Ref::steal(PySequence_InPlaceConcat(known.get(), hidden)) : Ref();
  if (!objects) return nullptr;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(objects.get()); ++i) {
    PyObject* object = PyList_GET_ITEM(objects.get(), i);
    if (!Py_TYPE(object)->tp_call) continue;
    Ref path = Ref::steal(library_of(nullptr, object));
    int wanted = path ? PySet_Contains(paths, path.get()) : -1;
    if (wanted < 0 || (wanted && PyList_Append(found.get(), object) < 0)) return nullptr;
  }
  return found.release();
}

PyObject* libraries(PyObject*, PyObject*) {
  std::vector<std::string> paths;
#ifdef __APPLE__
  for (uint32_t i = 0; i < _dyld_image_count(); ++i) paths.push_back(_dyld_get_image_name(i));
#else
  auto add = [](dl_phdr_info* info, size_t, void* to) {
    static_cast<decltype(&paths)>(to)->push_back(info->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(add, &paths);
#endif
  Ref list = Ref::steal(PyList_New(0));
  for (const std::string& path : paths) {
    Ref item = Ref::steal(PyUnicode_DecodeFSDefault(path.c_str()));
    if (!list || !item || PyList_Append(list.get(), item.get()) < 0) return nullptr;
  }
  return list.release();
}

// Does nothing to an object that is no compiled function, or when no thread has a hook.
PyObject* tap(PyObject*, PyObject* function) {
  if (!hook_count || taps.contains(function) || !address_of(function)) Py_RETURN_NONE;
  if (is_method(function) &&
      PyDict_GetItem(PyDescr_TYPE(function)->tp_dict, PyDescr_NAME(function)) != function) {
    Py_RETURN_NONE;
  }
  int collects = PyGC_Disable();  // a finalizer must not find a tap half made
  bool installed = install(function, taps[function]);
  if (!installed) taps.erase(function);
  if (collects) PyGC_Enable();
  return installed ? Py_NewRef(Py_None) : nullptr;
}

PyObject* add_tap_hook(PyObject*, PyObject* hook) {
  hooks.push_back(Py_NewRef(hook));
  ++hook_count;
  Py_RETURN_NONE;
}

PyObject* remove_tap_hook(PyObject*, PyObject* hook) {
  auto found = std::find(hooks.begin(), hooks.end(), hook);
  if (found == hooks.end()) Py_RETURN_NONE;
  hooks.erase(found);
  Ref owned = Ref::steal(hook);
  if (--hook_count == 0) {
    auto finished = std::exchange(taps, {});
    for (const auto& [function, tap] : finished) restore(function, tap);
  }
  Py_RETURN_NONE;
}

// One class method can be diverted in its definition, which all its bound copies share, old and
// new.
struct {
  PyMethodDef* definition;
  PyCFunction real;
  PyObject* stand_in;  // lives as long as the process
  int users;
} diversion;

PyObject* call_stand_in(PyObject* cls, PyObject* args, PyObject* kwargs) {
  Ref bound = Ref::steal(PyMethod_New(diversion.stand_in, cls));
  return bound ? PyObject_Call(bound.get(), args, kwargs) : nullptr;
}

// (class method, stand_in): until as many calls of end_diversion, stand_in(cls, *args, **kwargs)
// runs in its place.
PyObject* divert(PyObject*, PyObject* args) {
  PyMethodDescrObject* method;
  PyObject* stand_in;
  if (!PyArg_ParseTuple(args, "O!O", &PyClassMethodDescr_Type, &method, &stand_in)) return nullptr;
  if (method->d_method->ml_flags != (METH_CLASS | METH_VARARGS | METH_KEYWORDS)) {
    return PyErr_Format(PyExc_TypeError, "%R has an unknown calling convention", method);
  }
  if (!diversion.definition)
    diversion = {method->d_method, method->d_method->ml_meth, Py_NewRef(stand_in), 0};
  if (diversion.users++ == 0) diversion.definition->ml_meth = as_method(call_stand_in);
  Py_RETURN_NONE;
}

PyObject* end_diversion(PyObject*, PyObject*) {
  if (diversion.users && --diversion.users == 0) diversion.definition->ml_meth = diversion.real;
  Py_RETURN_NONE;
}

// (cls, args, kwargs) -> what the method itself gives.
PyObject* call_diverted(PyObject*, PyObject* given) {
  PyObject *cls, *args, *kwargs;
  if (!PyArg_ParseTuple(given, "O!O!O!", &PyType_Type, &cls, &PyTuple_Type, &args, &PyDict_Type,
                        &kwargs)) {
    return nullptr;
  }
  const auto real =
      reinterpret_cast<PyCFunctionWithKeywords>(reinterpret_cast<void*>(diversion.real));
  return real(cls, args, PyDict_GET_SIZE(kwargs) ? kwargs : nullptr);
}

}  // namespace

int add_taps(PyObject* module) {
  static PyMethodDef functions[] = {
      {"libraries", libraries, METH_NOARGS, nullptr},
      {"library_of", library_of, METH_O, nullptr},
      {"functions_in", functions_in, METH_VARARGS, nullptr},
      {"add_tap_hook", add_tap_hook, METH_O, nullptr},
      {"remove_tap_hook", remove_tap_hook, METH_O, nullptr},
      {"tap", tap, METH_O, nullptr},
      {"divert", divert, METH_VARARGS, nullptr},
      {"end_diversion", end_diversion, METH_NOARGS, nullptr},
      {"call_diverted", call_diverted, METH_VARARGS, nullptr},
      {},
  };
  return PyModule_AddFunctions(module, functions);
}

}  // namespace graphtap
