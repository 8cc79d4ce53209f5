#include "module.h"

int graphtap::add_executor(PyObject*) { return 0; }
