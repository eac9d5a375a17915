// A libcuda whose two GPUs are the calling thread. It runs the kernels' real source, a thread at a time.
//
// Queued work runs only once an event behind it has been asked after twice, so memory that is reused too early shows.
// Work is refused unless its stream's context is the current one. Variables choose the rest:
//   EMULATOR_FAULT=no-peer-access   neither GPU can map the other's memory
//   EMULATOR_FAULT=lost-writes      each can, but what it writes there is lost
//   EMULATOR_FAULT=mps              the GPUs say that they run under MPS
//   EMULATOR_LOG=file               it appends a line for each context that is made, and for each launch
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "warp.h"

namespace kernels {
struct { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
using std::max;
using std::min;

// A real GPU faults on a word that is not aligned.
template <class Word> Word* aligned(Word* address) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(Word)) abort();
  return address;
}
template <class Word> Word __ldcs(const Word* address) { return *aligned(address); }
template <class Word> Word __ldcv(const Word* address) { return *aligned(address); }
template <class Word> Word __ldg(const Word* address) { return *aligned(address); }
template <class Word> void __stcs(Word* address, Word word) { *aligned(address) = word; }
// `sum_cells` runs with one thread in a block, and in a copy only a block's last thread goes on from a barrier.
void __syncthreads() {}
void __threadfence() {}
void __threadfence_system() {}
unsigned long long __shfl_down_sync(unsigned, unsigned long long, unsigned) { return 0; }
template <class Value> Value __shfl_sync(unsigned, Value value, unsigned lane) { return warp::shuffle(value, lane); }
unsigned atomicInc(unsigned* count, unsigned last) { return std::exchange(*count, *count >= last ? 0 : *count + 1); }
void atomicAdd(unsigned long long* sum, unsigned long long part) { *sum += part; }

#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __noinline__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define asm
#define volatile(...)
#include "kernels.cu"
namespace compression {
#include "compression.cu"
}
#undef asm
#undef volatile
}  // namespace kernels

using kernels::u32;
using kernels::u64;

namespace {
enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_READY = 600 };
enum { GPUS = 2, NO_GPU = -1, ATTRIBUTE_MPS_ENABLED = 133 };

struct Stream {
  int gpu;
  std::deque<std::function<void()>> queue;
  u64 ended = 0;

  void run_to(u64 count) {
    for (; ended < count; ended++, queue.pop_front()) queue.front()();
  }
  u64 queued() const { return ended + queue.size(); }
};

struct Event {
  Stream* stream = nullptr;
  u64 position = 0;
  int times_asked = 0;
  std::vector<Stream*> waiters;
};

struct Allocation {
  size_t len;
  int file;
};

// They are never destroyed, since threads may still call as the process exits.
std::mutex& mutex = *new std::mutex;
std::set<Stream*>& streams = *new std::set<Stream*>;
std::map<u64, Allocation>& allocations = *new std::map<u64, Allocation>;
// A context is its GPU's number and one more. The stack has no destructor, for the same reason.
thread_local intptr_t contexts[16];
thread_local int depth = 0;

int current_gpu() { return depth > 0 ? contexts[depth - 1] - 1 : NO_GPU; }

bool has_fault(const char* name) {
  const char* fault = getenv("EMULATOR_FAULT");
  return fault && !strcmp(fault, name);
}

void log(const std::string& what, int number) {
  const char* path = getenv("EMULATOR_LOG");
  FILE* file = path ? fopen(path, "a") : nullptr;
  if (file) fprintf(file, "%s %d\n", what.c_str(), number), fclose(file);
}

// The file's name, such as "/memfd:gpu1 (deleted)", says whose memory it is.
int owner_of(int file) {
  char name[64] = {};
  return readlink(("/proc/self/fd/" + std::to_string(file)).c_str(), name, sizeof name - 1) > 10 ? name[10] - '0' : NO_GPU;
}

int enqueue(Stream* stream, std::function<void()> work) {
  if (current_gpu() != stream->gpu) return INVALID_CONTEXT;
  std::lock_guard lock(mutex);
  stream->queue.push_back(std::move(work));
  return 0;
}

int run_everything() {
  std::lock_guard lock(mutex);
  for (Stream* stream : streams) stream->run_to(stream->queued());
  return 0;
}

template <class Value> Value argument(void** arguments, int index) {
  Value value;
  memcpy(&value, arguments[index], sizeof value);
  return value;
}

std::function<void()> find_kernel(const std::string& name, void** arguments) {
  const auto number = [&](int index) { return argument<u64>(arguments, index); };
  if (name.find("copy_") == 0) {
    const auto shape = argument<kernels::TableShape>(arguments, 0);
    const auto end = argument<kernels::Launch>(arguments, 1);
    if (name == "copy_bands") return std::bind(kernels::copy_bands, shape, end, (const u32*)number(2));
    const auto table = std::make_shared<kernels::InlineTable>(argument<kernels::InlineTable>(arguments, 2));
    return [=] { kernels::copy_few_bands(shape, end, *table); };
  }
  if (name == "compress_chunks" || name == "expand_chunks") {
    using namespace kernels::compression;
    return std::bind(name == "compress_chunks" ? compress_chunks : expand_chunks, argument<Chunks>(arguments, 0));
  }
  if (name == "fetch_table")
    return std::bind(kernels::fetch_table, (const u32*)number(0), (u32*)number(1), number(2));
  if (name == "sum_cells")
    return std::bind(kernels::sum_cells, (const u64*)number(0), (u32*)number(1), number(2), number(3), number(4),
                     number(5), number(6), number(7), number(8), number(9), number(10));
  if (name == "pass_gate") return std::bind(kernels::pass_gate, (u64*)number(0), (u64*)number(1), number(2), (u32*)number(3));
  if (name == "bump") return std::bind(kernels::bump, (u64*)number(0));
  return [] {};
}
}  // namespace

#define SUCCEEDS(call) \
  int call() { return 0; }

extern "C" {
SUCCEEDS(cuInit)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuModuleLoadData)
SUCCEEDS(cuLinkCreate_v2)
SUCCEEDS(cuLinkAddData_v2)
SUCCEEDS(cuLinkDestroy)
SUCCEEDS(cuMemSetAccess)
SUCCEEDS(cuMemUnmap)
SUCCEEDS(cuMemHostRegister_v2)
SUCCEEDS(cuMemHostUnregister)

int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDeviceGetCount(int* count) { return *count = GPUS, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetUuid_v2(char* uuid, int gpu) { return *uuid = gpu, 0; }
int cuDeviceGetPCIBusId(char* text, int len, int gpu) { return snprintf(text, len, "ffff:%02x:00.0", gpu), 0; }
int cuDeviceCanAccessPeer(int* can) { return *can = !has_fault("no-peer-access"), 0; }
int cuDeviceGetAttribute(int* value, int name) { return *value = name == ATTRIBUTE_MPS_ENABLED && has_fault("mps"), 0; }
int cuDevicePrimaryCtxRetain(intptr_t* context, int gpu) { return log("context", gpu), *context = gpu + 1, 0; }
int cuCtxGetCurrent(intptr_t* context) { return *context = current_gpu() + 1, 0; }
int cuCtxPushCurrent_v2(intptr_t context) { return contexts[depth++] = context, 0; }
int cuCtxPopCurrent_v2() { return depth--, 0; }
int cuLinkComplete(void*, const char** image, size_t* len) { return *image = "x", *len = 1, 0; }
int cuModuleUnload() { return run_everything(); }
int cuModuleGetFunction(std::string** function, void*, const char* name) { return *function = new std::string(name), 0; }

int cuLaunchKernel(std::string* name, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned, unsigned,
                   Stream* stream, void** arguments) {
  if (blocks == 0) return INVALID_VALUE;
  log(*name, blocks);
  if (*name == "sum_cells") threads = 1;
  const bool shuffles = name->find("_chunks") != std::string::npos;
  return enqueue(stream, [=, kernel = find_kernel(*name, arguments)] {
    using namespace kernels;
    gridDim.x = blocks;
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
      if (shuffles) warp::run_block(kernel, threads, threadIdx.x);
      else for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) kernel();
    }
  });
}

int cuMemcpyAsync(void* to, void* from, size_t len, Stream* stream) {
  return enqueue(stream, [=] { memcpy(to, from, len); });
}

int cuMemcpyBatchAsync_v2(void** to, void** from, size_t* len, size_t count, const u32* attributes, size_t* first,
                          size_t attribute_count, Stream* stream) {
  if (attribute_count != 1 || *first != 0 || attributes[0] != 1) return INVALID_VALUE;
  // A batch keeps no order.
  while (count--)
    if (const int status = cuMemcpyAsync(to[count], from[count], len[count], stream)) return status;
  return 0;
}

int cuMemsetD8Async(void* start, unsigned char byte, size_t len, Stream* stream) {
  return enqueue(stream, [=] { memset(start, byte, len); });
}

int cuStreamCreate(Stream** stream) {
  std::lock_guard lock(mutex);
  streams.insert(*stream = new Stream{current_gpu()});
  return 0;
}

int cuStreamCreateWithPriority(Stream** stream) { return cuStreamCreate(stream); }

int cuStreamSynchronize(Stream* stream) {
  std::lock_guard lock(mutex);
  return stream->run_to(stream->queued()), 0;
}

int cuStreamQuery(Stream* stream) {
  std::lock_guard lock(mutex);
  return stream->queue.empty() ? 0 : NOT_READY;
}

int cuEventCreate(Event** event) { return *event = new Event, 0; }
int cuEventDestroy_v2(Event* event) { return delete event, 0; }

int cuEventRecord(Event* event, Stream* stream) {
  if (current_gpu() != stream->gpu) return INVALID_CONTEXT;
  std::lock_guard lock(mutex);
  return *event = Event{stream, stream->queued()}, 0;
}

int cuEventQuery(Event* event) {
  std::lock_guard lock(mutex);
  if (++event->times_asked > 1) event->stream->run_to(event->position);
  // An event fires a little after the work before it, so a kernel's own announcement comes first.
  if (event->times_asked <= 2) return NOT_READY;
  for (Stream* waiter : std::exchange(event->waiters, {})) waiter->run_to(waiter->queued());
  return 0;
}

int cuStreamWaitEvent(Stream* stream, Event* event) {
  const int status = enqueue(stream, [first = event->stream, position = event->position] { first->run_to(position); });
  std::lock_guard lock(mutex);
  event->waiters.push_back(stream);
  return status;
}

// Memory is files, so that processes can share it. A handle is a descriptor.
int cuMemGetInfo_v2(size_t* free, size_t* total) { return *free = *total = size_t(8) << 30, 0; }
int cuMemGetAllocationGranularity(size_t* bytes) { return *bytes = 2 << 20, 0; }
int cuMemRelease(u64 file) { return close(file); }
int cuMemExportToShareableHandle(int* copy, u64 file) { return *copy = dup(file), 0; }
int cuMemImportFromShareableHandle(u64* copy, intptr_t file) { return *copy = dup(file), 0; }
int cuMemGetAllocationPropertiesFromHandle(u32* properties) { return properties[1] = 1, 0; }
int cuMemHostGetDevicePointer_v2(void** address, void* start) { return *address = start, 0; }

int cuMemCreate(u64* file, size_t len, const int* properties) {
  const int gpu = properties[3];
  return ftruncate(*file = memfd_create(("gpu" + std::to_string(gpu)).c_str(), MFD_CLOEXEC), len);
}

int cuPointerGetAttributes(unsigned, void*, int** values, u64 address) {
  std::lock_guard lock(mutex);
  const auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return INVALID_VALUE;
  return *values[0] = 2, *values[1] = owner_of(std::prev(after)->second.file), 0;
}

int cuMemAddressReserve(void** start, size_t len) {
  *start = mmap(nullptr, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *start == MAP_FAILED;
}

int cuMemMap(u64 start, size_t len, size_t, u64 file) {
  std::lock_guard lock(mutex);
  allocations[start] = {len, dup(file)};
  const int sharing = owner_of(file) != current_gpu() && has_fault("lost-writes") ? MAP_PRIVATE : MAP_SHARED;
  return mmap((void*)start, len, PROT_READ | PROT_WRITE, sharing | MAP_FIXED, file, 0) == MAP_FAILED;
}

int cuMemAddressFree(u64 start, size_t len) {
  std::lock_guard lock(mutex);
  for (auto at = allocations.lower_bound(start); at != allocations.end() && at->first < start + len;) {
    close(at->second.file);
    at = allocations.erase(at);
  }
  return munmap((void*)start, len);
}

int cuMemGetAddressRange_v2(u64* start, size_t* len, u64 address) {
  std::lock_guard lock(mutex);
  const auto found = std::prev(allocations.upper_bound(address));
  return *start = found->first, *len = found->second.len, 0;
}

int cuMemRetainAllocationHandle(u64* file, u64 start) {
  std::lock_guard lock(mutex);
  return *file = dup(allocations.at(start).file), 0;
}
}
