// Sums and extremes.
#include "common/elements.cuh"
#include "common/reduce.cuh"
#include "kernels.cuh"

namespace {

struct RealSum : moe_sum_args {
  using State = float;
  INLINE float none() const { return 0; }
  INLINE float read(int64_t at, int64_t, int64_t) const { return load_float(in, dtype, at); }
  INLINE float merge(float a, float b) const { return a + b; }
  INLINE void finish(int64_t line, float total) const { store_float(out, out_dtype, line, total * scale); }
};

struct IntegerSum : moe_sum_args {
  using State = uint64_t;
  INLINE State none() const { return 0; }
  INLINE State read(int64_t at, int64_t, int64_t) const { return load_integer(in, dtype, at); }
  INLINE State merge(State a, State b) const { return a + b; }
  INLINE void finish(int64_t line, State total) const { static_cast<State *>(out)[line] = total; }
};

// Keys are turned so that the winner comes first.
struct MinMax : moe_min_max_args {
  using State = Ranked;
  INLINE Ranked none() const { return {UINT64_MAX, INT64_MAX}; }
  INLINE Ranked merge(Ranked a, Ranked b) const { return a.precedes(b) ? a : b; }

  INLINE Ranked read(int64_t at, int64_t, int64_t j) const {
    uint64_t key = order_key(in, dtype, at);
    bool is_nan = is_float(dtype) && key == kNanKey;
    return {is_nan ? 0 : largest ? ~key : key, j};
  }

  INLINE void finish(int64_t line, Ranked best) const {
    int64_t at = (line / axis.inner * axis.size + best.place) * axis.inner + line % axis.inner;
    copy_element(values, line, in, at, dtype);
    indices[line] = best.place;
  }
};

}  // namespace

void sum(Call &call, const moe_sum_args &args) {
  if (moe_dtype_is_float(args.dtype))
    reduce(call, args.axis, RealSum{args});
  else
    reduce(call, args.axis, IntegerSum{args});
}

void min_max(Call &call, const moe_min_max_args &args) { reduce(call, args.axis, MinMax{args}); }
