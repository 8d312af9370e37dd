add_subdirectory(backends/bare)
add_subdirectory(backends/reference)
# The emulator switches fibers in x86-64 assembly.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_subdirectory(backends/emulator)
endif()

add_subdirectory(fuzz)

add_executable(runtime_test runtime/runtime_test.c)
target_link_libraries(runtime_test PRIVATE moe)

# spec/integration/arm_spec.lua compiles it for Arm. Here it is built on request, and gives the linter its flags.
add_executable(arm_products EXCLUDE_FROM_ALL integration/arm_products.c)
target_link_libraries(arm_products PRIVATE moe_cpu)

add_executable(layer_example ../examples/layer.c)
target_link_libraries(layer_example PRIVATE moe)

# A rank forks as it exits, when Lua has already closed its libraries.
add_library(slow_fork MODULE distributed/slow_fork.c)
target_link_options(slow_fork PRIVATE LINKER:-z,nodelete)

# The runtime's own objects, linked so that stress/failing.c sees their allocations.
find_package(ZLIB REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(LUAJIT REQUIRED luajit)
add_library(moe_failing SHARED stress/failing.c $<TARGET_OBJECTS:moe>)
target_include_directories(moe_failing SYSTEM PRIVATE ${LUAJIT_INCLUDE_DIRS})
target_link_libraries(moe_failing PRIVATE moe_cpu ZLIB::ZLIB PkgConfig::TEXT ${CSV_LIBRARY} ${CMAKE_DL_LIBS} m)
set(wrapped malloc calloc realloc posix_memalign mmap free)
list(TRANSFORM wrapped PREPEND LINKER:--wrap=)
target_link_options(moe_failing PRIVATE LINKER:-Bsymbolic LINKER:-z,nodelete ${wrapped})
set_target_properties(moe_failing PROPERTIES OUTPUT_NAME moe SOVERSION 0 LIBRARY_OUTPUT_DIRECTORY failing)

# ThreadSanitizer cannot share a program with the other sanitizers.
if(NOT MOE_SANITIZE)
  add_executable(pool_race stress/pool_race.c ../runtime/backends/cpu/pool.c)
  target_include_directories(pool_race PRIVATE ../runtime/backends/cpu)
  target_link_libraries(pool_race PRIVATE moe_headers)
  target_compile_options(pool_race PRIVATE -fsanitize=thread -O1 -g1)
  target_link_options(pool_race PRIVATE -fsanitize=thread)
endif()
