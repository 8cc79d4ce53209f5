#include "frames.h"

#include <pthread.h>

#include <algorithm>

namespace graphtap {
namespace {

int users = 0;
bool installed = false;  // as the interpreter's evaluator, or somewhere behind another tool's
cpython::Evaluator previous = nullptr;

thread_local PyObject* interceptor = nullptr;
thread_local bool deciding = false;
thread_local int tracing_depth = 0;  // when the interceptor was set. Deeper frames are a debugger's or an audit hook's

// Under a hook each Python call takes C stack, which the recursion limit does not account for.
const char* stack_floor() {
  constexpr size_t kMargin = 512 << 10;
  void* lowest = nullptr;
  size_t size = 0;
#ifdef __APPLE__
  size = pthread_get_stacksize_np(pthread_self());
  lowest = static_cast<char*>(pthread_get_stackaddr_np(pthread_self())) - size;
#else
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return nullptr;
  pthread_attr_getstack(&attributes, &lowest, &size);
  pthread_attr_destroy(&attributes);
#endif
  return static_cast<char*>(lowest) + std::min(kMargin, size / 4);
}

// The interceptor is a callback, or a pair: a callback, and a dict of the ids of code objects to leave alone.
// The callback gets the function and its arguments, and answers None or a callable to run instead.
PyObject* evaluate_intercepted(PyThreadState* thread, cpython::Frame* frame) {
  Ref callback = Ref::borrow(interceptor);
  if (PyTuple_CheckExact(interceptor)) {
    Ref id = Ref::steal(PyLong_FromVoidPtr(cpython::code_of(frame)));
    int is_ignored = id ? PyDict_Contains(PyTuple_GET_ITEM(interceptor, 1), id.get()) : -1;
    if (is_ignored) return is_ignored < 0 ? abandon(thread, frame) : evaluate_watched(thread, frame, 0);
    callback = Ref::borrow(PyTuple_GET_ITEM(interceptor, 0));
  }
  Ref arguments = cpython::arguments_of(frame);
  if (!arguments) return abandon(thread, frame);
  deciding = true;
  Ref stand_in =
      Ref::steal(PyObject_CallFunctionObjArgs(callback.get(), cpython::function_of(frame), arguments.get(), nullptr));
  deciding = false;
  if (!stand_in) return abandon(thread, frame);
  arguments = {};
  if (stand_in.get() == Py_None) return evaluate_watched(thread, frame, 0);
  PyObject* result = PyObject_CallNoArgs(stand_in.get());
  cpython::discard(thread, frame);
  return result;
}

PyObject* evaluate(PyThreadState* thread, cpython::Frame* frame, int throwing) {
  thread_local const char* floor = stack_floor();
  if (static_cast<const char*>(__builtin_frame_address(0)) < floor && !throwing) {
    PyErr_SetString(PyExc_RecursionError, "maximum recursion depth exceeded: the C stack is nearly full");
    return abandon(thread, frame);
  }
  if (deciding) return evaluate_plainly(thread, frame, throwing);
  bool is_new_call = !throwing && !cpython::is_resuming(frame) && cpython::code_of(frame)->co_flags & CO_OPTIMIZED;
  bool is_offered = interceptor && is_new_call && cpython::tracing_depth() <= tracing_depth;
  return is_offered ? evaluate_intercepted(thread, frame) : evaluate_watched(thread, frame, throwing);
}

PyObject* set_interceptor(PyObject*, PyObject* callback) {
  PyObject* before = std::exchange(interceptor, callback == Py_None ? nullptr : Py_NewRef(callback));
  tracing_depth = cpython::tracing_depth();
  if (interceptor) retain_hook();
  if (before) release_hook();
  return before ? before : Py_NewRef(Py_None);
}

}  // namespace

void retain_hook() {
  ++users;
  cpython::Evaluator current = cpython::evaluator();
  if (current == evaluate || (installed && current != cpython::default_evaluator())) return;
  previous = current;
  installed = true;
  cpython::set_evaluator(evaluate);
}

void release_hook() {
  // If Dynamo's hook went in on top of ours, it will put ours back, so ours has to stay usable.
  if (--users > 0 || cpython::evaluator() != evaluate) return;
  cpython::set_evaluator(previous);
  installed = false;
}

PyObject* evaluate_plainly(PyThreadState* thread, cpython::Frame* frame, int throwing) {
  cpython::credit_recursion(thread, 1);
  PyObject* result = previous(thread, frame, throwing);
  cpython::credit_recursion(thread, -1);
  return result;
}

PyObject* abandon(PyThreadState* thread, cpython::Frame* frame) {
  // A generator has to be told, or it would stay marked as running.
  if (cpython::is_resuming(frame)) return evaluate_plainly(thread, frame, 1);
  cpython::discard(thread, frame);
  return nullptr;
}

int add_frames(PyObject* module) {
  static PyMethodDef functions[] = {{"set_interceptor", set_interceptor, METH_O, nullptr}, {}};
  return PyModule_AddFunctions(module, functions);
}

}  // namespace graphtap
