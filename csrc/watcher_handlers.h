// Turns an instruction and its operands into a call of a handler, unless it cannot matter.
#pragma once

#include <array>
#include <set>
#include <tuple>
#include <vector>

#include "cpython.h"

namespace graphtap {

using cpython::Frame;

struct WatchedCode {
  Ref code, bytecode, depths;
  long interest = 0;
};

// A running frame whose instructions are watched.
struct Activation {
  Frame* frame;
  const WatchedCode* code;
  Ref pending;                   // wants the result of the instruction that is running
  PyObject* keywords = nullptr;  // of the next call, where an instruction of their own names them
  int height = 0;                // during an event: how many slots are in use
  int callee = 0;                // during a call's event: the slot that holds the callable
  bool heard = false;

  PyObject* operand(int slot) const {
    PyObject* found = cpython::slot_of(frame, slot);
    return found ? found : missing();
  }
};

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

class Handlers {
 public:
  // `table` has a row for each opcode. The keys of the dict `tagged` are the ids of the numbers and
  // strings that are not plain.
  bool read(PyObject* table, PyObject* tagged) {
    PyObject *opcode, *row, *function;
    for (Py_ssize_t position = 0; PyDict_Next(table, &position, &opcode, &row);) {
      Handler& h = by_opcode_[PyLong_AsLong(opcode) & 255];
      if (!PyArg_ParseTuple(row, "Oiiiiip", &function, &h.argument, &h.operands, &h.per_argument,
                            &h.flag, &h.shift, &h.skips_plain))
        return false;
      h.function = Ref::borrow(function);
    }
    tagged_ = Ref::borrow(tagged);
    return true;
  }

  // The answer to the instruction that is about to run, or None if no handler was asked. The
  // handler runs in `call(function, arguments, count)`, after which `at` may have moved.
  Ref dispatch(Activation& at, auto call) {
    auto [opcode, number] = cpython::decode(at.code->bytecode.get(), cpython::offset_of(at.frame));
    const Handler& handler = by_opcode_[opcode];
    if (!handler.function) return Ref::borrow(Py_None);
    const int units = handler.flag ? !!(number & handler.flag) : number;
    const int first = at.height - handler.operands - handler.per_argument * units;
    if (handler.skips_plain && all_plain(at, first)) return Ref::borrow(Py_None);
    if (handler.argument == kKeywords) {
      at.keywords = PyTuple_GET_ITEM(cpython::code_of(at.frame)->co_consts, number);
      return Ref::borrow(Py_None);
    }
    if (handler.argument >= kCall) return report_call(handler, at, first, call);
    return report(handler, at, number >> handler.shift, first, call);
  }

 private:
  Ref report(const Handler& handler, const Activation& at, int number, int first, auto call) {
    Frame* frame = at.frame;
    Ref argument = handler.argument == kNumber ? Ref::steal(PyLong_FromLong(number))
                   : handler.argument == kSlot
                       ? Ref::borrow(at.operand(number))
                       : Ref::borrow(PyTuple_GET_ITEM(cpython::code_of(frame)->co_names, number));
    if (!argument) return {};
    std::vector<PyObject*>& arguments = arguments_;
    arguments.assign(1, argument.get());
    if (handler.argument == kGlobalName)
      arguments.push_back(PyFunction_GET_GLOBALS(cpython::function_of(frame)));
    for (int slot = first; slot < at.height; ++slot) arguments.push_back(at.operand(slot));

    Key key{handler.function.get(), handler.argument == kNumber ? nullptr : arguments[0],
            arguments.back()};
    bool can_settle = arguments.size() <= 2;
    if (can_settle && settled_.contains(key)) return Ref::borrow(Py_None);
    Ref answer = call(handler.function.get(), arguments.data(), arguments.size());
    if (can_settle && answer.get() == Py_True) settled_.insert(key);
    return answer;
  }

  // The handler gets (function, args, kwargs), however this version of CPython lays a call out.
  Ref report_call(const Handler& handler, Activation& at, int first, auto call) {
    int height = at.height;
    auto [callee, self] = cpython::callee_at(at.frame, first);
    at.callee = callee;
    first += 2;
    if (handler.argument == kCallUnpacked) {
      PyObject* parts[] = {at.operand(callee), at.operand(first),
                           first + 1 < height ? at.operand(first + 1) : missing()};
      return call(handler.function.get(), parts, 3);
    }
    PyObject* names = std::exchange(at.keywords, nullptr);
    if (handler.argument == kCallWithNames) names = at.operand(--height);
    int named = height - (names ? PyTuple_GET_SIZE(names) : 0), has_self = self != nullptr;
    Ref args = Ref::steal(PyTuple_New(has_self + named - first)), kwargs = Ref::steal(PyDict_New());
    if (!args || !kwargs) return {};
    for (int slot = first - has_self; slot < named; ++slot) {
      PyTuple_SET_ITEM(args.get(), slot - first + has_self, Py_NewRef(at.operand(slot)));
    }
    for (int slot = named; slot < height; ++slot) {
      if (PyDict_SetItem(kwargs.get(), PyTuple_GET_ITEM(names, slot - named), at.operand(slot)) < 0)
        return {};
    }
    PyObject* parts[] = {at.operand(callee), args.get(), kwargs.get()};
    return call(handler.function.get(), parts, 3);
  }

  bool all_plain(const Activation& at, int first) const {
    for (int slot = first; slot < at.height; ++slot) {
      PyObject* object = at.operand(slot);
      if (object == missing() || object == Py_None || PyBool_Check(object)) continue;
      bool is_value =
          PyLong_CheckExact(object) || PyFloat_CheckExact(object) || PyUnicode_CheckExact(object);
      if (!is_value || is_tagged(object)) return false;
    }
    return true;
  }

  bool is_tagged(PyObject* object) const {
    if (PyDict_GET_SIZE(tagged_.get()) == 0) return false;
    Ref id = Ref::steal(PyLong_FromVoidPtr(object));
    return !id || PyDict_Contains(tagged_.get(), id.get());
  }

  using Key = std::tuple<PyObject*, PyObject*, PyObject*>;
  std::array<Handler, 256> by_opcode_;
  Ref tagged_;
  std::set<Key> settled_;  // the events whose handlers need not hear of them again
  std::vector<PyObject*> arguments_;
};

}  // namespace graphtap
