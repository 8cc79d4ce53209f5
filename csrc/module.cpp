#include "module.h"

PyMODINIT_FUNC PyInit__C() {
  using namespace graphtap;
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                                   "graphtap._C",
                                   nullptr,
                                   -1,
                                   nullptr,
                                   nullptr,
                                   nullptr,
                                   nullptr,
                                   nullptr};
  Ref module = Ref::steal(PyModule_Create(&definition));
  if (!module) return nullptr;
  for (auto add : {add_executor, add_frames, add_getters, add_lifetimes, add_noise, add_recursion,
                   add_routine, add_trees, add_taps, add_threads, add_timesheet, add_watcher}) {
    if (add(module.get()) < 0) return nullptr;
  }
  return module.release();
}
