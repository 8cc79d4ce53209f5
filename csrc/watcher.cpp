// Frame and instruction events for one thread, filtered here so that few reach Python. See
// frames/watch.py.
#include <algorithm>
#include <array>
#include <memory>
#include <set>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "frames.h"
#include "recursion.h"

namespace graphtap {
namespace {

using cpython::Frame;

constexpr int kSuspends = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR;

enum Interest {
  kFrames = 1,
  kInstructions = 2,
  kMutes = 4,
  kUsers = 8,
  kSealed = 16,
  kAlways = 32,
  kRelays = 64
};

// Why the events do not tell all that happened.
enum Gap { kNoGap, kPrompt, kJump, kDeepRecursion };

// What a handler gets in place of the instruction's argument.
enum Argument {
  kNumber,
  kName,
  kGlobalName,
  kSlot,
  kKeywords,
  kCall,
  kCallWithNames,
  kCallUnpacked
};

struct Handler {
  Ref function;
  int argument = kNumber;
  int operands = 0;
  int per_argument = 0;  // more operands for each unit of the argument, or if it has the bit `flag`
  int flag = 0;
  int shift = 0;        // the low bits of the argument that are flags
  int skips_plain = 0;  // no event if every operand is a plain value
};

struct Code {
  Ref code, bytecode, depths;
  long interest = 0;
};

struct Activation {
  Frame* frame;
  const Code* code;
  Ref pending;                   // wants the result of the instruction that is running
  PyObject* keywords = nullptr;  // of the next call, where an instruction of their own names them
  int height = 0,
      callee = 0;  // during an event: how many slots are in use, and which holds the callable
  bool heard = false;
};

thread_local Watcher* watcher = nullptr;

}  // namespace

class Watcher {
 public:
  Ref listener, find_depths;
  std::vector<Ref>
      intruders;  // the user's functions that ran while muted, one for each code object
  Ref tagged;     // a dict whose keys are the ids of the numbers and strings that are not plain
  std::array<Handler, 256> handlers;
  Watcher* outer = nullptr;
  bool muted = false, suspicious = false, deaf = false, collecting = false;
  Gap gap = kNoGap;
  const int started_at = hook_mark();

  // A watcher may be stopped from inside a frame that it is evaluating, so it lives until the last
  // of these goes.
  class Use {
   public:
    explicit Use(Watcher* owner) : owner_(owner) { ++owner->uses_; }
    Use(const Use&) = delete;
    ~Use() {
      if (--owner_->uses_ == 0 && owner_->stopped_) delete owner_;
    }
    Watcher* operator->() const { return owner_; }

   private:
    Watcher* owner_;
  };

  void stop() {
    if (has_hook()) release_hook();
    stopped_ = true;
  }

  PyObject* evaluate(PyThreadState* thread, Frame* frame, int throwing) {
    bool is_debugger =
        cpython::tracing_depth() > tracing_depth_ + paused_;  // or a profiler: their callbacks
    if (is_debugger && !muted) return evaluate_debugger(thread, frame, throwing);
    if (collecting || is_debugger || (muted && !suspicious))
      return evaluate_plainly(thread, frame, throwing);
    const Code* code = classify(cpython::code_of(frame));
    if (!code) return abandon(thread, frame);
    if (muted && code->interest & kUsers) note_intruder(cpython::function_of(frame));
    if (code->interest & kMutes || (code->interest & kSealed && !muted)) {
      Muted scope(*this);
      return evaluate_plainly(thread, frame, throwing);
    }
    if (muted || !(code->interest & (kFrames | kInstructions)))
      return evaluate_plainly(thread, frame, throwing);

    Headroom headroom(code->interest & kRelays ? 2 + cpython::kCallCost : 0);
    Ref leave = Ref::borrow(Py_None);
    if (code->interest & kFrames) {
      SavedError thrown;
      Ref arguments =
          cpython::is_resuming(frame) ? Ref::borrow(Py_None) : cpython::arguments_of(frame);
      leave = arguments ? tell("enter", cpython::function_of(frame), arguments.get()) : Ref();
    }
    if (!leave) return abandon(thread, frame);
    Ref result = Ref::steal(code->interest & kInstructions && hears(code)
                                ? trace(thread, frame, throwing, code)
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
    Code entry{Ref::borrow(reinterpret_cast<PyObject*>(code)), {}, {}, bits & ~kInstructions};
    if (bits & kInstructions) {
      if (subscribe(entry)) {
        entry.interest = bits;
      } else if (!recover()) {
        return nullptr;
      }
    }
    return &(codes_[code] = entry);
  }

  Activation* traced() { return stack_.empty() ? nullptr : &stack_.back(); }

  int step() {
    stack_.back().heard = true;
    if (!hears(stack_.back().code)) return 0;
    Frame* frame = stack_.back().frame;
    int height = stack_.back().height = cpython::height_of(frame, stack_.back().code->depths.get());
    if (Ref pending = std::move(stack_.back().pending)) {
      PyObject* top = height ? operand(height - 1) : missing();
      Ref replacement = call(pending.get(), &top, 1);
      if (!replacement) return -1;
      if (replacement.get() != Py_None) cpython::set_slot(frame, height - 1, replacement);
      if (!hears(stack_.back().code)) return 0;
    }
    auto [opcode, number] =
        cpython::decode(stack_.back().code->bytecode.get(), cpython::offset_of(frame));
    const Handler& handler = handlers[opcode];
    if (!handler.function) return 0;
    int first = height - handler.operands -
                handler.per_argument * (handler.flag ? !!(number & handler.flag) : number);
    if (handler.skips_plain && all_plain(first, height)) return 0;
    if (handler.argument == kKeywords) {
      stack_.back().keywords = PyTuple_GET_ITEM(cpython::code_of(frame)->co_consts, number);
      return 0;
    }
    Ref answer = handler.argument >= kCall
                     ? report_call(handler, first, height)
                     : report(handler, number >> handler.shift, first, height);
    if (answer && answer.get() != Py_None && answer.get() != Py_True)
      stack_.back().pending = answer;
    return answer ? 0 : -1;
  }

  int raised(PyObject* error) {
    stack_.back().pending = {};
    stack_.back().keywords = nullptr;
    return deaf || tell("raised", error) ? 0 : -1;
  }

  // Muting also pauses tracing, under which CPython runs several times slower, and lets go of the
  // frame hook, which keeps calls from being inlined. A suspicious watcher still needs to see who
  // is called.
  void set_muted(bool now, bool is_suspicious) {
    bool had_hook = has_hook();
    muted = now, suspicious = is_suspicious;
    if (has_hook() != had_hook) (had_hook ? release_hook : retain_hook)();
    bool pause = now && !stack_.empty();
    if (pause == paused_) return;
    paused_ = pause;
    (pause ? PyThreadState_EnterTracing : PyThreadState_LeaveTracing)(PyThreadState_Get());
  }

 private:
  bool has_hook() const { return !stopped_ && (!muted || suspicious); }

  class Muted {
   public:
    explicit Muted(Watcher& owner)
        : owner_(owner), was_(owner.muted), suspicious_(owner.suspicious) {
      owner.set_muted(true, false);
    }
    ~Muted() { owner_.set_muted(was_, suspicious_); }

   private:
    Watcher& owner_;
    bool was_, suspicious_;
    Headroom headroom_;
  };

  void note_intruder(PyObject* function) {
    auto is_alike = [&](const Ref& other) {
      return PyFunction_GET_CODE(other.get()) == PyFunction_GET_CODE(function);
    };
    if (std::none_of(intruders.begin(), intruders.end(), is_alike))
      intruders.push_back(Ref::borrow(function));
  }

  // A debugger can run source text, or move the frame that it has stopped to another line.
  PyObject* evaluate_debugger(PyThreadState* thread, Frame* frame, int throwing) {
    if (!(cpython::code_of(frame)->co_flags & CO_OPTIMIZED)) gap = kPrompt;
    Frame* stopped = stack_.empty() ? nullptr : stack_.back().frame;
    const int offset = stopped ? cpython::offset_of(stopped) : 0;
    PyObject* result = evaluate_plainly(thread, frame, throwing);
    if (stopped && cpython::offset_of(stopped) != offset) gap = kJump;
    return result;
  }

  bool hears(const Code* code) const { return !deaf || code->interest & kAlways; }

  bool subscribe(Code& entry) {
    auto* code = reinterpret_cast<PyCodeObject*>(entry.code.get());
    Muted scope(*this);
    entry.bytecode = Ref::steal(PyCode_GetCode(code));
    if (!entry.bytecode) return false;
    if (cpython::kNeedsDepths)
      entry.depths = Ref::steal(PyObject_CallOneArg(find_depths.get(), entry.code.get()));
    return (entry.depths || !cpython::kNeedsDepths) && events_.add(code);
  }

  // A failure of ours goes to the listener and never into the program. Only an interrupt gives
  // null.
  Ref recover() {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return {};
    Muted scope(*this);
    Ref error = take_error();
    deaf = true;
    return Ref::steal(PyObject_CallMethod(listener.get(), "fail", "(O)", error.get()));
  }

  Ref call(PyObject* function, PyObject* const* arguments, size_t count) {
    Muted scope(*this);
    Ref result = Ref::steal(PyObject_Vectorcall(function, arguments, count, nullptr));
    return result ? result : recover();
  }

  template <typename... Objects>
  Ref tell(const char* name, Objects... objects) {
    Ref& method = methods_[name];
    if (!method) method = Ref::steal(PyObject_GetAttrString(listener.get(), name));
    std::array<PyObject*, sizeof...(objects)> arguments{objects...};
    return method ? call(method.get(), arguments.data(), arguments.size()) : Ref();
  }

  PyObject* trace(PyThreadState* thread, Frame* frame, int throwing, const Code* code) {
    if (stack_.empty()) events_.begin();
    stack_.push_back({frame, code, {}});
    bool only_makes_generator =
        !cpython::is_resuming(frame) && cpython::code_of(frame)->co_flags & kSuspends;
    Ref result = Ref::steal(evaluate_plainly(thread, frame, throwing));
    SavedError raised;
    bool heard = stack_.back().heard || only_makes_generator;
    stack_.pop_back();
    if (stack_.empty()) events_.end();
    if (result && !heard && !deaf && !(code->interest & kAlways)) {
      PyErr_SetString(PyExc_RuntimeError,
                      "a debugger or another tool kept the instruction events from coming");
      if (!recover()) return nullptr;
    }
    return result.release();
  }

  PyObject* operand(int slot) const {
    PyObject* found = cpython::slot_of(stack_.back().frame, slot);
    return found ? found : missing();
  }

  Ref report(const Handler& handler, int number, int first, int height) {
    Frame* frame = stack_.back().frame;
    Ref argument = handler.argument == kNumber ? Ref::steal(PyLong_FromLong(number))
                   : handler.argument == kSlot
                       ? Ref::borrow(operand(number))
                       : Ref::borrow(PyTuple_GET_ITEM(cpython::code_of(frame)->co_names, number));
    if (!argument) return {};
    std::vector<PyObject*>& arguments = arguments_;
    arguments.assign(1, argument.get());
    if (handler.argument == kGlobalName)
      arguments.push_back(PyFunction_GET_GLOBALS(cpython::function_of(frame)));
    for (int slot = first; slot < height; ++slot) arguments.push_back(operand(slot));

    Key key{handler.function.get(), handler.argument == kNumber ? nullptr : arguments[0],
            arguments.back()};
    bool can_settle = arguments.size() <= 2;
    if (can_settle && settled_.contains(key)) return Ref::borrow(Py_None);
    Ref answer = call(handler.function.get(), arguments.data(), arguments.size());
    if (can_settle && answer.get() == Py_True) settled_.insert(key);
    return answer;
  }

  // The handler gets (function, args, kwargs), however this version of CPython lays a call out.
  Ref report_call(const Handler& handler, int first, int height) {
    auto [callee, self] = cpython::callee_at(stack_.back().frame, first);
    stack_.back().callee = callee;
    first += 2;
    if (handler.argument == kCallUnpacked) {
      PyObject* parts[] = {operand(callee), operand(first),
                           first + 1 < height ? operand(first + 1) : missing()};
      return call(handler.function.get(), parts, 3);
    }
    PyObject* names = std::exchange(stack_.back().keywords, nullptr);
    if (handler.argument == kCallWithNames) names = operand(--height);
    int named = height - (names ? PyTuple_GET_SIZE(names) : 0), has_self = self != nullptr;
    Ref args = Ref::steal(PyTuple_New(has_self + named - first)), kwargs = Ref::steal(PyDict_New());
    if (!args || !kwargs) return {};
    for (int slot = first - has_self; slot < named; ++slot) {
      PyTuple_SET_ITEM(args.get(), slot - first + has_self, Py_NewRef(operand(slot)));
    }
    for (int slot = named; slot < height; ++slot) {
      if (PyDict_SetItem(kwargs.get(), PyTuple_GET_ITEM(names, slot - named), operand(slot)) < 0)
        return {};
    }
    PyObject* parts[] = {operand(callee), args.get(), kwargs.get()};
    return call(handler.function.get(), parts, 3);
  }

  bool all_plain(int first, int height) const {
    for (int slot = first; slot < height; ++slot) {
      PyObject* object = operand(slot);
      if (object == missing() || object == Py_None || PyBool_Check(object)) continue;
      bool is_value =
          PyLong_CheckExact(object) || PyFloat_CheckExact(object) || PyUnicode_CheckExact(object);
      if (!is_value || is_tagged(object)) return false;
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
  cpython::Events events_;
  bool paused_ = false, stopped_ = false;
  int uses_ = 0;
  int tracing_depth_ = cpython::tracing_depth();
};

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
  PyObject *listener, *table, *tagged, *find_depths, *opcode, *row;
  if (!PyArg_ParseTuple(args, "OO!O!O", &listener, &PyDict_Type, &table, &PyDict_Type, &tagged,
                        &find_depths))
    return nullptr;
  auto fresh = std::make_unique<Watcher>();
  for (Py_ssize_t position = 0; PyDict_Next(table, &position, &opcode, &row);) {
    Handler& h = fresh->handlers[PyLong_AsLong(opcode) & 255];
    PyObject* function;
    if (!PyArg_ParseTuple(row, "Oiiiiip", &function, &h.argument, &h.operands, &h.per_argument,
                          &h.flag, &h.shift, &h.skips_plain))
      return nullptr;
    h.function = Ref::borrow(function);
  }
  fresh->listener = Ref::borrow(listener);
  fresh->tagged = Ref::borrow(tagged);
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
    const Code* code = watcher->classify(cpython::code_of(frame));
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
