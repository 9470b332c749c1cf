# For development only: the C++ tests, a sample of each kernel family, and compile_commands.json.
# The package itself builds through its JIT.
cmake_minimum_required(VERSION 3.22)
project(flashinfer_lite LANGUAGES CXX)

option(FLASHINFER_LITE_NVBENCH "Build the nvbench benchmarks" OFF)
set(FLASHINFER_LITE_ARCH 90a CACHE STRING "Architecture of the sample kernels")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
# As in the JIT, asserts stay on.
set(CMAKE_CXX_FLAGS_RELEASE -O2)
set(CMAKE_CUDA_FLAGS_RELEASE -O3)
set(csrc ${PROJECT_SOURCE_DIR}/csrc)

file(GLOB plan_sources CONFIGURE_DEPENDS csrc/plan/*.cpp)
add_library(flashinfer_lite_plan STATIC ${plan_sources})
target_include_directories(flashinfer_lite_plan PUBLIC ${csrc})
target_compile_options(flashinfer_lite_plan PRIVATE -Wall)

enable_testing()
add_subdirectory(tests/cpp)

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER AND NOT FLASHINFER_LITE_NVBENCH)
  message(STATUS "No nvcc (set CUDACXX to its path): building the host code alone")
  return()
endif()
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80)
endif()
enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)  # CMake knows this only from 3.25.2.
find_package(CUDAToolkit REQUIRED)

file(GLOB runtime_sources CONFIGURE_DEPENDS csrc/runtime/*.cpp)
add_library(flashinfer_lite_runtime STATIC ${runtime_sources})
target_compile_options(flashinfer_lite_runtime PRIVATE -Wall)
target_link_libraries(flashinfer_lite_runtime
  PUBLIC flashinfer_lite_plan CUDA::cudart ${CMAKE_DL_LIBS})

# Compiles csrc/kernels/<unit>.cu for `variant`, a C++ expression of a type in core/variant.h.
function(add_sample_kernel unit variant)
  set(header ${PROJECT_BINARY_DIR}/${unit}_variant.h)
  file(CONFIGURE OUTPUT ${header} CONTENT [[
#include "core/variant.h"
namespace flashinfer_lite {
inline constexpr VariantKey kSampleKey = key_of(${variant});
}
#define FLASHINFER_LITE_VARIANT flashinfer_lite::kSampleKey
]])
  add_library(sample_${unit} MODULE csrc/kernels/${unit}.cu)
  target_include_directories(sample_${unit} PRIVATE ${csrc})
  # Spelt out, because CMake 3.25 does not know the architecture 90a.
  set_target_properties(sample_${unit} PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(sample_${unit} PRIVATE
    --expt-relaxed-constexpr -lineinfo --pre-include=${header}
    -gencode=arch=compute_${FLASHINFER_LITE_ARCH},code=sm_${FLASHINFER_LITE_ARCH})
endfunction()

add_sample_kernel(warp_attention
  "AttentionVariant{Family::kWarpRows8, DType::kFloat16, DType::kFloat16, 128 / 8, 128 / 8}")
add_sample_kernel(convert
  "AttentionVariant{Family::kConvert, DType::kFloat16, DType::kE4M3, 128 / 8, 128 / 8, true}")
if(FLASHINFER_LITE_ARCH STREQUAL 90a)
  add_sample_kernel(hopper_attention
    "AttentionVariant{Family::kHopper, DType::kFloat16, DType::kFloat16, 128 / 8, 128 / 8}")
  add_sample_kernel(hopper_mla "AttentionVariant{Family::kHopperMla, DType::kFloat16,
    DType::kFloat16, 576 / 8, 512 / 8, false, false, false, true}")
endif()
add_sample_kernel(batch_steps
  "AttentionVariant{.family = Family::kBatchSteps, .v_octets = 128 / 8}")
add_sample_kernel(norm
  "NormVariant{Family::kNorm, NormForm::kRms, DType::kFloat16, DType::kFloat16, DType::kFloat16}")
add_sample_kernel(merge_states "MergeVariant{Family::kMergeStates, DType::kFloat16}")

# Built only on request. It is here so that editors find torch's headers.
find_package(Python3 COMPONENTS Interpreter Development.Module)
find_path(TORCH_INCLUDE_DIR ATen/ATen.h HINTS ${Python3_SITELIB}/torch/include)
if(Python3_FOUND AND TORCH_INCLUDE_DIR)
  file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
  add_library(flashinfer_lite_binding OBJECT EXCLUDE_FROM_ALL ${binding_sources})
  target_include_directories(flashinfer_lite_binding SYSTEM PRIVATE
    ${TORCH_INCLUDE_DIR} ${TORCH_INCLUDE_DIR}/torch/csrc/api/include)
  target_compile_definitions(flashinfer_lite_binding PRIVATE
    TORCH_EXTENSION_NAME=flashinfer_lite_binding FLASHINFER_LITE_WITH_CUDA=1)
  target_link_libraries(flashinfer_lite_binding PRIVATE flashinfer_lite_runtime Python3::Module)
endif()

if(FLASHINFER_LITE_NVBENCH)
  add_subdirectory(benchmarks)
endif()
