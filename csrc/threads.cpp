// Makes torch's threads leave room for the background compiler. See graphtap/runtime/cores.py.
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>
#include <chrono>
#include <csignal>
#include <thread>

#include "module.h"

namespace graphtap {
namespace {

// Each is about the calling thread only. Null where torch was built without that library.
int (*openmp_threads)();
void (*set_openmp_threads)(int);
int (*swap_mkl_threads)(int);

void (*run_team)(void (*)(void*), void*, unsigned threads, unsigned flags);

using Clock = std::chrono::steady_clock;
std::atomic<Clock::time_point> parked_until;
std::atomic<bool> is_parked;

thread_local int usual_count = 0;  // 0 outside call_on_threads

// connect_threads(path of torch's extension)
PyObject* connect_threads(PyObject*, PyObject* args) {
  const char* path;
  if (!PyArg_ParseTuple(args, "s", &path)) return nullptr;
  if (void* library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD)) {
    openmp_threads = reinterpret_cast<int (*)()>(dlsym(library, "omp_get_max_threads"));
    set_openmp_threads = reinterpret_cast<void (*)(int)>(dlsym(library, "omp_set_num_threads"));
    swap_mkl_threads = reinterpret_cast<int (*)(int)>(dlsym(library, "MKL_Set_Num_Threads_Local"));
    run_team = reinterpret_cast<decltype(run_team)>(dlsym(library, "GOMP_parallel"));
  }
  Py_RETURN_NONE;
}

// call_on_threads(count, function, *args). torch.set_num_threads would reach other threads too, and
// rebuild a thread pool each time.
PyObject* call_on_threads(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count < 2) return PyErr_Format(PyExc_TypeError, "expected a number and a call");
  const long threads = PyLong_AsLong(args[0]);
  if (PyErr_Occurred()) return nullptr;
  if (!openmp_threads || !set_openmp_threads || threads < 1 || threads >= openmp_threads())
    return PyObject_Vectorcall(args[1], args + 2, count - 2, nullptr);

  const int openmp_before = openmp_threads(), usual_before = usual_count;
  if (!usual_count) usual_count = openmp_before;
  set_openmp_threads(threads);
  const int mkl_before = swap_mkl_threads ? swap_mkl_threads(threads) : 0;
  PyObject* result = PyObject_Vectorcall(args[1], args + 2, count - 2, nullptr);
  if (swap_mkl_threads) swap_mkl_threads(mkl_before);
  set_openmp_threads(openmp_before);
  usual_count = usual_before;
  return result;
}

// OpenMP keeps a team until the thread that started it ends.
void* hold_team(void* size) {
  run_team([](void*) {}, nullptr, reinterpret_cast<uintptr_t>(size), 0);
  while (Clock::now() < parked_until.load()) std::this_thread::sleep_until(parked_until.load());
  is_parked = false;
  return nullptr;
}

// park_team(size, milliseconds) keeps that many more of OpenMP's threads asleep, for that long.
PyObject* park_team(PyObject*, PyObject* args) {
  int size, milliseconds;
  if (!PyArg_ParseTuple(args, "ii", &size, &milliseconds)) return nullptr;
  parked_until = Clock::now() + std::chrono::milliseconds(milliseconds);
  if (!run_team || is_parked.exchange(true)) Py_RETURN_NONE;

  sigset_t all, before;  // signals are for the program's own threads
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_t holder;
  if (pthread_create(&holder, nullptr, hold_team, reinterpret_cast<void*>(uintptr_t(size))) == 0)
    pthread_detach(holder);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  Py_RETURN_NONE;
}

PyObject* usual_threads(PyObject*, PyObject*) { return PyLong_FromLong(usual_count); }

}  // namespace

int add_threads(PyObject* module) {
  static PyMethodDef functions[] = {
      {"connect_threads", connect_threads, METH_VARARGS, nullptr},
      {"call_on_threads", as_method(call_on_threads), METH_FASTCALL, nullptr},
      {"park_team", park_team, METH_VARARGS, nullptr},
      {"usual_threads", usual_threads, METH_NOARGS, nullptr},
      {}};
  return PyModule_AddFunctions(module, functions);
}

}  // namespace graphtap
