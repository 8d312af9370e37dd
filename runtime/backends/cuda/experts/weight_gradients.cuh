// The gradients of the experts' weights, up and down together, in one launch of either kernel of the grouped GEMM.
#pragma once
#include "common/tile.cuh"
#include "experts/gemm/epilogue_tile.cuh"
#include "experts/matrices.cuh"

// An expert's tasks go piece by piece, each with the tiles of every projection.
template <class Gemm, class T = typename Gemm::Element>
struct WeightProblem {
  static constexpr Layout kA = kDepthFirst, kB = kDepthFirst;

  WeightGradients<T> all;
  int tiles;  // Of a piece.

  INLINE IndexedRows<T> a(const Task &task) const { return all.of[task.matmul].outputs; }
  INLINE IndexedRows<T> b(const Task &task) const { return all.of[task.matmul].inputs; }

  // An idle expert has one piece with no rows, which writes zeros.
  INLINE int tasks(int expert) const {
    int rows = rows_of_expert(all.routes, expert).count;
    return rows == 0 && all.accumulate ? 0 : all.pieces.count(rows) * tiles;
  }

  INLINE Task task(int expert, int index) const {
    Extent piece = rows_of_expert(all.routes, expert).part(index / tiles * all.pieces.span, all.pieces.span);
    int tile = index % tiles, matmul = 0;
    while (tile >= all.of[matmul].tiles) tile -= all.of[matmul++].tiles;
    Task made = Gemm::Tiles::task(expert, {0, all.of[matmul].height}, all.of[matmul].width, piece, tile);
    made.matmul = matmul;
    return made;
  }

  INLINE void finish(const Task &task, const EpilogueTile &tile) const {
    using Access = ChunkAccess<float, Gemm::kAligned>;
    const WeightGradient<T> &out = all.of[task.matmul];
    bool is_first = task.depth.first == all.routes.offsets[task.expert], adds = is_first && all.accumulate;
    float *matrix =
        is_first ? out.of(task.expert) : out.partials + all.pieces.partial_of(task.depth.first) * out.size();
    int width = out.width;
    float *corner = matrix + int64_t{tile.rows.first} * width + tile.columns.first;
    auto load = [&](int r, int c) {
      return adds && tile.holds(r, c) ? Access::load(corner + int64_t{r} * width + c, tile.columns.count - c)
                                      : Chunk<float>{};
    };
    tile.for_each_place<float, Gemm::kAligned>(load, [&](int r, int c, const Chunk<float> &old) {
      Chunk<float> grad = tile.chunk<float>(r, c);
      for (int i = 0; i < kChunk<float>; i++) grad[i] += old[i];
      if (tile.holds(r, c)) Access::store(corner + int64_t{r} * width + c, tile.columns.count - c, grad);
    });
  }
};

// The span follows from the shapes alone, not from the GPU's size. It cuts the work into about as many tasks as there
// are tiles in kMaxPartialBytes, which therefore bounds the partials.
inline Pieces cut_into_pieces(const moe_routes &routes, int tiles, int tile_columns) {
  constexpr int64_t kMaxPartialBytes = 64 << 20, kMinSpan = 256;
  int64_t tasks = kMaxPartialBytes / (kTileRows * tile_columns * sizeof(float));
  int64_t span = round_up(greater(routes.max_rows * tiles / tasks, kMinSpan), kTileRows);
  if (span >= lesser(routes.capacity, routes.max_rows)) return {};
  return {int(span), int((routes.max_rows - 1) / span)};
}

// It leaves the partials to sum_gradients.
template <class Gemm, class T>
void multiply_weight_gradients(Call &call, const Gemm &gemm, WeightGradients<T> &all) {
  int tiles = 0;
  for (WeightGradient<T> &each : all.of)
    if (each.grad.weight) tiles += each.tiles = Gemm::Tiles::count(each.height, each.width);
  all.pieces = cut_into_pieces(all.routes, tiles, Gemm::Tiles::kColumns);
  int partials = all.pieces.partial_count;
  for (WeightGradient<T> &each : all.of)
    if (each.tiles && partials) each.partials = call.scratch<float>(partials * each.size());
  gemm.launch(call, WeightProblem<Gemm>{all, tiles}, all.routes.experts, (all.routes.experts + partials) * tiles);
}
