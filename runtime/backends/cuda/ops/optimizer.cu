// The three parts of an optimizer's step. The list of parameters is uploaded, so one launch covers any number of them.
#include <vector>

#include "common/team.cuh"
#include "kernels.cuh"

namespace {

constexpr int kShareLength = 4096;  // Elements for each block.

template <class Detail>
struct Listed {
  moe_update_item item;
  int64_t first_block;
  Detail detail;
};

// The parameters of a launch, on the host.
template <class Detail>
class Listing {
 public:
  void add(const moe_update_item *items, int64_t count, const Detail &detail) {
    for (const moe_update_item *item = items; item < items + count; item++) {
      entries_.push_back({*item, blocks_, detail});
      blocks_ += ceil_div(item->count, kShareLength);
    }
  }

  int64_t blocks() const { return blocks_; }
  int count() const { return entries_.size(); }

  const Listed<Detail> *upload_to(Call &call) const {
    auto *list = call.scratch<Listed<Detail>>(count());
    upload(call, list, entries_.data(), entries_.size() * sizeof *list);
    return list;
  }

 private:
  std::vector<Listed<Detail>> entries_;
  int64_t blocks_ = 0;
};

// The elements of one gradient that fall to this block.
template <class Detail>
struct Share : Listed<Detail> {
  int64_t first, end;

  INLINE Share(const Listed<Detail> *list, int count)
      : Listed<Detail>(list[last_at_most(count, blockIdx.x, [&](int i) { return list[i].first_block; })]),
        first((blockIdx.x - this->first_block) * kShareLength),
        end(lesser(first + kShareLength, this->item.count)) {}
};

struct Nothing {};

__global__ void squares_kernel(const Listed<Nothing> *list, int count, Teams teams, float *block_totals) {
  Share<Nothing> share(list, count);
  Team team(teams);
  team.length = share.end - share.first;
  const float *grad = share.item.grad + share.first;
  float total = team.dot(grad, grad);
  if (team.leads()) block_totals[blockIdx.x] = total;
}

__global__ void begin_step_kernel(moe_begin_step_args args, Faults faults) {
  float norm = sqrtf(*args.sum_squares);
  bool skip = *faults.raised || !isfinite(norm);
  if (!isfinite(norm)) faults.raise(args.fault);
  *args.norm = norm;
  *args.scale = skip ? -1 : fminf(1, args.max_norm / (norm + 1e-6f));
  ++*(skip ? args.skipped : args.step);
}

// A beta, and what the host has worked out from it in double precision.
struct Beta {
  float value, complement, logarithm;

  explicit Beta(double beta) : value(beta), complement(1 - beta), logarithm(log(beta)) {}

  INLINE float blend(float average, float sample) const { return value * average + complement * sample; }
  INLINE float bias(int64_t step) const { return -expm1f(step * logarithm); }  // 1 - beta^step
};

struct Rule {
  moe_update_rule kind;
  Beta beta1, beta2;
  float eps, decay;
  bool nesterov;
  const float *lr, *scale;
  const int64_t *step;
};

// A rule at one step.
class Updater {
 public:
  INLINE explicit Updater(const Rule &rule) : rule_(rule), lr_(*rule.lr), scale_(*rule.scale) {
    if (rule.kind != MOE_ADAMW) return;
    unbias_m_ = 1 / rule.beta1.bias(*rule.step);
    unbias_v_ = 1 / rule.beta2.bias(*rule.step);
  }

  // Applies up to N elements of the gradient, from `from` on, to those of the parameter from `at` on.
  template <int N>
  INLINE void apply(const moe_update_item &item, int64_t from, int64_t at, int64_t left) const {
    using Floats = Pack<float, N>;
    Floats grad = load_pack<N>(item.grad + from, left, 0.0f), weight = load_pack<N>(item.master + at, left, 0.0f);
    Floats m = item.exp_avg ? load_pack<N>(item.exp_avg + at, left, 0.0f) : Floats{};
    Floats v = item.exp_avg_sq ? load_pack<N>(item.exp_avg_sq + at, left, 0.0f) : Floats{};
    for (int i = 0; i < N; i++) weight[i] = updated(weight[i], scale_ * grad[i], m[i], v[i], item.exp_avg);
    store_pack(item.master + at, left, weight);
    if (item.rounded) store_pack(reinterpret_cast<bf16 *>(item.rounded) + at, left, weight);
    if (item.exp_avg) store_pack(item.exp_avg + at, left, m);
    if (item.exp_avg_sq) store_pack(item.exp_avg_sq + at, left, v);
  }

 private:
  INLINE float updated(float w, float g, float &m, float &v, bool has_momentum) const {
    if (rule_.kind == MOE_ADAMW) {
      m = rule_.beta1.blend(m, g);
      v = rule_.beta2.blend(v, g * g);
      return w * (1 - lr_ * rule_.decay) - lr_ * m * unbias_m_ / (sqrtf(v * unbias_v_) + rule_.eps);
    }
    g += rule_.decay * w;
    if (rule_.kind == MOE_ADAGRAD) {
      v += g * g;
      return w - lr_ * g / (sqrtf(v) + rule_.eps);
    }
    if (!has_momentum) return w - lr_ * g;
    m = rule_.beta1.value * m + g;
    return w - lr_ * (rule_.nesterov ? g + rule_.beta1.value * m : m);
  }

  Rule rule_;
  float lr_, scale_, unbias_m_ = 1, unbias_v_ = 1;
};

__global__ void update_kernel(const Listed<Rule> *list, int count) {
  Share<Rule> share(list, count);
  if (*share.detail.scale < 0) return;
  Updater updater(share.detail);
  const moe_update_item &item = share.item;
  if (item.rows) {
    for (int64_t i = share.first + threadIdx.x; i < share.end; i += kThreads) {
      int64_t row = item.rows[i / item.width];
      if (row >= 0) updater.apply<1>(item, i, row * item.width + i % item.width, 1);
    }
  } else {
    constexpr int N = kChunk<float>;
    for (int64_t i = share.first + threadIdx.x * N; i < share.end; i += kThreads * N)
      updater.apply<N>(item, i, i, share.end - i);
  }
}

}  // namespace

void sum_squares(Call &call, const moe_sum_squares_args &args) {
  Listing<Nothing> listing;
  listing.add(args.items, args.item_count, {});
  Teams teams = Teams::whole_blocks(listing.blocks());
  float *block_totals = call.scratch<float>(listing.blocks());
  call.launch(squares_kernel, teams.grid(), listing.upload_to(call), listing.count(), teams, block_totals);
  sum(call, {{1, listing.blocks(), 1}, MOE_FLOAT32, MOE_FLOAT32, block_totals, args.out, 1});
}

void begin_step(Call &call, const moe_begin_step_args &args) {
  call.launch(begin_step_kernel, {1, 0, 1}, args, call.faults());
}

void update(Call &call, const moe_update_args &args) {
  Listing<Rule> listing;
  for (const moe_update_group *group = args.groups; group < args.groups + args.group_count; group++) {
    const moe_update_settings &s = group->settings;
    Rule rule = {s.rule,     Beta(s.beta1), Beta(s.beta2), s.eps,      s.decay,
                 s.nesterov, group->lr,     group->scale,  group->step};
    listing.add(group->items, group->item_count, rule);
  }
  call.launch(update_kernel, {listing.blocks()}, listing.upload_to(call), listing.count());
}
