// Finds the fastest way to run a pass of the experts. The first real calls of a shape take turns, and each way's best
// time counts. No work is done twice, so gradients that accumulate stay right.
#pragma once
#include <algorithm>
#include <array>
#include <map>
#include <vector>

#include "experts/passes.cuh"

class Autotuner {
 public:
  // Each way gets two of the turns or more, as its first call loads its kernels.
  static constexpr int kTurns = 6, kMaxWays = kTurns / 2;

  static Autotuner &of(const Call &call, const moe_experts_args &args, bool backward) {
    static std::map<std::array<int64_t, 10>, Autotuner> all;
    const moe_routes &routes = args.routes;
    return all[{call.device_index(), backward, args.dtype, call.settings().allow_tf32, args.d_model, args.d_ff,
                args.projections, routes.experts, power_of_two(routes.max_rows, 1 << 30),
                slots_for_cublas(routes).tiled}];
  }

  // Calls run(i) for one of `ways` ways, which are the same in every call.
  template <class Run>
  void run(Call &call, int ways, Run run) {
    if (turns_ == kTurns) return run(std::min_element(best_ms_, best_ms_ + ways) - best_ms_);
    if (call.device().capturing)
      return call.fail("timing the experts takes %d calls and cannot be captured; give the graph that warmup", kTurns);
    int way = turns_ % ways;
    float ms = time(call, [&] { run(way); });
    if (call.result()) return;
    best_ms_[way] = std::min(best_ms_[way], ms);
    turns_++;
  }

 private:
  // Waits for the device.
  template <class Work>
  static float time(Call &call, Work work) {
    Device &device = call.device();
    for (cudaEvent_t &event : device.stopwatch)
      if (!event) call.check(cudaEventCreateWithFlags(&event, cudaEventDefault));
    float ms = 0;
    if (call.result() || !call.check(cudaEventRecord(device.stopwatch[0], device.stream))) return ms;
    work();
    call.check(cudaEventRecord(device.stopwatch[1], device.stream));
    if (call.wait()) call.check(cudaEventElapsedTime(&ms, device.stopwatch[0], device.stopwatch[1]));
    return ms;
  }

  int turns_ = 0;
  float best_ms_[kMaxWays] = {INFINITY, INFINITY, INFINITY};
};
