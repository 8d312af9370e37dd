// Chooses the way to run each pass of the experts.
#include "experts/autotuner.cuh"
#include "kernels.cuh"

namespace {

struct Way {
  void (*forward)(Call &, const moe_experts_args &);
  void (*backward)(Call &, const moe_experts_backward_args &);
};

constexpr Way kPortable = {forward_portable, backward_portable}, kHopper = {forward_hopper, backward_hopper};
constexpr Way kCutlass = {forward_cutlass, backward_cutlass}, kCublas = {forward_cublas, backward_cublas};
constexpr Way kGemv = {forward_gemv, nullptr}, kQuantized = {forward_quantized, backward_quantized};

// The ways that can run a pass which is chunked and has rows. Asking about a fast path may run its self-check.
class Options {
 public:
  Options(Call &call, const moe_experts_args &args, bool backward) : call_(call), args_(args), backward_(backward) {}

  // The threshold is an estimate.
  Way by_rule() const {
    constexpr int64_t kMinCublasSide = 1024;
    const moe_routes &routes = args_.routes;
    if (!backward_ && suits_gemv(routes)) return kGemv;
    if (has(wgmma_experts)) return kHopper;
    if (has(cutlass_experts)) return kCutlass;
    // cuBLAS pays for its gathers and its empty slots only on large matmuls, and only where its kernels beat ours.
    int64_t min_side = lesser(routes.max_rows / routes.experts, lesser(args_.d_model, args_.d_ff));
    bool is_better = call_.device().capability >= 90 || args_.dtype == MOE_FLOAT32;
    return min_side >= kMinCublasSide && is_better ? cublas() : kPortable;
  }

  // Slots are numbered in 32 bits, and a batched matmul needs all the experts at once.
  Way cublas() const {
    bool fits = slots_for_cublas(args_.routes).count(args_.routes) <= INT32_MAX && !args_.down.cache_entry;
    return fits ? kCublas : kPortable;
  }

  Way asked_for(FastPath &path, Way way) const {
    if (has(path)) return way;
    if (args_.dtype == MOE_BFLOAT16) path.warn_of_refusal(call_, "moe.set_expert_gemm");
    return by_rule();
  }

  // The likeliest winners come last.
  std::vector<Way> worth_timing() const {
    std::vector<Way> ways = {kPortable, cublas()};
    if (has(cutlass_experts)) ways.push_back(kCutlass);
    if (has(wgmma_experts)) ways.push_back(kHopper);
    if (ways.size() > Autotuner::kMaxWays) ways.erase(ways.begin());
    return ways;
  }

 private:
  bool has(FastPath &path) const { return args_.dtype == MOE_BFLOAT16 && path.is_usable(call_); }

  Call &call_;
  const moe_experts_args &args_;
  bool backward_;
};

// Calls run(way).
template <class Run>
void choose(Call &call, const moe_experts_args &args, bool backward, bool chunked, Run run) {
  if (!check_supported(call, args)) return;
  if (args.weight_format.encoding != MOE_UNQUANTIZED) {
    bool is_few = !backward && chunked && args.routes.max_rows > 0 && suits_gemv(args.routes);
    return run(is_few && call.settings().expert_gemm == MOE_EXPERT_GEMM_AUTO ? kGemv : kQuantized);
  }
  if (args.routes.max_rows == 0 || !chunked) return run(kPortable);

  Options options(call, args, backward);
  switch (call.settings().expert_gemm) {
    case MOE_EXPERT_GEMM_AUTO: return run(options.by_rule());
    case MOE_EXPERT_GEMM_GROUPED: return run(kPortable);
    case MOE_EXPERT_GEMM_CUBLAS: return run(options.cublas());
    case MOE_EXPERT_GEMM_WGMMA: return run(options.asked_for(wgmma_experts, kHopper));
    case MOE_EXPERT_GEMM_CUTLASS: return run(options.asked_for(cutlass_experts, kCutlass));
    case MOE_EXPERT_GEMM_TIMED: {
      std::vector<Way> ways = options.worth_timing();
      return Autotuner::of(call, args, backward).run(call, ways.size(), [&](int i) { run(ways[i]); });
    }
  }
}

bool has_aligned_rows(const moe_projection *up, int projections, const moe_projection &down, int64_t chunk) {
  auto suits = [&](const moe_projection &map) { return is_aligned(map.weight, 16) && map.weight_stride % chunk == 0; };
  return std::all_of(up, up + projections, suits) && suits(down);
}

}  // namespace

bool check_supported(Call &call, const moe_experts_args &args) {
  constexpr int64_t kMaxWidth = INT32_MAX / 8;  // Columns are numbered in 32 bits, with all projections and padding.
  if (greater(args.d_model, args.d_ff) > kMaxWidth)
    call.fail("d_model and d_ff may be at most %lld", static_cast<long long>(kMaxWidth));
  else if (args.weight_format.dtype != args.dtype)
    call.fail("there is no kernel for these weights and %s activations", moe_dtype_name(args.dtype));
  return !call.result();
}

bool is_chunked(const moe_experts_args &args) {
  int64_t chunk = 16 / moe_dtype_size(args.dtype);
  return args.d_model % chunk == 0 && args.d_ff % chunk == 0 && is_aligned(args.x, 16) &&
         is_aligned(args.preactivation, 16) && has_aligned_rows(args.up, args.projections, args.down, chunk);
}

bool is_chunked(const moe_experts_backward_args &args) {
  return is_chunked(args.forward) && is_aligned(args.grad_y, 16) &&
         has_aligned_rows(args.grad_up, args.forward.projections, args.grad_down, kChunk<float>);
}

void experts(Call &call, const moe_experts_args &args) {
  choose(call, args, false, is_chunked(args), [&](Way way) { way.forward(call, args); });
}

void experts_backward(Call &call, const moe_experts_backward_args &args) {
  choose(call, args.forward, true, is_chunked(args), [&](Way way) { way.backward(call, args); });
}
