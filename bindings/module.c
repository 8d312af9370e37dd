// require "moe.core". Users get it through lua/moe, which adds options, names and documentation.
#include "binding.h"

__attribute__((visibility("default"))) int luaopen_moe_core(lua_State *L);

int luaopen_moe_core(lua_State *L) {
  lua_newtable(L);
  open_calls(L);
  open_collector();
  open_handles(L);
  open_tensor(L);
  open_values(L);
  open_operations(L);
  open_registry(L);
  open_autograd(L);
  open_random(L);
  open_device(L);
  open_kernel_choice(L);
  open_gate(L);
  open_plan(L);
  open_experts(L);
  open_quantized(L);
  open_text(L);
  open_tokens(L);
  open_workers(L);
  open_json(L);
  open_embedding(L);
  open_collection(L);
  open_group(L);
  open_profile(L);
  open_optimizer(L);
  open_graph(L);
  open_system(L);
  open_dlpack(L);
  open_interrupt(L);
  return 1;
}
