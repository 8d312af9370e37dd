-- failing.c, which must come before `require "moe"`.
assert(not package.loaded["moe.core"], "the real runtime is loaded already")
return assert(package.loadlib(os.getenv("MOE_BUILD") .. "/spec/failing/libmoe.so.0", "luaopen_failing"))()
