// Timesheet, which adds up the seconds that calls spend on each activity.
#include "timesheet.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <vector>

#include "cpython.h"

namespace graphtap {
namespace {

constexpr int kCount = static_cast<int>(Activity::kCount);
using Seconds = std::array<double, kCount>;
using Clock = std::chrono::steady_clock;

struct Timesheet {
  PyObject_HEAD vectorcallfunc vectorcall;
  Seconds seconds;
};

struct Thread {
  Seconds totals = {};
  Activity activity = Activity::kPython;
  Clock::time_point since = Clock::now();
  std::vector<const Timesheet*> open;  // only compared: a greenlet may leave one here

  Activity switch_to(Activity next) {
    if (next == activity) return next;
    settle();
    return std::exchange(activity, next);
  }

  void settle() {
    const Clock::time_point start = std::exchange(since, Clock::now());
    totals[static_cast<int>(activity)] += std::chrono::duration<double>(since - start).count();
  }
};

thread_local Thread this_thread;

// -1 with an exception set, if it is no activity.
int activity_of(PyObject* number) {
  const long index = PyLong_AsLong(number);
  if (0 <= index && index < kCount) return index;
  if (!PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "there is no activity %ld", index);
  return -1;
}

// timesheet(activity, function, *args). Calls of one timesheet that nest are counted once.
PyObject* call_timed(PyObject* self, PyObject* const* args, size_t flags, PyObject* keywords) {
  const Py_ssize_t count = PyVectorcall_NARGS(flags);
  if (count < 2 || keywords)
    return PyErr_Format(PyExc_TypeError, "expected an activity and a call");
  const int activity = activity_of(args[0]);
  if (activity < 0) return nullptr;
  auto* sheet = reinterpret_cast<Timesheet*>(self);
  Thread& thread = this_thread;
  const bool is_outermost = std::ranges::find(thread.open, sheet) == thread.open.end();
  if (is_outermost) thread.open.push_back(sheet);
  thread.settle();
  const Activity outer = std::exchange(thread.activity, static_cast<Activity>(activity));
  const Seconds before = thread.totals;

  PyObject* result = PyObject_Vectorcall(args[1], args + 2, count - 2, nullptr);

  thread.settle();
  thread.activity = outer;
  if (is_outermost) {
    std::erase(thread.open, sheet);
    for (int i = 0; i < kCount; ++i) sheet->seconds[i] += thread.totals[i] - before[i];
  }
  return result;
}

PyObject* new_timesheet(PyTypeObject* type, PyObject*, PyObject*) {
  PyObject* self = type->tp_alloc(type, 0);
  if (self) reinterpret_cast<Timesheet*>(self)->vectorcall = call_timed;
  return self;
}

PyObject* seconds_of(PyObject* self, PyObject* activity) {
  const int index = activity_of(activity);
  if (index < 0) return nullptr;
  return PyFloat_FromDouble(reinterpret_cast<Timesheet*>(self)->seconds[index]);
}

PyObject* spend_time_on_function(PyObject*, PyObject* activity) {
  const int index = activity_of(activity);
  if (index < 0) return nullptr;
  return PyLong_FromLong(static_cast<int>(spend_time_on(static_cast<Activity>(index))));
}

// add_seconds(activity, seconds): for work that was done elsewhere on this thread's behalf.
PyObject* add_seconds(PyObject*, PyObject* args) {
  PyObject* activity;
  double seconds;
  if (!PyArg_ParseTuple(args, "Od", &activity, &seconds)) return nullptr;
  const int index = activity_of(activity);
  if (index < 0) return nullptr;
  this_thread.totals[index] += seconds;
  Py_RETURN_NONE;
}

}  // namespace

Activity spend_time_on(Activity activity) { return this_thread.switch_to(activity); }

int add_timesheet(PyObject* module) {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, sizeof(PyObject), READONLY, nullptr}, {}};
  static PyMethodDef methods[] = {{"seconds", seconds_of, METH_O, nullptr}, {}};
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_timesheet)},
                                {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                {Py_tp_members, members},
                                {Py_tp_methods, methods},
                                {}};
  static PyType_Spec spec = {
      "graphtap._C.Timesheet", sizeof(Timesheet), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_IMMUTABLETYPE, slots};
  static PyMethodDef functions[] = {{"spend_time_on", spend_time_on_function, METH_O, nullptr},
                                    {"add_seconds", add_seconds, METH_VARARGS, nullptr},
                                    {}};
  Ref type = Ref::steal(PyType_FromSpec(&spec));
  if (!type || PyModule_AddObjectRef(module, "Timesheet", type.get()) < 0) return -1;
  return PyModule_AddFunctions(module, functions);
}

}  // namespace graphtap
