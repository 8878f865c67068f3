// The part of the emulated CUDA device that torch asks for in C++: memory, streams and events.
//
// Work runs at once, so streams and events order nothing. They are logged instead, with every allocation,
// and monitor.py replays the log into the race checker. A log, not a callback: autograd calls in here while it
// holds locks under which waiting for Python's could deadlock.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <deque>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

using namespace c10;

namespace {

constexpr DeviceIndex kDevices = 3;  // as in __init__.py

enum Kind : int64_t {  // as in native.py
  ALLOCATE, FREE, RECORD_EVENT, WAIT_FOR_EVENT, DESTROY_EVENT, SYNCHRONIZE_EVENT, SYNCHRONIZE_STREAM,
  SYNCHRONIZE_DEVICE,
};

struct Entry {
  int64_t kind, subject, device, stream;
};

// Never destroyed: tensors are still being freed while the process exits.
struct State {
  std::mutex lock;
  std::deque<Entry> log;
  std::unordered_map<void*, size_t> on_device;
  std::unordered_set<const void*> pinned;
  int64_t allocated = 0, peak = 0;
  std::atomic<int64_t> streams_made{0}, events_made{0};
}& state = *new State;

thread_local DeviceIndex active_device = 0;
thread_local StreamId active_streams[kDevices] = {};  // 0 is each device's default stream

void note(Kind kind, const void* subject, DeviceIndex device = 0, StreamId stream = 0) {
  std::lock_guard guard(state.lock);
  state.log.push_back({kind, reinterpret_cast<int64_t>(subject), device, stream});
}

void note(Kind kind, const void* subject, const Stream& stream) {
  note(kind, subject, stream.device_index(), stream.id());
}

// Never empty, so that every allocation has an address of its own.
void* host_memory(size_t bytes) { return aligned_alloc(64, (bytes / 64 + 1) * 64); }

struct HostBacked : Allocator {
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};

struct DeviceMemory : HostBacked {
  DataPtr allocate(size_t bytes) override {
    void* memory = host_memory(bytes);
    memset(memory, 0xff, bytes);  // NaN as a float and -1 as an integer: reading it unwritten shows
    note(ALLOCATE, memory, active_device, active_streams[active_device]);
    std::lock_guard guard(state.lock);
    state.on_device[memory] = bytes;
    state.allocated += bytes;
    state.peak = std::max(state.peak, state.allocated);
    return {memory, memory, release, Device(kCUDA, active_device)};
  }

  static void release(void* memory) {
    note(FREE, memory);  // before the address can be handed out again
    std::lock_guard guard(state.lock);
    state.allocated -= state.on_device.extract(memory).mapped();
    free(memory);
  }
} device_memory;

struct PinnedMemory : HostBacked {
  DataPtr allocate(size_t bytes) override {
    void* memory = host_memory(bytes);
    std::lock_guard guard(state.lock);
    state.pinned.insert(memory);
    return {memory, memory, release, Device(kCPU)};
  }

  static void release(void* memory) {
    std::lock_guard guard(state.lock);
    state.pinned.erase(memory);
    free(memory);
  }
} pinned_memory;

Device with_index(Device device) { return {kCUDA, device.has_index() ? device.index() : active_device}; }

struct Runtime : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }

  Device getDevice() const override { return {kCUDA, active_device}; }
  void uncheckedSetDevice(Device device) const noexcept override { active_device = with_index(device).index(); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < kDevices, "invalid device ordinal");
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    const Device before = getDevice();
    setDevice(device);
    return before;
  }

  static Stream stream(Device device, StreamId id) { return Stream(Stream::UNSAFE, with_index(device), id); }
  Stream getStream(Device device) const override {
    return stream(device, active_streams[with_index(device).index()]);
  }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override { return stream(device, ++state.streams_made); }
  Stream exchangeStream(Stream stream) const override {
    const Stream before = getStream(stream.device());
    active_streams[stream.device_index()] = stream.id();
    return before;
  }

  void record(void** event, const Stream& stream, const DeviceIndex, const EventFlag) const override {
    if (!*event) *event = reinterpret_cast<void*>(++state.events_made);
    note(RECORD_EVENT, *event, stream);
  }
  void block(void* event, const Stream& stream) const override { note(WAIT_FOR_EVENT, event, stream); }
  void destroyEvent(void* event, const DeviceIndex) const noexcept override { note(DESTROY_EVENT, event); }
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeEvent(void* event) const override { note(SYNCHRONIZE_EVENT, event); }
  void synchronizeStream(const Stream& stream) const override { note(SYNCHRONIZE_STREAM, nullptr, stream); }
  void synchronizeDevice(const DeviceIndex device) const override { note(SYNCHRONIZE_DEVICE, nullptr, device); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Runtime);

// The same bytes as a CPU tensor, which keeps the device's allocation alive.
at::Tensor on_host(const at::Tensor& tensor) {
  auto* owner = new Storage(tensor.storage());
  DataPtr data(owner->mutable_data(), owner, [](void* held) { delete static_cast<Storage*>(held); }, Device(kCPU));
  Storage storage(Storage::use_byte_size_t(), owner->nbytes(), std::move(data), GetAllocator(kCPU), true);
  auto alias = at::detail::make_tensor<TensorImpl>(std::move(storage), DispatchKey::CPU, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

at::Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>,
                 std::optional<Device> device, std::optional<bool>, std::optional<MemoryFormat> format) {
  const OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &device_memory, DispatchKeySet(DispatchKey::CUDA),
                                   dtype_or_default(dtype), format);
}

at::Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype,
                         std::optional<Layout>, std::optional<Device> device, std::optional<bool>) {
  const OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &device_memory, DispatchKeySet(DispatchKey::CUDA),
                                           dtype_or_default(dtype));
}

// The CPU's version grows a storage through that storage's own allocator.
const at::Tensor& resize(const at::Tensor& tensor, IntArrayRef size, std::optional<MemoryFormat> format) {
  const DeviceGuard guard(tensor.device());
  return at::native::resize_(tensor, size, format);
}

}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kDevices; }
  DeviceIndex getCurrentDevice() const override { return active_device; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
  bool isPinnedPtr(const void* memory) const override {
    std::lock_guard guard(state.lock);
    return state.pinned.contains(memory);
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY(emulated_cuda, library) {
  SetAllocator(kCUDA, &device_memory);
  library.def("on_host", on_host);
}

// What makes or views memory. Everything that computes goes to operators.py.
TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize);
  library.impl("set_.source_Storage", at::native::set_);
  library.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
}

extern "C" {

bool next_entry(void* entry) {
  std::lock_guard guard(state.lock);
  if (state.log.empty()) return false;
  *static_cast<Entry*>(entry) = state.log.front();
  state.log.pop_front();
  return true;
}

int get_device() { return active_device; }
void set_device(int device) { active_device = device; }
int64_t get_stream(int device) { return active_streams[device]; }
void set_stream(int device, int64_t stream) { active_streams[device] = stream; }
int64_t allocated_bytes() { return state.allocated; }
int64_t peak_bytes() { return state.peak; }
void reset_peak() { state.peak = state.allocated; }

}  // extern "C"
