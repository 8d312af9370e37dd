// The verdicts on the fast paths, and MOE_FAST_PATHS, which overrules them.
#include <stdlib.h>
#include <string.h>

#include <utility>

#include "runtime/fast_path.cuh"

namespace {

std::map<std::string, FastPath *> &all_paths() {
  static std::map<std::string, FastPath *> paths;
  return paths;
}

enum class Forced { kNo, kOn, kOff };

// The variable is a list such as "all=off,wgmma_experts=on", in which later entries win.
Forced forced_state(Call &call, const std::string &name) {
  Forced forced = Forced::kNo;
  for (const char *rest = getenv("MOE_FAST_PATHS"); rest && *rest; rest += *rest == ',') {
    std::string entry(rest, strcspn(rest, ","));
    rest += entry.size();
    size_t sign = entry.find('=');
    std::string path = entry.substr(0, sign), value = sign == entry.npos ? "" : entry.substr(sign + 1);
    if ((path != "all" && !all_paths().count(path)) || (value != "on" && value != "off")) {
      std::string names = "all";
      for (const auto &known : all_paths()) names += ", " + known.first;
      call.fail("MOE_FAST_PATHS has '%.80s', but takes NAME=on or NAME=off, joined by commas, for these names: %s",
                entry.c_str(), names.c_str());
    }
    if (path == name || path == "all") forced = value == "on" ? Forced::kOn : Forced::kOff;
  }
  return forced;
}

}  // namespace

FastPath::FastPath(const char *name, Obstacle obstacle, SelfCheck self_check)
    : name_(name), obstacle_(obstacle), self_check_(self_check) {
  all_paths()[name] = this;
}

bool FastPath::is_usable(Call &call) {
  moe_fast_path_state state = verdict(call).state;
  return !call.result() && (state == MOE_PATH_PASSED || state == MOE_PATH_FORCED_ON);
}

void FastPath::warn_of_refusal(Call &call, const char *setting) {
  Verdict &verdict = verdicts_[call.device().capability];
  if (!verdict.is_known || std::exchange(verdict.has_warned, true)) return;
  std::string reason = verdict.state == MOE_PATH_FORCED_OFF ? "MOE_FAST_PATHS turns it off" : verdict.reason;
  call.stream()->warn((std::string(setting) + " asks for " + name_ + ", which is not used: " + reason).c_str());
}

moe_fast_path FastPath::describe(Call &call) {
  const Verdict &found = verdict(call);
  return {name_, found.state, found.reason.empty() ? nullptr : found.reason.c_str(), found.calls};
}

const FastPath::Verdict &FastPath::verdict(Call &call) {
  Verdict &verdict = verdicts_[call.device().capability];
  if (verdict.is_known || call.result()) return verdict;
  Forced forced = forced_state(call, name_);
  if (call.result()) return verdict;

  if (forced == Forced::kOff)
    verdict = {true, MOE_PATH_FORCED_OFF, ""};
  else if (const char *obstacle = obstacle_(call))
    verdict = {true, MOE_PATH_UNAVAILABLE, obstacle};
  else if (forced == Forced::kOn)
    verdict = {true, MOE_PATH_FORCED_ON, ""};
  else if (!call.device().capturing)
    run_self_check(call, verdict);

  if (forced == Forced::kOn && verdict.state == MOE_PATH_UNAVAILABLE) warn_of_refusal(call, "MOE_FAST_PATHS");
  return verdict;
}

// The check has a Call of its own, so that its failure is not the user's. The first wait keeps an earlier kernel's
// crash from being blamed on it.
void FastPath::run_self_check(Call &call, Verdict &verdict) const {
  if (!call.wait()) return;
  Call check(call.stream());
  check.guard([&] { self_check_(check); });
  std::string reason = check.result() ? check.result() : "";
  if (check.is_fatal())
    return call.fail("%s (in the self-check of %s; MOE_FAST_PATHS=%s=off skips it)", reason.c_str(), name_, name_);

  verdict = {true, check.result() ? MOE_PATH_FAILED : MOE_PATH_PASSED, reason};
  if (!check.result()) return;
  verdict.has_warned = true;
  std::string warning = "the fast path " + std::string(name_) + " failed its self-check (" + reason + ")";
  call.stream()->warn((warning + ", so it is not used").c_str());
}

moe_result list_fast_paths(moe_stream *stream, moe_fast_path list[MOE_MAX_FAST_PATHS], int *count) {
  Call call(stream);
  *count = 0;
  if (all_paths().size() > MOE_MAX_FAST_PATHS) return "there are more than MOE_MAX_FAST_PATHS fast paths";
  return call.guard([&] {
    for (const auto &path : all_paths()) list[(*count)++] = path.second->describe(call);
  });
}
