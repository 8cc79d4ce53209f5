#include "recursion.h"

#include <pthread.h>

namespace graphtap {
namespace {

// The stack grows down, past `deep` and then past `nearly_full`.
struct Marks {
  const char *deep = nullptr, *nearly_full = nullptr;
};

Marks find_marks() {
  constexpr size_t kMargin = 512 << 10;
  void* lowest = nullptr;
  size_t size = 0;
#ifdef __APPLE__
  size = pthread_get_stacksize_np(pthread_self());
  lowest = static_cast<char*>(pthread_get_stackaddr_np(pthread_self())) - size;
#else
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return {};
  pthread_attr_getstack(&attributes, &lowest, &size);
  pthread_attr_destroy(&attributes);
#endif
  const char* end = static_cast<char*>(lowest);
  return {end + size / 2, end + std::min(kMargin, size / 4)};
}

thread_local int depth_of_caller = 0;  // of the innermost compiled program

// (function, *args), from the frame of ours that the user called in the program's place.
PyObject* call_with_headroom(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count < 1) return PyErr_Format(PyExc_TypeError, "expected a function");
  if (stack_in_use() == Stack::kNearlyFull) return stack_overflow();
  const int depth = cpython::depth_of(PyThreadState_Get()) - 1 - 2 * cpython::kCallCost;
  const int outer = std::exchange(depth_of_caller, depth);
  Headroom headroom;
  PyObject* result = PyObject_Vectorcall(args[0], args + 1, count - 1, nullptr);
  depth_of_caller = outer;
  return result;
}

// (program, args, kwargs), beneath call_with_headroom. The program gets as many frames as it would have in eager.
PyObject* call_at_eager_depth(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 3 || !PyTuple_Check(args[1]) || !PyDict_Check(args[2])) {
    return PyErr_Format(PyExc_TypeError, "expected a function, a tuple and a dict");
  }
  Headroom headroom(cpython::depth_of(PyThreadState_Get()) - depth_of_caller);
  return PyObject_Call(args[0], args[1], args[2]);
}

}  // namespace

Stack stack_in_use() {
  thread_local const Marks marks = find_marks();
  const char* here = static_cast<const char*>(__builtin_frame_address(0));
  return here < marks.nearly_full ? Stack::kNearlyFull : here < marks.deep ? Stack::kDeep : Stack::kShallow;
}

PyObject* stack_overflow() {
  return PyErr_Format(PyExc_RecursionError, "maximum recursion depth exceeded: the C stack is nearly full");
}

int add_recursion(PyObject* module) {
  static PyMethodDef functions[] = {
      {"call_with_headroom", as_method(call_with_headroom), METH_FASTCALL, nullptr},
      {"call_at_eager_depth", as_method(call_at_eager_depth), METH_FASTCALL, nullptr},
      {},
  };
  return PyModule_AddFunctions(module, functions);
}

}  // namespace graphtap
