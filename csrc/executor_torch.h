// What the executor needs of torch: its stable C functions, found at run time, and a few Python
// callables.
#pragma once

#include <dlfcn.h>

#include "executor.h"

namespace graphtap::executor {

struct Torch {
  using Handle = void*;
  int (*const_pointer)(Handle, void**);
  int (*mutable_pointer)(Handle, void**);
  int (*rank)(Handle, int64_t*);
  int (*count)(Handle, int64_t*);
  int (*sizes)(Handle, int64_t**);
  int (*strides)(Handle, int64_t**);
  int (*thread_count)(uint32_t*);
  bool (*grad_enabled)();
  void (*enable_grad)(bool);
  // These live as long as the process.
  PyObject *tensor_type, *autocast_enabled, *without_autocast, *weak_reference, *version_name,
      *requires_grad_name, *dtype_name;
  size_t handle_offset;
  bool is_connected;

  // Null if the object is no tensor.
  Handle handle(PyObject* object) const {
    const bool is_tensor = PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(tensor_type));
    return is_tensor ? reinterpret_cast<char*>(object) + handle_offset : nullptr;
  }

  Handle handle_if_connected(PyObject* object) const {
    return is_connected ? handle(object) : nullptr;
  }

  // False for what has no memory to read, such as a tensor that stands for zeros.
  bool address(PyObject* object, bool to_write, void** data) const {
    const Handle tensor = handle(object);
    int64_t elements;
    if (!tensor || (to_write ? mutable_pointer : const_pointer)(tensor, data)) return false;
    return *data || (!count(tensor, &elements) && elements == 0);
  }

  // Whether tensors can be read. A handle is the address of a pointer to the tensor's
  // implementation, so that of a sample, `implementation`, shows where in its Python object a
  // tensor keeps one.
  bool connect(void* library, PyObject* sample, uintptr_t implementation) {
    const auto find = [&](auto*& function, const char* name) {
      function =
          reinterpret_cast<std::remove_reference_t<decltype(function)>>(dlsym(library, name));
      return function != nullptr;
    };
    const size_t size = reinterpret_cast<PyTypeObject*>(tensor_type)->tp_basicsize;
    const auto* bytes = reinterpret_cast<const char*>(sample);
    for (handle_offset = sizeof(PyObject); handle_offset < size;
         handle_offset += sizeof(uintptr_t)) {
      if (*reinterpret_cast<const uintptr_t*>(bytes + handle_offset) == implementation) break;
    }
    return find(grad_enabled, "aoti_torch_grad_mode_is_enabled") &&
           find(enable_grad, "aoti_torch_grad_mode_set_enabled") &&
           find(const_pointer, "torch_get_const_data_ptr") &&
           find(mutable_pointer, "torch_get_mutable_data_ptr") &&
           find(rank, "aoti_torch_get_dim") && find(count, "aoti_torch_get_numel") &&
           find(sizes, "aoti_torch_get_sizes") && find(strides, "aoti_torch_get_strides") &&
           find(thread_count, "torch_get_num_threads") && handle_offset < size;
  }
};

inline Torch torch;

// Turns gradients off, if they are on.
class NoGrad {
 public:
  explicit NoGrad(bool wanted) : restore_(wanted && torch.enable_grad && torch.grad_enabled()) {
    if (restore_) torch.enable_grad(false);
  }
  NoGrad(const NoGrad&) = delete;
  ~NoGrad() {
    if (restore_) torch.enable_grad(true);
  }

  bool turned_off() const { return restore_; }

 private:
  bool restore_;
};

// Which tensor a frozen input was, and in what state, when constants were made from it.
class Stamp {
 public:
  // False, with an exception set, on failure.
  bool take(PyObject* tensor) {
    // A weak reference keeps no data alive, but keeps another tensor from being made at this
    // address.
    pin_ = Ref::steal(PyObject_CallOneArg(torch.weak_reference, tensor));
    if (!pin_) return false;
    implementation_ = *static_cast<void**>(torch.handle(tensor));
    if (torch.const_pointer(torch.handle(tensor), &data_)) data_ = nullptr;
    version_ = version(tensor);
    return true;
  }

  bool matches(PyObject* tensor) const {
    Torch::Handle handle = torch.handle(tensor);
    void* data;
    return handle && *static_cast<void**>(handle) == implementation_ &&
           !torch.const_pointer(handle, &data) && data == data_ &&
           (version_ < 0 || version(tensor) == version_);
  }

 private:
  // -1 for an inference tensor, which has none.
  static int64_t version(PyObject* tensor) {
    Ref number = Ref::steal(PyObject_GetAttr(tensor, torch.version_name));
    const int64_t result = number ? PyLong_AsLongLong(number.get()) : -1;
    if (result < 0) PyErr_Clear();
    return result;
  }

  Ref pin_;
  void* implementation_ = nullptr;
  void* data_ = nullptr;
  int64_t version_ = 0;
};

}  // namespace graphtap::executor
