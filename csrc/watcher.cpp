// Each thread's watcher, and the functions through which Python and the frame hook reach it.
#include "watcher.h"

#include <memory>

namespace graphtap {
namespace {

thread_local Watcher* watcher = nullptr;

}  // namespace

bool cpython::is_followed(Frame* frame) {
  return watcher && !watcher->muted && watcher->traced() && watcher->traced()->frame == frame;
}
int cpython::on_instruction() { return watcher->step(); }
int cpython::on_raise(PyObject* error) { return watcher->raised(error); }

PyObject* evaluate_watched(PyThreadState* thread, Frame* frame, int throwing) {
  return watcher ? Watcher::Use(watcher)->evaluate(thread, frame, throwing)
                 : evaluate_plainly(thread, frame, throwing);
}

namespace {

Watcher* required_watcher() {
  if (!watcher) PyErr_SetString(PyExc_RuntimeError, "this thread is not being watched");
  return watcher;
}

PyObject* start_watching(PyObject*, PyObject* args) {
  PyObject *listener, *table, *tagged, *find_depths;
  if (!PyArg_ParseTuple(args, "OO!O!O", &listener, &PyDict_Type, &table, &PyDict_Type, &tagged,
                        &find_depths))
    return nullptr;
  auto fresh = std::make_unique<Watcher>();
  if (!fresh->handlers.read(table, tagged)) return nullptr;
  fresh->listener = Ref::borrow(listener);
  fresh->find_depths = Ref::borrow(find_depths);
  fresh->outer = watcher;
  watcher = fresh.release();
  retain_hook();
  Py_RETURN_NONE;
}

PyObject* stop_watching(PyObject*, PyObject*) {
  if (!required_watcher()) return nullptr;
  Watcher::Use finished(watcher);
  watcher = finished->outer;
  finished->stop();
  return PyLong_FromLong(was_hook_paused_since(finished->started_at) ? kDeepRecursion
                                                                     : finished->gap);
}

PyObject* is_watching(PyObject*, PyObject*) { return PyBool_FromLong(watcher != nullptr); }

PyObject* can_trace(PyObject*, PyObject*) { return PyBool_FromLong(cpython::tracing_depth() == 0); }

// The first and the last of gc.callbacks. Finalisers and other callbacks that run between are no
// part of the program.
template <bool kIsFirst>
PyObject* on_collection(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (watcher && count &&
      PyUnicode_CompareWithASCIIString(args[0], kIsFirst ? "start" : "stop") == 0) {
    watcher->collecting = kIsFirst;
  }
  Py_RETURN_NONE;
}

// Both take (function, args, kwargs), and are for muted frames that run code which is not ours.
template <bool kUnmute>
PyObject* call_out(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 3 || !PyTuple_Check(args[1]) || !PyDict_Check(args[2])) {
    return PyErr_Format(PyExc_TypeError, "expected a function, a tuple and a dict");
  }
  if (!watcher) return PyObject_Call(args[0], args[1], args[2]);
  Watcher::Use self(watcher);
  bool was_muted = self->muted, was_suspicious = self->suspicious;
  self->set_muted(was_muted && !kUnmute, !kUnmute);
  PyObject* result = PyObject_Call(args[0], args[1], args[2]);
  self->set_muted(was_muted, was_suspicious);
  return result;
}

PyObject* take_intruders(PyObject*, PyObject*) {
  std::vector<Ref> taken = watcher ? std::exchange(watcher->intruders, {}) : std::vector<Ref>();
  PyObject* tuple = PyTuple_New(taken.size());
  for (size_t i = 0; tuple && i < taken.size(); ++i) PyTuple_SET_ITEM(tuple, i, taken[i].release());
  return tuple;
}

PyObject* function_of(PyObject*, PyObject* frame) {
  if (!PyFrame_Check(frame)) return PyErr_Format(PyExc_TypeError, "expected a running frame");
  return Py_NewRef(
      cpython::function_of(cpython::frame_of(reinterpret_cast<PyFrameObject*>(frame))));
}

PyObject* user_position(PyObject*, PyObject*) {
  for (Frame* frame = cpython::current_frame(); watcher && frame;
       frame = cpython::caller_of(frame)) {
    if (cpython::is_shim(frame)) continue;
    const WatchedCode* code = watcher->classify(cpython::code_of(frame));
    if (!code) return nullptr;
    if (code->interest & kUsers)
      return Py_BuildValue("Oi", code->code.get(), cpython::offset_of(frame));
  }
  Py_RETURN_NONE;
}

PyObject* replace_operand(PyObject*, PyObject* args) {
  int depth;
  PyObject* replacement;
  if (!PyArg_ParseTuple(args, "iO", &depth, &replacement) || !required_watcher()) return nullptr;
  cpython::set_slot(watcher->traced()->frame, watcher->traced()->height - 1 - depth,
                    Ref::borrow(replacement));
  Py_RETURN_NONE;
}

PyObject* replace_callee(PyObject*, PyObject* replacement) {
  if (!required_watcher()) return nullptr;
  cpython::set_slot(watcher->traced()->frame, watcher->traced()->callee, Ref::borrow(replacement));
  Py_RETURN_NONE;
}

// (frame, depth) -> that slot of a running frame's value stack, counted from the bottom.
PyObject* peek(PyObject*, PyObject* args) {
  PyObject* object;
  int depth;
  if (!PyArg_ParseTuple(args, "O!i", &PyFrame_Type, &object, &depth)) return nullptr;
  Frame* frame = cpython::frame_of(reinterpret_cast<PyFrameObject*>(object));
  PyObject* found = cpython::slot_of(frame, cpython::code_of(frame)->co_nlocalsplus + depth);
  return Py_NewRef(found ? found : missing());
}

// An equal number that is no other object.
PyObject* copy_number(PyObject*, PyObject* number) {
  if (PyLong_CheckExact(number)) return cpython::copy_int(number).release();
  return PyFloat_CheckExact(number) ? PyFloat_FromDouble(PyFloat_AS_DOUBLE(number))
                                    : Py_NewRef(number);
}

}  // namespace

int add_watcher(PyObject* module) {
  static PyMethodDef functions[] = {
      {"start_watching", start_watching, METH_VARARGS, nullptr},
      {"stop_watching", stop_watching, METH_NOARGS, nullptr},
      {"is_watching", is_watching, METH_NOARGS, nullptr},
      {"can_trace", can_trace, METH_NOARGS, nullptr},
      {"before_collection", as_method(on_collection<true>), METH_FASTCALL, nullptr},
      {"after_collection", as_method(on_collection<false>), METH_FASTCALL, nullptr},
      {"call_muted", as_method(call_out<false>), METH_FASTCALL, nullptr},
      {"call_watched", as_method(call_out<true>), METH_FASTCALL, nullptr},
      {"take_intruders", take_intruders, METH_NOARGS, nullptr},
      {"function_of", function_of, METH_O, nullptr},
      {"user_position", user_position, METH_NOARGS, nullptr},
      {"replace_operand", replace_operand, METH_VARARGS, nullptr},
      {"replace_callee", replace_callee, METH_O, nullptr},
      {"peek", peek, METH_VARARGS, nullptr},
      {"copy_number", copy_number, METH_O, nullptr},
      {},
  };
  return PyModule_AddFunctions(module, functions);
}

}  // namespace graphtap
