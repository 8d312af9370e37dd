// Stand-in for CUTLASS's grouped GEMM: the rules of the back end's cutlass/gemm.h, then a plain loop. The real one
// checks none of them, as its shapes are on the device, so a broken rule is a report and not an error code.
#include <cuda_bf16.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "../../../runtime/backends/cuda/experts/cutlass/gemm.h"
#include "internal.h"

namespace {

// [rows, columns] as it is stored.
struct Matrix {
  char *data;
  int64_t rows, columns, ld, size;

  size_t bytes() const { return ((rows - 1) * ld + columns) * size; }

  void check() const {
    if (reinterpret_cast<uintptr_t>(data) % 16 || ld * size % 16)
      emu::fail("a matrix of CUTLASS has misaligned rows, which TMA cannot take");
    if (ld < columns || !emu::is_device(data, bytes())) emu::fail("a matrix of CUTLASS does not lie in device memory");
  }

  float get(int64_t row, int64_t column) const {
    const char *at = data + (row * ld + column) * size;
    return size == 4 ? *reinterpret_cast<const float *>(at) : float(*reinterpret_cast<const __nv_bfloat16 *>(at));
  }

  void set(int64_t row, int64_t column, float value) const {
    char *at = data + (row * ld + column) * size;
    if (size == 4)
      *reinterpret_cast<float *>(at) = value;
    else
      *reinterpret_cast<__nv_bfloat16 *>(at) = __nv_bfloat16(value);
  }
};

// The matrix, or its transpose, widened and packed.
std::vector<float> packed(const Matrix &matrix, bool transpose) {
  std::vector<float> values(matrix.rows * matrix.columns);
  for (int64_t r = 0; r < matrix.rows; r++)
    for (int64_t c = 0; c < matrix.columns; c++)
      values[transpose ? c * matrix.rows + r : r * matrix.columns + c] = matrix.get(r, c);
  return values;
}

using Span = std::pair<const char *, const char *>;

void multiply_group(const GemmGroups &groups, int group, std::vector<Span> &written) {
  auto [m, n, k] = groups.shapes[group];
  if (m == 0) return;
  if (m < 0 || n < 1 || k < 1) emu::fail("a group of CUTLASS has work, but an n or a k below 1");
  bool transposed_a = groups.form == GemmGroups::kTransposedAToFloat;
  bool transposed_b = groups.form == GemmGroups::kTransposedB;
  auto matrix = [&](GemmGroups::Matrices all, int64_t rows, int64_t columns, bool transposed, int64_t size) {
    if (transposed) std::swap(rows, columns);
    Matrix made = {static_cast<char *>(all.data[group]), rows, columns, all.ld[group], size};
    made.check();
    return made;
  };
  std::vector<float> a = packed(matrix(groups.a, m, k, transposed_a, 2), transposed_a);
  std::vector<float> b = packed(matrix(groups.b, k, n, transposed_b, 2), !transposed_b);
  Matrix out = matrix(groups.out, m, n, false, transposed_a ? 4 : 2);
  int depth = emu::is_broken("cutlass") ? k / 8 * 8 : k;
  for (int64_t r = 0; r < m; r++) {
    written.emplace_back(out.data + r * out.ld * out.size, out.data + (r * out.ld + n) * out.size);
    for (int64_t c = 0; c < n; c++) {
      float sum = 0;
      for (int64_t d = 0; d < depth; d++) sum += a[r * k + d] * b[c * k + d];
      out.set(r, c, sum + (groups.accumulate ? out.get(r, c) : 0));
    }
  }
}

// A few tensor maps of 128 bytes for each multiprocessor.
size_t workspace_bytes(const GemmGroups &, const CutlassLaunch &launch) { return launch.multiprocessors * 5 * 128; }

template <int kCapability>
const char *multiply(const GemmGroups &groups, const CutlassLaunch &launch, void *workspace) {
  if (emu::capability_of(emu::current_device) != kCapability || emu::is_broken("cutlass-launch"))
    return "Error Internal";  // There is no kernel for this GPU.
  if (launch.device != emu::current_device || launch.multiprocessors < 2) return "Error Invalid Problem";
  if (groups.count < 1 || (groups.accumulate && groups.form == GemmGroups::kTransposedB)) return "Error Not Supported";
  if (reinterpret_cast<uintptr_t>(workspace) % 256 || !emu::is_device(workspace, workspace_bytes(groups, launch)))
    return "Error Workspace Null";
  emu::check_argument(groups);
  emu::capture_pointer(workspace);
  emu::launches++;
  cudaError_t error = emu::enqueue(launch.stream, [=] {
    int before = std::exchange(emu::current_device, launch.device);
    emu::fill_unwritten(workspace, workspace_bytes(groups, launch));
    std::vector<Span> written;
    for (int group = 0; group < groups.count; group++) multiply_group(groups, group, written);
    std::sort(written.begin(), written.end());
    for (size_t i = 1; i < written.size(); i++)
      if (written[i].first < written[i - 1].second) emu::fail("two results of CUTLASS overlap");
    emu::current_device = before;
  });
  return error ? "Error Internal" : nullptr;
}

}  // namespace

const CutlassKernels kCutlassSm90 = {workspace_bytes, multiply<90>}, kCutlassSm100 = {workspace_bytes, multiply<100>};
