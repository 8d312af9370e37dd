# Included in llama.cpp's build. Most of its compile time goes to code that llama-bench does not time: options,
# downloads, tokenizers, loading, and the descriptions of models, whose graphs are built once and used again.
# That code is left unoptimized. ggml, and all that runs for each token, keep the flags of a release.
function(leave_untimed_code_unoptimized)
  foreach(target llama-common cpp-httplib llama-quantize-impl llama)
    target_compile_options(${target} PRIVATE -O0)
  endforeach()
  set(timed llama-batch llama-context llama-graph llama-hparams llama-impl llama-kv-cache llama-memory)
  list(TRANSFORM timed REPLACE ".+" "${CMAKE_SOURCE_DIR}/src/\\0.cpp")
  set_source_files_properties(${timed} TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O3)
endfunction()

cmake_language(DEFER CALL leave_untimed_code_unoptimized)
