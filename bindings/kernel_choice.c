// What decides among a device's kernels.
#include <stdio.h>

#include "binding.h"

// (name, device?) -> the old name
static int set_expert_gemm(lua_State *L) {
  static const char *const names[] = {"auto", "grouped", "cublas", "timed", "wgmma", "cutlass", NULL};
  moe_expert_gemm gemm = (moe_expert_gemm)arg_choice(L, 1, names);
  moe_device *device = opt_device(L, 2);
  if (device) lua_pushstring(L, names[moe_set_expert_gemm(device, gemm)]);
  return 1;
}

// (name, device?) -> the old name
static int set_float32_matmul_precision(lua_State *L) {
  static const char *const names[] = {"highest", "high", NULL};
  bool allow_tf32 = arg_choice(L, 1, names) == 1;
  moe_device *device = opt_device(L, 2);
  if (!device) return 0;
  lua_pushstring(L, names[moe_device_settings(device)->allow_tf32]);
  moe_device_settings(device)->allow_tf32 = allow_tf32;
  return 1;
}

// (flag, device?) -> the old flag
static int use_deterministic_algorithms(lua_State *L) {
  bool deterministic = opt_flag(L, 1, true);
  moe_device *device = opt_device(L, 2);
  if (!device) return 0;
  lua_pushboolean(L, !moe_device_settings(device)->allow_nondeterministic);
  moe_device_settings(device)->allow_nondeterministic = !deterministic;
  return 1;
}

// (device?) -> { [name] = { state, reason, calls } }
static int fast_paths(lua_State *L) {
  static const char *const states[] = {
      [MOE_PATH_UNAVAILABLE] = "unavailable", [MOE_PATH_PASSED] = "passed",         [MOE_PATH_FAILED] = "failed",
      [MOE_PATH_FORCED_ON] = "forced_on",     [MOE_PATH_FORCED_OFF] = "forced_off",
  };
  moe_fast_path paths[MOE_MAX_FAST_PATHS];
  int count = moe_device_fast_paths(opt_device(L, 1), paths);
  lua_newtable(L);
  for (int i = 0; i < count; i++) {
    lua_newtable(L);
    lua_pushstring(L, states[paths[i].state]);
    lua_setfield(L, -2, "state");
    lua_pushstring(L, paths[i].reason);
    lua_setfield(L, -2, "reason");
    set_number(L, "calls", paths[i].calls);
    lua_setfield(L, -2, paths[i].name);
  }
  return 1;
}

static void print_warning(const char *message) { fprintf(stderr, "luamoe: warning: %s\n", message); }

void open_kernel_choice(lua_State *L) {
  static const binding functions[] = {
      {"set_expert_gemm", set_expert_gemm, 0},
      {"set_float32_matmul_precision", set_float32_matmul_precision, 0},
      {"use_deterministic_algorithms", use_deterministic_algorithms, 0},
      {"fast_paths", fast_paths, 0},
      {0},
  };
  moe_set_warning_handler(print_warning);
  set_bindings(L, functions);
}
