# The fuzzer has instrumented copies of the code that reads files, which take the place of the runtime's own. The rest
# comes from a runtime that is already built, which saves most of the time.
set(MOE_FUZZED_RUNTIME moe CACHE FILEPATH "The libmoe.so that the fuzzer links")

find_package(PkgConfig REQUIRED)
pkg_check_modules(FUZZED REQUIRED IMPORTED_TARGET luajit oniguruma libutf8proc libpng libjpeg libexif zlib)
set(top ${PROJECT_SOURCE_DIR})
file(GLOB readers CONFIGURE_DEPENDS ${top}/runtime/io/*.c ${top}/bindings/*.c ${top}/bindings/codecs/*.c
     ${top}/bindings/unicode/*.c)

# Linters would read these a second time.
add_library(moe_fuzzed OBJECT EXCLUDE_FROM_ALL ${readers})
set_target_properties(moe_fuzzed PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
target_include_directories(moe_fuzzed PUBLIC ${top}/runtime ${DLPACK_INCLUDE_DIR} ${ARCHIVE_INCLUDE_DIR})
target_link_libraries(moe_fuzzed PUBLIC moe_headers PkgConfig::FUZZED PkgConfig::TEXT ${CSV_LIBRARY}
                      ${MOE_FUZZED_RUNTIME} m)
target_compile_options(moe_fuzzed PRIVATE -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all -O1 -g1)

add_executable(moe_fuzzer EXCLUDE_FROM_ALL driver.c)
target_link_libraries(moe_fuzzer PRIVATE moe_fuzzed)
target_link_options(moe_fuzzer PRIVATE -fsanitize=fuzzer,address,undefined)
