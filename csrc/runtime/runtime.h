// From a planned launch to a running kernel, without torch.
#pragma once

#include <string>

#include "plan/attention_plan.h"
#include "plan/batch_plan.h"

namespace flashinfer_lite {

// Returns the path of a variant's shared library, building it if need be. It is asked once per
// variant and device, with no lock held.
using LibraryProvider = std::string (*)(const LibrarySpec&);
void set_library_provider(LibraryProvider provider);

const Gpu& gpu_of(int device);

// Where launches go. `device` must be the calling thread's current device.
struct Queue {
  int device = 0;
  void* stream = nullptr;
  bool pdl = true;  // Ignored on GPUs that lack it.
};

// Does nothing for an empty launch. `params` is the kernel's one argument.
void launch(const Launch& shape, const void* params, const Queue& queue);

// `scratch` has plan.scratch.bytes, aligned to 256.
void run_attention(const AttentionPlan& plan, AttentionParams& params, void* scratch,
                   const Queue& queue);
void run_attention(const BatchPlan& plan, BatchParams& params, void* scratch, const Queue& queue);

}  // namespace flashinfer_lite
