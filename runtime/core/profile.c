#include "moe/profile.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "core/capture.h"
#include "core/device.h"

enum { MAX_NESTED = 64 };  // Anything deeper counts towards the operation at this depth.

static struct {
  moe_measurement measurement;
  bool measured, worked;
} running[MAX_NESTED];
static int depth;

static struct {
  bool on, overflowed;
  moe_measurement *list;
  int count, room;
} profile;

double moe_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int moe_enter(const char *name, bool backward) {
  if (depth == MAX_NESTED) return depth;
  running[depth].measurement = (moe_measurement){name, backward, .start = profile.on ? moe_seconds() : 0};
  running[depth].measured = profile.on;
  running[depth].worked = false;
  return depth++;
}

void moe_note_work(int64_t bytes, int64_t kernels) {
  if (!profile.on || depth == 0) return;
  running[depth - 1].worked = true;
  running[depth - 1].measurement.bytes += bytes;
  running[depth - 1].measurement.kernels += kernels;
}

const char *moe_running_operation(void) { return depth ? running[depth - 1].measurement.name : "luamoe"; }

const char *moe_running_name(void) {
  static char text[64];
  if (!depth || !running[depth - 1].measurement.backward) return moe_running_operation();
  snprintf(text, sizeof text, "%s backward", moe_running_operation());
  return text;
}

static void keep(moe_measurement measurement) {
  if (profile.count == profile.room && profile.room < MOE_MAX_MEASUREMENTS) {
    int room = profile.room ? 2 * profile.room : 1024;
    moe_measurement *larger = realloc(profile.list, (size_t)room * sizeof *larger);
    if (larger) profile.list = larger;
    if (larger) profile.room = room;
  }
  if (profile.count < profile.room)
    profile.list[profile.count++] = measurement;
  else
    profile.overflowed = true;
}

void moe_leave(int outer_depth) {
  if (outer_depth == MAX_NESTED) return;
  depth = outer_depth;
  if (!profile.on || !running[depth].measured || !running[depth].worked) return;
  moe_measurement *ended = &running[depth].measurement;
  if (ended->kernels > 0 && !moe_running_capture) moe_synchronize();
  ended->seconds = moe_seconds() - ended->start;
  ended->own_seconds += ended->seconds;
  keep(*ended);
  if (depth == 0) return;
  running[depth - 1].measurement.own_seconds -= ended->seconds;
  running[depth - 1].worked = true;
}

bool moe_start_profile(void) {
  if (!MOE_CHECK(!profile.on, "a profile is being taken already") || !moe_synchronize()) return false;
  return profile.on = true;
}

const moe_measurement *moe_stop_profile(int *count) {
  (void)MOE_CHECK(!profile.overflowed, "a profile holds at most %d operations; take one of fewer steps", profile.room);
  moe_measurement *list = moe_temporary((size_t)profile.count, sizeof *list);
  *count = list ? profile.count : 0;
  if (*count) memcpy(list, profile.list, (size_t)*count * sizeof *list);
  free(profile.list);
  memset(&profile, 0, sizeof profile);
  return list;
}
