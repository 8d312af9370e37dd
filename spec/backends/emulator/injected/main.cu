// Mistakes that the emulator must catch. `injected_bugs NAME buggy` makes one and `injected_bugs NAME correct` runs its
// correct twin; with no arguments it lists their names.
#include "harness.cuh"

int main(int argc, char **argv) {
  for (const auto &injected : Injected::all) {
    if (argc != 3) puts(injected.name);
    if (argc != 3 || strcmp(argv[1], injected.name)) continue;
    bug = !strcmp(argv[2], "buggy");
    stream = new_stream();
    ones = unwritten();
    ok(cudaMemcpyAsync(ones, std::vector<float>(kCount, 1).data(), sizeof(Floats), cudaMemcpyHostToDevice, stream));
    ok(cudaStreamSynchronize(stream));
    injected.run();
    return 0;
  }
  expect(argc != 3, "no such bug");
}
