// Copies and sums by index. Where several elements meet in one place, integers add atomically, which is exact. All else
// is done by one thread in a fixed order: it walks a short list of ids whole, or its own run of a long one once sorted.
#include "common/elements.cuh"
#include "kernels.cuh"

namespace {

constexpr int64_t kShortList = 32;

// A place in an array [outer, length, inner].
struct Position {
  int64_t o, j, i;
};

struct Index : moe_index_args {
  Faults faults;

  // False if this thread is past the end.
  INLINE bool locate(int64_t length, Position &at) const {
    int64_t row = global_thread() / axis.inner;
    int64_t o = row < length ? 0 : row / length;  // Whole rows have one list, and need no second division.
    at = {o, row - o * length, global_thread() - row * axis.inner};
    return at.o < axis.outer;
  }

  INLINE int64_t id_at(Position at) const {
    return ids[at.o * id_strides[0] + at.j * id_strides[1] + at.i * id_strides[2]];
  }
  INLINE bool admits(int64_t id) const { return faults.admits(fault, id, axis.size); }

  template <class T>
  INLINE T &in_table(Position at, int64_t id) const {
    return static_cast<T *>(table)[(at.o * axis.size + id) * axis.inner + at.i];
  }
  template <class T>
  INLINE T &in_picked(Position at, int64_t j) const {
    return static_cast<T *>(picked)[(at.o * count + j) * axis.inner + at.i];
  }

  Grid grid(int64_t length) const { return one_thread_each(axis.outer * length * axis.inner); }
};

// Each distinct list of ids in rising order, and the j that each came from: both [lists, count].
struct SortedIds {
  int64_t *ids, *places;
  int64_t outer_stride, inner_stride;  // 0 where the lists are all the same.

  INLINE SortedIds list(Position at) const {
    int64_t first = at.o * outer_stride + at.i * inner_stride;
    return {ids + first, places + first, 0, 0};
  }
};

SortedIds sort_ids(Call &call, const Index &index) {
  const int64_t *strides = index.id_strides;
  int64_t outer = strides[0] ? index.axis.outer : 1, inner = strides[2] ? index.axis.inner : 1, count = index.count;
  SortedIds sorted = {call.scratch<int64_t>(outer * inner * count), call.scratch<int64_t>(outer * inner * count),
                      strides[0] ? inner * count : 0, strides[2] ? count : 0};
  sort_strided(call, {outer * inner, count, count, MOE_INT64, false, index.ids, sorted.ids, sorted.places},
               {inner, strides[0], strides[1], strides[2]});
  return sorted;
}

// ---- Copying

// Calls run(index, word) with the index restated in the widest words that can move whole.
template <class Run>
void in_words(Index index, Run run) {
  int64_t bytes = moe_dtype_size(index.dtype);
  auto can_double = [&] {
    return bytes < 16 && index.axis.inner % 2 == 0 && is_aligned(index.table, 2 * bytes) &&
           is_aligned(index.picked, 2 * bytes);
  };
  for (; index.id_strides[2] == 0 && can_double(); bytes *= 2) index.axis.inner /= 2;
  switch (bytes) {
    case 1: return run(index, uint8_t{});
    case 2: return run(index, uint16_t{});
    case 4: return run(index, uint32_t{});
    case 8: return run(index, uint64_t{});
    default: return run(index, Pack<uint64_t, 2>{});
  }
}

template <class Word>
__global__ void gather_kernel(Index index) {
  Position at;
  if (!index.locate(index.count, at)) return;
  int64_t id = index.id_at(at);
  Word word = {};
  if (index.admits(id)) word = index.in_table<Word>(at, id);
  index.in_picked<Word>(at, at.j) = word;
}

template <class T, bool kAdd>
__global__ void scatter_short_kernel(Index index) {
  Position at;
  if (!index.locate(1, at)) return;
  for (; at.j < index.count; at.j++) {
    int64_t id = index.id_at(at);
    if (!index.admits(id)) continue;
    if constexpr (kAdd)
      index.in_table<T>(at, id) += index.in_picked<T>(at, at.j);
    else
      index.in_table<T>(at, id) = index.in_picked<T>(at, at.j);
  }
}

template <class Word>
__global__ void scatter_last_kernel(Index index, SortedIds sorted) {
  Position at;
  if (!index.locate(index.count, at)) return;
  SortedIds list = sorted.list(at);
  int64_t id = list.ids[at.j];
  bool ends_run = at.j + 1 == index.count || list.ids[at.j + 1] != id;
  if (ends_run && index.admits(id)) index.in_table<Word>(at, id) = index.in_picked<Word>(at, list.places[at.j]);
}

// ---- Moving rows

template <class Word>
__global__ void move_rows_kernel(moe_move_rows_args args) {
  int64_t words = args.row_bytes / sizeof(Word), i = global_thread() / words, word = global_thread() % words;
  if (i >= args.count) return;
  int64_t to = args.to_rows ? args.to_rows[i] : i, from = args.from_rows ? args.from_rows[i] : i;
  if (to < 0 || from < 0) return;
  static_cast<Word *>(args.to)[to * words + word] = static_cast<const Word *>(args.from)[from * words + word];
}

template <class Word>
bool move_in_words(Call &call, const moe_move_rows_args &args) {
  if (args.row_bytes % sizeof(Word) || !is_aligned(args.to, sizeof(Word)) || !is_aligned(args.from, sizeof(Word)))
    return false;
  call.launch(move_rows_kernel<Word>, one_thread_each(args.count * (args.row_bytes / sizeof(Word))), args);
  return true;
}

// ---- Adding

template <class Unsigned>
__global__ void add_integers_kernel(Index index) {
  Position at;
  if (!index.locate(index.count, at)) return;
  int64_t id = index.id_at(at);
  if (index.admits(id)) atomicAdd(&index.in_table<Unsigned>(at, id), index.in_picked<Unsigned>(at, at.j));
}

template <int N>
INLINE void add_to(Pack<float, N> &total, const Pack<float, N> *term) {
  Pack<float, N> loaded = load_whole(term);
  for (int i = 0; i < N; i++) total[i] += loaded[i];
}

// A sorted list is cut into `count` spans, and those that lie inside one run are summed beforehand. With a length near
// the square root of the list's, no thread adds many terms, however often an id repeats.
template <class Word>
struct Spans {
  int shift;  // A span has 2^shift ids.
  int64_t count;
  Word *sums;  // [outer, count, inner]

  PORTABLE int64_t length() const { return int64_t{1} << shift; }
};

template <class Word>
__global__ void sum_spans_kernel(Index index, SortedIds sorted, Spans<Word> spans) {
  Position at;
  if (!index.locate(spans.count, at)) return;
  SortedIds list = sorted.list(at);
  int64_t first = at.j * spans.length(), end = first + spans.length();
  if (list.ids[first] != list.ids[end - 1]) return;
  Word total = {};
  for (int64_t j = first; j < end; j++) add_to(total, &index.in_picked<Word>(at, list.places[j]));
  store_global(spans.sums + global_thread(), total);
}

template <class Word>
__global__ void add_runs_kernel(Index index, SortedIds sorted, Spans<Word> spans) {
  Position at;
  if (!index.locate(index.count, at)) return;
  SortedIds list = sorted.list(at);
  int64_t id = list.ids[at.j];
  bool starts_run = at.j == 0 || list.ids[at.j - 1] != id;
  if (!starts_run || !index.admits(id)) return;

  auto in_run = [&](int64_t j) { return j < index.count && list.ids[j] == id; };
  Word total = {};
  for (int64_t j = at.j; in_run(j);) {
    if ((j & (spans.length() - 1)) == 0 && in_run(j + spans.length() - 1)) {
      add_to(total, &spans.sums[(at.o * spans.count + (j >> spans.shift)) * index.axis.inner + at.i]);
      j += spans.length();
    } else {
      add_to(total, &index.in_picked<Word>(at, list.places[j++]));
    }
  }
  add_to(total, &index.in_table<Word>(at, id));
  store_global(&index.in_table<Word>(at, id), total);
}

// A thread adds N neighbours, which share their ids.
template <int N>
void add_sorted(Call &call, Index index) {
  using Word = Pack<float, N>;
  SortedIds sorted = sort_ids(call, index);
  index.axis.inner /= N;
  Spans<Word> spans = {ilogb(static_cast<double>(index.count)) / 2, 0, nullptr};
  spans.count = index.count >> spans.shift;
  spans.sums = call.scratch<Word>(index.axis.outer * spans.count * index.axis.inner);
  call.launch(sum_spans_kernel<Word>, index.grid(spans.count), index, sorted, spans);
  call.launch(add_runs_kernel<Word>, index.grid(index.count), index, sorted, spans);
}

void add_floats(Call &call, const Index &index) {
  if (index.count <= kShortList) return call.launch(scatter_short_kernel<float, true>, index.grid(1), index);
  bool has_chunks = index.id_strides[2] == 0 && index.axis.inner % kChunk<float> == 0 && is_aligned(index.table, 16) &&
                    is_aligned(index.picked, 16);
  has_chunks ? add_sorted<kChunk<float>>(call, index) : add_sorted<1>(call, index);
}

}  // namespace

void gather(Call &call, const moe_index_args &args) {
  in_words({args, call.faults()}, [&](const Index &index, auto word) {
    call.launch(gather_kernel<decltype(word)>, index.grid(index.count), index);
  });
}

void scatter(Call &call, const moe_index_args &args) {
  if (args.axis.outer == 0 || args.axis.inner == 0) return;  // No id need exist then, so none may be sorted.
  Index whole{args, call.faults()};
  if (args.add && args.dtype == MOE_FLOAT32) return add_floats(call, whole);
  if (args.add) {
    auto kernel = args.dtype == MOE_INT32 ? add_integers_kernel<unsigned> : add_integers_kernel<unsigned long long>;
    return call.launch(kernel, whole.grid(args.count), whole);
  }
  in_words(whole, [&](const Index &index, auto word) {
    using Word = decltype(word);
    if (index.count <= kShortList)
      call.launch(scatter_short_kernel<Word, false>, index.grid(1), index);
    else
      call.launch(scatter_last_kernel<Word>, index.grid(index.count), index, sort_ids(call, index));
  });
}

void move_rows(Call &call, const moe_move_rows_args &args) {
  if (!move_in_words<Pack<uint64_t, 2>>(call, args) && !move_in_words<uint32_t>(call, args))
    move_in_words<uint16_t>(call, args);
}
