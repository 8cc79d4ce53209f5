// The PEP 523 hook, and the two things that it serves: interceptors, which replace frames, and
// watchers.
#pragma once

#include "cpython.h"

namespace graphtap {

class Watcher;

// The hook is per interpreter, so it stays installed while any thread has a use for it.
void retain_hook();
void release_hook();

// While any thread recurses deeply the hook is paused, and all threads' frames go unseen.
int hook_mark();
bool was_hook_paused_since(int mark);

// Runs a frame as if our hook were not there.
PyObject* evaluate_plainly(PyThreadState* thread, cpython::Frame* frame, int throwing);

// Runs a frame, telling this thread's watcher, if there is one.
PyObject* evaluate_watched(PyThreadState* thread, cpython::Frame* frame, int throwing);

// For a frame that an error keeps from running. Returns null.
PyObject* abandon(PyThreadState* thread, cpython::Frame* frame);

}  // namespace graphtap
