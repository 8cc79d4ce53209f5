// A straight-line list of calls over registers, some of which must give an expected value. Guards,
// plans and effects are all run by it, so that a replay enters no Python frame. See
// replay/routine.py.
#include <algorithm>
#include <cstring>
#include <vector>

#include "cpython.h"
#include "footprint.h"

namespace graphtap {
namespace {

int same_text(PyObject* a, PyObject* b) {
  Ref first = Ref::steal(PyObject_Repr(a)), second = first ? Ref::steal(PyObject_Repr(b)) : Ref();
  return second ? PyObject_RichCompareBool(first.get(), second.get(), Py_EQ) : -1;
}

// Of two equal numpy scalars, which may still differ in the sign of a zero.
int same_bytes(PyObject* a, PyObject* b) {
  Py_buffer first, second;
  if (PyObject_GetBuffer(a, &first, PyBUF_SIMPLE) < 0) return -1;
  int result = -1;
  if (PyObject_GetBuffer(b, &second, PyBUF_SIMPLE) == 0) {
    result = first.len == second.len && std::memcmp(first.buf, second.buf, first.len) == 0;
    PyBuffer_Release(&second);
  }
  PyBuffer_Release(&first);
  return result;
}

// Whether a program could not tell the two apart. Numbers, text and tuples count by value, the rest
// by identity.
int same(PyObject* a, PyObject* b) {
  if (a == b) return 1;
  if (Py_TYPE(a) != Py_TYPE(b)) return 0;
  if (PyFloat_Check(a)) {
    double x = PyFloat_AS_DOUBLE(a), y = PyFloat_AS_DOUBLE(b);
    return std::memcmp(&x, &y, sizeof x) == 0;
  }
  if (PyTuple_Check(a)) {
    int result = PyTuple_GET_SIZE(a) == PyTuple_GET_SIZE(b);
    for (Py_ssize_t i = 0; result == 1 && i < PyTuple_GET_SIZE(a); ++i) {
      result = same(PyTuple_GET_ITEM(a, i), PyTuple_GET_ITEM(b, i));
    }
    return result;
  }
  if (PyLong_CheckExact(a) || PyUnicode_CheckExact(a)) return PyObject_RichCompareBool(a, b, Py_EQ);
  if (PyObject_IS_GC(a) || Py_TYPE(a)->tp_hash == PyObject_HashNotImplemented) return 0;
  if (PyComplex_Check(a)) {
    Py_complex x = PyComplex_AsCComplex(a), y = PyComplex_AsCComplex(b);
    return std::memcmp(&x, &y, sizeof x) == 0;
  }
  if (PyRange_Check(a)) return same_text(a, b);  // range(0) equals range(1, 1)
  int result = PyObject_RichCompareBool(a, b, Py_EQ);
  return result == 1 && PyObject_CheckBuffer(a) && !PyBytes_Check(a) ? same_bytes(a, b) : result;
}

struct Step {
  PyObject* function;  // borrowed, like all that steps refer to: Routine::source owns them
  PyObject* keywords;  // or null
  PyObject* expected;  // or null
  int result;          // a register, or -1
  int first, count,
      released;  // in Routine::operands: `count` arguments, then `released` registers to clear
};

uint64_t word_at(const void* address) {
  uint64_t word;
  std::memcpy(&word, address, sizeof word);
  return word;
}

// Steps that are skipped while one word of memory has a known value: a dict's or a type's version,
// or the field that a guard reads. A model's kernels drive its objects out of the caches, and these
// loads, unlike calls, wait side by side.
struct Group {
  static constexpr uint64_t kZero = 0, kUnknown = ~kZero;
  const void* word = &kZero;
  uint64_t known = kUnknown;
  PyObject* watched = nullptr;  // whose version the word is
  int first = 0, end = 0;       // in Routine::steps
  uint32_t footprint_end = 0;   // how much of Routine::footprint the steps up to its last read
};

// A routine of this many steps, which has not run for this many seconds, prefetches what it read in
// an earlier run. It notes that afresh once in so many such runs.
constexpr size_t kLongRoutine = 256, kGroupsAhead = 48;
constexpr double kColdAfter = 1e-3;
constexpr int kRunsPerFootprint = 64;

// An operand is a register, or the complement of a constant's index.
struct Routine {
  PyObject_HEAD vectorcallfunc vectorcall;
  PyObject* source;
  PyObject* constants;
  PyObject* on_failure;
  std::vector<Step> steps;
  std::vector<Group> groups;
  std::vector<int> operands;
  int inputs, registers, widest, result;
  Footprint footprint;
  double last_run;
  unsigned cold_runs;
};

class Run {
 public:
  explicit Run(Routine& routine) : routine_(routine) {
    size_t size = routine.registers + routine.widest + 1;
    if (size > std::size(small_)) large_.resize(size);
    registers_ = large_.empty() ? small_ : large_.data();
    std::fill_n(registers_, routine.registers, nullptr);
    arguments_ = registers_ + routine.registers + 1;
  }
  ~Run() {
    for (int i = 0; i < routine_.registers; ++i) Py_XDECREF(registers_[i]);
  }

  PyObject* operator()(PyObject* const* inputs) {
    for (int i = 0; i < routine_.inputs; ++i) registers_[i] = Py_NewRef(inputs[i]);
    const bool is_cold = has_gone_cold();
    is_noting_ = is_cold && routine_.cold_runs % kRunsPerFootprint == 0;
    for (size_t position = 0; position < routine_.groups.size(); ++position) {
      if (is_cold) prefetch_for(position + kGroupsAhead);
      Group& group = routine_.groups[position];
      if (const uint64_t now = word_at(group.word); now != group.known) {
        const bool is_version = group.watched && cpython::version_of(group.watched);
        for (int index = group.first; index < group.end; ++index) {
          if (!call(routine_.steps[index])) return fail(index);
        }
        if (is_version) group.known = now;
      }
      if (is_noting_) group.footprint_end = noted_.size();
    }
    if (is_noting_) std::swap(routine_.footprint, noted_);
    routine_.cold_runs += is_cold;
    return Py_NewRef(operand(routine_.result));
  }

 private:
  bool has_gone_cold() {
    if (routine_.steps.size() < kLongRoutine) return false;
    const double before = std::exchange(routine_.last_run, executor::now());
    return routine_.last_run - before > kColdAfter;
  }

  void prefetch_for(size_t position) {
    if (position >= routine_.groups.size()) return;
    const Group& group = routine_.groups[position];
    __builtin_prefetch(group.word);
    routine_.footprint.prefetch(std::exchange(prefetched_, group.footprint_end),
                                group.footprint_end);
  }

  PyObject* operand(int index) const {
    return index >= 0 ? registers_[index] : PyTuple_GET_ITEM(routine_.constants, ~index);
  }

  void note(const Step& step, PyObject* result) {
    noted_.add_bytes(&step, sizeof step);
    const int* operands = routine_.operands.data() + step.first;
    noted_.add_bytes(operands, step.count * sizeof *operands);
    for (int i = 0; i < step.count; ++i) {
      if (operands[i] >= 0) continue;
      noted_.add_bytes(&PyTuple_GET_ITEM(routine_.constants, ~operands[i]), 1);
      if (PyDict_Check(operand(operands[i]))) noted_.add(operand(operands[i]));
    }
    if (step.result >= 0) noted_.add(result);
  }

  bool call(const Step& step) {
    const int* operands = routine_.operands.data() + step.first;
    for (int i = 0; i < step.count; ++i) arguments_[i] = operand(operands[i]);
    size_t positional = step.count - (step.keywords ? PyTuple_GET_SIZE(step.keywords) : 0);
    Ref result = Ref::steal(PyObject_Vectorcall(
        step.function, arguments_, positional | PY_VECTORCALL_ARGUMENTS_OFFSET, step.keywords));
    if (!result || (step.expected && same(result.get(), step.expected) != 1)) return false;
    if (is_noting_) note(step, result.get());
    if (step.result >= 0) Py_XSETREF(registers_[step.result], result.release());
    for (int i = 0; i < step.released; ++i) Py_CLEAR(registers_[operands[step.count + i]]);
    return true;
  }

  // What on_failure(index, exception or None, registers) returns is the routine's result.
  PyObject* fail(Py_ssize_t index) {
    Ref error = take_error();
    Ref registers = Ref::steal(PyList_New(routine_.registers));
    if (!registers) return nullptr;
    for (int i = 0; i < routine_.registers; ++i) {
      PyList_SET_ITEM(registers.get(), i, Py_NewRef(registers_[i] ? registers_[i] : missing()));
    }
    return PyObject_CallFunction(routine_.on_failure, "nOO", index, error ? error.get() : Py_None,
                                 registers.get());
  }

  Routine& routine_;
  PyObject* small_[128];
  std::vector<PyObject*> large_;
  PyObject **registers_, **arguments_;
  bool is_noting_ = false;
  Footprint noted_;
  size_t prefetched_ = 0;
};

PyObject* call_routine(PyObject* self, PyObject* const* args, size_t flags, PyObject* keywords) {
  auto& routine = *reinterpret_cast<Routine*>(self);
  if (keywords || PyVectorcall_NARGS(flags) != routine.inputs) {
    return PyErr_Format(PyExc_TypeError, "this routine takes %d positional arguments",
                        routine.inputs);
  }
  return Run(routine)(args);
}

bool append_operands(Routine& routine, PyObject* indices) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(indices); ++i) {
    routine.operands.push_back(PyLong_AsLong(PyTuple_GET_ITEM(indices, i)));
  }
  return !PyErr_Occurred();
}

// A row is (function, operands, keywords, result, released, (expected,) or ()).
bool append_step(Routine& routine, PyObject* row) {
  Step& step = routine.steps.emplace_back();
  PyObject *operands, *released, *expected;
  if (!PyArg_ParseTuple(row, "OO!O!iO!O!", &step.function, &PyTuple_Type, &operands, &PyTuple_Type,
                        &step.keywords, &step.result, &PyTuple_Type, &released, &PyTuple_Type,
                        &expected))
    return false;
  if (PyTuple_GET_SIZE(step.keywords) == 0) step.keywords = nullptr;
  if (PyTuple_GET_SIZE(expected)) step.expected = PyTuple_GET_ITEM(expected, 0);
  step.first = routine.operands.size();
  step.count = PyTuple_GET_SIZE(operands);
  step.released = PyTuple_GET_SIZE(released);
  routine.widest = std::max(routine.widest, step.count);
  return append_operands(routine, operands) && append_operands(routine, released);
}

// If all that a step does is to compare a field of a constant with a constant, that field.
Field field_checked_by(const Routine& routine, const Step& step) {
  const bool only_checks = step.count == 1 && !step.keywords && step.expected && step.result < 0;
  const int operand = only_checks ? routine.operands[step.first] : 0;
  return operand < 0 ? field_behind(step.function, PyTuple_GET_ITEM(routine.constants, ~operand),
                                    step.expected)
                     : Field{};
}

// A group is (rows, watched or None).
bool append_group(Routine& routine, PyObject* description) {
  PyObject *rows, *watched;
  if (!PyArg_ParseTuple(description, "O!O", &PyTuple_Type, &rows, &watched)) return false;
  Group& group = routine.groups.emplace_back();
  group.first = routine.steps.size();
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(rows); ++i) {
    if (!append_step(routine, PyTuple_GET_ITEM(rows, i))) return false;
  }
  group.end = routine.steps.size();
  const Field field =
      group.end == group.first + 1 ? field_checked_by(routine, routine.steps.back()) : Field{};
  if (watched != Py_None) {
    cpython::track(watched);
    group.watched = watched;
    group.word = cpython::version_word(watched);
  } else if (field.address) {
    group.word = field.address;
    group.known = reinterpret_cast<uintptr_t>(field.content);
  }
  return true;
}

PyObject* new_routine(PyTypeObject* type, PyObject* args, PyObject*) {
  Ref self = Ref::steal(type->tp_alloc(type, 0));
  if (!self) return nullptr;
  auto& routine = *reinterpret_cast<Routine*>(self.get());
  new (&routine.steps) std::vector<Step>;
  new (&routine.groups) std::vector<Group>;
  new (&routine.operands) std::vector<int>;
  new (&routine.footprint) Footprint;
  routine.vectorcall = call_routine;
  routine.source = Py_NewRef(args);
  PyObject* groups;
  if (!PyArg_ParseTuple(args, "O!O!iiiO", &PyTuple_Type, &groups, &PyTuple_Type, &routine.constants,
                        &routine.inputs, &routine.registers, &routine.result, &routine.on_failure))
    return nullptr;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(groups); ++i) {
    if (!append_group(routine, PyTuple_GET_ITEM(groups, i))) return nullptr;
  }
  return self.release();
}

int traverse_routine(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  Py_VISIT(reinterpret_cast<Routine*>(self)->source);
  return 0;
}

void delete_routine(PyObject* self) {
  auto& routine = *reinterpret_cast<Routine*>(self);
  PyObject_GC_UnTrack(self);
  routine.steps.~vector();
  routine.groups.~vector();
  routine.operands.~vector();
  routine.footprint.~Footprint();
  Py_CLEAR(routine.source);
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

PyObject* same_function(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "same() takes two arguments");
  int result = same(args[0], args[1]);
  return result < 0 ? nullptr : PyBool_FromLong(result);
}

}  // namespace

int add_routine(PyObject* module) {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, sizeof(PyObject), READONLY, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_routine)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(delete_routine)},
                                {Py_tp_traverse, reinterpret_cast<void*>(traverse_routine)},
                                {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_members, members},
                                {}};
  static PyType_Spec spec = {"graphtap._C.Routine", sizeof(Routine), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL |
                                 Py_TPFLAGS_IMMUTABLETYPE,
                             slots};
  static PyMethodDef functions[] = {{"same", as_method(same_function), METH_FASTCALL, nullptr}, {}};
  Ref type = Ref::steal(PyType_FromSpec(&spec));
  if (!type || PyModule_AddObjectRef(module, "Routine", type.get()) < 0) return -1;
  return PyModule_AddFunctions(module, functions);
}

}  // namespace graphtap
