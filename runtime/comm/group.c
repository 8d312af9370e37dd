// Making groups.
#include <stdio.h>
#include <string.h>

#include "comm/internal.h"

static moe_group *world, *groups;

// The caller fills in the members.
static moe_group *new_group(const char *name, int rank, int size, int **members) {
  if (!MOE_CHECK(strlen(name) < sizeof groups->name, "the group name '%s' is too long", name)) return NULL;
  moe_group *group = moe_object_new(sizeof *group + (size_t)size * sizeof(int), NULL);
  if (!group) return NULL;
  snprintf(group->name, sizeof group->name, "%s", name);
  group->rank = rank;
  group->size = size;
  group->members = *members = (int *)(group + 1);
  group->next = groups;
  return groups = moe_retain(group);
}

moe_group *moe_world(void) {
  if (world || !MOE_CHECK(!moe_mpi, "MPI has failed to start")) return world;
  moe_job job = moe_this_job();
  moe_host_comm *comm = job.size > 1 ? moe_open_mpi(&job) : NULL;
  int *members;
  if (!(world = new_group("world", job.rank, job.size, &members))) return NULL;
  for (int rank = 0; rank < job.size; rank++) members[rank] = rank;
  world->host_comm = comm;
  return world;
}

moe_group *moe_group_split(moe_group *parent, const int64_t *colors, const char *name) {
  if (moe_failed()) return NULL;
  int rank = 0, size = 0, *members;
  for (int other = 0; other < parent->size; other++) {
    if (other == parent->rank) rank = size;
    size += colors[other] == colors[parent->rank];
  }
  moe_group *group = new_group(name, rank, size, &members);
  if (!group) return NULL;
  for (int other = 0; other < parent->size; other++)
    if (colors[other] == colors[parent->rank]) *members++ = parent->members[other];
  // MPI's own split would wait for ever.
  moe_collective_wait(moe_collective_start(parent, (moe_collective){MOE_BARRIER, .purpose = "a split"}, NULL));
  if (!moe_failed() && parent->host_comm)
    moe_check_transport("MPI", moe_mpi->split(parent->host_comm, group->members, size, &group->host_comm));
  return moe_failed() ? NULL : group;
}
