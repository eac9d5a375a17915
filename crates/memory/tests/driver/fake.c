// A libcuda with only the calls of CUDA 12.0 that the tests reach. Its GPUs run nothing, but can be said to be busy.
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

// Each GPU's way. On the others, as on a real one, both unloading a module and freeing memory wait.
enum { ONLY_FREEING_WAITS = 0, NOTHING_WAITS = 1, UNKNOWN_CODES = 2, GPUS = 8 };
enum { NOT_READY = 600, UNKNOWN = 31337 };

static atomic_int engine_is_busy[GPUS], kernel_is_queued[GPUS];
// A context is its GPU's ordinal plus one, plus GPUS if it is not the primary one.
static _Thread_local intptr_t contexts[16];
static _Thread_local int depth;

static int current(void) { return (contexts[depth] - 1) % GPUS; }

static int drain(void) {
  while (engine_is_busy[current()]) usleep(100);
  kernel_is_queued[current()] = 0;
  return 0;
}

void set_busy(int gpu, int busy) { engine_is_busy[gpu] = busy; }
void enter_other_context(int gpu) { contexts[depth] = gpu + 1 + GPUS; }

int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { *version = 12000; return 0; }
int cuGetErrorName(int code, const char **name) { *name = NULL; return 1; }
int cuDeviceGetCount(int *count) { *count = GPUS; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) { memset(uuid, device, 16); return 0; }
int cuDevicePrimaryCtxRetain(intptr_t *context, int device) { *context = device + 1; return 0; }
int cuCtxPushCurrent_v2(intptr_t context) { contexts[++depth] = context; return 0; }
int cuCtxPopCurrent_v2(intptr_t *context) { *context = contexts[depth--]; return 0; }
int cuCtxGetCurrent(intptr_t *context) { *context = contexts[depth]; return 0; }
int cuCtxGetDevice(int *device) { *device = current(); return 0; }
int cuThreadExchangeStreamCaptureMode(int *mode) { *mode = UNKNOWN; return 0; }

int cuLinkCreate_v2(void) { return 0; }
int cuLinkAddData_v2(void) { return 0; }
int cuLinkComplete(void *link, const char **image, size_t *len) { *image = "x"; *len = 1; return 0; }
int cuLinkDestroy(void) { return 0; }
int cuModuleLoadData(void) { return 0; }
int cuModuleGetFunction(void) { return 0; }
int cuModuleUnload(void) { return current() == ONLY_FREEING_WAITS || current() == NOTHING_WAITS ? 0 : drain(); }
int cuLaunchKernel(void) { kernel_is_queued[current()] = 1; return 0; }
int cuStreamCreate(void) { return 0; }
int cuStreamQuery(void) { return kernel_is_queued[current()] ? NOT_READY : 0; }

int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = 1 << 30; return current() == UNKNOWN_CODES ? UNKNOWN : 0; }
int cuMemAlloc_v2(uint64_t *start) { *start = 4096; return 0; }
int cuCtxSynchronize(void) { return drain(); }
int cuMemFree_v2(void) { return current() == NOTHING_WAITS ? 0 : drain(); }
int cuPointerGetAttributes(unsigned count, void *names, int **values) { *values[0] = 2; *values[1] = current(); return 0; }
