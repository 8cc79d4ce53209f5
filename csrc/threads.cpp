// Makes a call with fewer of torch's threads. torch.set_num_threads would reach other threads too,
// and rebuild a thread pool each time. See graphtap/runtime/cores.py.
#include <dlfcn.h>

#include "module.h"

namespace graphtap {
namespace {

// Each is about the calling thread only. Null where torch was built without that library.
int (*openmp_threads)();
void (*set_openmp_threads)(int);
int (*swap_mkl_threads)(int);

thread_local int usual_count = 0;  // 0 outside call_on_threads

// connect_threads(path of torch's extension)
PyObject* connect_threads(PyObject*, PyObject* args) {
  const char* path;
  if (!PyArg_ParseTuple(args, "s", &path)) return nullptr;
  if (void* library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD)) {
    openmp_threads = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_max_threads"));
    set_openmp_threads = reinterpret_cast<void (*)(int)>(dlsym(library, "omp_set_num_threads"));
    swap_mkl_threads = reinterpret_cast<int (*)(int)>(dlsym(library, "MKL_Set_Num_Threads_Local"));
  }
  Py_RETURN_NONE;
}

// call_on_threads(count, function, *args)
PyObject* call_on_threads(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count < 2) return PyErr_Format(PyExc_TypeError, "expected a number and a call");
  const long threads = PyLong_AsLong(args[0]);
  if (PyErr_Occurred()) return nullptr;
  if (!openmp_threads || !set_openmp_threads || threads < 1 || threads >= openmp_threads())
    return PyObject_Vectorcall(args[1], args + 2, count - 2, nullptr);

  const int openmp_before = openmp_threads(), usual_before = usual_count;
  if (!usual_count) usual_count = openmp_before;
  set_openmp_threads(threads);
  const int mkl_before = swap_mkl_threads ? swap_mkl_threads(threads) : 0;
  PyObject* result = PyObject_Vectorcall(args[1], args + 2, count - 2, nullptr);
  if (swap_mkl_threads) swap_mkl_threads(mkl_before);
  set_openmp_threads(openmp_before);
  usual_count = usual_before;
  return result;
}

PyObject* usual_threads(PyObject*, PyObject*) { return PyLong_FromLong(usual_count); }

}  // namespace

int add_threads(PyObject* module) {
  static PyMethodDef functions[] = {
      {"connect_threads", connect_threads, METH_VARARGS, nullptr},
      {"call_on_threads", as_method(call_on_threads), METH_FASTCALL, nullptr},
      {"usual_threads", usual_threads, METH_NOARGS, nullptr},
      {}};
  return PyModule_AddFunctions(module, functions);
}

}  // namespace graphtap
