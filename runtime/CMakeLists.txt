add_subdirectory(backends/cpu)
if(MOE_CUDA)
  add_subdirectory(backends/cuda)
  add_subdirectory(comm/nccl)
endif()
if(MOE_MPI)
  add_subdirectory(comm/mpi)
endif()

find_package(ZLIB REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(TEXT REQUIRED IMPORTED_TARGET GLOBAL json-c libutf8proc uchardet)
find_library(CSV_LIBRARY csv REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS core/*.c autograd/*.c ops/*.c comm/*.c routing/*.c embedding/*.c optim/*.c io/*.c)
find_path(DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)
find_path(ARCHIVE_INCLUDE_DIR archive.h REQUIRED) # The library itself is loaded on first use.
add_library(moe SHARED ${sources})
target_include_directories(moe PRIVATE . ${DLPACK_INCLUDE_DIR} ${ARCHIVE_INCLUDE_DIR})
set_target_properties(moe PROPERTIES SOVERSION 0 C_VISIBILITY_PRESET default LIBRARY_OUTPUT_DIRECTORY
                                     ${PROJECT_BINARY_DIR}/moe)
# Calls inside the library stay direct. Devices and their pools last as long as the process, so it is never unloaded.
target_compile_options(moe PRIVATE -fno-semantic-interposition)
target_link_options(moe PRIVATE LINKER:-Bsymbolic LINKER:-z,nodelete)
target_link_libraries(moe PUBLIC moe_headers PRIVATE moe_cpu ZLIB::ZLIB PkgConfig::TEXT ${CSV_LIBRARY} ${CMAKE_DL_LIBS} m)
