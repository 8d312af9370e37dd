file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(moe_reference MODULE ${sources})
target_link_libraries(moe_reference PRIVATE moe_headers m)
# The sanitizers are for the product.
target_compile_options(moe_reference PRIVATE -O2 -fno-sanitize=all)
# Each element goes through a function in another file.
set_target_properties(moe_reference PROPERTIES INTERPROCEDURAL_OPTIMIZATION ON)
set_target_properties(moe_reference PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/spec)
