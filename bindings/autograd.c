// Gradients, and nodes whose backward is a Lua function.
#include "binding.h"

static int grad_enabled(lua_State *L) {
  lua_pushboolean(L, moe_grad_enabled());
  return 1;
}

static int set_grad_enabled(lua_State *L) {
  lua_pushboolean(L, moe_set_grad_enabled(lua_toboolean(L, 1)));
  return 1;
}

enum { REQUIRES_GRAD, IS_LEAF, HAS_GRAD };

static int ask(lua_State *L) {
  moe_tensor *t = arg_weight(L, 1);
  if (t && call_variant() == HAS_GRAD) moe_capture_leaf(t);
  if (t)
    lua_pushboolean(L, call_variant() == REQUIRES_GRAD ? t->requires_grad
                       : call_variant() == IS_LEAF     ? !t->node
                                                       : t->grad != NULL);
  return 1;
}

static int set_requires_grad(lua_State *L) {
  moe_tensor *t = arg_weight(L, 1);
  moe_set_requires_grad(t, opt_flag(L, 2, true));
  return push_result(L, t);
}

// An alias, so that nothing done to the handle can change the type or the device of the gradient itself.
static int grad(lua_State *L) {
  moe_tensor *leaf = arg_weight(L, 1), *dense = moe_grad(leaf);
  moe_mark_unreduced(leaf, dense);
  return push_tensor(L, dense ? moe_detach(dense) : NULL);
}

static int set_grad(lua_State *L) {
  moe_tensor *t = lua_isnoneornil(L, 2) ? arg_weight(L, 1) : arg_tensor(L, 1);
  moe_set_grad(t, opt_tensor(L, 2));
  return 0;
}

static int grad_rows(lua_State *L) {
  moe_tensor *t = arg_weight(L, 1);
  return t && t->grad_ids ? push_pair(L, moe_clone(t->grad_ids), moe_detach(t->grad)) : 0;
}

enum { PLAIN, RECOMPUTED, FOR_INPUTS };

static int push_gradients(lua_State *L, moe_tensor **roots, moe_tensor **grads, int count, bool retain_graph) {
  int input_count;
  moe_tensor **inputs = arg_tensors(L, 4, &input_count);
  moe_tensor **found = moe_temporary((size_t)input_count, sizeof(moe_tensor *));
  if (!moe_gradients(roots, grads, count, retain_graph, inputs, input_count, found)) return 0;
  lua_newtable(L);
  for (int i = 0; i < input_count; i++) {
    moe_mark_unreduced(inputs[i], found[i]);
    if (found[i] && push_tensor(L, found[i])) lua_rawseti(L, -2, i + 1);
  }
  return 1;
}

// (roots, their gradients or nils, retain_graph, inputs?) -> with inputs, the list of their gradients or nils
static int backward(lua_State *L) {
  int count;
  moe_tensor **roots = arg_tensors(L, 1, &count), **grads = moe_temporary((size_t)count, sizeof(moe_tensor *));
  bool retain_graph = opt_flag(L, 3, false);
  arg_length(L, 2);
  for (int i = 0; !moe_failed() && i < count; i++, lua_pop(L, 1)) grads[i] = opt_tensor(L, item(L, 2, i + 1));
  if (call_variant() == FOR_INPUTS) return push_gradients(L, roots, grads, count, retain_graph);
  if (call_variant() == RECOMPUTED)
    moe_backward_recomputed(roots, grads, count);
  else
    moe_backward(roots, grads, count, retain_graph);
  return 0;
}

static int retain_grad(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  if (t) moe_retain_grad(t);
  return 0;
}

static int backward_weighted(lua_State *L) {
  moe_backward_weighted(arg_tensor(L, 1), opt_tensor(L, 2));
  return 0;
}

static int begin_accumulation(lua_State *L) {
  moe_begin_accumulation();
  return 0;
}

static int end_accumulation(lua_State *L) {
  moe_end_accumulation(arg_operand(L, 1));
  return 0;
}

// ---- Snapshots

#define SNAPSHOTS "moe.Snapshots"

// The list is opened last, since making its userdata may raise.
static int begin_snapshots(lua_State *L) {
  moe_snapshots *list = moe_new_snapshots();
  int pushed = push_object(L, SNAPSHOTS, list);
  if (!moe_failed()) moe_begin_snapshots(list);
  return pushed;
}

// It takes no argument, as reading one can fail.
static int end_snapshots(lua_State *L) {
  moe_end_snapshots();
  return 0;
}

// (snapshots) -> those of the same tensors now, or nothing if the given ones could not be restored
static int retake_snapshots(lua_State *L) {
  const moe_snapshots *list = arg_object(L, 1, SNAPSHOTS);
  return list && moe_can_restore_snapshots(list) ? push_object(L, SNAPSHOTS, moe_retake_snapshots(list)) : 0;
}

static int restore_snapshots(lua_State *L) {
  const moe_snapshots *list = arg_object(L, 1, SNAPSHOTS);
  if (list) moe_restore_snapshots(list);
  return 0;
}

// ---- Functions defined in Lua

typedef struct {
  moe_object object;
  int reference;
} callback;

static void destroy_callback(void *object) { drop_reference(((callback *)object)->reference); }

static callback *new_callback(lua_State *L, int index) {
  callback *made = moe_object_new(sizeof *made, destroy_callback);
  if (!made) return NULL;
  made->reference = LUA_NOREF;
  lua_pushvalue(L, index);
  made->reference = luaL_ref(L, LUA_REGISTRYINDEX);
  return made;
}

typedef struct {
  moe_node *node;
  moe_tensor *first_grad;
} backward_call;

// Calls backward(gradients of the results) -> the inputs' gradients or nils, as two lists.
static int run_backward(lua_State *L) {
  const backward_call *call = lua_touserdata(L, 1);
  moe_node *node = call->node;
  int count = moe_result_count(node);
  moe_tensor **grads = moe_temporary((size_t)count, sizeof(moe_tensor *));
  for (int i = 0; grads && i < count; i++) grads[i] = moe_detach(i ? moe_result_grad(node, i) : call->first_grad);
  lua_rawgeti(L, LUA_REGISTRYINDEX, ((callback *)moe_kept(node))->reference);
  if (!push_tensors(L, grads, count) || moe_failed()) return 0;
  lua_call(L, 1, 1);
  arg_length(L, 2);
  for (int i = 0; !moe_failed() && i < moe_input_count(node); i++, lua_pop(L, 1)) {
    moe_tensor *given = opt_tensor(L, item(L, 2, i + 1));
    if (given && moe_wants(node, i) &&
        MOE_CHECK(moe_same_shape(given->shape, moe_input_shape(node, i)) && moe_dtype_is_float(given->dtype),
                  "backward returned %s of shape %s for an input of shape %s", moe_dtype_name(given->dtype),
                  moe_shape_text(given->shape), moe_shape_text(moe_input_shape(node, i))))
      moe_send(node, i, moe_detach(given));
  }
  return 0;
}

// No error of Lua's may unwind through the backward pass.
static void call_protected(lua_CFunction run, void *call) {
  lua_State *L = current_thread();
  size_t held = held_arguments();
  bool raised = lua_cpcall(L, run, call);
  release_arguments(held);
  if (!raised) return;
  moe_fail(MOE_INVALID, "%s", lua_type(L, -1) == LUA_TSTRING ? lua_tostring(L, -1) : "an error that is not a string");
  lua_pop(L, 1);
}

static void call_backward(moe_node *node, moe_tensor *first_grad) {
  call_protected(run_backward, &(backward_call){node, first_grad});
}

typedef struct {
  const callback *hook;
  moe_tensor *grad;
} hook_call;

static int run_hook(lua_State *L) {
  hook_call *call = lua_touserdata(L, 1);
  lua_rawgeti(L, LUA_REGISTRYINDEX, call->hook->reference);
  if (!push_tensor(L, moe_detach(call->grad)) || moe_failed()) return 0;
  lua_call(L, 1, 1);
  call->grad = moe_detach(arg_tensor(L, 2));
  return 0;
}

static moe_tensor *call_hook(void *hook, moe_tensor *grad) {
  hook_call call = {hook, grad};
  call_protected(run_hook, &call);
  return call.grad;
}

// (tensor, function from a gradient to a gradient, or nil)
static int set_grad_hook(lua_State *L) {
  moe_tensor *t = arg_tensor(L, 1);
  callback *hook = lua_isnoneornil(L, 2) ? NULL : new_callback(L, 2);
  if (!moe_failed()) moe_set_grad_hook(t, call_hook, hook);
  return 0;
}

// (inputs, results, backward, always) -> the results with their history. These are new tensors, so whatever `backward`
// has kept of the old ones cannot reach the node that keeps it.
static int record(lua_State *L) {
  int input_count, result_count;
  moe_tensor **inputs = arg_tensors(L, 1, &input_count), **results = arg_tensors(L, 2, &result_count);
  for (int i = 0; i < result_count; i++) results[i] = moe_detach(results[i]);
  if (!MOE_CHECK(result_count > 0, "forward returned no tensor")) return 0;
  moe_node *node =
      moe_record_many("Function", call_backward, results, result_count, inputs, input_count, opt_flag(L, 4, false));
  if (node) moe_keep(node, new_callback(L, 3));
  return push_tensors(L, results, result_count);
}

void open_autograd(lua_State *L) {
  static const binding methods[] = {
      {"requires_grad_", set_requires_grad, 0}, {"grad_rows", grad_rows, 0}, {"retain_grad", retain_grad, 0}, {0}};
  static const binding functions[] = {
      {"grad_enabled", grad_enabled, 0},
      {"set_grad_enabled", set_grad_enabled, 0},
      {"requires_grad", ask, REQUIRES_GRAD},
      {"is_leaf", ask, IS_LEAF},
      {"has_grad", ask, HAS_GRAD},
      {"grad", grad, 0},
      {"set_grad", set_grad, 0},
      {"backward", backward, PLAIN},
      {"backward_recomputed", backward, RECOMPUTED},
      {"gradients", backward, FOR_INPUTS},
      {"set_grad_hook", set_grad_hook, 0},
      {"begin_snapshots", begin_snapshots, 0},
      {"end_snapshots", end_snapshots, 0},
      {"retake_snapshots", retake_snapshots, 0},
      {"restore_snapshots", restore_snapshots, 0},
      {"backward_weighted", backward_weighted, 0},
      {"begin_accumulation", begin_accumulation, 0},
      {"end_accumulation", end_accumulation, 0},
      {"record", record, 0},
      {0},
  };
  static const binding none[] = {{0}};
  define_type(L, SNAPSHOTS, "Snapshots", none);
  set_tensor_methods(L, methods);
  set_bindings(L, functions);
}
