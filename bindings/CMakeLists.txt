find_package(PkgConfig REQUIRED)
pkg_check_modules(LUAJIT REQUIRED luajit)
pkg_check_modules(EDIT REQUIRED IMPORTED_TARGET libedit)
pkg_check_modules(HTTP REQUIRED IMPORTED_TARGET libcurl libcrypto)
pkg_check_modules(UNICODE REQUIRED IMPORTED_TARGET oniguruma libutf8proc)
pkg_check_modules(EXIF REQUIRED IMPORTED_TARGET libexif)
find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
find_package(ZLIB REQUIRED)

# Builds `require "moe.NAME"` from a folder. The interpreter supplies the Lua API, so no Lua library is linked.
function(moe_lua_module target name folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
  add_library(${target} MODULE ${sources})
  target_include_directories(${target} SYSTEM PRIVATE ${LUAJIT_INCLUDE_DIRS})
  target_link_libraries(${target} PRIVATE moe_headers ${ARGN})
  # The runtime and the signal handlers keep pointers into a module, so it must outlive lua_close.
  target_link_options(${target} PRIVATE LINKER:-z,nodelete)
  set_target_properties(${target} PROPERTIES PREFIX "" OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY
                                             ${PROJECT_BINARY_DIR}/moe)
endfunction()

moe_lua_module(moe_lua core ${CMAKE_CURRENT_SOURCE_DIR} moe ZLIB::ZLIB PkgConfig::TEXT m)
target_include_directories(moe_lua PRIVATE ../runtime) # For io/json.h and io/utf8.h.
moe_lua_module(moe_editline editline editline PkgConfig::EDIT)
moe_lua_module(moe_codecs codecs codecs PNG::PNG JPEG::JPEG PkgConfig::EXIF)
moe_lua_module(moe_http http http PkgConfig::HTTP)
moe_lua_module(moe_unicode unicode unicode PkgConfig::UNICODE)
target_include_directories(moe_unicode PRIVATE ../runtime) # For io/utf8.h.
add_dependencies(moe_lua moe_editline moe_codecs moe_http moe_unicode)
