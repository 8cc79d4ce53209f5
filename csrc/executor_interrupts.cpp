// Makes the signals that Python handles, such as Ctrl-C and timers, wait for work that must not be
// left half done. Python's own table of handlers is not touched.
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "executor.h"

namespace graphtap::executor {
namespace {

constexpr int kSignals = 32;  // the standard ones

struct Signal {
  std::atomic<bool> is_held = false, is_waiting = false;
  struct sigaction displaced;
};

bool held = false;
Signal signals[kSignals];

bool is_main_thread() {
#ifdef __APPLE__
  return pthread_main_np();
#else
  thread_local const bool is_main = syscall(SYS_gettid) == getpid();
  return is_main;
#endif
}

bool has_python_handler(int number) {
  static PyObject* const module = PyImport_ImportModule("_signal");
  static PyObject* const getsignal = PyObject_GetAttrString(module, "getsignal");
  Ref handler =
      Ref::steal(PyObject_CallOneArg(getsignal, Ref::steal(PyLong_FromLong(number)).get()));
  if (!handler) PyErr_Clear();
  return handler && PyCallable_Check(handler.get());
}

void postpone(int number);

void restore(int number) {
  if (!signals[number].is_held || !signals[number].is_held.exchange(false)) return;
  struct sigaction replaced;
  sigaction(number, &signals[number].displaced, &replaced);
  if (replaced.sa_handler != postpone)
    sigaction(number, &replaced, nullptr);  // the program has set one meanwhile
}

// A second signal of the same kind does not wait.
void postpone(int number) {
  signals[number].is_waiting = true;
  restore(number);
}

void hold() {
  struct sigaction ours = {};
  ours.sa_handler = postpone;
  ours.sa_flags = SA_RESTART;
  for (int number = 1; number < kSignals; ++number) {
    if (!has_python_handler(number)) continue;
    signals[number].is_held = true;
    sigaction(number, &ours, &signals[number].displaced);
  }
  held = true;
}

void let_go() {
  held = false;
  for (int number = 1; number < kSignals; ++number) restore(number);
}

void forget_in_child() {
  let_go();
  for (Signal& signal : signals) signal.is_waiting = false;
}

}  // namespace

PyObject* hold_interrupts(PyObject*, PyObject* flag) {
  const bool wanted = flag == Py_True;
  if (wanted == held || !is_main_thread()) return Py_NewRef(flag);
  [[maybe_unused]] static const int forks = pthread_atfork(nullptr, nullptr, forget_in_child);
  wanted ? hold() : let_go();
  for (int number = 1; !wanted && number < kSignals; ++number) {
    if (signals[number].is_waiting && signals[number].is_waiting.exchange(false)) raise(number);
  }
  if (PyErr_CheckSignals() == 0) return PyBool_FromLong(!wanted);
  let_go();
  return nullptr;
}

}  // namespace graphtap::executor
