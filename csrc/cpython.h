// Every private detail of CPython that the extension relies on, for 3.11 to 3.14. frames/cpython.py
// is its Python half, and frames/probe.py checks both.
#pragma once

#include "module.h"

#if PY_MINOR_VERSION < 11 || PY_MINOR_VERSION > 14 || defined(Py_GIL_DISABLED)
#error "graphtap needs CPython 3.11 to 3.14, with the GIL"
#endif

#include <frameobject.h>
#include <opcode.h>
#include <structmember.h>
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#if PY_MINOR_VERSION >= 14
#include <internal/pycore_interpframe.h>
#endif
#undef Py_BUILD_CORE
#pragma GCC diagnostic pop

#include <cstdint>
#include <cstdlib>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#if PY_MINOR_VERSION >= 13
extern "C" void _PyEval_FrameClearAndPop(PyThreadState*, _PyInterpreterFrame*);
#endif

namespace graphtap::cpython {

constexpr int kMinor = PY_MINOR_VERSION;

// Frames

using Frame = _PyInterpreterFrame;
using Evaluator = _PyFrameEvalFunction;

inline Evaluator default_evaluator() { return _PyEval_EvalFrameDefault; }
inline Evaluator evaluator() {
  return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get());
}
inline void set_evaluator(Evaluator function) {
  _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), function);
}

#if PY_MINOR_VERSION <= 12
inline Frame* current_frame() { return PyThreadState_Get()->cframe->current_frame; }
inline PyCodeObject* code_of(Frame* frame) { return frame->f_code; }
#else
inline Frame* current_frame() { return PyThreadState_Get()->current_frame; }
inline PyCodeObject* code_of(Frame* frame) { return _PyFrame_GetCode(frame); }
#endif
inline Frame* frame_of(PyFrameObject* object) { return object->f_frame; }
inline Frame* caller_of(Frame* frame) { return frame->previous; }
inline bool is_resuming(Frame* frame) { return frame->owner != FRAME_OWNED_BY_THREAD; }
inline bool is_shim(Frame* frame) {
  return _PyFrame_IsIncomplete(frame);
}  // the interpreter's own, or not yet started

// The byte offset of the instruction that is running.
inline int offset_of(Frame* frame) {
  return _PyInterpreterFrame_LASTI(frame) * sizeof(_Py_CODEUNIT);
}

// Slots are the locals and cells, then the value stack. They may be null.
#if PY_MINOR_VERSION <= 13
inline PyObject* slot_of(Frame* frame, int index) { return frame->localsplus[index]; }
inline void set_slot(Frame* frame, int index, Ref object) {
  Py_XSETREF(frame->localsplus[index], object.release());
}
#else
inline PyObject* slot_of(Frame* frame, int index) {
  _PyStackRef slot = frame->localsplus[index];
  return PyStackRef_IsNull(slot) || PyStackRef_IsTaggedInt(slot)
             ? nullptr
             : PyStackRef_AsPyObjectBorrow(slot);
}
inline void set_slot(Frame* frame, int index, Ref object) {
  _PyStackRef old =
      std::exchange(frame->localsplus[index], PyStackRef_FromPyObjectSteal(object.release()));
  PyStackRef_XCLOSE(old);
}
#endif

#if PY_MINOR_VERSION == 11
inline PyObject* function_of(Frame* frame) { return reinterpret_cast<PyObject*>(frame->f_func); }
#elif PY_MINOR_VERSION <= 13
inline PyObject* function_of(Frame* frame) { return frame->f_funcobj; }
#else
inline PyObject* function_of(Frame* frame) { return PyStackRef_AsPyObjectBorrow(frame->f_funcobj); }
#endif

// The number of slots in use, during an event. 3.12 and 3.13 keep it in a register, so there it is
// looked up in `depths`, which has the stack's depth before each instruction.
constexpr bool kNeedsDepths = kMinor == 12 || kMinor == 13;
inline int height_of(Frame* frame, [[maybe_unused]] PyObject* depths) {
#if PY_MINOR_VERSION == 11
  return frame->stacktop;
#elif PY_MINOR_VERSION <= 13
  return code_of(frame)->co_nlocalsplus +
         PyLong_AsLong(PyTuple_GET_ITEM(depths, offset_of(frame) / 2));
#else
  return frame->stackpointer - frame->localsplus;
#endif
}

// Of a frame that has not started: one item a parameter, with *args and **kwargs last.
inline Ref arguments_of(Frame* frame) {
  PyCodeObject* code = code_of(frame);
  int count = code->co_argcount + code->co_kwonlyargcount + !!(code->co_flags & CO_VARARGS) +
              !!(code->co_flags & CO_VARKEYWORDS);
  Ref arguments = Ref::steal(PyTuple_New(count));
  for (int i = 0; arguments && i < count; ++i)
    PyTuple_SET_ITEM(arguments.get(), i, Py_NewRef(slot_of(frame, i)));
  return arguments;
}

// Ends a new frame that will not be run. In 3.11 its caller does that.
inline void discard([[maybe_unused]] PyThreadState* thread, [[maybe_unused]] Frame* frame) {
#if PY_MINOR_VERSION == 12
  SavedError saved;
  PyThreadState_EnterTracing(thread);
  PyErr_SetNone(PyExc_GeneratorExit);  // nothing exported pops a frame, but CPython does when one
                                       // is thrown into
  _PyEval_EvalFrameDefault(thread, frame, 1);
  PyErr_Clear();
  PyThreadState_LeaveTracing(thread);
#elif PY_MINOR_VERSION >= 13
  SavedError saved;
  _PyEval_FrameClearAndPop(thread, frame);
#endif
}

// Under a hook each Python call enters the interpreter anew, and 3.12 and 3.13 count that against a
// small limit on C recursion. The hook measures the stack itself, and gives back what the entry
// costs.
inline void credit_recursion([[maybe_unused]] PyThreadState* thread, [[maybe_unused]] int calls) {
#if PY_MINOR_VERSION == 12 || PY_MINOR_VERSION == 13
  thread->c_recursion_remaining += 3 * calls;
#endif
}

// 3.14 measures the C stack itself, and from 3.14.1 on can be told that it has moved.
constexpr bool kCanMoveStack = kMinor < 14 || PY_VERSION_HEX >= 0x030E0100;
inline void set_stack([[maybe_unused]] void* end, [[maybe_unused]] size_t size) {
#if PY_VERSION_HEX >= 0x030E0100
  PyUnstable_ThreadState_SetStackProtection(PyThreadState_Get(), end, size);
#endif
}

// How many more frames the recursion limit allows. 3.11 also counts calls of C functions:
// `kCallCost` is the most that one takes.
constexpr int kCallCost = kMinor == 11;
#if PY_MINOR_VERSION == 11
inline int& frames_left(PyThreadState* thread) { return thread->recursion_remaining; }
inline int depth_of(PyThreadState* thread) { return thread->recursion_limit - frames_left(thread); }
#else
inline int& frames_left(PyThreadState* thread) { return thread->py_recursion_remaining; }
inline int depth_of(PyThreadState* thread) {
  return thread->py_recursion_limit - frames_left(thread);
}
#endif

// Instructions

struct Instruction {
  int opcode, argument;
};

// `bytecode` is the unspecialised form. In 3.11 the event comes for EXTENDED_ARG, and none for what
// it extends.
inline Instruction decode(PyObject* bytecode, int offset) {
  auto* first = reinterpret_cast<const unsigned char*>(PyBytes_AS_STRING(bytecode));
  auto* at = first + offset;
  while (kMinor == 11 && at[0] == EXTENDED_ARG) at += 2;
  Instruction found{at[0], at[1]};
  for (int shift = 8; at > first && at[-2] == EXTENDED_ARG; at -= 2, shift += 8)
    found.argument |= at[-1] << shift;
  return found;
}

// Two slots lie under a call's arguments: the callable, and either a first argument or null.
struct Callee {
  int slot;
  PyObject* self;
};
inline Callee callee_at(Frame* frame, int slot) {
  if (kMinor <= 12 && !slot_of(frame, slot)) return {slot + 1, nullptr};
  return {slot, slot_of(frame, slot + 1)};
}

// Events

// The watcher defines these. The last two are about the followed frame, and return -1 to raise an
// exception in the program.
bool is_followed(Frame* frame);
int on_instruction();
int on_raise(PyObject* error);

inline int tracing_depth() { return PyThreadState_Get()->tracing; }  // above 0, no events come

// One watcher's source of events: for each code object that is added, from `begin` to `end`.
#if PY_MINOR_VERSION == 11
// A thread has one trace function, so ours displaces a debugger's, and passes its events on.
class Events {
 public:
  bool add(PyCodeObject*) { return true; }

  void begin() {
    outer_ = std::exchange(innermost_, this);
    displace();
  }

  void end() {
    innermost_ = outer_;
    // If the program started a debugger meanwhile, that one stays.
    if (PyThreadState_Get()->c_tracefunc == trace) PyEval_SetTrace(function_, argument_.get());
  }

 private:
  static int trace(PyObject*, PyFrameObject* object, int what, PyObject* detail) {
    Events* owner = innermost_;
    while (owner && owner->function_ == trace) owner = owner->outer_;
    Py_tracefunc displaced = owner ? owner->function_ : nullptr;
    if (is_followed(object->f_frame)) {
      if (what == PyTrace_OPCODE) return on_instruction();
      if (what == PyTrace_CALL)
        object->f_trace_opcodes = true, object->f_trace_lines = displaced != nullptr;
      if (what == PyTrace_RETURN) object->f_trace_opcodes = false, object->f_trace_lines = true;
      if (what == PyTrace_EXCEPTION) {
        PyException_SetTraceback(PyTuple_GET_ITEM(detail, 1),
                                 PyTuple_GET_ITEM(detail, 2));  // as later versions do
        if (on_raise(PyTuple_GET_ITEM(detail, 1)) < 0) return -1;
      }
    }
    if (!displaced) return 0;
    int status = displaced(owner->argument_.get(), object, what, detail);
    if (PyThreadState_Get()->c_tracefunc != trace)
      owner->displace();  // as a debugger's `continue` does
    return status;
  }

  void displace() {
    SavedError saved;
    PyThreadState* thread = PyThreadState_Get();
    function_ = thread->c_tracefunc;
    argument_ = Ref::borrow(thread->c_traceobj);
    PyEval_SetTrace(trace, argument_.get());
  }

  inline static thread_local Events* innermost_ = nullptr;
  Events* outer_ = nullptr;
  Py_tracefunc function_ = nullptr;
  Ref argument_;
};
#else
// sys.monitoring serves all threads at once, so the tool id and each code object's events are
// counted.
class Events {
 public:
  Events() = default;
  Events(const Events&) = delete;
  ~Events() {
    SavedError saved;
    for (const Ref& code : codes_) {
      if (--users_[code.get()] > 0) continue;
      users_.erase(code.get());
      monitoring("set_local_events", "iOi", tool_, code.get(), 0);
    }
    if (!codes_.empty() && users_.empty()) {
      monitoring("set_events", "ii", tool_, 0);
      monitoring("free_tool_id", "i", std::exchange(tool_, -1));
    }
    PyErr_Clear();
  }

  bool add(PyCodeObject* code) {
    if (tool_ < 0 && !claim_tool()) return false;
    PyObject* object = codes_.emplace_back(Ref::borrow(reinterpret_cast<PyObject*>(code))).get();
    return ++users_[object] > 1 ||
           monitoring("set_local_events", "iOi", tool_, object, kInstruction);
  }

  void begin() {}
  void end() {}

 private:
  static constexpr int kInstruction = 1 << 6, kRaise = 1 << (kMinor >= 14 ? 11 : 10);

  template <typename... Arguments>
  static bool monitoring(const char* name, const char* format, Arguments... arguments) {
    return bool(
        Ref::steal(PyObject_CallMethod(PySys_GetObject("monitoring"), name, format, arguments...)));
  }

  // Debuggers, coverage and profilers have ids 0 to 2 by convention.
  static bool claim_tool() {
    static PyMethodDef callbacks[] = {
        {"instruction", as_method(instruction), METH_FASTCALL, nullptr},
        {"raised", as_method(raised), METH_FASTCALL, nullptr}};
    for (int tool : {4, 3, 5}) {
      if (monitoring("use_tool_id", "is", tool, "graphtap")) {
        tool_ = tool;
        return monitoring("register_callback", "iiN", tool, kInstruction,
                          PyCFunction_New(callbacks, nullptr)) &&
               monitoring("register_callback", "iiN", tool, kRaise,
                          PyCFunction_New(callbacks + 1, nullptr)) &&
               monitoring("set_events", "ii", tool, kRaise);
      }
      PyErr_Clear();
    }
    PyErr_SetString(PyExc_RuntimeError, "other tools hold all the ids of sys.monitoring");
    return false;
  }

  static PyObject* instruction(PyObject*, PyObject* const*, Py_ssize_t) {
    return is_followed(current_frame()) && on_instruction() < 0 ? nullptr : Py_NewRef(Py_None);
  }

  static PyObject* raised(PyObject*, PyObject* const* args, Py_ssize_t) {
    return is_followed(current_frame()) && on_raise(args[2]) < 0 ? nullptr : Py_NewRef(Py_None);
  }

  inline static int tool_ = -1;
  inline static auto& users_ = *new std::unordered_map<PyObject*, int>;
  std::vector<Ref> codes_;
};
#endif

// Objects

// A version changes whenever its dict or type does, or the size of its set. Zero means unknown.
// `track` is called once beforehand.
#if PY_MINOR_VERSION == 11
inline void track(PyObject*) {}
inline uint64_t& changes_of(PyObject* dict) {
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
}
inline uint64_t dict_version(PyObject* dict) { return changes_of(dict); }
#else
// Dicts share these counters, which costs a needless check now and then.
inline uint64_t& changes_of(PyObject* dict) {
  static uint64_t changes[1 << 12];
  return changes[reinterpret_cast<uintptr_t>(dict) * 0x9E3779B97F4A7C15 >> 52];
}
// One event announces a clear(), which may then take the items out one by one and run finalisers in
// between.
inline auto& dicts_being_cleared() {
  static auto& dicts = *new std::unordered_set<PyObject*>;
  return dicts;
}
inline int on_dict_event(PyDict_WatchEvent event, PyObject* dict, PyObject*, PyObject*) {
  ++changes_of(dict);
  if (event == PyDict_EVENT_CLEARED) {
    dicts_being_cleared().insert(dict);
  } else if (event == PyDict_EVENT_DEALLOCATED || PyDict_GET_SIZE(dict) == 0) {
    dicts_being_cleared().erase(dict);
  }
  return 0;
}
inline int dict_watcher() {
  static int id = [] {
    int given = PyDict_AddWatcher(on_dict_event);
    if (given < 0) PyErr_Clear();
    return given;
  }();
  return id;
}
inline void track(PyObject* object) {
  if (PyDict_Check(object) && dict_watcher() >= 0) PyDict_Watch(dict_watcher(), object);
}
inline uint64_t dict_version(PyObject* dict) {
  const bool is_half_cleared = PyDict_GET_SIZE(dict) && dicts_being_cleared().contains(dict);
  return dict_watcher() < 0 || is_half_cleared ? 0 : changes_of(dict) + 1;
}
#endif

inline uint64_t version_of(PyObject* object) {
  if (PyDict_Check(object)) return dict_version(object);
  if (PySet_Check(object)) return PySet_GET_SIZE(object) + 1;
  auto* type = reinterpret_cast<PyTypeObject*>(object);
  return kMinor >= 13 || PyType_HasFeature(type, Py_TPFLAGS_VALID_VERSION_TAG)
             ? type->tp_version_tag
             : 0;
}

// Eight bytes that change with the version. Padding follows a type's tag, which a change sets to
// zero.
inline const void* version_word(PyObject* object) {
  static_assert(offsetof(PyTypeObject, tp_finalize) - offsetof(PyTypeObject, tp_version_tag) ==
                sizeof(uint64_t));
  if (PyDict_Check(object)) return &changes_of(object);
  if (PySet_Check(object)) return &reinterpret_cast<PySetObject*>(object)->used;
  return &reinterpret_cast<PyTypeObject*>(object)->tp_version_tag;
}

// Where an object keeps its __dict__, for as long as it lives. Or null.
inline PyObject** dict_field(PyObject* object) { return _PyObject_GetDictPtr(object); }

// Borrowed, and null with no exception if absent.
inline PyObject* lookup(PyTypeObject* type, PyObject* name) { return _PyType_Lookup(type, name); }
inline bool has_instance_dict(PyTypeObject* type) {
  return type->tp_dictoffset != 0 || PyType_HasFeature(type, Py_TPFLAGS_MANAGED_DICT);
}

// An int equal to `number` that is no other object, even where CPython keeps a shared one.
inline Ref copy_int(PyObject* number) {
  constexpr long kUnshared = 1 << 20;
  int overflow;
  long value = PyLong_AsLongAndOverflow(number, &overflow);
  if (overflow || value <= -kUnshared || value >= kUnshared)
    return Ref::steal(PyNumber_Add(number, Py_False));
  Ref copy = Ref::steal(PyLong_FromLong(value < 0 ? -kUnshared : kUnshared));
  if (!copy) return copy;
  auto* digits = reinterpret_cast<PyLongObject*>(copy.get());
#if PY_MINOR_VERSION == 11
  digits->ob_digit[0] = std::labs(value);
  if (!value) Py_SET_SIZE(digits, 0);
#else
  digits->long_value.ob_digit[0] = std::labs(value);
  if (!value) digits->long_value.lv_tag = 1;  // no digits, and the sign of zero
#endif
  return copy;
}

}  // namespace graphtap::cpython
