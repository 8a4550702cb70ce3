// Simulated GPUs, as the CUDA device of a torch that was built without one. So autocast follows CUDA's own rules.
//
// It can refuse whatever would make the host wait for a real GPU, as torch.cuda.set_sync_debug_mode("error") does.
// It can also record its kernels and repeat them, for the CUDA graphs of simulated_cuda/graphs.py.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DispatchKey.h>

#include <atomic>
#include <functional>

constexpr auto kType = c10::DeviceType::CUDA;
constexpr auto kKey = c10::DispatchKey::CUDA;
constexpr auto kName = "GPU";

#include "host_device.h"

namespace {
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

[[maybe_unused]] const bool registered = [] {
  c10::SetAllocator(kType, &device_allocator);
  return true;
}();

std::atomic<bool> refuses_waits = false;
thread_local int kernels_running = 0;  // A kernel's own copies to the host and back are no waits.

// A capture runs its kernels, since only they know their results' shapes, and then undoes what they wrote.
bool is_recording = false;
bool is_void = false;
bool generator_is_capturing = false;
auto* const tape = new std::vector<std::function<void()>>;
auto* const overwritten = new std::vector<std::pair<Storage, std::string>>;

bool records() { return is_recording && !kernels_running; }

void wait_for_device(const std::string& reason) {
  TORCH_CHECK(!refuses_waits || kernels_running, "called a synchronizing CUDA operation: ", reason);
  is_void |= records();
  TORCH_CHECK(!records(), "CUDA error: operation not permitted when stream is capturing");
}

// A tensor that nothing else can reshape or point elsewhere. It keeps the memory alive.
Tensor same_memory(const Tensor& tensor) {
  auto alias = at::detail::make_tensor<c10::TensorImpl>(Storage(tensor.storage()), DispatchKeySet(kKey), tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& convert) {
  if (value.isTensor() && value.toTensor().defined()) {
    return convert(value.toTensor());
  }
  if (!value.isList()) {
    return value;
  }
  auto list = value.toList().copy();
  for (size_t index = 0; index < list.size(); ++index) {
    list.set(index, map_tensors(list.get(index), convert));
  }
  return list;
}

// A graph keeps the address of a tensor on the device, and the value of a number on the host.
Tensor as_captured(const Tensor& tensor) {
  if (!tensor.is_cpu()) {
    return same_memory(tensor);
  }
  return tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.clone();
}

Tensor keep_contents(const Tensor& tensor) {
  const auto& storage = tensor.storage();
  overwritten->emplace_back(storage, std::string(static_cast<const char*>(storage.data()), storage.nbytes()));
  return tensor;
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  const bool crosses = source.is_cpu() != target.is_cpu() && target.numel();
  if (crosses && !non_blocking) {
    wait_for_device(source.is_cpu() ? "a blocking copy from the host" : "a blocking copy to the host");
  }
  if (records() && target.numel()) {
    TORCH_CHECK(!crosses, "The simulated GPU captures no copy between the host and the device");
    keep_contents(target);
    tape->push_back([from = same_memory(source), to = same_memory(target)] { host_view(to).copy_(host_view(from)); });
  }
  host_view(target).copy_(host_view(source));
  return target;
}

Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  copy_from(source, target, non_blocking);
  return target;
}

void run_unrecorded(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  ++kernels_running;
  const auto done = c10::make_scope_exit([] { --kernels_running; });
  run_on_host(op, stack);
}

void run_and_record(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  auto arguments = torch::jit::last(*stack, schema.arguments().size()).vec();
  for (size_t index = 0; index < arguments.size(); ++index) {
    const auto* alias = schema.arguments()[index].alias_info();
    if (alias && alias->isWrite()) {
      map_tensors(arguments[index], keep_contents);
    }
  }
  run_unrecorded(op, stack);
  auto results = torch::jit::last(*stack, schema.returns().size()).vec();
  for (auto* values : {&arguments, &results}) {
    for (auto& value : *values) {
      value = map_tensors(value, as_captured);
    }
  }
  tape->push_back([op, arguments, results] {
    torch::jit::Stack again;
    for (const auto& argument : arguments) {
      again.push_back(map_tensors(argument, as_captured));
    }
    run_unrecorded(op, &again);
    for (size_t index = 0; index < results.size(); ++index) {
      std::vector<Tensor> fresh;
      map_tensors(again[index], [&](const Tensor& tensor) { return fresh.emplace_back(tensor); });
      auto next = fresh.begin();
      map_tensors(results[index], [&](const Tensor& tensor) { return host_view(tensor).copy_(host_view(*next++)); });
    }
  });
}

bool end_capture() {
  is_recording = false;
  for (; !overwritten->empty(); overwritten->pop_back()) {
    auto& [storage, contents] = overwritten->back();
    std::memcpy(storage.mutable_data(), contents.data(), contents.size());
  }
  generator_is_capturing = is_void;
  return !std::exchange(is_void, false);
}

void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // Indexing has the tag for the sake of boolean masks, and those go through nonzero.
  const bool shape_is_data = op.hasTag(Tag::dynamic_output_shape) && op.schema().name() != "aten::index";
  if (shape_is_data || op.hasTag(Tag::data_dependent_output)) {
    wait_for_device(op.schema().name());
  }
  TORCH_CHECK(
      !generator_is_capturing || !op.hasTag(Tag::nondeterministic_seeded),
      "Offset increment outside graph capture encountered unexpectedly.");
  records() ? run_and_record(op, stack) : run_unrecorded(op, stack);
}
}  // namespace

namespace at {
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return kDeviceCount; }
  DeviceIndex deviceCount() const override { return kDeviceCount; }
  DeviceIndex getCurrentDevice() const override { return ::current_device; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return is_pinned_block(data); }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

TORCH_LIBRARY_IMPL(aten, CUDA, m) {
  register_operators(m);
  m.impl("copy_", copy);
  m.impl("record_stream", [](Tensor&, Stream) {});
}

TORCH_LIBRARY_IMPL(_, CUDA, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_kernel>()); }

TORCH_LIBRARY(cuda_simulator, m) {
  define_controls(m);
  m.def("refuse_waits", [](bool refuses) { return refuses_waits.exchange(refuses); });
  m.def("wait", [](std::string reason) { wait_for_device(reason); });
  m.def("same_memory", &same_memory);
  m.def("set_recording", [](bool records) { return std::exchange(is_recording, records); });
  m.def("begin_capture", [] {
    is_recording = true;
    generator_is_capturing = false;
  });
  m.def("end_capture", &end_capture);
  m.def("tape_length", []() -> int64_t { return tape->size(); });
  m.def("replay", [](int64_t start, int64_t stop) {
    std::for_each(tape->begin() + start, tape->begin() + stop, [](auto& kernel) { kernel(); });
  });
  m.def("forget", [](int64_t start, int64_t stop) { std::fill(tape->begin() + start, tape->begin() + stop, nullptr); });
  m.def("resize_storage", [](const Tensor& tensor, int64_t bytes) { resize_storage(tensor.storage(), bytes); });
}
