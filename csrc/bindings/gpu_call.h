// The device guard, the stream and the memory of one call on a GPU.
#pragma once

#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include "bindings/arguments.h"
#include "runtime/device.h"
#include "runtime/stream.h"

namespace flashinfer_lite {

// A launch blocks while the stream's queue is full, and so may loading a kernel or allocating.
class WithoutGil {
 public:
  WithoutGil() : thread_(PyEval_SaveThread()) {}
  // At the interpreter's exit, this ends a daemon thread by unwinding its stack.
  ~WithoutGil() noexcept(false) { PyEval_RestoreThread(thread_); }

 private:
  PyThreadState* thread_;
};

// While this lives, a context of the tensors' device is current and no Python object may be
// touched.
class GpuCall final : public CudaStream {
 public:
  GpuCall(int device, bool pdl)
      : CudaStream(device, c10::cuda::getCurrentCUDAStream(c10::DeviceIndex(device)).stream(),
                   pdl) {
    // A launch follows the driver's context, which need not be that of torch's current device:
    // torch puts off switching to a device until that has a context.
    void* context = current_context();
    if (context != primary_context(device)) {
      guard_.emplace(c10::DeviceIndex(device));
      context = ensure_context(device);
    }
    gpu = gpu_override.applied_to(gpu_of(device, stream_, context));
  }

  c10::Allocator* allocator() {
    make_current_for_torch();
    return c10::cuda::CUDACachingAllocator::get();
  }

  // Freed when the call ends: the allocator reuses it in stream order alone.
  void* allocate_scratch(int64_t bytes) override {
    if (bytes > 0) scratch_ = allocator()->allocate(bytes);
    return scratch_.get();
  }

  PhiloxState advance_generator(const TorchGenerator* given) override {
    make_current_for_torch();
    const at::Generator& generator =
        given ? given->cdata : at::cuda::detail::getDefaultCUDAGenerator(c10::DeviceIndex(device_));
    auto* impl = generator.get<at::CUDAGeneratorImpl>();
    const std::lock_guard lock(impl->mutex_);
    const at::PhiloxCudaState state = impl->philox_cuda_state(4);  // The least step that it takes.
    if (!state.captured_) return {state.seed_.val, state.offset_.val};
    return {0, state.offset_intragraph_, state.seed_.ptr, state.offset_.ptr};
  }

 private:
  // The allocator and the generators follow torch's current device, which only a call that uses
  // them has to ask for.
  void make_current_for_torch() {
    if (!guard_ && c10::cuda::current_device() != device_) {
      guard_.emplace(c10::DeviceIndex(device_));
    }
  }

  WithoutGil without_gil_;
  std::optional<c10::cuda::CUDAGuard> guard_;
  c10::DataPtr scratch_;
};

}  // namespace flashinfer_lite
