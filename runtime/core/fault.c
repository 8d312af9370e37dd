// Turning a kernel's fault into an error.
#include <stdio.h>
#include <string.h>

#include "core/capture.h"
#include "core/device.h"

static void describe_fault(moe_fault fault) {
  static const char *const subjects[] = {
      [MOE_FAULT_GATHER] = "gather index",
      [MOE_FAULT_SCATTER] = "scatter index",
      [MOE_FAULT_INDEX_SELECT] = "index_select index",
      [MOE_FAULT_EMBEDDING] = "embedding id",
      [MOE_FAULT_ONE_HOT] = "one_hot class",
      [MOE_FAULT_LABEL] = "cross_entropy label",
      [MOE_FAULT_EXPERT] = "a plan's expert id",
      [MOE_FAULT_TOKEN] = "a plan's token id",
  };
  if (fault.kind == MOE_FAULT_DIVISION)
    moe_fail(MOE_INVALID, "integer division by zero");
  else if (fault.kind == MOE_FAULT_LOGITS)
    moe_fail(MOE_INVALID, "the logits are not finite: a token or the gate holds NaN or infinity");
  else if (fault.kind == MOE_FAULT_GRADIENT)
    moe_fail(MOE_INVALID, "the gradient's norm is not finite, so the optimizer skipped that step and changed nothing");
  else if (fault.kind == MOE_FAULT_OFFSETS)
    moe_fail(MOE_INVALID,
             "offset %lld is out of place: offsets start at 0, never fall and never pass the number of indices, %lld, "
             "which is the last of them under include_last_offset",
             (long long)fault.id, (long long)fault.limit);
  else if (fault.kind == MOE_FAULT_MAX_ROUTES)
    moe_fail(MOE_INVALID, "the plan keeps %lld routes, but its max_routes is %lld", (long long)fault.id,
             (long long)fault.limit - 1);
  else if (fault.limit == 0)
    moe_fail(MOE_INVALID, "%s %lld is out of range: there is nothing to index", subjects[fault.kind],
             (long long)fault.id);
  else
    moe_fail(MOE_INVALID, "%s %lld is out of range; allowed are 0 to %lld%s", subjects[fault.kind], (long long)fault.id,
             (long long)fault.limit - 1, fault.kind == MOE_FAULT_EXPERT ? ", and -1 for no route" : "");
}

bool moe_check_fault(moe_device *device) {
  if (moe_failed()) return false;
  if (moe_running_capture) return true;  // Each replay asks instead.
  moe_fault fault = device->backend->take_fault(&device->stream);
  if (fault.kind == MOE_FAULT_NONE) return true;
  describe_fault(fault);
  if (device->backend->is_host) return false;
  bool routing = fault.kind == MOE_FAULT_EXPERT || fault.kind == MOE_FAULT_TOKEN || fault.kind == MOE_FAULT_LOGITS ||
                 fault.kind == MOE_FAULT_MAX_ROUTES;
  if (routing && *device->suspects) moe_blame(device->suspects);
  char cause[MOE_MESSAGE_BYTES];
  const char *message;
  moe_take_status(&message);
  snprintf(cause, sizeof cause, "%s", message);
  return moe_fail(MOE_LATE_FAULT, "an earlier operation failed on the device: %s", cause);
}

bool moe_check_idle(moe_device *device) {
  bool well = moe_check_fault(device);
  *device->suspects = 0;
  return well;
}

void moe_suspect(moe_device *device, const char *policy) {
  size_t used = strlen(device->suspects);
  if (device->backend->is_host || strstr(device->suspects, policy)) return;
  snprintf(device->suspects + used, sizeof device->suspects - used, used ? " or %s" : "in the policy %s", policy);
}
