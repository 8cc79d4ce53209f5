// Makes Ctrl-C wait for work that must not be left half done. Python's own table of handlers is not touched.
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "executor.h"

namespace graphtap::executor {
namespace {

bool held = false;
std::atomic<bool> waiting = false;
struct sigaction displaced;

bool is_main_thread() {
#ifdef __APPLE__
  return pthread_main_np();
#else
  thread_local const bool is_main = syscall(SYS_gettid) == getpid();
  return is_main;
#endif
}

// A second Ctrl-C does not wait.
void postpone(int) {
  waiting = true;
  sigaction(SIGINT, &displaced, nullptr);
}

void hold() {
  struct sigaction ours = {};
  ours.sa_handler = postpone;
  ours.sa_flags = SA_RESTART;
  sigaction(SIGINT, &ours, &displaced);
  held = true;
}

void let_go() {
  if (std::exchange(held, false)) sigaction(SIGINT, &displaced, nullptr);
}

}  // namespace

PyObject* hold_interrupts(PyObject*, PyObject* flag) {
  const bool wanted = flag == Py_True;
  if (wanted == held || !is_main_thread()) return Py_NewRef(flag);
  [[maybe_unused]] static const int forks = pthread_atfork(nullptr, nullptr, [] { let_go(), waiting = false; });
  wanted ? hold() : let_go();
  if (!wanted && waiting.exchange(false)) raise(SIGINT);
  if (PyErr_CheckSignals() == 0) return PyBool_FromLong(!wanted);
  let_go();
  return nullptr;
}

}  // namespace graphtap::executor
