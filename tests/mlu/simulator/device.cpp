// Simulated MLUs, as a PrivateUse1 device. As on real ones, float64 keeps only the digits of float32.

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/DispatchKey.h>

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr auto kKey = c10::DispatchKey::PrivateUse1;
constexpr auto kName = "MLU";

#include "host_device.h"

namespace {
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks final : PrivateUse1HooksInterface {
  // Not marked as overrides, which they are not in torch 2.6.
  bool isBuilt() const { return true; }
  bool isAvailable() const { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override { return is_pinned_block(data); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t size) const override { resize_storage(storage, size); }
};

[[maybe_unused]] const bool registered = [] {
  c10::SetAllocator(kType, &device_allocator);
  RegisterPrivateUse1HooksInterface(new Hooks);
  return true;
}();

Tensor copy_from(const Tensor& source, const Tensor& target, bool /*non_blocking*/) {
  // Every result reaches the device through here, so this is the one place to round float64.
  const bool rounds = target.is_privateuseone() && target.scalar_type() == kDouble;
  host_view(target).copy_(rounds ? host_view(source).to(kFloat) : host_view(source));
  return target;
}
}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { register_operators(m); }

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY(mlu_simulator, m) { define_controls(m); }
