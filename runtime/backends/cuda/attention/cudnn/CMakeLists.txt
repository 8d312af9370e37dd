# libmoe_cudnn.so, which the back end loads if it can. cuDNN is looked for under CUDNN_HOME and in the toolkit.
find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ENV CUDNN_HOME ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
find_library(CUDNN_LIBRARY NAMES libcudnn.so.9 HINTS ENV CUDNN_HOME ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib)

if(NOT EXISTS "${MOE_CUDNN_FRONTEND_INCLUDE}/cudnn_frontend.h")
  set(missing "the headers of nvidia-cudnn-frontend, which MOE_CUDNN_FRONTEND_INCLUDE names")
elseif(NOT CUDNN_INCLUDE_DIR OR NOT CUDNN_LIBRARY)
  set(missing "cuDNN 9, which CUDNN_HOME names")
elseif(NOT TARGET CUDA::nvrtc)
  set(missing "the toolkit's NVRTC")
endif()
if(DEFINED missing)
  message(STATUS "Attention will not use cuDNN: this build lacks ${missing}")
  set_source_files_properties(library.cu DIRECTORY ../.. PROPERTIES COMPILE_DEFINITIONS "MOE_CUDNN_MISSING=\"${missing}\"")
  return()
endif()

enable_language(CXX)
add_library(moe_cudnn MODULE plugin.cpp)
target_include_directories(moe_cudnn SYSTEM PRIVATE ${MOE_CUDNN_FRONTEND_INCLUDE} ${CUDNN_INCLUDE_DIR})
target_compile_definitions(moe_cudnn PRIVATE CUDNN_FRONTEND_SKIP_JSON_LIB)
target_compile_options(moe_cudnn PRIVATE -O1) # It only describes graphs, and the front end is slow to compile.
target_link_libraries(moe_cudnn PRIVATE ${CUDNN_LIBRARY} CUDA::cudart_static ${CUDA_nvrtc_LIBRARY})
target_link_options(moe_cudnn PRIVATE LINKER:--no-undefined)

get_filename_component(cudnn_folder ${CUDNN_LIBRARY} DIRECTORY)
set(library_folders ${cudnn_folder} ${CUDAToolkit_LIBRARY_DIR} /usr/local/cuda/lib64)
set_target_properties(
  moe_cudnn
  PROPERTIES CXX_STANDARD 17
             CXX_VISIBILITY_PRESET hidden
             VISIBILITY_INLINES_HIDDEN ON
             BUILD_RPATH "${library_folders}"
             INSTALL_RPATH "${library_folders}"
             LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/moe)
add_dependencies(moe_cuda moe_cudnn)
