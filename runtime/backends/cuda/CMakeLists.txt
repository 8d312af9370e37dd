enable_language(CUDA)
find_package(CUDAToolkit 12.0 REQUIRED)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_ARCHITECTURES OFF)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

# add_kernels(NAME CODE SOURCES...) compiles a part of the back end with its own --generate-code.
function(add_kernels name code)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE moe_headers)
  target_compile_options(${name} PRIVATE "--generate-code=${code}" -Xptxas=-warn-spills)
  target_compile_options(${name} PRIVATE -Xcompiler=-Wall,-Wextra,-Wno-unused-parameter)
  if(MOE_WERROR)
    target_compile_options(${name} PRIVATE -Werror=all-warnings -Xptxas=-Werror)
  endif()
  target_sources(moe_cuda PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_library(moe_cuda MODULE)
target_link_libraries(moe_cuda PRIVATE CUDA::cublas ${CMAKE_DL_LIBS})
set_target_properties(moe_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/moe)

# The toolkit's libraries are often not on the loader's path, here or on the host that a bundle is copied to.
set(toolkit_folders ${CUDAToolkit_LIBRARY_DIR} /usr/local/cuda/lib64)
set_target_properties(moe_cuda PROPERTIES BUILD_RPATH "${toolkit_folders}" INSTALL_RPATH "${toolkit_folders}")

# CUTLASS comes first, as it takes longest: about 90 s and 5 GB for each architecture.
set(first_toolkit_for_90 12.3)
set(first_toolkit_for_100 12.8)
foreach(arch 90 100)
  if(MOE_CUTLASS_INCLUDE AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL first_toolkit_for_${arch})
    add_kernels(cutlass_sm${arch} "arch=compute_${arch}a,code=sm_${arch}a" experts/cutlass/gemm.cu)
    target_include_directories(cutlass_sm${arch} SYSTEM PRIVATE ${MOE_CUTLASS_INCLUDE})
    target_compile_definitions(cutlass_sm${arch} PRIVATE MOE_CUTLASS_ARCH=${arch})
    target_compile_options(cutlass_sm${arch} PRIVATE --expt-relaxed-constexpr)
  endif()
endforeach()

add_kernels(hopper_kernels "arch=compute_90a,code=sm_90a" experts/hopper.cu)

# One PTX, assembled for A100 and H100, and kept so that the driver can compile it for later GPUs.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cu)
list(FILTER sources EXCLUDE REGEX "experts/(hopper|cutlass/gemm)\\.cu$")
add_kernels(portable_kernels "arch=compute_80,code=[sm_80,sm_90,compute_80]" ${sources})

add_subdirectory(attention/cudnn)
