// How an operator names a kernel and launches it, with neither CUDA nor torch in sight.
#pragma once

#include <string>

#include "base/fault.h"
#include "base/gpu.h"
#include "base/philox.h"
#include "base/tensor_map.h"
#include "base/variant_key.h"

namespace flashinfer_lite {

// A .cu file, which the JIT compiles into one library for each variant.
struct KernelSource {
  const char* path;                 // Relative to csrc/.
  std::string (*name)(VariantKey);  // Of a variant's library, in the cache and in messages.
  // Kernels can share an SM only if they agree on how much of its L1 is shared memory.
  bool prefers_shared_memory = false;
};

// For the names of libraries.
inline std::string name_suffix(DType type) {
  constexpr const char* kSuffixes[] = {"_f16", "_bf16", "_f32", "_e4m3", "_e5m2"};
  return kSuffixes[int(type)];
}

struct Library {
  const KernelSource* source = nullptr;
  VariantKey variant = 0;

  auto operator<=>(const Library&) const = default;

  std::string name() const { return source->name(variant); }
};

struct Launch {
  Library library;
  int kernel = 0;  // Its place among those that the library exports.
  int grid[2] = {0, 1};
  int block[2] = {0, 1};
  int shared_bytes = 0;
  int cluster = 1;

  bool is_empty() const { return grid[0] == 0; }
};

// A torch.Generator, which only the binding can look into.
struct TorchGenerator;

// The CUDA stream of one call.
class GpuStream {
 public:
  Gpu gpu;  // As much of the device as the stream may use.

  // Does nothing for an empty launch. `params` is the kernel's one argument.
  virtual void launch(const Launch& launch, const void* params) = 0;
  // Uninitialised memory, aligned to 256 bytes, for the launches of this call. A call asks once.
  virtual void* allocate_scratch(int64_t bytes) = 0;
  virtual TensorMap encode_tensor_map(const TensorMapShape& shape) = 0;
  // Where a kernel describes the index that made it stop.
  virtual Fault* fault_report() = 0;
  // Takes one offset from a generator, or from the device's default one if that is null.
  virtual PhiloxState advance_generator(const TorchGenerator*) {
    fail<std::logic_error>("only a call from Python has generators");
  }

 protected:
  ~GpuStream() = default;
};

}  // namespace flashinfer_lite
