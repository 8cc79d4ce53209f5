// Frame and instruction events for one thread, filtered here so that few reach Python. See frames/watch.py.
#include <array>
#include <memory>
#include <set>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "frames.h"

namespace graphtap {
namespace {

using cpython::Frame;

enum Interest { kFrames = 1, kInstructions = 2, kMutes = 4, kUsers = 8, kSealed = 16, kAlways = 32 };

// What a handler gets in place of the instruction's argument.
enum Argument { kNumber, kName, kGlobalName, kSlot, kConstant };

struct Handler {
  Ref function;
  int argument = kNumber;
  int operands = 0;
  int per_argument = 0;  // more operands for each unit of the argument, or if it has the bit `flag`
  int flag = 0;
  int skips_plain = 0;  // no event if every operand is a plain value
};

struct Code {
  Ref code, bytecode;
  long interest = 0;
};

struct Activation {
  Frame* frame;
  const Code* code;
  Ref pending;  // wants the result of the instruction that is running
};

thread_local Watcher* watcher = nullptr;

}  // namespace

class Watcher {
 public:
  Ref listener, intruder;
  Ref tagged;  // a dict whose keys are the ids of the numbers and strings that are not plain
  std::array<Handler, 256> handlers;
  Watcher* outer = nullptr;
  bool muted = false, suspicious = false, deaf = false, collecting = false;

  PyObject* evaluate(PyThreadState* thread, Frame* frame, int throwing) {
    bool is_debugger = cpython::tracing_depth() > tracing_depth_ + paused_;  // or a profiler: their callbacks
    if (collecting || is_debugger || (muted && !suspicious)) return evaluate_plainly(thread, frame, throwing);
    const Code* code = classify(cpython::code_of(frame));
    if (!code) return abandon(thread, frame);
    if (muted && code->interest & kUsers && !intruder) intruder = code->code;
    if (code->interest & kMutes || (code->interest & kSealed && !muted)) {
      Muted scope(*this);
      return evaluate_plainly(thread, frame, throwing);
    }
    if (muted || !(code->interest & (kFrames | kInstructions))) return evaluate_plainly(thread, frame, throwing);

    Ref leave = Ref::borrow(Py_None);
    if (code->interest & kFrames) {
      SavedError thrown;
      Ref arguments = cpython::is_resuming(frame) ? Ref::borrow(Py_None) : cpython::arguments_of(frame);
      leave = arguments ? tell("enter", cpython::function_of(frame), arguments.get()) : Ref();
    }
    if (!leave) return abandon(thread, frame);
    Ref result = Ref::steal(code->interest & kInstructions && hears(code) ? trace(thread, frame, throwing, code)
                                                                          : evaluate_plainly(thread, frame, throwing));
    if (leave.get() != Py_None) {
      SavedError raised;
      PyObject* outcome = result ? result.get() : missing();
      if (!call(leave.get(), &outcome, 1)) result = {};
    }
    return result.release();
  }

  const Code* classify(PyCodeObject* code) {
    if (auto found = codes_.find(code); found != codes_.end()) return &found->second;
    SavedError thrown;
    Ref interest = tell("classify", reinterpret_cast<PyObject*>(code));
    if (!interest) return nullptr;
    long bits = interest.get() == Py_None ? 0 : PyLong_AsLong(interest.get());
    Ref bytecode = bits & kInstructions ? Ref::steal(PyCode_GetCode(code)) : Ref::borrow(Py_None);
    if (!bytecode) return nullptr;
    return &(codes_[code] = {Ref::borrow(reinterpret_cast<PyObject*>(code)), bytecode, bits});
  }

  Frame* traced_frame() const { return stack_.empty() ? nullptr : stack_.back().frame; }

  // Muting also pauses tracing, under which CPython runs several times slower.
  void set_muted(bool now) {
    muted = now;
    bool pause = now && !stack_.empty();
    if (pause == paused_) return;
    paused_ = pause;
    (pause ? PyThreadState_EnterTracing : PyThreadState_LeaveTracing)(PyThreadState_Get());
  }

 private:
  class Muted {
   public:
    explicit Muted(Watcher& owner) : owner_(owner), was_(owner.muted), suspicious_(owner.suspicious) {
      owner.suspicious = false;
      owner.set_muted(true);
    }
    ~Muted() {
      owner_.suspicious = suspicious_;
      owner_.set_muted(was_);
    }

   private:
    Watcher& owner_;
    bool was_, suspicious_;
  };

  bool hears(const Code* code) const { return !deaf || code->interest & kAlways; }

  static PyObject* abandon(PyThreadState* thread, Frame* frame) {
    return cpython::is_resuming(frame) ? evaluate_plainly(thread, frame, 1) : nullptr;
  }

  // A failure of ours goes to the listener and never into the program. Only the likes of Ctrl-C give null.
  Ref call(PyObject* function, PyObject* const* arguments, size_t count) {
    Muted scope(*this);
    Ref result = Ref::steal(PyObject_Vectorcall(function, arguments, count, nullptr));
    if (result || !PyErr_ExceptionMatches(PyExc_Exception)) return result;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    Ref owned[] = {Ref::steal(type), Ref::steal(value), Ref::steal(traceback)};
    if (traceback) PyException_SetTraceback(value, traceback);
    deaf = true;
    if (!Ref::steal(PyObject_CallMethod(listener.get(), "fail", "(O)", value))) PyErr_Clear();
    return Ref::borrow(Py_None);
  }

  template <typename... Objects>
  Ref tell(const char* name, Objects... objects) {
    Ref& method = methods_[name];
    if (!method) method = Ref::steal(PyObject_GetAttrString(listener.get(), name));
    std::array<PyObject*, sizeof...(objects)> arguments{objects...};
    return method ? call(method.get(), arguments.data(), arguments.size()) : Ref();
  }

  PyObject* trace(PyThreadState* thread, Frame* frame, int throwing, const Code* code) {
    if (stack_.empty()) {
      SavedError thrown;
      displaced_ = cpython::tracer();
      // A watcher further out is suspended; what matters is the tracer that it displaced.
      forward_ = displaced_.function == on_event && outer ? outer->forward_ : displaced_;
      PyEval_SetTrace(on_event, displaced_.argument.get());
    }
    stack_.push_back({frame, code, {}});
    PyObject* result = evaluate_plainly(thread, frame, throwing);
    SavedError raised;
    stack_.pop_back();
    // If the program started a debugger meanwhile, that one stays.
    if (stack_.empty() && cpython::tracer().function == on_event) {
      PyEval_SetTrace(displaced_.function, displaced_.argument.get());
    }
    return result;
  }

  static int on_event(PyObject*, PyFrameObject* object, int what, PyObject* detail) {
    Watcher* self = watcher;
    while (self && self->stack_.empty()) self = self->outer;
    if (!self) return 0;
    const cpython::Tracer& other = self->forward_;
    bool ours = self == watcher && !self->muted && self->traced_frame() == cpython::frame_of(object);
    if (ours && what == PyTrace_OPCODE) return self->hears(self->stack_.back().code) ? self->step() : 0;
    if (ours && what == PyTrace_CALL) cpython::ask_for_events(object, true, other.function);
    if (ours && what == PyTrace_RETURN) cpython::ask_for_events(object, false, true);
    if (ours && what == PyTrace_EXCEPTION && !self->deaf) {
      self->stack_.back().pending = {};
      if (!self->tell("raised", PyTuple_GET_ITEM(detail, 1))) return -1;
    }
    return other.function ? other.function(other.argument.get(), object, what, detail) : 0;
  }

  int step() {
    Frame* frame = traced_frame();
    std::span<PyObject*> slots = cpython::slots_of(frame);
    if (Ref pending = std::move(stack_.back().pending)) {
      PyObject* top = slots.empty() || !slots.back() ? missing() : slots.back();
      Ref replacement = call(pending.get(), &top, 1);
      if (!replacement) return -1;
      if (replacement.get() != Py_None) Py_SETREF(slots.back(), replacement.release());
      if (!hears(stack_.back().code)) return 0;
    }
    auto [opcode, number] = cpython::decode(stack_.back().code->bytecode.get(), cpython::offset_of(frame));
    const Handler& handler = handlers[opcode];
    if (!handler.function) return 0;
    auto operands =
        slots.last(handler.operands + handler.per_argument * (handler.flag ? !!(number & handler.flag) : number));
    if (handler.skips_plain && all_plain(operands)) return 0;

    Ref argument = argument_of(frame, handler.argument, number);
    if (!argument) return -1;
    std::vector<PyObject*>& arguments = arguments_;
    arguments.assign(1, argument.get());
    if (handler.argument == kGlobalName) arguments.push_back(PyFunction_GET_GLOBALS(cpython::function_of(frame)));
    for (PyObject* operand : operands) arguments.push_back(operand ? operand : missing());

    Key key{handler.function.get(), handler.argument == kNumber ? nullptr : arguments[0], arguments.back()};
    if (arguments.size() <= 2 && settled_.contains(key)) return 0;
    Ref answer = call(handler.function.get(), arguments.data(), arguments.size());
    if (!answer) return -1;
    if (answer.get() == Py_True) {
      if (arguments.size() <= 2) settled_.insert(key);
    } else if (answer.get() != Py_None) {
      stack_.back().pending = answer;
    }
    return 0;
  }

  static Ref argument_of(Frame* frame, int kind, int number) {
    if (kind == kNumber) return Ref::steal(PyLong_FromLong(number));
    if (kind == kConstant) return Ref::borrow(PyTuple_GET_ITEM(cpython::code_of(frame)->co_consts, number));
    if (kind == kSlot) return Ref::borrow(cpython::slot_of(frame, number));
    return Ref::borrow(PyTuple_GET_ITEM(cpython::code_of(frame)->co_names, kind == kName ? number : number >> 1));
  }

  bool all_plain(std::span<PyObject*> operands) const {
    for (PyObject* operand : operands) {
      if (!operand || operand == Py_None || PyBool_Check(operand)) continue;
      bool is_value = PyLong_CheckExact(operand) || PyFloat_CheckExact(operand) || PyUnicode_CheckExact(operand);
      if (!is_value || is_tagged(operand)) return false;
    }
    return true;
  }

  bool is_tagged(PyObject* object) const {
    if (PyDict_GET_SIZE(tagged.get()) == 0) return false;
    Ref id = Ref::steal(PyLong_FromVoidPtr(object));
    return !id || PyDict_Contains(tagged.get(), id.get());
  }

  using Key = std::tuple<PyObject*, PyObject*, PyObject*>;
  std::set<Key> settled_;
  std::unordered_map<PyCodeObject*, Code> codes_;
  std::unordered_map<const char*, Ref> methods_;
  std::vector<Activation> stack_;
  std::vector<PyObject*> arguments_;
  cpython::Tracer displaced_, forward_;
  bool paused_ = false;
  int tracing_depth_ = cpython::tracing_depth();
};

PyObject* evaluate_watched(PyThreadState* thread, Frame* frame, int throwing) {
  return watcher ? watcher->evaluate(thread, frame, throwing) : evaluate_plainly(thread, frame, throwing);
}

namespace {

Watcher* required_watcher() {
  if (!watcher) PyErr_SetString(PyExc_RuntimeError, "this thread is not being watched");
  return watcher;
}

PyObject* start_watching(PyObject*, PyObject* args) {
  PyObject *listener, *table, *tagged, *opcode, *row;
  if (!PyArg_ParseTuple(args, "OO!O!", &listener, &PyDict_Type, &table, &PyDict_Type, &tagged)) return nullptr;
  auto fresh = std::make_unique<Watcher>();
  for (Py_ssize_t position = 0; PyDict_Next(table, &position, &opcode, &row);) {
    Handler& h = fresh->handlers[PyLong_AsLong(opcode) & 255];
    PyObject* function;
    if (!PyArg_ParseTuple(row, "Oiiiip", &function, &h.argument, &h.operands, &h.per_argument, &h.flag, &h.skips_plain))
      return nullptr;
    h.function = Ref::borrow(function);
  }
  fresh->listener = Ref::borrow(listener);
  fresh->tagged = Ref::borrow(tagged);
  fresh->outer = watcher;
  watcher = fresh.release();
  retain_hook();
  Py_RETURN_NONE;
}

PyObject* stop_watching(PyObject*, PyObject*) {
  if (!required_watcher()) return nullptr;
  std::unique_ptr<Watcher> finished(watcher);
  watcher = finished->outer;
  release_hook();
  Py_RETURN_NONE;
}

PyObject* is_watching(PyObject*, PyObject*) { return PyBool_FromLong(watcher != nullptr); }

PyObject* can_trace(PyObject*, PyObject*) { return PyBool_FromLong(cpython::tracing_depth() == 0); }

// For gc.callbacks. Finalisers that the collector happens to run meanwhile are no part of the program.
PyObject* on_collection(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (watcher && count) watcher->collecting = PyUnicode_CompareWithASCIIString(args[0], "start") == 0;
  Py_RETURN_NONE;
}

// Both take (function, args, kwargs), and are for muted frames that run code which is not ours.
template <bool kUnmute>
PyObject* call_out(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 3 || !PyTuple_Check(args[1]) || !PyDict_Check(args[2])) {
    return PyErr_Format(PyExc_TypeError, "expected a function, a tuple and a dict");
  }
  Watcher* self = watcher;
  if (!self) return PyObject_Call(args[0], args[1], args[2]);
  bool was_muted = self->muted, was_suspicious = std::exchange(self->suspicious, !kUnmute);
  if (kUnmute) self->set_muted(false);
  PyObject* result = PyObject_Call(args[0], args[1], args[2]);
  self->set_muted(was_muted);
  self->suspicious = was_suspicious;
  return result;
}

PyObject* take_intruder(PyObject*, PyObject*) {
  return watcher && watcher->intruder ? watcher->intruder.release() : Py_NewRef(Py_None);
}

PyObject* user_position(PyObject*, PyObject*) {
  for (Frame* frame = cpython::current_frame(); watcher && frame; frame = cpython::caller_of(frame)) {
    const Code* code = watcher->classify(cpython::code_of(frame));
    if (!code) return nullptr;
    if (code->interest & kUsers) return Py_BuildValue("Oi", code->code.get(), cpython::offset_of(frame));
  }
  Py_RETURN_NONE;
}

PyObject* replace_operand(PyObject*, PyObject* args) {
  Py_ssize_t depth;
  PyObject* replacement;
  if (!PyArg_ParseTuple(args, "nO", &depth, &replacement) || !required_watcher()) return nullptr;
  auto slots = cpython::slots_of(watcher->traced_frame());
  Py_XSETREF(slots[slots.size() - 1 - depth], Py_NewRef(replacement));
  Py_RETURN_NONE;
}

// (frame, depth) -> that slot of a running frame's value stack, counted from the bottom.
PyObject* peek(PyObject*, PyObject* args) {
  PyObject* object;
  int depth;
  if (!PyArg_ParseTuple(args, "O!i", &PyFrame_Type, &object, &depth)) return nullptr;
  Frame* frame = cpython::frame_of(reinterpret_cast<PyFrameObject*>(object));
  return Py_NewRef(cpython::slot_of(frame, cpython::code_of(frame)->co_nlocalsplus + depth));
}

// An equal number that is no other object.
PyObject* copy_number(PyObject*, PyObject* number) {
  if (PyLong_CheckExact(number)) return cpython::copy_int(number).release();
  return PyFloat_CheckExact(number) ? PyFloat_FromDouble(PyFloat_AS_DOUBLE(number)) : Py_NewRef(number);
}

}  // namespace

int add_watcher(PyObject* module) {
  static PyMethodDef functions[] = {
      {"start_watching", start_watching, METH_VARARGS, nullptr},
      {"stop_watching", stop_watching, METH_NOARGS, nullptr},
      {"is_watching", is_watching, METH_NOARGS, nullptr},
      {"can_trace", can_trace, METH_NOARGS, nullptr},
      {"on_collection", as_method(on_collection), METH_FASTCALL, nullptr},
      {"call_muted", as_method(call_out<false>), METH_FASTCALL, nullptr},
      {"call_watched", as_method(call_out<true>), METH_FASTCALL, nullptr},
      {"take_intruder", take_intruder, METH_NOARGS, nullptr},
      {"user_position", user_position, METH_NOARGS, nullptr},
      {"replace_operand", replace_operand, METH_VARARGS, nullptr},
      {"peek", peek, METH_VARARGS, nullptr},
      {"copy_number", copy_number, METH_O, nullptr},
      {},
  };
  return PyModule_AddFunctions(module, functions);
}

}  // namespace graphtap
