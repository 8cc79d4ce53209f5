// LinkedPlan, the callable that graphtap/compiler/link.py makes of a plan.
#include "executor.h"

#include <structmember.h>

#include <new>
#include <string_view>

#include "executor_invocation.h"

namespace graphtap::executor {
namespace {

// In the order of Op.
constexpr std::string_view kOpNames[] = {
    "fold", "pointer", "mutable_pointer", "size",  "stride", "int",   "float", "add",  "mul",
    "div",  "max",     "arena",           "apart", "box",    "list",  "tuple", "item", "call",
    "view", "conform", "record",          "free",  "kernel", "return"};

struct LinkedPlan {
  PyObject_HEAD vectorcallfunc vectorcall;
  PyObject *statics, *fallback, *labels, *source;
  Code* code;
};

PyObject* run(LinkedPlan* plan, PyObject* const* inputs, Py_ssize_t count, double* seconds) {
  if (count != plan->code->inputs) {
    return PyErr_Format(PyExc_TypeError, "the plan takes %zd inputs, not %zd", plan->code->inputs,
                        count);
  }
  try {
    Ref records;
    {
      Invocation invocation(*plan->code, plan->statics, inputs);
      if (invocation.run(seconds) != Invocation::kFallBack) return invocation.result.release();
      records = invocation.records ? invocation.records : Ref::steal(PyDict_New());
    }
    std::vector<PyObject*> arguments(inputs, inputs + count);
    arguments.push_back(records.get());
    return records
               ? PyObject_Vectorcall(plan->fallback, arguments.data(), arguments.size(), nullptr)
               : nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

PyObject* call_plan(PyObject* self, PyObject* const* inputs, size_t flags, PyObject* keywords) {
  auto* plan = reinterpret_cast<LinkedPlan*>(self);
  const Py_ssize_t count = PyVectorcall_NARGS(flags);
  if (keywords && PyTuple_GET_SIZE(keywords))
    return PyErr_Format(PyExc_TypeError, "a plan takes no keywords");
  if (plan->code->calls_aten) {
    const Ref autocast = Ref::steal(PyObject_CallNoArgs(torch.autocast_enabled));
    if (!autocast) return nullptr;
    if (autocast.get() == Py_True) {
      const Ref bound = Ref::steal(PyMethod_New(torch.without_autocast, self));
      return bound ? PyObject_Vectorcall(bound.get(), inputs, count, nullptr) : nullptr;
    }
  }
  return run(plan, inputs, count, nullptr);
}

// Time that unlabelled instructions take, such as allocation, counts towards the next step.
PyObject* profile(LinkedPlan* plan, PyObject* const* inputs, Py_ssize_t count) {
  std::vector<double> seconds(plan->code->instructions.size());
  if (!Ref::steal(run(plan, inputs, count, seconds.data()))) return nullptr;
  Ref rows = Ref::steal(PyList_New(0));
  double pending = 0;
  for (size_t i = 0; rows && i < seconds.size(); ++i) {
    PyObject* label = PyList_GET_ITEM(plan->labels, i);
    pending += seconds[i];
    if (PyUnicode_GET_LENGTH(label) == 0) continue;
    const Ref row = Ref::steal(Py_BuildValue("Od", label, std::exchange(pending, 0)));
    if (!row || PyList_Append(rows.get(), row.get()) < 0) return nullptr;
  }
  return rows.release();
}

PyObject* listing(LinkedPlan* plan) {
  const Ref separator = Ref::steal(PyUnicode_FromString("\n"));
  const Ref lines = Ref::steal(PyObject_CallFunctionObjArgs(
      reinterpret_cast<PyObject*>(&PyFilter_Type), Py_None, plan->labels, nullptr));
  return separator && lines ? PyUnicode_Join(separator.get(), lines.get()) : nullptr;
}

template <typename Number>
bool extend(std::vector<Number>& numbers, PyObject* list) {
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); ++i)
    numbers.push_back(PyLong_AsLongLong(PyList_GET_ITEM(list, i)));
  return !PyErr_Occurred();
}

bool read_instructions(LinkedPlan* plan, PyObject* list) {
  Code& code = *plan->code;
  std::vector<size_t> starts;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); ++i) {
    const char* name;
    PyObject *operands, *label;
    if (!PyArg_ParseTuple(PyList_GET_ITEM(list, i), "sO!U", &name, &PyList_Type, &operands, &label))
      return false;
    const auto* op = std::ranges::find(kOpNames, name);
    if (op == std::end(kOpNames))
      return PyErr_Format(PyExc_ValueError, "no instruction is called %s", name);
    starts.push_back(code.operands.size());
    const auto kind = static_cast<Op>(op - kOpNames);
    code.instructions.push_back({kind, {}, kind == Op::kCall && PyUnicode_GET_LENGTH(label) > 0});
    if (!extend(code.operands, operands) || PyList_Append(plan->labels, label) < 0) return false;
  }
  starts.push_back(code.operands.size());
  for (size_t i = 0; i < code.instructions.size(); ++i) {
    code.instructions[i].operands =
        std::span(code.operands).subspan(starts[i], starts[i + 1] - starts[i]);
  }
  if (!code.instructions.empty() && code.instructions.back().op == Op::kReturn) return true;
  return PyErr_Format(PyExc_ValueError, "a plan must end by returning");
}

PyObject* new_plan(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  static const char* names[] = {"instructions", "words",      "statics",  "inputs",
                                "temporaries",  "calls_aten", "fallback", nullptr};
  PyObject *instructions, *words, *statics, *fallback;
  Py_ssize_t inputs, temporaries;
  int calls_aten;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!O!O!nnpO", const_cast<char**>(names),
                                   &PyList_Type, &instructions, &PyList_Type, &words, &PyTuple_Type,
                                   &statics, &inputs, &temporaries, &calls_aten, &fallback)) {
    return nullptr;
  }
  Ref self = Ref::steal(type->tp_alloc(type, 0));
  if (!self) return nullptr;
  auto* plan = reinterpret_cast<LinkedPlan*>(self.get());
  plan->vectorcall = call_plan;
  plan->statics = Py_NewRef(statics);
  plan->fallback = Py_NewRef(fallback);
  plan->labels = PyList_New(0);
  plan->code = new Code;
  plan->code->inputs = inputs;
  plan->code->temporaries = temporaries;
  plan->code->calls_aten = calls_aten;
  const bool good =
      plan->labels && extend(plan->code->words, words) && read_instructions(plan, instructions);
  return good ? self.release() : nullptr;
}

int traverse(LinkedPlan* plan, visitproc visit, void* arg) {
  for (PyObject* member : {plan->statics, plan->fallback, plan->source}) Py_VISIT(member);
  Py_VISIT(Py_TYPE(plan));
  return 0;
}

void destroy(LinkedPlan* plan) {
  PyTypeObject* type = Py_TYPE(plan);
  PyObject_GC_UnTrack(plan);
  for (PyObject* member : {plan->statics, plan->fallback, plan->labels, plan->source})
    Py_XDECREF(member);
  delete plan->code;
  Arena::release_idle();  // it may have been the plan that made them large
  type->tp_free(plan);
  Py_DECREF(type);
}

PyObject* connect(PyObject*, PyObject* args) {
  const char* path;
  PyObject* sample;
  unsigned long long implementation;
  if (!PyArg_ParseTuple(args, "sO!OOOOK", &path, &PyType_Type, &torch.tensor_type,
                        &torch.autocast_enabled, &torch.without_autocast, &torch.weak_reference,
                        &sample, &implementation)) {
    return nullptr;
  }
  Py_INCREF(args);  // torch holds its items from now on
  torch.version_name = PyUnicode_InternFromString("_version");
  torch.dtype_name = PyUnicode_InternFromString("dtype");
  torch.requires_grad_name = PyUnicode_InternFromString("requires_grad");
  if (!torch.requires_grad_name || !torch.version_name || !torch.dtype_name) return nullptr;
  void* library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  if (library) connect_thread_pool(library);
  torch.is_connected = library && torch.connect(library, sample, implementation);
  return PyBool_FromLong(torch.is_connected);
}

PyMethodDef functions[] = {{"connect_executor", connect, METH_VARARGS, nullptr},
                           {"hold_interrupts", hold_interrupts, METH_O, nullptr},
                           {"release_arenas", release_arenas, METH_NOARGS, nullptr},
                           {}};
PyMethodDef methods[] = {{"profile", as_method(profile), METH_FASTCALL,
                          "Runs the plan once, and lists each step with its seconds."},
                         {}};
PyMemberDef members[] = {
    {"__vectorcalloffset__", T_PYSSIZET, offsetof(LinkedPlan, vectorcall), READONLY, nullptr},
    {"source", T_OBJECT_EX, offsetof(LinkedPlan, source), 0, "The generated C++."},
    {}};
PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_plan)},
                       {Py_tp_dealloc, reinterpret_cast<void*>(destroy)},
                       {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                       {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                       {Py_tp_str, reinterpret_cast<void*>(listing)},
                       {Py_tp_methods, methods},
                       {Py_tp_members, members},
                       {}};
PyType_Spec specification = {
    "graphtap._C.LinkedPlan", sizeof(LinkedPlan), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_IMMUTABLETYPE,
    slots};

}  // namespace
}  // namespace graphtap::executor

int graphtap::add_executor(PyObject* module) {
  executor::watch_forks();
  const Ref type = Ref::steal(PyType_FromSpec(&executor::specification));
  if (!type || PyModule_AddObjectRef(module, "LinkedPlan", type.get()) < 0) return -1;
  return PyModule_AddFunctions(module, executor::functions);
}
