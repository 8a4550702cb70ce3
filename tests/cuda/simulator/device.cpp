// Simulated GPUs, as the CUDA device of a torch that was built without one. So autocast follows CUDA's own rules.
//
// It can refuse whatever would make the host wait for a real GPU, as torch.cuda.set_sync_debug_mode("error") does.

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DispatchKey.h>

#include <atomic>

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

void wait_for_device(const std::string& reason) {
  TORCH_CHECK(!refuses_waits || kernels_running, "called a synchronizing CUDA operation: ", reason);
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  if (source.is_cpu() != target.is_cpu() && !non_blocking && target.numel()) {
    wait_for_device(source.is_cpu() ? "a blocking copy from the host" : "a blocking copy to the host");
  }
  host_view(target).copy_(host_view(source));
  return target;
}

Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  copy_from(source, target, non_blocking);
  return target;
}

void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // Indexing has the tag for the sake of boolean masks, and those go through nonzero.
  const bool shape_is_data = op.hasTag(Tag::dynamic_output_shape) && op.schema().name() != "aten::index";
  if (shape_is_data || op.hasTag(Tag::data_dependent_output)) {
    wait_for_device(op.schema().name());
  }
  ++kernels_running;
  const auto done = c10::make_scope_exit([] { --kernels_running; });
  run_on_host(op, stack);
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
  m.def("resize_storage", [](const Tensor& tensor, int64_t bytes) { resize_storage(tensor.storage(), bytes); });
}
