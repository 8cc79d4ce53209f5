// Every private detail of CPython that the extension relies on. frames/cpython.py is its Python half.
#pragma once

#include "module.h"

#if PY_MINOR_VERSION != 11 || defined(Py_GIL_DISABLED)
#error "graphtap supports CPython 3.11"
#endif

#include <frameobject.h>
#include <opcode.h>
#include <structmember.h>
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE

#include <cstdint>
#include <span>

namespace graphtap::cpython {

using Frame = _PyInterpreterFrame;
using Evaluator = _PyFrameEvalFunction;

inline Evaluator default_evaluator() { return _PyEval_EvalFrameDefault; }
inline Evaluator evaluator() { return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()); }
inline void set_evaluator(Evaluator function) {
  _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), function);
}

inline Frame* current_frame() { return PyThreadState_Get()->cframe->current_frame; }
inline Frame* frame_of(PyFrameObject* object) { return object->f_frame; }
inline Frame* caller_of(Frame* frame) { return frame->previous; }
inline PyCodeObject* code_of(Frame* frame) { return frame->f_code; }
inline PyObject* function_of(Frame* frame) { return reinterpret_cast<PyObject*>(frame->f_func); }
inline bool is_resuming(Frame* frame) { return frame->owner != FRAME_OWNED_BY_THREAD; }

// The byte offset of the instruction that is running.
inline int offset_of(Frame* frame) { return _PyInterpreterFrame_LASTI(frame) * sizeof(_Py_CODEUNIT); }

// Locals and cells, then the value stack. Slots may be null. The stack's height is known only during an event.
inline std::span<PyObject*> slots_of(Frame* frame) { return {frame->localsplus, static_cast<size_t>(frame->stacktop)}; }
inline PyObject* slot_of(Frame* frame, int index) { return frame->localsplus[index]; }

// Of a frame that has not started: one item a parameter, with *args and **kwargs last.
inline Ref arguments_of(Frame* frame) {
  PyCodeObject* code = code_of(frame);
  int count = code->co_argcount + code->co_kwonlyargcount + !!(code->co_flags & CO_VARARGS) +
              !!(code->co_flags & CO_VARKEYWORDS);
  Ref arguments = Ref::steal(PyTuple_New(count));
  for (int i = 0; arguments && i < count; ++i) PyTuple_SET_ITEM(arguments.get(), i, Py_NewRef(frame->localsplus[i]));
  return arguments;
}

struct Instruction {
  int opcode, argument;
};

// `bytecode` is the unspecialised form. An event comes for EXTENDED_ARG, and none for the instruction that it extends.
inline Instruction decode(PyObject* bytecode, int offset) {
  auto* at = reinterpret_cast<const unsigned char*>(PyBytes_AS_STRING(bytecode)) + offset;
  int argument = at[1];
  while (at[0] == EXTENDED_ARG) at += 2, argument = argument << 8 | at[1];
  return {at[0], argument};
}

struct Tracer {
  Py_tracefunc function = nullptr;
  Ref argument;
};

inline Tracer tracer() {
  PyThreadState* thread = PyThreadState_Get();
  return {thread->c_tracefunc, Ref::borrow(thread->c_traceobj)};
}
inline int tracing_depth() { return PyThreadState_Get()->tracing; }  // above 0, no trace events come
inline void ask_for_events(PyFrameObject* object, bool instructions, bool lines) {
  object->f_trace_opcodes = instructions;
  object->f_trace_lines = lines;
}

// Changes whenever the dict or type does. Zero means unknown.
inline uint64_t version_of(PyObject* object) {
  if (PyDict_Check(object)) return reinterpret_cast<PyDictObject*>(object)->ma_version_tag;
  auto* type = reinterpret_cast<PyTypeObject*>(object);
  return PyType_HasFeature(type, Py_TPFLAGS_VALID_VERSION_TAG) ? type->tp_version_tag : 0;
}

// Borrowed, and null with no exception if absent.
inline PyObject* lookup(PyTypeObject* type, PyObject* name) { return _PyType_Lookup(type, name); }
inline bool has_instance_dict(PyTypeObject* type) { return type->tp_dictoffset != 0; }

// An int equal to `number` that is no other object, even where CPython keeps a shared one.
inline Ref copy_int(PyObject* number) {
  Py_ssize_t size = Py_SIZE(number), digits = size < 0 ? -size : size;
  PyLongObject* copy = _PyLong_New(digits);
  if (!copy) return {};
  copy->ob_digit[0] = 0;
  for (Py_ssize_t i = 0; i < digits; ++i) copy->ob_digit[i] = reinterpret_cast<PyLongObject*>(number)->ob_digit[i];
  Py_SET_SIZE(copy, size);
  return Ref::steal(reinterpret_cast<PyObject*>(copy));
}

}  // namespace graphtap::cpython
