# What `cmake --install`, CPack and LuaRocks install. Files find each other by relative paths, so a prefix may be moved.
include(GNUInstallDirs)

set(MOE_ROCK_DIR "" CACHE PATH "Set by LuaRocks, which moves this folder's bin, lua and lib into its tree")
if(MOE_ROCK_DIR)
  set(bin ${MOE_ROCK_DIR}/bin)
  set(lua ${MOE_ROCK_DIR}/lua)
  set(modules ${MOE_ROCK_DIR}/lib)
  set(libraries ${modules}/moe)
  set(shared ${lua}/moe/share)
  set(bin_to_lua ../share/lua/5.1)
  set(bin_to_modules ../lib/lua/5.1)
  set(bin_to_shared ${bin_to_lua}/moe/share)
else()
  set(bin ${CMAKE_INSTALL_BINDIR})
  set(lua ${CMAKE_INSTALL_DATADIR}/lua/5.1)
  set(modules ${CMAKE_INSTALL_LIBDIR}/lua/5.1)
  set(libraries ${CMAKE_INSTALL_LIBDIR})
  set(shared ${CMAKE_INSTALL_DATADIR}/luamoe)
  file(RELATIVE_PATH bin_to_lua ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_DATADIR}/lua/5.1)
  file(RELATIVE_PATH bin_to_modules ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/lua/5.1)
  file(RELATIVE_PATH bin_to_shared ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_DATADIR}/luamoe)

  file(RELATIVE_PATH pkgconfig_to_include ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
  configure_file(luamoe.pc.in luamoe.pc @ONLY)
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/luamoe.pc DESTINATION ${libraries}/pkgconfig)
  install(DIRECTORY ../runtime/include/moe TYPE INCLUDE)
  install(TARGETS moe LIBRARY DESTINATION ${libraries} NAMELINK_ONLY)
  install(FILES ../LICENSE TYPE DOC RENAME copyright)
endif()

configure_file(moe.in moe @ONLY)
install(PROGRAMS ${CMAKE_CURRENT_BINARY_DIR}/moe DESTINATION ${bin})
install(DIRECTORY ../lua/moe DESTINATION ${lua})
install(DIRECTORY ../docs ../examples ../types DESTINATION ${shared})
install(FILES ../README.md ../LICENSE ../tools/lib/mpirun.sh DESTINATION ${shared})

file(RELATIVE_PATH core_to_runtime /${modules}/moe /${libraries})
set_target_properties(moe_lua PROPERTIES INSTALL_RPATH "$ORIGIN/${core_to_runtime}")
install(TARGETS moe_lua moe_editline moe_codecs moe_http moe_unicode LIBRARY DESTINATION ${modules}/moe)

# The runtime looks for its back ends and transports beside itself.
foreach(library moe moe_cuda moe_cudnn moe_mpi moe_nccl)
  if(TARGET ${library})
    install(TARGETS ${library} LIBRARY DESTINATION ${libraries} NAMELINK_SKIP)
  endif()
endforeach()

# The package unpacks where this build would install, since LuaJIT's search path under /usr is not that under /usr/local.
# The dependencies are written out, so that what loads on demand stays optional.
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGING_INSTALL_PREFIX ${CMAKE_INSTALL_PREFIX})
set(CPACK_PACKAGE_CONTACT "The luamoe authors")
set(CPACK_PACKAGE_DESCRIPTION "Models, training loops and routing policies are LuaJIT; the arithmetic is C and CUDA.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
execute_process(COMMAND getconf GNU_LIBC_VERSION OUTPUT_VARIABLE libc)
string(REGEX MATCH "[0-9.]+" libc "${libc}")
set(CPACK_DEBIAN_PACKAGE_DEPENDS
    "libc6 (>= ${libc}), zlib1g, libjson-c5, libcsv3, libuchardet0, libutf8proc2 | libutf8proc3, luajit2 | luajit, lua-argparse")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS
    "libedit2, libpng16-16, libjpeg62-turbo | libjpeg8, libexif12, libcurl4, libssl3, libonig5, libarchive13, liblapack3")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "openmpi-bin, dataset-fashion-mnist, lua-busted")
set(CPACK_DEBIAN_PACKAGE_CONFLICTS moe) # GNU moe, a text editor, has a command of the same name.
include(CPack)
