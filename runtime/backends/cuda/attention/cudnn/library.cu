// Loads the plug-in, and keeps its graphs by spec.
#include <dlfcn.h>
#include <string.h>

#include <algorithm>
#include <list>
#include <map>

#include "attention/cudnn/library.cuh"

namespace {

#ifdef CUDA_EMULATED
constexpr char kPluginFile[] = "libmoe_cuda.so";  // The stand-in is part of the emulated back end.
#else
constexpr char kPluginFile[] = "libmoe_cudnn.so";
#endif

#ifdef MOE_CUDNN_MISSING
constexpr const char *kMissingAtBuild = MOE_CUDNN_MISSING;
#else
constexpr const char *kMissingAtBuild = nullptr;
#endif

// Up to 9.15.0 the backward pass uploads lengths from the host, which a capture must not do.
constexpr int64_t kMinVersion = 91501;

// Before Hopper, cuDNN has the same instructions to work with as our own kernel.
constexpr int kMinCapability = 90;

constexpr size_t kMaxGraphs = 64;

struct Library {
  const moe_cudnn_plugin *plugin = nullptr;
  std::string obstacle;
};

std::string version_text(int64_t version) {
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
         std::to_string(version % 100);
}

// The plug-in lies beside the back end.
Library load() {
  if (const char *missing = kMissingAtBuild) return {nullptr, std::string("this build lacks ") + missing};
  Dl_info self;
  std::string path = dladdr(kPluginFile, &self) ? self.dli_fname : "";
  path = path.substr(0, path.rfind('/') + 1) + kPluginFile;
  void *library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) return {nullptr, dlerror()};

  auto entry = reinterpret_cast<decltype(&moe_cudnn_entry)>(dlsym(library, "moe_cudnn_entry"));
  const moe_cudnn_plugin *plugin = entry ? entry(MOE_CUDNN_PLUGIN_VERSION) : nullptr;
  if (!plugin) return {nullptr, path + " was built for another version of the back end"};
  if (int64_t version = plugin->library_version(); version < kMinVersion)
    return {nullptr, "cuDNN is " + version_text(version) + ", but must be " + version_text(kMinVersion) + " or later"};
  return {plugin, ""};
}

const Library &library() {
  static const Library loaded = load();
  return loaded;
}

// A stream's handle and graphs. They last as long as the process: at exit CUDA may have shut down already.
struct Cache {
  void *handle = nullptr;
  std::list<CudnnGraph> graphs;  // The most recently used comes first.
};

Cache &cache_of(const Call &call) {
  static std::map<const Device *, Cache> caches;
  return caches[&call.device()];
}

// A CUDA graph may be replayed at any time, so what it has captured stays, and does not count.
void make_room(Call &call, Cache &cache) {
  auto may_go = [](const CudnnGraph &graph) { return !graph.is_captured; };
  if (size_t(std::count_if(cache.graphs.begin(), cache.graphs.end(), may_go)) < kMaxGraphs) return;
  auto oldest = std::prev(std::find_if(cache.graphs.rbegin(), cache.graphs.rend(), may_go).base());
  if (oldest->built && !call.wait()) return;  // Its kernels may still be queued.
  if (oldest->built) library().plugin->destroy(oldest->built);
  cache.graphs.erase(oldest);
}

void build(Call &call, Cache &cache, const moe_cudnn_spec &spec) {
  const moe_cudnn_plugin &plugin = *library().plugin;
  if (const char *error = cache.handle ? nullptr : plugin.open(call.device().stream, &cache.handle))
    call.fail("cuDNN: %s", error);
  make_room(call, cache);
  if (call.result()) return;
  CudnnGraph &graph = cache.graphs.emplace_front();
  graph.spec = spec;
  if (const char *refusal = plugin.build(cache.handle, &spec, &graph.built, &graph.workspace_bytes))
    graph.refusal = refusal;
}

}  // namespace

const char *cudnn_obstacle(Call &call) {
  if (call.device().capability < kMinCapability) return "it is for compute capability 9.0 (Hopper) and later";
  return library().plugin ? nullptr : library().obstacle.c_str();
}

const CudnnGraph *find_cudnn_graph(Call &call, const moe_cudnn_spec &spec) {
  Cache &cache = cache_of(call);
  auto found = std::find_if(cache.graphs.begin(), cache.graphs.end(),
                            [&](const CudnnGraph &graph) { return memcmp(&graph.spec, &spec, sizeof spec) == 0; });
  if (found != cache.graphs.end())
    cache.graphs.splice(cache.graphs.begin(), cache.graphs, found);
  else if (call.device().capturing)
    return nullptr;
  else
    build(call, cache, spec);
  if (call.result()) return nullptr;
  cache.graphs.front().is_captured |= call.device().capturing != nullptr;
  return &cache.graphs.front();
}

void execute_cudnn_graph(Call &call, const CudnnGraph &graph, void *const tensors[MOE_CUDNN_TENSORS], void *workspace) {
  if (call.result()) return;
  if (const char *error = library().plugin->execute(cache_of(call).handle, graph.built, tensors, workspace))
    call.fail("cuDNN: %s", error);
}
