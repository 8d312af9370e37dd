// The matmuls of the experts' forward pass, for either kernel of the grouped GEMM.
#pragma once
#include "experts/row_problem.cuh"

// The projections' weights, interleaved so that each EpilogueTile gets the same hidden units of every projection side
// by side.
struct InterleavedWeights {
  static constexpr int kGroup = EpilogueTile::kColumns;

  StackedWeights up;
  int unit_bits;  // A group of columns has 2^unit_bits hidden units.

  explicit InterleavedWeights(StackedWeights stacked) : up(stacked), unit_bits(7 - stacked.projections) {
    static_assert(kGroup == 64 && MOE_MAX_PROJECTIONS == 3, "one projection takes 64 units, two 32, and three 16");
  }

  int columns() const { return ceil_div(up.height, 1 << unit_bits) * kGroup; }
  INLINE int first_unit(unsigned column) const { return column / kGroup << unit_bits; }

  // One expert's, as an operand of the grouped GEMM. A column that stands for no weights gets the nearest ones.
  template <class T>
  struct Operand {
    const InterleavedWeights &all;
    int expert;

    INLINE int key(int column) const { return column; }
    INLINE const T *line(unsigned column) const {
      int projection = column % kGroup >> all.unit_bits, unit = all.first_unit(column) + column % (1u << all.unit_bits);
      return all.up.template row<T>(expert, projection < all.up.projections ? projection : 0,
                                    unit < all.up.height ? unit : all.up.height - 1);
    }
  };
};

inline StackedWeights &stacked(InterleavedWeights &weights) { return weights.up; }

template <class Gemm, bool kSimple, class T = typename Gemm::Element>
struct UpProblem : RowProblem<Gemm, kSimple> {
  static constexpr Layout kB = kDepthLast;

  InterleavedWeights weights;
  T *hidden;  // [rows, d_ff]

  INLINE InterleavedWeights::Operand<T> b(const Task &task) const { return {weights, task.expert}; }

  INLINE void finish(const Task &task, const EpilogueTile &tile) const {
    int d_ff = weights.up.height;
    tile.for_each_place<T>(weights.unit_bits, [&](int r, int c) {
      Coordinate at = {task.expert, tile.rows.first + r, weights.first_unit(tile.columns.first) + c};
      if (r >= tile.rows.count || at.column >= d_ff) return;
      Chunk<T> h = this->epilogues.hidden(at, [&](int f) { return tile.chunk<T>(r, (f << weights.unit_bits) + c); });
      ChunkAccess<T, Gemm::kAligned>::store(hidden + int64_t{at.row} * d_ff + at.column, d_ff - at.column, h);
    });
  }
};

template <class Gemm, bool kSimple, class T = typename Gemm::Element>
struct DownProblem : RowProblem<Gemm, kSimple> {
  static constexpr Layout kB = kDepthLast;

  StackedWeights weights;
  T *out;  // [rows, d_model]

  INLINE IndexedRows<T> b(const Task &task) const { return weights.only<T>(task.expert); }

  INLINE void finish(const Task &task, const EpilogueTile &tile) const {
    int d_model = weights.height;
    tile.for_each_chunk<T, kSimple>([&](int row, int column, Chunk<T> product) {
      ChunkAccess<T, Gemm::kAligned>::store(out + int64_t{row} * d_model + column, d_model - column,
                                            this->epilogues.output({task.expert, row, column}, product));
    });
  }
};

// hidden [rows, d_ff], and the preactivation, from the tokens.
template <bool kSimple, class Gemm, class T>
void multiply_up(Call &call, const Gemm &gemm, const moe_experts_args &args, T *hidden) {
  InterleavedWeights weights(StackedWeights::up(args));
  multiply_rows(call, gemm,
                UpProblem<Gemm, kSimple>{{{args}, args.x, true, args.d_model, weights.columns()}, weights, hidden});
}

// out [rows, d_model] from hidden.
template <bool kSimple, class Gemm, class T>
void multiply_down(Call &call, const Gemm &gemm, const moe_experts_args &args, const T *hidden, T *out) {
  multiply_rows(
      call, gemm,
      DownProblem<Gemm, kSimple>{{{args}, hidden, false, args.d_ff, args.d_model}, StackedWeights::down(args), out});
}
