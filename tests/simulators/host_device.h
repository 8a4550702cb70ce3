// Two simulated devices over host memory, whose operators run on torch's CPU kernels.
//
// They are strict where real ones are. Tensors of two devices do not mix, and each device has its own random generator
// and a limited memory. Streams do nothing: all work is synchronous.
//
// The file that includes this one defines kType, kKey and kName before, and copy_from after.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <mutex>
#include <unordered_set>

namespace {
using namespace at;

constexpr DeviceIndex kDeviceCount = 2;

struct Card {
  int64_t allocated = 0;
  int64_t peak = 0;
  int64_t capacity = int64_t{16} << 30;
  Tensor rng_state;
};

thread_local DeviceIndex current_device = 0;
std::mutex books_mutex;
// Never destroyed, because Python frees its last tensors after this library's statics have gone.
auto* const cards = new Card[kDeviceCount];
auto* const pinned_blocks = new std::unordered_set<const void*>;

// Memory

struct DeviceAllocator final : Allocator {
  struct Block {
    void* data;
    int64_t bytes;
    Card& card;
  };

  DataPtr allocate(size_t size) override {
    std::lock_guard lock(books_mutex);
    auto& card = cards[current_device];
    const auto bytes = static_cast<int64_t>(size);
    TORCH_CHECK_WITH(
        OutOfMemoryError, card.allocated + bytes <= card.capacity, kName, " out of memory. Tried to allocate ", bytes,
        " bytes.");
    card.allocated += bytes;
    card.peak = std::max(card.peak, card.allocated);
    auto* block = new Block{c10::alloc_cpu(size), bytes, card};
    return {block->data, block, &release, Device(kType, current_device)};
  }

  static void release(void* context) {
    std::lock_guard lock(books_mutex);
    std::unique_ptr<Block> block(static_cast<Block*>(context));
    block->card.allocated -= block->bytes;
    c10::free_cpu(block->data);
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} device_allocator;

struct PinnedAllocator final : Allocator {
  DataPtr allocate(size_t size) override {
    std::lock_guard lock(books_mutex);
    void* data = c10::alloc_cpu(size);
    pinned_blocks->insert(data);
    return {data, data, &release, Device(kCPU)};
  }

  static void release(void* data) {
    std::lock_guard lock(books_mutex);
    pinned_blocks->erase(data);
    c10::free_cpu(data);
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} pinned_allocator;

void resize_storage(const Storage& storage, size_t size) {
  c10::DeviceGuard guard(storage.device());
  auto data = device_allocator.allocate(size);
  if (storage.data()) {
    std::memcpy(data.get(), storage.data(), std::min(size, storage.nbytes()));
  }
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

// What torch asks of a backend

struct Guard final : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kType; }
  DeviceIndex deviceCount() const noexcept override { return kDeviceCount; }
  Device getDevice() const override { return {kType, current_device}; }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) {
      current_device = device.index();
    }
  }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < kDeviceCount, "There is no ", device);
    uncheckedSetDevice(device);
  }
  Device exchangeDevice(Device device) const override {
    const auto previous = getDevice();
    setDevice(device);
    return previous;
  }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};

bool is_pinned_block(const void* data) {
  std::lock_guard lock(books_mutex);
  return pinned_blocks->contains(data);
}

// The operators that the fallback is built on

// A CPU tensor over the same memory. It does not keep that memory alive.
Tensor host_view(const Tensor& tensor) {
  return tensor.is_cpu() ? tensor : from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), tensor.dtype());
}

Tensor allocate(
    IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
    std::optional<bool>, std::optional<MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(
      sizes, &device_allocator, DispatchKeySet(kKey), c10::dtype_or_default(dtype), format);
}

Tensor allocate_strided(
    IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype, std::optional<Layout>,
    std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(
      sizes, strides, &device_allocator, DispatchKeySet(kKey), c10::dtype_or_default(dtype));
}

void grow_storage_to_fit(const Tensor& tensor) {
  const size_t needed =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (needed > tensor.storage().nbytes()) {
    resize_storage(tensor.storage(), needed);
  }
}

const Tensor& resize(const Tensor& tensor, IntArrayRef sizes, std::optional<MemoryFormat>) {
  if (tensor.sizes() != sizes) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    grow_storage_to_fit(tensor);
  }
  return tensor;
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  if (strides.data()) {
    impl->set_sizes_and_strides(sizes, strides, offset);
  } else {
    impl->set_storage_offset(offset);
    impl->set_sizes_contiguous(sizes);
  }
  grow_storage_to_fit(tensor);
  return tensor;
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking);

Tensor copy_and_resize(const Tensor& source, const Tensor& target) {
  return copy_from(source, target.resize_(source.sizes()), false);
}

// Every other operator

std::optional<Device> device_of_arguments(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& name = op.schema().name();
  std::optional<Device> device;
  bool has_host_tensor = false;
  for (const auto& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    if (!argument.isTensor() || !argument.toTensor().defined()) {
      continue;
    }
    const auto& tensor = argument.toTensor();
    if (tensor.device().type() == kType) {
      TORCH_CHECK(!device || *device == tensor.device(), name, " got tensors on two ", kName, "s");
      device = tensor.device();
    } else {
      // As on CUDA, a host scalar may join any operation.
      has_host_tensor |= tensor.dim() > 0;
    }
  }
  TORCH_CHECK(!device || !has_host_tensor, name, " got tensors on both the CPU and the ", kName);
  return device;
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::OptionalDeviceGuard guard(device_of_arguments(op, stack));
  if (!op.hasTag(Tag::nondeterministic_seeded)) {
    return native::cpu_fallback(op, stack);
  }
  // CPU kernels draw from the host's generator, so it takes the device's state for the length of the call.
  Generator generator = at::detail::getDefaultCPUGenerator();
  auto& card = cards[current_device];
  const auto host_state = generator.get_state();
  generator.set_state(card.rng_state);
  const auto swap_back = c10::make_scope_exit([&] {
    card.rng_state = generator.get_state();
    generator.set_state(host_state);
  });
  native::cpu_fallback(op, stack);
}

void register_operators(torch::Library& m) {
  m.impl("empty.memory_format", allocate);
  m.impl("empty_strided", allocate_strided);
  m.impl("resize_", resize);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(native::set_));
  m.impl("set_.source_Storage_storage_offset", set_storage);
  // Views have to share their base's memory, which the fallback's copies would not.
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("view", native::view);
  m.impl("unfold", native::unfold);
  m.impl("_reshape_alias", native::_reshape_alias);
}

// For the Python half.
void define_controls(torch::Library& m) {
  m.def("host_view", &host_view);
  m.def("current_device", []() -> int64_t { return current_device; });
  m.def("set_device", [](int64_t index) { Guard().setDevice(Device(kType, index)); });
  m.def("memory", [](int64_t index) {
    return std::make_tuple(cards[index].allocated, cards[index].peak, cards[index].capacity);
  });
  m.def("reset_peak", [](int64_t index) { cards[index].peak = cards[index].allocated; });
  m.def("set_capacity", [](int64_t index, int64_t bytes) { cards[index].capacity = bytes; });
  m.def("rng_state", [](int64_t index) { return cards[index].rng_state.clone(); });
  m.def("set_rng_state", [](int64_t index, const Tensor& state) { cards[index].rng_state = state.clone(); });
}
}  // namespace
