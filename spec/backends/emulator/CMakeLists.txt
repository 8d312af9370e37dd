# The CUDA back end's own sources, compiled by the host compiler against stand-in headers.
if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(STATUS "The CUDA emulator needs x86-64, and is left out")
  return()
endif()
enable_language(CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_CXX_FLAGS_RELEASE -O2)
set(backend_folder ${PROJECT_SOURCE_DIR}/runtime/backends/cuda)

# The sanitizers watch kernels. The emulator itself goes without, which makes switching threads several times as fast.
file(GLOB emulator_sources CONFIGURE_DEPENDS *.cpp)
add_library(cuda_emulator OBJECT ${emulator_sources})
target_include_directories(cuda_emulator PUBLIC include)
target_compile_options(cuda_emulator PUBLIC -fno-strict-aliasing -Wno-unknown-pragmas PRIVATE -O3 -fno-sanitize=all)

# nvcc fuses multiplications with additions, so g++ does too where this processor can.
include(CheckCXXSourceRuns)
check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"fma\"); }" HOST_HAS_FMA)
if(HOST_HAS_FMA)
  target_compile_options(cuda_emulator INTERFACE -mfma -ffp-contract=fast)
endif()

# races.cpp needs to hear of each load and store, by a means that cannot be combined with AddressSanitizer.
if(NOT MOE_SANITIZE)
  target_compile_options(cuda_emulator INTERFACE -fsanitize=thread -Wno-tsan --param=tsan-instrument-func-entry-exit=0)
endif()

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS ${backend_folder}/*.cu ${PROJECT_SOURCE_DIR}/runtime/comm/nccl/*.cu)
list(FILTER kernel_sources EXCLUDE REGEX "experts/cutlass/gemm\\.cu$") # cutlass.cpp stands in for it.
file(GLOB injected_sources CONFIGURE_DEPENDS injected/*.cu)
set_source_files_properties(${kernel_sources} ${injected_sources} PROPERTIES LANGUAGE CXX)

add_library(moe_cuda_emulated MODULE ${kernel_sources})
target_include_directories(moe_cuda_emulated PRIVATE ${backend_folder})
target_link_options(moe_cuda_emulated PRIVATE $<$<NOT:$<BOOL:${MOE_SANITIZE}>>:LINKER:--no-undefined>)
target_link_libraries(moe_cuda_emulated PRIVATE cuda_emulator moe_headers)
set_target_properties(
  moe_cuda_emulated PROPERTIES OUTPUT_NAME moe_cuda LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/spec/emulated)

# The NCCL transport must share the emulated devices, so its library is an empty one that needs the back end's.
add_custom_command(
  TARGET moe_cuda_emulated POST_BUILD
  COMMAND ${CMAKE_C_COMPILER} -shared -o libmoe_nccl.so -L. -Wl,--no-as-needed -l:libmoe_cuda.so -Wl,-rpath,$ORIGIN
  WORKING_DIRECTORY ${PROJECT_BINARY_DIR}/spec/emulated
  VERBATIM)

add_executable(injected_bugs ${injected_sources})
target_include_directories(injected_bugs PRIVATE ${backend_folder})
target_link_libraries(injected_bugs PRIVATE cuda_emulator moe_headers)

add_executable(far_experts far_experts.c)
target_link_libraries(far_experts PRIVATE moe_headers ${CMAKE_DL_LIBS})
set_target_properties(injected_bugs far_experts PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/spec/emulated)
