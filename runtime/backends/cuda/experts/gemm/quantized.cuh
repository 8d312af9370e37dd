// The portable grouped GEMM with quantized weights. Its threads decode each stage's tile of them into shared memory,
// where the stage's barrier covers those stores as it does the copies of the other operand.
#pragma once
#include "common/quantized.cuh"
#include "experts/gemm/mma_sync.cuh"
#include "experts/row_problem.cuh"

// `rows` is an operand whose lines are the starts of quantized rows.
template <class Rows>
struct QuantizedOperand {
  Rows rows;
  const QuantizedLayout *layout;

  INLINE const void *start(int row) const { return rows.line(rows.key(row)); }
};

// A thread's kCount weights of a stage's row. With no `from` they are zeros.
template <class T, int kCount, class Stage>
INLINE void decode_into(Stage &stage, int row, int column, const QuantizedLayout &layout, const void *from, int input) {
#pragma unroll 1
  for (int c = 0; c < kCount; c += kChunk<T>)
    store_whole(reinterpret_cast<Pack<T, kChunk<T>> *>(stage.address(row, column + c)),
                narrow<T>(from ? layout.read<kChunk<T>>(from, input + c) : Chunk<T>{}));
}

// A thread for each stored row. Past the tile's edge the last is decoded again.
template <class T, int kOuter, int kDepth, int kBlockThreads, class Rows>
class TileLoader<T, kDepthLast, kOuter, kDepth, kBlockThreads, QuantizedOperand<Rows>> {
  static_assert(kOuter == kBlockThreads);

 public:
  static constexpr int kStageRows = kOuter, kStageColumns = kDepth;

  INLINE void begin(const QuantizedOperand<Rows> &operand, Extent outer, Extent) {
    start_ = operand.start(outer.first + (int(threadIdx.x) < outer.count ? threadIdx.x : outer.count - 1));
    layout_ = operand.layout;
  }

  template <bool kAligned, class Stage>
  INLINE void fetch(Stage &stage, Extent, int done) {
    decode_into<T, kDepth>(stage, threadIdx.x, 0, *layout_, start_, done);
  }

 private:
  const void *start_ = nullptr;
  const QuantizedLayout *layout_ = nullptr;
};

// Neighbouring threads share a stored row.
template <class T, int kOuter, int kDepth, int kBlockThreads, class Rows>
class TileLoader<T, kDepthFirst, kOuter, kDepth, kBlockThreads, QuantizedOperand<Rows>> {
  static constexpr int kLanes = kBlockThreads / kDepth, kShare = kOuter / kLanes;

 public:
  static constexpr int kStageRows = kDepth, kStageColumns = kOuter;

  INLINE void begin(const QuantizedOperand<Rows> &operand, Extent outer, Extent) {
    operand_ = operand;
    first_input_ = outer.first;
  }

  template <bool kAligned, class Stage>
  INLINE void fetch(Stage &stage, Extent depth, int done) {
    int row = threadIdx.x / kLanes, column = threadIdx.x % kLanes * kShare;
    const void *start = done + row < depth.count ? operand_.start(depth.first + done + row) : nullptr;
    decode_into<T, kShare>(stage, row, column, *operand_.layout, start, first_input_ + column);
  }

 private:
  QuantizedOperand<Rows> operand_ = {};
  int first_input_ = 0;
};

// A problem of rows by weights, whose `b` is quantized.
template <class Problem>
struct QuantizedProblem : Problem {
  Problem by_rows;  // The same, with the width of its weights set to that of the stored rows.
  QuantizedLayout layout;

  using Operand = QuantizedOperand<decltype(std::declval<Problem>().b({}))>;
  INLINE Operand b(const Task &task) const { return {by_rows.b(task), &layout}; }
};

// The kernel, as a pass of the experts sees it.
template <class T>
struct QuantizedGemm : mma_sync::Gemm<T, false> {
  template <class Problem>
  void launch(Call &call, Problem problem, int64_t experts, int64_t max_tasks) const {
    const StackedWeights &weights = stacked(problem.weights);
    QuantizedProblem<Problem> quantized = {
        problem, problem, QuantizedLayout::of(problem.epilogues.args.weight_format.encoding, weights.width)};
    stacked(quantized.by_rows.weights) = weights.with_row_bytes<T>(quantized.layout.bytes);
    mma_sync::Gemm<T, false>::launch(call, quantized, experts, max_tasks);
  }
};
