// A fast path is a kernel that only some GPUs or builds have. Before its first use on a kind of GPU it must agree with
// the portable kernel on a small problem. If it does not, there is one warning, and the portable kernel does its work.
#pragma once
#include <map>
#include <string>

#include "runtime/call.cuh"

// Defined once, at namespace scope, beside its kernels. That lists it for doctor and for MOE_FAST_PATHS.
class FastPath {
 public:
  // Why the call's device cannot use the path at all, or null if it can.
  using Obstacle = const char *(*)(Call &);
  // Runs a small, awkward problem both ways, and fails the call if the results differ. See self_check.cuh.
  using SelfCheck = void (*)(Call &);

  FastPath(const char *name, Obstacle, SelfCheck);

  // Whether the path may be used. The first call for a kind of GPU runs the self-check, and so waits for the device.
  // A capture cannot wait, so there an unchecked path is refused.
  bool is_usable(Call &);

  // Counts a call that takes the path.
  void count(const Call &call) { verdicts_[call.device().capability].calls++; }

  // Says, once, why a setting that asks for the path is not honoured.
  void warn_of_refusal(Call &, const char *setting);

  moe_fast_path describe(Call &);

 private:
  struct Verdict {
    bool is_known = false;
    moe_fast_path_state state = MOE_PATH_UNAVAILABLE;
    std::string reason;
    int64_t calls = 0;
    bool has_warned = false;
  };

  const Verdict &verdict(Call &);
  void run_self_check(Call &, Verdict &) const;

  const char *name_;
  Obstacle obstacle_;
  SelfCheck self_check_;
  std::map<int, Verdict> verdicts_;  // By compute capability.
};

moe_result list_fast_paths(moe_stream *, moe_fast_path list[MOE_MAX_FAST_PATHS], int *count);
