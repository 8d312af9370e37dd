#include "core/launches.h"

#include <stdlib.h>
#include <string.h>

#include "core/device.h"

// NOLINTNEXTLINE(bugprone-macro-parentheses): the arguments are a field's name and a type.
#define ARGUMENTS_FIELD(name, arguments) arguments name;

typedef struct moe_launch {
  moe_kernel_id kernel;
  const char *operation;
  union {
    MOE_ALL_KERNELS(ARGUMENTS_FIELD)
  } args;
} moe_launch;

moe_result moe_launches_add(moe_launches *launches, moe_kernel_id kernel, const void *args, size_t bytes) {
  // Their lists of parameters would be gone by the time of a replay.
  if (kernel == MOE_KERNEL_sum_squares || kernel == MOE_KERNEL_begin_step || kernel == MOE_KERNEL_update)
    return "an optimizer's step cannot be captured here";
  if (launches->count == launches->room) {
    size_t room = launches->room ? 2 * launches->room : 256;
    moe_launch *larger = realloc(launches->list, room * sizeof *larger);
    if (!larger) return "out of host memory";
    launches->list = larger;
    launches->room = room;
  }
  moe_launch *launch = &launches->list[launches->count++];
  launch->kernel = kernel;
  launch->operation = moe_running_operation();
  memcpy(&launch->args, args, bytes);
  return NULL;
}

#define KERNEL_CASE(name, arguments) \
  case MOE_KERNEL_##name: return MOE_LAUNCH(device, name, launch->args.name);

// NOLINTNEXTLINE(readability-function-cognitive-complexity,readability-function-size): one case for each kernel.
static bool run(const moe_launch *launch, moe_device *device) {
  switch (launch->kernel) { MOE_ALL_KERNELS(KERNEL_CASE) }
  __builtin_unreachable();
}

bool moe_launches_run(const moe_launches *launches, moe_device *device) {
  for (size_t i = 0; i < launches->count && !moe_failed(); i++) {
    int depth = moe_enter(launches->list[i].operation, false);
    run(&launches->list[i], device);
    moe_leave(depth);
  }
  return !moe_failed();
}

void moe_launches_free(moe_launches *launches) {
  free(launches->list);
  *launches = (moe_launches){0};
}
