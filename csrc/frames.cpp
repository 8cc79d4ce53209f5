#include "frames.h"

#include "recursion.h"

namespace graphtap {
namespace {

int users = 0;
bool installed = false;  // as the interpreter's evaluator, or somewhere behind another tool's
cpython::Evaluator previous = nullptr;
int users_interceptors = 0;  // those that are set by `intercept`, which promises to see every call
int pauses_begun = 0, pauses_ended = 0;

thread_local PyObject* interceptor = nullptr;
thread_local bool deciding = false;
thread_local int tracing_depth =
    0;  // when the interceptor was set. Deeper frames are a debugger's or an audit hook's

Ref ask(PyObject* callback, PyObject* function, PyObject* arguments) {
  Headroom headroom;
  return Ref::steal(PyObject_CallFunctionObjArgs(callback, function, arguments, nullptr));
}

bool is_users(PyObject* callback) { return callback && !PyTuple_CheckExact(callback); }

// The interceptor is a callback, or a pair: a callback, and a dict of the ids of code objects to
// leave alone. The callback gets the function and its arguments, and answers None or a callable to
// run instead.
PyObject* evaluate_intercepted(PyThreadState* thread, cpython::Frame* frame) {
  Ref callback = Ref::borrow(interceptor);
  if (PyTuple_CheckExact(interceptor)) {
    Ref id = Ref::steal(PyLong_FromVoidPtr(cpython::code_of(frame)));
    int is_ignored = id ? PyDict_Contains(PyTuple_GET_ITEM(interceptor, 1), id.get()) : -1;
    if (is_ignored)
      return is_ignored < 0 ? abandon(thread, frame) : evaluate_watched(thread, frame, 0);
    callback = Ref::borrow(PyTuple_GET_ITEM(interceptor, 0));
  }
  Ref arguments = cpython::arguments_of(frame);
  if (!arguments) return abandon(thread, frame);
  deciding = true;
  Ref stand_in = ask(callback.get(), cpython::function_of(frame), arguments.get());
  deciding = false;
  if (!stand_in) return abandon(thread, frame);
  arguments = {};
  if (stand_in.get() == Py_None) return evaluate_watched(thread, frame, 0);
  PyObject* result = PyObject_CallNoArgs(stand_in.get());
  cpython::discard(thread, frame);
  return result;
}

PyObject* evaluate(PyThreadState* thread, cpython::Frame* frame, int throwing);

void install() {
  cpython::Evaluator current = cpython::evaluator();
  if (pauses_begun != pauses_ended || current == evaluate) return;
  if (installed && current != cpython::default_evaluator()) return;
  previous = current;
  installed = true;
  cpython::set_evaluator(evaluate);
}

void uninstall() {
  // If Dynamo's hook went in on top of ours, it will put ours back, so ours has to stay usable.
  if (cpython::evaluator() != evaluate) return;
  cpython::set_evaluator(previous);
  installed = false;
}

// Under a hook each Python call takes C stack, and in eager it takes none. So deep recursion goes
// on without the hook.
PyObject* evaluate_with_hook_paused(PyThreadState* thread, cpython::Frame* frame, int throwing) {
  ++pauses_begun;
  uninstall();
  PyObject* result = evaluate_plainly(thread, frame, throwing);
  ++pauses_ended;
  if (users > 0) install();
  return result;
}

PyObject* evaluate(PyThreadState* thread, cpython::Frame* frame, int throwing) {
  const Stack stack = stack_in_use();
  if (stack == Stack::kNearlyFull && !throwing) {
    stack_overflow();
    return abandon(thread, frame);
  }
  if (stack != Stack::kShallow && !users_interceptors)
    return evaluate_with_hook_paused(thread, frame, throwing);
  if (deciding) return evaluate_plainly(thread, frame, throwing);
  bool is_new_call =
      !throwing && !cpython::is_resuming(frame) && cpython::code_of(frame)->co_flags & CO_OPTIMIZED;
  bool is_offered = interceptor && is_new_call && cpython::tracing_depth() <= tracing_depth;
  return is_offered ? evaluate_intercepted(thread, frame)
                    : evaluate_watched(thread, frame, throwing);
}

PyObject* set_interceptor(PyObject*, PyObject* callback) {
  PyObject* before =
      std::exchange(interceptor, callback == Py_None ? nullptr : Py_NewRef(callback));
  tracing_depth = cpython::tracing_depth();
  users_interceptors += is_users(interceptor) - is_users(before);
  if (interceptor) retain_hook();
  if (before) release_hook();
  return before ? before : Py_NewRef(Py_None);
}

}  // namespace

void retain_hook() {
  ++users;
  install();
}

void release_hook() {
  if (--users == 0) uninstall();
}

int hook_mark() { return pauses_ended; }
bool was_hook_paused_since(int mark) { return pauses_begun != mark; }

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
