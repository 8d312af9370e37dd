// What the files of moe.core share.
//
// A binding reads its arguments, calls the runtime and pushes the results, and never raises: a bad argument is recorded
// like any failure of the runtime, after which all calls do nothing. call.c wraps each binding in a scope and is the
// one place that raises, so an error leaks nothing.
#pragma once
#include <lauxlib.h>
#include <lua.h>

#include "moe/moe.h"

// ---- Calls (call.c)

typedef struct {
  const char *name;
  lua_CFunction function;
  int variant;  // Lets one function serve several names.
} binding;

// Adds bindings to the table on top of the stack. The list ends with a NULL name.
void set_bindings(lua_State *L, const binding *list);
int call_variant(void);

// The thread of the innermost call into the runtime, for the runtime's calls back into Lua.
lua_State *current_thread(void);
lua_State *set_current_thread(lua_State *L);  // Returns the one before.

// Whether a chunk of Lua is one of lua/moe.
bool is_library_source(lua_State *L, const char *source);

void open_calls(lua_State *L);

// ---- Garbage (collect.c)

void collect_if_due(lua_State *L);
bool is_reclaiming(void);  // Whether a collection has broken into an operation that is out of memory.

// Releases a value that an object of the runtime has kept in the registry.
void drop_reference(int reference);

void open_collector(void);

// ---- Userdata (handles.c). A handle owns one reference to an object of the runtime.

#define TENSOR "moe.Tensor"
#define PLAN "moe.Plan"
#define GATE "moe.Gate"
#define EXPERTS "moe.Experts"
#define GROUP "moe.Group"
#define HANDLE "moe.Handle"
#define LOOKUP "moe.Lookup"

// Sets core[name] to the type's methods, and core[name .. "_metatable"] to its metatable. Lua adds the rest.
void define_type(lua_State *L, const char *type, const char *name, const binding *methods);
int push_object(lua_State *L, const char *type, void *object);  // nil for NULL.
int push_group(lua_State *L, moe_group *group);
void *arg_object(lua_State *L, int index, const char *type);

// What arg_object gives stays alive until it is released, which the end of the call does.
size_t held_arguments(void);
void release_arguments(size_t count_before);

// ---- Arguments (arguments.c). An opt_ reader accepts nil.

bool fail_argument(lua_State *L, int index, const char *wanted);
// Refuses an argument that would be ignored. A plan passes, since in f(layer(x)) the plan comes along.
void no_more_arguments(lua_State *L, int count);
double arg_number(lua_State *L, int index);
int64_t arg_integer(lua_State *L, int index);
bool opt_flag(lua_State *L, int index, bool fallback);
const char *arg_string(lua_State *L, int index);
int arg_choice(lua_State *L, int index, const char *const *names);
moe_dtype arg_dtype(lua_State *L, int index);
moe_device *opt_device(lua_State *L, int index);  // nil is the default device.

moe_tensor *arg_tensor(lua_State *L, int index);
moe_tensor *arg_weight(lua_State *L, int index);  // A tensor that may be quantized or cached, and so unreadable.
moe_tensor *opt_tensor(lua_State *L, int index);
moe_tensor *arg_operand(lua_State *L, int index);  // A tensor, a number or a boolean.
int arg_length(lua_State *L, int index);           // Of a list.
moe_tensor **arg_tensors(lua_State *L, int index, int *count);

// Pushes a field of a table, so that any reader can take it, and returns its index.
int field(lua_State *L, int table, const char *name);
int item(lua_State *L, int list, int position);

moe_shape arg_shape(lua_State *L, int index);   // A list of sizes.
moe_shape rest_shape(lua_State *L, int index);  // That, or the sizes as the remaining arguments.

// Positions count from 1, or back from -1, in Lua; these return them counted from 0.
int64_t to_position(int64_t position, int64_t size, const char *what);
int arg_dim(lua_State *L, int index, const moe_tensor *tensor);
int opt_dim(lua_State *L, int index, const moe_tensor *tensor, int fallback);

static inline int push_tensor(lua_State *L, moe_tensor *tensor) { return push_object(L, TENSOR, tensor); }
int push_pair(lua_State *L, moe_tensor *first, moe_tensor *second);
int push_tensors(lua_State *L, moe_tensor *const *tensors, int count);  // As a list.
int push_integers(lua_State *L, const int64_t *values, int count);
void set_number(lua_State *L, const char *name, int64_t value);  // In the table on top of the stack.

// For an operation that may return its first argument: the same userdata then goes back.
int push_result(lua_State *L, moe_tensor *result);

// ---- Parameters (random.c)

moe_placement arg_placement(lua_State *L, int index);

// ---- Text (text.c)

const char *arg_bytes(lua_State *L, int index, size_t *length);  // A string that may hold zero bytes.

// Turns the current failure into nil and a message, for a caller that knows which file the text is from.
int push_problem(lua_State *L);

// ---- The parts of the module. Each adds to the table on top of the stack.

void open_handles(lua_State *L);
void open_tensor(lua_State *L);
void open_values(lua_State *L);
void open_operations(lua_State *L);
void open_registry(lua_State *L);
void open_autograd(lua_State *L);
void open_random(lua_State *L);
void open_device(lua_State *L);
void open_kernel_choice(lua_State *L);
void open_gate(lua_State *L);
void open_plan(lua_State *L);
void open_experts(lua_State *L);
void open_quantized(lua_State *L);
void open_text(lua_State *L);
void open_tokens(lua_State *L);
void open_workers(lua_State *L);
void open_json(lua_State *L);
void open_embedding(lua_State *L);
void open_collection(lua_State *L);
void open_group(lua_State *L);
void open_profile(lua_State *L);
void open_optimizer(lua_State *L);
void open_graph(lua_State *L);
void open_system(lua_State *L);
void open_dlpack(lua_State *L);
void open_interrupt(lua_State *L);

// Adds bindings to core.Tensor.
void set_tensor_methods(lua_State *L, const binding *methods);
