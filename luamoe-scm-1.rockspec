rockspec_format = "3.0"
package = "luamoe"
version = "scm-1"

-- `luarocks make` builds the checkout. To install from a repository, put its address here; see docs/installing.md.
source = { url = "git+GIT_URL" }

description = {
  summary = "A runtime for mixture-of-experts models",
  detailed = "Models, training loops and routing policies are LuaJIT; the arithmetic is C and CUDA.",
  license = "MIT",
}

supported_platforms = { "linux" }

-- LuaRocks knows LuaJIT as Lua 5.1.
dependencies = { "lua == 5.1", "argparse" }

build = {
  type = "cmake",
  variables = { MOE_ROCK_DIR = "$(PREFIX)" },
  copy_directories = {},
}
