// An accelerator with two devices, whose memory is the host's and whose kernels are the CPU's.
// A non-blocking copy to the host lands only when something waits for the stream that made it.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <mutex>

// What the tests read.
extern "C" {
int64_t mock_waits = 0;          // how often the host has waited for a device
int64_t mock_ops_on_stream[64];  // how many kernels each stream has run
}

namespace {

using at::Tensor;
constexpr auto kMock = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

thread_local c10::DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[2] = {};
thread_local bool is_in_kernel = false;

struct Copy {
  c10::StreamId stream;
  Tensor target, source;
};
std::vector<Copy> in_flight;
std::mutex in_flight_lock;

c10::DeviceIndex index_of(c10::Device device) {
  return device.has_index() ? device.index() : current_device;
}

// With no stream, for all of them.
void wait(std::optional<c10::StreamId> stream = {}) {
  const std::lock_guard guard(in_flight_lock);
  ++mock_waits;
  std::erase_if(in_flight, [&](Copy& copy) {
    if (stream && copy.stream != *stream) return false;
    std::memcpy(copy.target.data_ptr(), copy.source.data_ptr(), copy.source.nbytes());
    return true;
  });
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;
  c10::DeviceType type() const override { return kMock; }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  Device getDevice() const override { return {kMock, current_device}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    current_device = index_of(device);
  }
  Device exchangeDevice(Device device) const override {
    return {kMock, std::exchange(current_device, index_of(device))};
  }
  static Stream stream(Device device, c10::StreamId id) {
    return Stream(Stream::UNSAFE, {kMock, index_of(device)}, id);
  }
  Stream getStream(Device device) const override {
    return stream(device, current_streams[index_of(device)]);
  }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static int count = 0;
    return stream(device, 1 + count++ % 63);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }
  bool queryStream(const Stream&) const override { return in_flight.empty(); }
  void synchronizeStream(const Stream& stream) const override { wait(stream.id()); }
  void synchronizeDevice(c10::DeviceIndex) const override { wait(); }
  // An event is the number of its stream, plus one.
  void record(void** event, const Stream& stream, c10::DeviceIndex, c10::EventFlag) const override {
    *event = reinterpret_cast<void*>(stream.id() + 1);
  }
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return in_flight.empty(); }
  void synchronizeEvent(void* event) const override { wait(reinterpret_cast<intptr_t>(event) - 1); }
  void destroyEvent(void*, c10::DeviceIndex) const noexcept override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* memory = std::aligned_alloc(64, (size + 64) / 64 * 64);
    return {memory, memory, std::free, {kMock, current_device}};
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
} allocator;
REGISTER_ALLOCATOR(kMock, &allocator)

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(c10::kCPU); }
};
const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

using Optional = std::optional<Tensor>;
using Type = std::optional<at::ScalarType>;
using Layout = std::optional<at::Layout>;
using Place = std::optional<at::Device>;
using Format = std::optional<at::MemoryFormat>;

Tensor empty(at::IntArrayRef size, Type type, Layout, Place place, std::optional<bool>,
             Format format) {
  const c10::OptionalDeviceGuard guard(place);
  return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(type), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef strides, Type type, Layout, Place place,
                     std::optional<bool>) {
  const c10::OptionalDeviceGuard guard(place);
  return at::detail::empty_strided_generic(size, strides, &allocator, kKeys,
                                           c10::dtype_or_default(type));
}

const Tensor& resize_(const Tensor& self, at::IntArrayRef size, Format) {
  if (self.sizes() == size) return self;
  self.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  const c10::Storage& storage = self.storage();
  if (const size_t bytes = (self.storage_offset() + self.numel()) * self.itemsize();
      bytes > storage.nbytes()) {
    const c10::DeviceGuard guard(self.device());
    c10::DataPtr larger = allocator.allocate(bytes);
    std::memcpy(larger.get(), storage.data(), storage.nbytes());
    storage.set_data_ptr_noswap(std::move(larger));
    storage.set_nbytes(bytes);
  }
  return self;
}

Tensor& set_storage(Tensor& self, c10::Storage storage, int64_t offset, at::IntArrayRef sizes,
                    at::IntArrayRef strides) {
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return self;
}

Tensor on_host(const Tensor& x) {
  if (x.is_cpu()) return x;
  Tensor view = at::from_blob(x.data_ptr(), x.sizes(), x.strides(), x.options().device(at::kCPU));
  view._set_conj(x.is_conj());
  view._set_neg(x.is_neg());
  return view;
}

Tensor if_given(const Optional& x) { return x && x->defined() ? on_host(*x) : Tensor(); }

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (target.is_cpu() && !is_in_kernel) {
    const c10::StreamId stream = current_streams[source.device().index()];
    if (non_blocking && target.is_contiguous()) {
      const std::lock_guard guard(in_flight_lock);
      in_flight.push_back({stream, target.fill_(-77), target.clone().copy_(on_host(source))});
      return target;
    }
    wait(stream);
  }
  on_host(target).copy_(on_host(source));
  return target;
}

Tensor copy_from_and_resize(const Tensor& source, const Tensor& target) {
  return copy_from(source, resize_(target, source.sizes(), {}), false);
}

at::Scalar item(const Tensor& x) {
  wait(current_streams[x.device().index()]);
  return on_host(x).item();
}

Tensor convolution(const Tensor& x, const Tensor& weight, const Optional& bias,
                   at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                   bool transposed, at::IntArrayRef extra, int64_t groups) {
  return at::convolution(on_host(x), on_host(weight), if_given(bias), stride, padding, dilation,
                         transposed, extra, groups)
      .to(x.device());
}

std::tuple<Tensor, Tensor, Tensor> convolution_backward(
    const Tensor& grad, const Tensor& x, const Tensor& weight, at::IntArrayRef stride,
    at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed, at::IntArrayRef extra,
    int64_t groups, std::array<bool, 3> mask) {
  const auto back = [&](const Tensor& t) { return t.defined() ? t.to(x.device()) : t; };
  const auto [a, b, c] =
      at::convolution_backward(on_host(grad), on_host(x), on_host(weight), {{grad.size(1)}}, stride,
                               padding, dilation, transposed, extra, groups, mask);
  return {back(a), back(b), back(c)};
}

// Its schema does not say that it writes the statistics, so the fallback would write copies.
std::tuple<Tensor, Tensor, Tensor> batch_norm(const Tensor& x, const Optional& weight,
                                              const Optional& bias, const Optional& mean,
                                              const Optional& variance, bool training,
                                              double momentum, double eps) {
  const auto [a, b, c] =
      at::native_batch_norm(on_host(x), if_given(weight), if_given(bias), if_given(mean),
                            if_given(variance), training, momentum, eps);
  return {a.to(x.device()), b.to(x.device()), c.to(x.device())};
}

void on_the_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  ++mock_ops_on_stream[current_streams[current_device]];
  const std::unique_ptr<bool, std::function<void(bool*)>> restore(
      &is_in_kernel, [before = std::exchange(is_in_kernel, true)](bool* flag) { *flag = before; });
  at::native::cpu_fallback(op, stack);
}

void in_bfloat16(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard guard(c10::DispatchKey::AutocastPrivateUse1);
  for (auto arg = stack->end() - op.schema().arguments().size(); arg != stack->end(); ++arg)
    if (arg->isTensor() && arg->toTensor().defined()) *arg = arg->toTensor().to(at::kBFloat16);
  op.callBoxed(stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize_);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_from_and_resize);
  m.impl("_local_scalar_dense", item);
  m.impl("convolution_overrideable", convolution);
  m.impl("convolution_backward_overrideable", convolution_backward);
  m.impl("native_batch_norm", batch_norm);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("unfold", at::native::unfold);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage_storage_offset", set_storage);
}
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<on_the_cpu>());
}
TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
  for (const char* name : {"mm", "matmul", "linear"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<in_bfloat16>());
}
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
