// The plan, as a counting sort in three launches. The queue is cut into segments, and a route's slot is the number of
// routes to its expert in earlier segments plus the number ahead of it in its own.
#include "kernels.cuh"

namespace {

struct Planner : moe_plan_args {
  int64_t segment_length, segments;
  int32_t *tallies;  // [segments, experts]: routes in the segment, and later routes before it.

  INLINE int64_t route_at(int64_t place) const {
    if (queue) return queue[place];
    int64_t height = routes / columns;
    return place % height * columns + place / height;
  }
};

// A warp walks a segment, and leaves each route's rank within it in `slots`.
__global__ void rank_kernel(Planner plan, Faults faults) {
  int64_t segment = global_thread() / kWarp;
  if (segment >= plan.segments) return;
  int32_t *tallies = plan.tallies + segment * plan.experts;
  for (int e = lane_index(); e < plan.experts; e += kWarp) tallies[e] = 0;

  int64_t first = segment * plan.segment_length, end = lesser(first + plan.segment_length, plan.routes);
  for (; first < end; first += kWarp) {
    int64_t place = first + lane_index(), route = place < end ? plan.route_at(place) : -1;
    int64_t id = route < 0 ? -1 : plan.chosen[route];
    int expert = id != -1 && faults.admits(MOE_FAULT_EXPERT, id, plan.experts) ? id : -1;
    unsigned peers = __match_any_sync(kAllLanes, expert);
    int peers_ahead = __popc(peers & ((1u << lane_index()) - 1));

    __syncwarp();  // The tallies are written.
    int earlier = expert < 0 ? 0 : tallies[expert];
    __syncwarp();  // The tallies are read.
    if (expert < 0) continue;
    if (peers_ahead == 0) tallies[expert] = earlier + __popc(peers);
    plan.slots[route] = earlier + peers_ahead;
  }
}

// A warp calls visit(i, the sum of read(j) over j < i) for each i below `count` rounded up to whole warps, and returns
// the whole sum.
template <class Read, class Visit>
INLINE int warp_scan(int64_t count, Read read, Visit visit) {
  int total = 0;
  for (int64_t first = 0; first < count; first += kWarp) {
    int64_t i = first + lane_index();
    int value = i < count ? read(i) : 0, through = value;
    for (int distance = 1; distance < kWarp; distance *= 2) {
      int behind = __shfl_up_sync(kAllLanes, through, distance);
      if (lane_index() >= distance) through += behind;
    }
    visit(i, total + through - value);
    total += __shfl_sync(kAllLanes, through, kWarp - 1);
  }
  return total;
}

// A warp for each expert.
__global__ void count_kernel(Planner plan) {
  int64_t expert = global_thread() / kWarp;
  if (expert >= plan.experts) return;
  auto tally = [&](int64_t segment) -> int32_t & { return plan.tallies[segment * plan.experts + expert]; };
  int demand = warp_scan(plan.segments, tally, [&](int64_t segment, int before) {
    if (segment < plan.segments) tally(segment) = before;
  });
  if (lane_index() != 0) return;
  plan.demand[expert] = demand;
  plan.counts[expert] = lesser(demand, plan.capacity);
}

// Each warp adds up the counts for itself, which costs less than a launch to do it once. The first keeps the offsets.
INLINE int offset_of(const Planner &plan, int64_t expert) {
  bool keeps = global_thread() < kWarp;
  int offset = 0;
  auto count = [&](int64_t e) { return static_cast<int>(plan.counts[e]); };
  int rows = warp_scan(plan.experts, count, [&](int64_t e, int before) {
    if (keeps && e < plan.experts) plan.offsets[e] = before;
    int candidate = __shfl_sync(kAllLanes, before, expert % kWarp);
    if (e / kWarp == expert / kWarp) offset = candidate;
  });
  if (global_thread() == 0) plan.offsets[plan.experts] = rows;
  return offset;
}

__global__ void place_kernel(Planner plan) {
  int64_t place = global_thread();
  if (place >= round_up(greater(plan.routes, 1), kWarp)) return;
  int64_t route = place < plan.routes ? plan.route_at(place) : -1, expert = route < 0 ? -1 : plan.chosen[route];
  bool valid = expert >= 0 && expert < plan.experts;
  int offset = offset_of(plan, valid ? expert : 0);
  if (route < 0) return;
  int64_t slot = valid ? plan.tallies[place / plan.segment_length * plan.experts + expert] + plan.slots[route] : -1;
  bool kept = valid && slot < plan.capacity;
  int32_t row = kept ? offset + slot : -1;
  plan.kept[route] = kept ? expert : -1;
  plan.slots[route] = kept ? slot : -1;
  plan.row_of_route[route] = row;
  if (kept) plan.route_of_row[row] = route;
}

}  // namespace

void plan(Call &call, const moe_plan_args &args) {
  // Segments grow with the experts, so that there are never many tallies for each route.
  int64_t segment_length = round_up(greater(args.experts / 4, 256), kWarp);
  int64_t segments = ceil_div(args.routes, segment_length);
  Planner planner{args, segment_length, segments, call.scratch<int32_t>(segments * args.experts)};
  call.launch(rank_kernel, one_thread_each(segments * kWarp), planner, call.faults());
  call.launch(count_kernel, one_thread_each(args.experts * kWarp), planner);
  call.launch(place_kernel, one_thread_each(greater(args.routes, 1)), planner);
}
