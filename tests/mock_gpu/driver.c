// A mock CUDA driver, runtime and cuBLAS. Device memory is host memory, and kernels are counted but not run.
// driver.py adds every function that is not here, as one that reports success and does nothing.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define SUCCEED(declaration, ...) declaration { __VA_ARGS__; return 0; }

// Python reads and writes these. It can change the card before torch first asks about it.
struct {
  long launches, waits;
  long largest_copy;  // In bytes. Larger copies and fills are counted, and skipped.
  long major, minor, processors, shared_memory, memory;
  char name[64];
} mock = {.largest_copy = 1L << 62, .major = 9, .processors = 132, .shared_memory = 232448, .memory = 85029158912,
          .name = "NVIDIA H100 80GB HBM3 (mock)"};

// Kernels

static int launch(void) { __sync_fetch_and_add(&mock.launches, 1); return 0; }

void **__cudaRegisterFatBinary(void *binary) { static void *handle; return &handle; }
SUCCEED(int __cudaGetKernel(const void **kernel, const void *address), *kernel = address)
int __cudaLaunchKernel(void) { return launch(); }
cudaError_t cudaLaunchKernel(const void *f, dim3 g, dim3 b, void **a, size_t m, cudaStream_t s) { return launch(); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *c, const void *f, void **a) { return launch(); }
SUCCEED(cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *a, const void *f),
        int version = 10 * mock.major + mock.minor;
        *a = (struct cudaFuncAttributes){
            .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version})
SUCCEED(cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *n, const void *f, int b, size_t m), *n = 2)
SUCCEED(cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
            int *n, const void *f, int b, size_t m, unsigned flags), *n = 2)

#define PRODUCT(name) int name(void) { return launch(); }
PRODUCT(cublasGemmEx) PRODUCT(cublasSgemmEx) PRODUCT(cublasSgemm_v2) PRODUCT(cublasDgemm_v2) PRODUCT(cublasSgemv_v2)
PRODUCT(cublasGemmStridedBatchedEx) PRODUCT(cublasSgemmStridedBatched) PRODUCT(cublasSdot_v2) PRODUCT(cublasDotEx)
PRODUCT(cublasLtMatmul)
SUCCEED(int cublasCreate_v2(void **handle), *handle = malloc(1))
SUCCEED(int cublasLtCreate(void **handle), *handle = malloc(1))
SUCCEED(int cublasLtMatmulAlgoGetHeuristic(
            void *h, void *o, void *a, void *b, void *c, void *d, void *p, int n, void *r, int *found), *found = 1)

// The card

static __thread int current_device;

static int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return mock.major;
    case cudaDevAttrComputeCapabilityMinor: return mock.minor;
    case cudaDevAttrMultiProcessorCount: return mock.processors;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: case cudaDevAttrMaxBlockDimX: case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return mock.shared_memory;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int device) {
  *p = (struct cudaDeviceProp){
      .major = mock.major, .minor = mock.minor, .multiProcessorCount = mock.processors, .totalGlobalMem = mock.memory,
      .sharedMemPerBlockOptin = mock.shared_memory, .sharedMemPerMultiprocessor = mock.shared_memory,
      .sharedMemPerBlock = 49152, .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535}, .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536, .l2CacheSize = 50 << 20, .maxBlocksPerMultiProcessor = 32,
      .unifiedAddressing = 1};
  strcpy(p->name, mock.name);
  return 0;
}

SUCCEED(cudaError_t cudaDeviceGetAttribute(int *v, enum cudaDeviceAttr a, int device), *v = attribute(a))
SUCCEED(cudaError_t cudaGetDeviceCount(int *n), *n = 1)
SUCCEED(cudaError_t cudaGetDevice(int *device), *device = current_device)
SUCCEED(cudaError_t cudaSetDevice(int device), current_device = device)
SUCCEED(cudaError_t cudaDriverGetVersion(int *v), *v = CUDA_VERSION)
SUCCEED(cudaError_t cudaRuntimeGetVersion(int *v), *v = CUDA_VERSION)
SUCCEED(cudaError_t cudaMemGetInfo(size_t *free, size_t *total), *free = *total = mock.memory)
const char *cudaGetErrorString(cudaError_t error) { return "an error of the mock driver"; }

// Memory. A page that is never written takes none of the host's, so a model of any size fits.

static struct block { char *start; size_t size; enum cudaMemoryType type; } blocks[1 << 18];
static int block_count;

static int allocate(void **p, size_t size, enum cudaMemoryType type) {
  *p = mmap(0, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*p == MAP_FAILED) return cudaErrorMemoryAllocation;
  blocks[__sync_fetch_and_add(&block_count, 1)] = (struct block){*p, size + 1, type};
  return 0;
}

static struct block *block_of(const void *p) {
  for (int at = block_count - 1; at >= 0; at--)
    if ((size_t)((char *)p - blocks[at].start) < blocks[at].size) return blocks + at;
  return 0;
}

static int release(void *p) {
  struct block *block = block_of(p);
  if (block) munmap(p, block->size), block->size = 0;
  return 0;
}

static int copy(void *to, const void *from, size_t size) {
  if (size <= mock.largest_copy) memmove(to, from, size);
  return launch();
}

cudaError_t cudaMalloc(void **p, size_t size) { return allocate(p, size, cudaMemoryTypeDevice); }
cudaError_t cudaHostAlloc(void **p, size_t size, unsigned flags) { return allocate(p, size, cudaMemoryTypeHost); }
cudaError_t cudaFree(void *p) { return release(p); }
cudaError_t cudaFreeHost(void *p) { return release(p); }
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t n, enum cudaMemcpyKind k, cudaStream_t s) {
  return copy(to, from, n);
}
cudaError_t cudaMemcpy(void *to, const void *from, size_t n, enum cudaMemcpyKind k) {
  mock.waits++;
  return copy(to, from, n);
}
cudaError_t cudaMemsetAsync(void *p, int value, size_t size, cudaStream_t s) {
  if (size <= mock.largest_copy) memset(p, value, size);
  return launch();
}
SUCCEED(cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *a, const void *p),
        *a = (struct cudaPointerAttributes){.type = block_of(p) ? block_of(p)->type : 0, .device = current_device})

// Streams and events

SUCCEED(cudaError_t cudaStreamSynchronize(cudaStream_t s), mock.waits++)
SUCCEED(cudaError_t cudaDeviceSynchronize(void), mock.waits++)
SUCCEED(cudaError_t cudaEventSynchronize(cudaEvent_t e), mock.waits++)
SUCCEED(cudaError_t cudaEventCreateWithFlags(cudaEvent_t *e, unsigned flags), *e = malloc(1))
SUCCEED(cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t a, cudaEvent_t b), *ms = 1)
SUCCEED(cudaError_t cudaStreamCreateWithPriority(cudaStream_t *s, unsigned flags, int priority), *s = malloc(1))
SUCCEED(cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest), *least = 0, *greatest = -5)
SUCCEED(cudaError_t cudaStreamIsCapturing(cudaStream_t s, enum cudaStreamCaptureStatus *status), *status = 0)
SUCCEED(cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, enum cudaStreamCaptureStatus *status,
            unsigned long long *id, cudaGraph_t *g, const cudaGraphNode_t **n, const cudaGraphEdgeData **e, size_t *k),
        *status = 0)
SUCCEED(cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **f, unsigned version,
            unsigned long long flags, enum cudaDriverEntryPointQueryResult *result),
        *f = dlsym(RTLD_DEFAULT, name); if (result) *result = !*f)

// The driver's own interface, which Triton uses

SUCCEED(CUresult cuDriverGetVersion(int *v), *v = CUDA_VERSION)
SUCCEED(CUresult cuDeviceGet(CUdevice *device, int number), *device = number)
SUCCEED(CUresult cuCtxGetDevice(CUdevice *device), *device = current_device)
SUCCEED(CUresult cuCtxGetCurrent(CUcontext *context), *context = (void *)1)
SUCCEED(CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active), *flags = 0, *active = 1)
SUCCEED(CUresult cuDeviceGetAttribute(int *v, CUdevice_attribute a, CUdevice device), *v = attribute(a))
SUCCEED(CUresult cuModuleLoadData(CUmodule *module, const void *image), *module = (void *)1)
SUCCEED(CUresult cuModuleLoad(CUmodule *module, const char *path), *module = (void *)1)
SUCCEED(CUresult cuModuleGetFunction(CUfunction *f, CUmodule module, const char *name), *f = (void *)1)
SUCCEED(CUresult cuFuncGetAttribute(int *v, CUfunction_attribute a, CUfunction f),
        *v = a == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : a == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0)
SUCCEED(CUresult cuPointerGetAttribute(void *v, CUpointer_attribute a, CUdeviceptr p), *(CUdeviceptr *)v = p)
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **a, void **e) { return launch(); }
CUresult cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                        unsigned memory, CUstream s, void **a, void **e) { return launch(); }
