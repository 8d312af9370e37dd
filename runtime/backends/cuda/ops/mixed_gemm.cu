// Matmuls of bfloat16 with float32, as a router needs. A float32 value is exactly the sum of three bfloat16 terms, so
// the float32 side, which is the small one, is split into those and cuBLAS multiplies them on the tensor cores.
#include <utility>

#include "common/team.cuh"
#include "kernels.cuh"

namespace {

constexpr int kTerms = 3;
constexpr int64_t kMaxDirectProducts = 1 << 22;  // Sixteen tokens of a large router, for which launches cost most.

INLINE void finish(const moe_gemm_args &args, int64_t row, int64_t column, float product) {
  int64_t at = row * args.n + column;
  float bias = args.bias ? static_cast<const float *>(args.bias)[column] : 0;
  store_float(args.out, args.out_dtype, at,
              product + bias + (args.accumulate ? load_float(args.out, args.out_dtype, at) : 0));
}

// ---- Small matmuls: one launch, with a team for each element of the result

template <class A, class B>
__global__ void direct_gemm_kernel(moe_gemm_args args, Teams teams) {
  Team team(teams);
  int64_t row = team.row / args.n, column = team.row - row * args.n;
  const A *a = static_cast<const A *>(args.a.data) + row * (args.a.transposed ? 1 : args.a.ld);
  const B *b = static_cast<const B *>(args.b.data) + column * (args.b.transposed ? args.b.ld : 1);
  int64_t a_step = args.a.transposed ? args.a.ld : 1, b_step = args.b.transposed ? 1 : args.b.ld;
  float total = 0;
  team.for_chunks<bf16>([&](int64_t at, int64_t left) {
    Chunk<bf16> x = load_pack<kChunk<bf16>>(a + at * a_step, left, 0.f, a_step);
    Chunk<bf16> y = load_pack<kChunk<bf16>>(b + at * b_step, left, 0.f, b_step);
    for (int i = 0; i < kChunk<bf16>; i++) total += x[i] * y[i];
  });
  total = team.sum(total);
  if (team.leads()) finish(args, row, column, total);
}

static_assert(MOE_FLOAT_DTYPES == 2, "an operand that is not bfloat16 is taken for float32");

void multiply_directly(Call &call, const moe_mixed_gemm_args &args) {
  auto kernel = args.a_dtype == MOE_BFLOAT16   ? direct_gemm_kernel<bf16, float>
                : args.b_dtype == MOE_BFLOAT16 ? direct_gemm_kernel<float, bf16>
                                               : direct_gemm_kernel<float, float>;
  Teams teams(args.gemm.m * args.gemm.n, args.gemm.k, MOE_BFLOAT16);
  call.launch(kernel, teams.grid(), args.gemm, teams);
}

// ---- Splitting

// cuBLAS's fast kernels need rows of whole chunks.
int64_t padded(int64_t size) { return round_up(size, kChunk<bf16>); }

enum class Along { kRows, kColumns };

// Which term each place of a stack holds: 0 is the value rounded, and each later one rounds what is left.
struct TermOrder {
  int at[kTerms];
};
constexpr TermOrder kAllTerms = {{0, 1, 2}};

// A float32 matrix as it is stored, and the stack of its terms, each padded with zeros.
struct Split {
  const float *from;
  int64_t rows, columns, ld;
  TermOrder order;
  bf16 *to;
  int64_t to_ld, term_stride;
  int64_t row_chunks, chunks;  // Of one padded term.

  // The stack, stored the same way round as the matrix.
  moe_matrix stack(const moe_matrix &matrix) const { return {to, 0, to_ld, matrix.transposed}; }
};

Split plan_split(Call &call, const moe_matrix &matrix, int64_t rows, int64_t columns, Along along, TermOrder order) {
  if (matrix.transposed) std::swap(rows, columns);
  bool stacks_stored_rows = (along == Along::kRows) != matrix.transposed;
  int64_t width = padded(columns), count = padded(rows) * width;
  return {static_cast<const float *>(matrix.data),
          rows,
          columns,
          matrix.ld,
          order,
          call.scratch<bf16>(kTerms * count),
          stacks_stored_rows ? width : kTerms * width,
          stacks_stored_rows ? count : width,
          width / kChunk<bf16>,
          count / kChunk<bf16>};
}

INLINE void split_chunk(const Split &split, int64_t chunk) {
  int64_t row = chunk / split.row_chunks, column = (chunk - row * split.row_chunks) * kChunk<bf16>;
  Chunk<bf16> rest = {};
  if (row < split.rows)
    rest = load_pack<kChunk<bf16>>(split.from + row * split.ld + column, split.columns - column, 0.f);
  for (int term = 0; term < kTerms; term++) {
    for (int place = 0; place < kTerms; place++)
      if (split.order.at[place] == term)
        store_pack(split.to + place * split.term_stride + row * split.to_ld + column, kChunk<bf16>, rest);
    for (int i = 0; i < kChunk<bf16>; i++) rest[i] = isfinite(rest[i]) ? rest[i] - float(bf16(rest[i])) : 0;
  }
}

// The second split may be empty.
__global__ void split_kernel(Split first, Split second) {
  if (global_thread() < first.chunks)
    split_chunk(first, global_thread());
  else if (global_thread() < first.chunks + second.chunks)
    split_chunk(second, global_thread() - first.chunks);
}

void run_splits(Call &call, const Split &first, const Split &second = {}) {
  call.launch(split_kernel, one_thread_each(first.chunks + second.chunks), first, second);
}

// ---- A float32 result: each term's product is made apart, and the three are added

__global__ void add_terms_kernel(moe_gemm_args args, const float *products, int64_t ld, int64_t term_stride) {
  int64_t row = global_thread() / args.n, column = global_thread() - row * args.n;
  if (row >= args.m) return;
  const float *terms = products + row * ld + column;
  finish(args, row, column, terms[2 * term_stride] + terms[term_stride] + terms[0]);
}

void multiply_each_term(Call &call, const moe_gemm_args &args, bool splits_a) {
  Split split = splits_a ? plan_split(call, args.a, args.m, args.k, Along::kRows, kAllTerms)
                         : plan_split(call, args.b, args.k, args.n, Along::kColumns, kAllTerms);
  run_splits(call, split);
  moe_gemm_args stacked = args;
  stacked.dtype = MOE_BFLOAT16;
  stacked.bias = nullptr;
  stacked.accumulate = false;
  if (splits_a)
    stacked.a = split.stack(args.a), stacked.m = kTerms * padded(args.m);
  else
    stacked.b = split.stack(args.b), stacked.n = kTerms * padded(args.n);
  float *products = call.scratch<float>(stacked.m * stacked.n);
  stacked.out = products;
  gemm(call, stacked);
  call.launch(add_terms_kernel, one_thread_each(args.m * args.n), args, products, stacked.n,
              splits_a ? padded(args.m) * args.n : padded(args.n));
}

// ---- A bfloat16 result: a0 b0 + a0 b1 + a1 b0 has 16 good bits, and is one matmul of three times the depth

void multiply_leading_terms(Call &call, const moe_gemm_args &args) {
  Split a = plan_split(call, args.a, args.m, args.k, Along::kColumns, {{0, 0, 1}});
  Split b = plan_split(call, args.b, args.k, args.n, Along::kRows, {{0, 1, 0}});
  run_splits(call, a, b);
  moe_gemm_args stacked = args;
  stacked.dtype = MOE_BFLOAT16;
  stacked.a = a.stack(args.a);
  stacked.b = b.stack(args.b);
  stacked.k = kTerms * padded(args.k);
  gemm(call, stacked);
}

}  // namespace

void mixed_gemm(Call &call, const moe_mixed_gemm_args &args) {
  const moe_gemm_args &shape = args.gemm;
  if (shape.m * shape.n * shape.k <= kMaxDirectProducts)
    multiply_directly(call, args);
  else if (shape.out_dtype == MOE_BFLOAT16)
    multiply_leading_terms(call, shape);
  else
    multiply_each_term(call, shape, args.a_dtype == MOE_FLOAT32);
}
