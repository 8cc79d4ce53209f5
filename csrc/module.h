// What the parts of the extension share: an owning reference, and each part's entry point.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <utility>

namespace graphtap {

// Owns one reference. Null means that a Python exception is set, unless a comment says otherwise.
class Ref {
 public:
  Ref() = default;
  Ref(const Ref& other) : object_(Py_XNewRef(other.object_)) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  static Ref steal(PyObject* object) { return Ref(object); }
  static Ref borrow(PyObject* object) { return Ref(Py_XNewRef(object)); }

  PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }
  explicit operator bool() const { return object_ != nullptr; }

 private:
  explicit Ref(PyObject* object) : object_(object) {}
  PyObject* object_ = nullptr;
};

// Keeps the current exception aside, so that Python can be called meanwhile. A newer one wins.
class SavedError {
 public:
  SavedError() { PyErr_Fetch(&type_, &value_, &traceback_); }
  SavedError(const SavedError&) = delete;
  ~SavedError() {
    if (!PyErr_Occurred()) {
      PyErr_Restore(type_, value_, traceback_);
      return;
    }
    for (PyObject* part : {type_, value_, traceback_}) Py_XDECREF(part);
  }

 private:
  PyObject *type_, *value_, *traceback_;
};

// The current exception, which is cleared. Null if there is none.
inline Ref take_error() {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Ref owned[] = {Ref::steal(type), Ref::steal(traceback)};
  if (traceback) PyException_SetTraceback(value, traceback);
  return Ref::steal(value);
}

// A function of any calling convention, as PyMethodDef wants it.
template <typename Function>
PyCFunction as_method(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

// Stands for nothing, where None would be a value: an absent key, an empty stack slot. Borrowed.
inline PyObject* missing() {
  static PyObject* const marker =
      PyObject_CallNoArgs(reinterpret_cast<PyObject*>(&PyBaseObject_Type));
  return marker;
}

// While `*address` is `content`, a getter gives a certain result.
struct Field {
  const void* address;
  PyObject* content;
};

// What makes `getter(object)` give `result`. The address is null unless that depends on one field
// of the object.
Field field_behind(PyObject* getter, PyObject* object, PyObject* result);

// Each adds its functions and types to the module, and returns -1 with an exception set on failure.
int add_executor(PyObject* module);
int add_frames(PyObject* module);
int add_getters(PyObject* module);
int add_lifetimes(PyObject* module);
int add_noise(PyObject* module);
int add_recursion(PyObject* module);
int add_routine(PyObject* module);
int add_taps(PyObject* module);
int add_threads(PyObject* module);
int add_timesheet(PyObject* module);
int add_trees(PyObject* module);
int add_watcher(PyObject* module);

}  // namespace graphtap
