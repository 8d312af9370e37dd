// Group and Handle, and reducing gradients. lua/moe/distributed/group.lua adds the options.
#include "binding.h"
#include "moe/job.h"

// A group has one userdata, so that groups compare equal and can be keys.
int push_group(lua_State *L, moe_group *group) {
  if (moe_failed()) return 0;
  lua_pushlightuserdata(L, group);
  lua_rawget(L, LUA_REGISTRYINDEX);
  if (!group || !lua_isnil(L, -1)) return 1;
  lua_pop(L, 1);
  push_object(L, GROUP, group);
  lua_pushlightuserdata(L, group);
  lua_pushvalue(L, -2);
  lua_rawset(L, LUA_REGISTRYINDEX);
  return 1;
}

static moe_group *self(lua_State *L) { return arg_object(L, 1, GROUP); }

// A list with an entry for each rank, or nil.
static const int64_t *opt_per_rank(lua_State *L, int index, const moe_group *group) {
  if (moe_failed() || lua_isnil(L, index)) return NULL;
  int count = arg_length(L, index);
  int64_t *values = moe_temporary((size_t)count, sizeof *values);
  if (!MOE_CHECK(count == group->size, "the list has %d entries, but the group has %d ranks", count, group->size))
    return NULL;
  for (int i = 0; i < count; i++, lua_pop(L, 1)) values[i] = arg_integer(L, item(L, index, i + 1));
  return values;
}

static int job(lua_State *L) {
  moe_job this = moe_this_job();
  lua_newtable(L);
  set_number(L, "rank", this.rank);
  set_number(L, "size", this.size);
  set_number(L, "local_rank", this.local_rank);
  set_number(L, "local_size", this.local_size);
  return 1;
}

static int world(lua_State *L) { return push_group(L, moe_world()); }

// (group, colors, name)
static int split(lua_State *L) {
  moe_group *parent = self(L);
  arg_length(L, 2);
  return push_group(L, moe_group_split(parent, opt_per_rank(L, 2, parent), arg_string(L, 3)));
}

enum { RANK, SIZE, NAME, RANKS };

static int describe(lua_State *L) {
  const moe_group *group = self(L);
  if (!group) return 0;
  if (call_variant() == NAME) {
    lua_pushstring(L, group->name);
  } else if (call_variant() == RANKS) {
    lua_createtable(L, group->size, 0);
    for (int i = 0; i < group->size; i++) {
      lua_pushinteger(L, group->members[i]);
      lua_rawseti(L, -2, i + 1);
    }
  } else {
    lua_pushinteger(L, call_variant() == RANK ? group->rank : group->size);
  }
  return 1;
}

static int transport(lua_State *L) {
  lua_pushstring(L, moe_group_transport(self(L), opt_device(L, 2)));
  return 1;
}

// (group, tensor, { op?, root?, send_sizes?, receive_sizes?, purpose?, async?, needs_room? })
// -> the result, or with async a handle
static int collective(lua_State *L) {
  static const char *const reductions[] = {"sum", "min", "max", NULL};
  lua_settop(L, 3);
  moe_group *group = self(L);
  moe_collective c = {.kind = (moe_collective_kind)call_variant()};
  moe_tensor *x = c.kind == MOE_BARRIER ? NULL : arg_tensor(L, 2);
  if (!lua_isnil(L, field(L, 3, "op"))) c.reduction = (moe_reduction)arg_choice(L, lua_gettop(L), reductions);
  if (!lua_isnil(L, field(L, 3, "root"))) c.root = (int)arg_integer(L, lua_gettop(L));
  if (!lua_isnil(L, field(L, 3, "purpose"))) c.purpose = arg_string(L, lua_gettop(L));
  c.send_sizes = opt_per_rank(L, field(L, 3, "send_sizes"), group);
  c.receive_sizes = opt_per_rank(L, field(L, 3, "receive_sizes"), group);
  c.background = opt_flag(L, field(L, 3, "async"), false);
  c.needs_room = opt_flag(L, field(L, 3, "needs_room"), false);
  moe_handle *handle = moe_collective_start(group, c, x);
  return c.background ? push_object(L, HANDLE, handle) : push_tensor(L, moe_collective_wait(handle));
}

static int wait(lua_State *L) { return push_tensor(L, moe_collective_wait(arg_object(L, 1, HANDLE))); }

static int set_timeout(lua_State *L) {
  double seconds = arg_number(L, 1);
  if (!moe_failed()) moe_set_timeout(seconds);
  return 0;
}

static int abandon(lua_State *L) {
  const char *cause = arg_string(L, 1);
  if (!moe_failed()) moe_abandon(cause);
  return 0;
}

static int times_abandoned(lua_State *L) {
  lua_pushnumber(L, moe_times_abandoned());
  return 1;
}

static int has_transport(lua_State *L) {
  lua_pushboolean(L, moe_has_transport(arg_string(L, 1)));
  return 1;
}

static int traffic(lua_State *L) {
  moe_traffic so_far = moe_traffic_so_far();
  lua_newtable(L);
  set_number(L, "collectives", so_far.collectives);
  set_number(L, "bytes_sent", so_far.bytes_sent);
  lua_pushnumber(L, so_far.seconds_waited);
  lua_setfield(L, -2, "seconds_waited");
  return 1;
}

// { leaves, scale, bucket_bytes, overlap?, loss?, weight? }
static int reduce_gradients(lua_State *L) {
  moe_reduction_request request = {
      .scale = arg_operand(L, field(L, 1, "scale")),
      .bucket_bytes = (size_t)arg_integer(L, field(L, 1, "bucket_bytes")),
      .overlap = opt_flag(L, field(L, 1, "overlap"), false),
      .loss = opt_tensor(L, field(L, 1, "loss")),
      .weight = opt_tensor(L, field(L, 1, "weight")),
      .as_bfloat16 = opt_flag(L, field(L, 1, "as_bfloat16"), false),
  };
  request.leaves = arg_tensors(L, field(L, 1, "leaves"), &request.count);
  moe_tensor **bounds = moe_temporary((size_t)request.count, sizeof(moe_tensor *));
  int list = field(L, 1, "bounds");
  for (int i = 0; bounds && i < request.count; i++, lua_settop(L, list))
    bounds[i] = opt_tensor(L, item(L, list, i + 1));
  request.bounds = bounds;
  moe_reduce_gradients(request);
  return 0;
}

void open_group(lua_State *L) {
  static const binding fields[] = {
      {"rank", describe, RANK}, {"size", describe, SIZE}, {"name", describe, NAME}, {"ranks", describe, RANKS}, {0}};
  static const binding handle_methods[] = {{"wait", wait, 0}, {0}};
  static const binding functions[] = {
      {"job", job, 0},
      {"world", world, 0},
      {"split_group", split, 0},
      {"transport", transport, 0},
      {"barrier", collective, MOE_BARRIER},
      {"all_reduce", collective, MOE_ALL_REDUCE},
      {"broadcast", collective, MOE_BROADCAST},
      {"all_gather", collective, MOE_ALL_GATHER},
      {"reduce_scatter", collective, MOE_REDUCE_SCATTER},
      {"all_to_all", collective, MOE_ALL_TO_ALL},
      {"set_timeout", set_timeout, 0},
      {"abandon", abandon, 0},
      {"times_abandoned", times_abandoned, 0},
      {"has_transport", has_transport, 0},
      {"traffic", traffic, 0},
      {"reduce_gradients", reduce_gradients, 0},
      {0},
  };
  define_type(L, GROUP, "Group", fields);
  define_type(L, HANDLE, "Handle", handle_methods);
  set_bindings(L, functions);
}
