#include "recursion.h"

#include <pthread.h>
#ifdef __GLIBC__
#include <sys/mman.h>
#include <ucontext.h>
#endif

namespace graphtap {
namespace {

// It grows down, from `end + size` to `end`.
struct Extent {
  char* end = nullptr;
  size_t size = 0;
};

Extent stack_of_this_thread() {
  void* lowest = nullptr;
  size_t size = 0;
#ifdef __APPLE__
  size = pthread_get_stacksize_np(pthread_self());
  lowest = static_cast<char*>(pthread_get_stackaddr_np(pthread_self())) - size;
#else
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return {};
  pthread_attr_getstack(&attributes, &lowest, &size);
  pthread_attr_destroy(&attributes);
#endif
  return {static_cast<char*>(lowest), size};
}

constexpr int kInterpreterEntries = 4;  // from C, between the caller's frame and the program's
thread_local Extent stack = stack_of_this_thread();
thread_local int depth_of_caller = -1;  // of the innermost compiled program

struct Call {
  PyObject* const* function_and_args;
  Py_ssize_t count;
  PyObject* result = nullptr;

  PyObject* run() {
    return result =
               PyObject_Vectorcall(*function_and_args, function_and_args + 1, count - 1, nullptr);
  }
};

// A function that recurses through its compiled wrapper takes C stack at each level, and in eager
// it takes none.
PyObject* run_on_new_stack(Call call) {
#ifdef __GLIBC__
  constexpr size_t kSize = 32 << 20;
  if (cpython::kCanMoveStack) {
    void* memory = mmap(nullptr, kSize, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (memory == MAP_FAILED) return PyErr_NoMemory();
    mprotect(memory, 1 << 16, PROT_NONE);
    const Extent outer = std::exchange(stack, {static_cast<char*>(memory), kSize});
    static thread_local Call* starting;
    starting = &call;
    ucontext_t here, there;
    getcontext(&there);
    there.uc_stack = {memory, 0, kSize};
    there.uc_link = &here;
    makecontext(&there, [] { starting->run(); }, 0);
    cpython::set_stack(stack.end, stack.size);
    swapcontext(&here, &there);
    stack = outer;
    cpython::set_stack(stack.end, stack.size);
    munmap(memory, kSize);
    return call.result;
  }
#endif
  return stack_in_use() == Stack::kNearlyFull ? stack_overflow() : call.run();
}

// (function, *args), from the frame of ours that the user called in the program's place.
PyObject* call_with_headroom(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count < 1) return PyErr_Format(PyExc_TypeError, "expected a function");
  PyThreadState* thread = PyThreadState_Get();
  const int outer = depth_of_caller;
  depth_of_caller = std::max(cpython::depth_of(thread) - 1 - 2 * cpython::kCallCost, outer + 1);
  Headroom headroom;
  cpython::credit_recursion(thread, kInterpreterEntries);
  Call call{args, count};
  PyObject* result = stack_in_use() == Stack::kShallow ? call.run() : run_on_new_stack(call);
  cpython::credit_recursion(thread, -kInterpreterEntries);
  depth_of_caller = outer;
  return result;
}

// (program, args, kwargs), beneath call_with_headroom. The program gets as many frames as it would
// have in eager.
PyObject* call_at_eager_depth(PyObject*, PyObject* const* args, Py_ssize_t count) {
  if (count != 3 || !PyTuple_Check(args[1]) || !PyDict_Check(args[2])) {
    return PyErr_Format(PyExc_TypeError, "expected a function, a tuple and a dict");
  }
  Headroom headroom(cpython::depth_of(PyThreadState_Get()) - depth_of_caller);
  return PyObject_Call(args[0], args[1], args[2]);
}

}  // namespace

Stack stack_in_use() {
  constexpr size_t kMargin = 512 << 10;
  const size_t left = static_cast<char*>(__builtin_frame_address(0)) - stack.end;
  if (left >= stack.size / 2) return Stack::kShallow;
  return left < std::min(kMargin, stack.size / 4) ? Stack::kNearlyFull : Stack::kDeep;
}

PyObject* stack_overflow() {
  return PyErr_Format(PyExc_RecursionError,
                      "maximum recursion depth exceeded: the C stack is nearly full");
}

int add_recursion(PyObject* module) {
  static PyMethodDef functions[] = {
      {"call_with_headroom", as_method(call_with_headroom), METH_FASTCALL, nullptr},
      {"call_at_eager_depth", as_method(call_at_eager_depth), METH_FASTCALL, nullptr},
      {},
  };
  return PyModule_AddFunctions(module, functions);
}

}  // namespace graphtap
