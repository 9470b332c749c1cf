# nvbench comes from the cuda-bench wheel, and needs CMake 3.30.4. See docs/benchmarking.md.
find_package(nvbench CONFIG REQUIRED)

add_executable(bench_single_decode bench_single_decode.cu)
target_compile_options(bench_single_decode PRIVATE --expt-relaxed-constexpr)
target_link_libraries(bench_single_decode PRIVATE flashinfer_lite_runtime nvbench::main)
set_target_properties(bench_single_decode PROPERTIES CUDA_RUNTIME_LIBRARY Shared)
