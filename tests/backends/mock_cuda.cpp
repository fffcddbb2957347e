// A mock of NVIDIA's driver with two GPUs. It prints what it is asked to do, one line a call, and runs nothing.
// It is compiled against the real cuda.h, so signatures, symbol versions, structs and constants are NVIDIA's.
#include <cuda.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#define REQUIRE(condition) \
  if (!(condition)) return fprintf(stderr, "mock: not %s\n", #condition), CUDA_ERROR_INVALID_VALUE

// Handles have bits above the 32nd, which shows up any that is passed as an int.
static CUcontext context_of(long device) { return CUcontext(0x7c00000000 + device); }
static const CUstream capturing_stream = CUstream(0x5100000000);
static thread_local CUcontext current;
static thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
static void* pinned;

struct CUfunc_st {
  CUcontext context;
  int dynamic_shared_limit;
};

template <class T>
static std::string join(const T* values, int count) {
  std::string text;
  for (int i = 0; i < count; ++i) text += (i ? "," : "") + std::to_string(values[i]);
  return text;
}

static int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

CUresult cuInit(unsigned) { return getenv("MOCK_NO_GPU") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = setting("MOCK_DRIVER", 13000), CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "invalid argument", CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice index) {
  return *context = context_of(index), CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) {
  return current ? (*device = current == context_of(1), CUDA_SUCCESS) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = setting("MOCK_SM", 90) / 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = setting("MOCK_SM", 90) % 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = 114 + device, CUDA_SUCCESS;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  REQUIRE(current);
  *status = stream == capturing_stream ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  REQUIRE(current && capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED);
  const bool is_cubin = !memcmp(image, "\177ELF", 4);
  REQUIRE(is_cubin || strstr((const char*)image, ".target sm_"));
  puts(is_cubin ? "load" : "load PTX");
  return *module = CUmodule(current), CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  REQUIRE(module == CUmodule(current) && !strcmp(name, "tiny"));
  return *function = new CUfunc_st{current, 48 * 1024}, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= 227 * 1024);
  return function->dynamic_shared_limit = value, CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int threads, size_t shared_bytes) {
  REQUIRE(function->context == current && int(shared_bytes) <= function->dynamic_shared_limit);
  return *blocks = std::min<size_t>(2048 / threads, 228 * 1024 / (shared_bytes + 1024)), CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* c, CUfunction function, void** parameters, void** extra) {
  REQUIRE(function->context == current && int(c->sharedMemBytes) <= function->dynamic_shared_limit && !extra);
  REQUIRE(capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL);
  printf("launch grid=%s block=%s shared=%u stream=%lx parameters=%s", join(&c->gridDimX, 3).c_str(),
         join(&c->blockDimX, 3).c_str(), c->sharedMemBytes, long(c->hStream), join((long*)parameters[0], 2).c_str());
  for (const CUlaunchAttribute* a = c->attrs; a < c->attrs + c->numAttrs; ++a) {
    if (a->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) printf(" cluster=%s", join(&a->value.clusterDim.x, 3).c_str());
    if (a->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION)
      printf(" overlaps=%d", a->value.programmaticStreamSerializationAllowed);
  }
  return puts(""), CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** memory, size_t size, unsigned flags) {
  REQUIRE(current && capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED && flags == CU_MEMHOSTALLOC_PORTABLE);
  puts("pin");
  return *memory = pinned = malloc(size), CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  REQUIRE(current && (stream != capturing_stream || from == pinned));
  printf("upload to=%llx stream=%lx %s\n", to, long(stream), join((const char*)from, size).c_str());
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  REQUIRE(current && flags == (CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING));
  return *event = CUevent(new CUstream), CUDA_SUCCESS;  // An event holds the stream that it was recorded on.
}
CUresult cuEventRecord(CUevent event, CUstream stream) { return *(CUstream*)event = stream, CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent event) { return delete (CUstream*)event, CUDA_SUCCESS; }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  REQUIRE(current && !flags && (stream == capturing_stream) == (*(CUstream*)event == capturing_stream));
  return printf("stream %lx waits for %lx\n", long(stream), *(long*)event), CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
  REQUIRE(current && capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED && *(CUstream*)event != capturing_stream);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL && address >> 40);
  return *(int*)value = address >> 41, CUDA_SUCCESS;  // GPU 0's memory starts at 1 << 40, and GPU 1's at 1 << 41.
}

static CUresult encode(const std::string& box, CUtensorMap* map, CUtensorMapDataType type, unsigned rank, void* address,
                       const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* steps,
                       CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                       CUtensorMapFloatOOBfill fill) {
  REQUIRE(current && long(map) % 64 == 0 && interleave == CU_TENSOR_MAP_INTERLEAVE_NONE);
  REQUIRE(promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_128B && fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  const char* name = type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32   ? "FP32"
                     : type == CU_TENSOR_MAP_DATA_TYPE_FLOAT16  ? "FP16"
                     : type == CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 ? "BF16"
                     : type == CU_TENSOR_MAP_DATA_TYPE_INT32    ? "INT32"
                     : type == CU_TENSOR_MAP_DATA_TYPE_UINT8    ? "bytes"
                                                                : "other";
  int width = swizzle == CU_TENSOR_MAP_SWIZZLE_128B  ? 128
              : swizzle == CU_TENSOR_MAP_SWIZZLE_64B ? 64
              : swizzle == CU_TENSOR_MAP_SWIZZLE_32B ? 32
                                                     : swizzle;
  printf("%s swizzle=%d at=%lx extents=%s strides=%s steps=%s %s\n", name, width, long(address),
         join(extents, rank).c_str(), join(strides, rank - 1).c_str(), join(steps, rank).c_str(), box.c_str());
  memset((void*)map, 0xff, sizeof *map);
  return memcpy((void*)map, &address, sizeof address), CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                                const cuuint32_t* steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  return encode("box=" + join(box, rank), map, type, rank, address, extents, strides, steps, interleave, swizzle,
                promotion, fill);
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                                 const cuuint64_t* extents, const cuuint64_t* strides, const int* lower,
                                 const int* upper, cuuint32_t channels, cuuint32_t pixels, const cuuint32_t* steps,
                                 CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                 CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  std::string box = "lower=" + join(lower, rank - 2) + " upper=" + join(upper, rank - 2) +
                    " channels=" + join(&channels, 1) + " pixels=" + join(&pixels, 1);
  return encode(box, map, type, rank, address, extents, strides, steps, interleave, swizzle, promotion, fill);
}
