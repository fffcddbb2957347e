// A stand-in for libamdhip64 with two GPUs whose memory is the host's: enough for the real CuPy-ROCm wheel.
// Launches and ckbuilder's uploads go to callbacks in standin.py. Calls that are not here get stubs that fail.
#include <cstdlib>
#include <cstring>
#include <map>

namespace {
constexpr int invalid_value = 1, out_of_memory = 2, invalid_handle = 400;

struct Stream { int device; bool capturing; };
struct Event { Stream* stream; };
struct Module { int device; const char* image; };
struct Function { Module* module; char* name; };
struct Allocation { size_t size; int device; };  // The device is -1 for pinned memory.

thread_local int current_device, capture_mode;
std::map<const char*, Allocation> allocations;

int allocate(void** pointer, size_t size, int device) {
  if (size >> 32 || posix_memalign(pointer, 256, size)) return out_of_memory;
  memset(*pointer, 0xff, size);  // NaN in every float type but FNUZ: an output left unwritten shows.
  allocations[(char*)*pointer] = {size, device};
  return 0;
}

const Allocation* find(const void* pointer) {
  auto after = allocations.upper_bound((const char*)pointer);
  if (after == allocations.begin()) return nullptr;
  --after;
  return (const char*)pointer < after->first + after->second.size ? &after->second : nullptr;
}

bool is_foreign(Stream* stream) { return stream && stream->device != current_device; }
}  // namespace

extern "C" {
int (*standin_launch)(const char* image, const char* name, const unsigned* shape, Stream*, int device, void* argument);
int (*standin_upload)(void* to, const void* from, size_t size, Stream*);
int (*standin_wait)(Stream* waiting, Stream* awaited);
int (*standin_synchronize)(Stream* awaited);

int hipGetDeviceCount(int* count) { return *count = 2, 0; }
int hipGetDevice(int* device) { return *device = current_device, 0; }
int hipSetDevice(int device) { return device == 0 || device == 1 ? (current_device = device, 0) : invalid_value; }
int hipDriverGetVersion(int* version) { return *version = 70051831, 0; }
int hipRuntimeGetVersion(int* version) { return hipDriverGetVersion(version); }
int hipDeviceSynchronize() { return 0; }
int hipGetLastError() { return 0; }
const char* hipGetErrorString(int status) { return status == out_of_memory ? "out of memory" : "stand-in refused"; }
const char* hipGetErrorName(int status) { return hipGetErrorString(status); }

int hipGetDevicePropertiesR0600(char* properties, int device) {
  memset(properties, 0, 1472);
  *(size_t*)(properties + 296) = 65536;            // sharedMemPerBlock
  *(int*)(properties + 308) = device ? 32 : 64;    // warpSize
  *(int*)(properties + 388) = device ? 42 : 228;   // multiProcessorCount
  strcpy(properties + 1160, device ? "gfx1100" : "gfx942:sramecc+:xnack-");
  return 0;
}

int hipMemGetInfo(size_t* free, size_t* total) { return *free = *total = 1ul << 32, 0; }
int hipMalloc(void** pointer, size_t size) { return allocate(pointer, size, current_device); }
int hipHostMalloc(void** pointer, size_t size, unsigned) { return allocate(pointer, size, -1); }
int hipFree(void* pointer) { return allocations.erase((char*)pointer), free(pointer), 0; }
int hipHostFree(void* pointer) { return hipFree(pointer); }
int hipMemcpy(void* to, const void* from, size_t size, int) { return memmove(to, from, size), 0; }
int hipMemcpyAsync(void* to, const void* from, size_t size, int kind, Stream*) {
  return hipMemcpy(to, from, size, kind);
}
int hipMemset(void* to, int value, size_t size) { return memset(to, value, size), 0; }
int hipMemsetAsync(void* to, int value, size_t size, Stream*) { return hipMemset(to, value, size); }

int hipPointerGetAttributes(int* attributes, const void* pointer) {
  const Allocation* allocation = find(pointer);
  memset(attributes, 0, 32);
  if (allocation) attributes[0] = allocation->device < 0 ? 1 : 2, attributes[1] = allocation->device > 0;
  return 0;
}

int hipPointerGetAttribute(int* value, int attribute, const void* pointer) {
  const Allocation* allocation = find(pointer);
  return attribute == 9 && allocation ? (*value = allocation->device, 0) : invalid_value;  // The device's ordinal.
}

int hipMemcpyHtoDAsync(void* to, const void* from, size_t size, Stream* stream) {
  const Allocation* allocation = find(to);
  if (!allocation || allocation->device != current_device || allocation != find((char*)to + size - 1))
    return invalid_value;
  if (stream && stream->capturing && !find(from)) return invalid_value;  // A graph needs pinned memory.
  return is_foreign(stream) ? invalid_handle : standin_upload(to, from, size, stream);
}

int hipStreamCreate(Stream** stream) { return *stream = new Stream{current_device, false}, 0; }
int hipStreamCreateWithFlags(Stream** stream, unsigned) { return hipStreamCreate(stream); }
int hipStreamCreateWithPriority(Stream** stream, unsigned, int) { return hipStreamCreate(stream); }
int hipStreamDestroy(Stream* stream) { return delete stream, 0; }
int hipStreamSynchronize(Stream*) { return 0; }
int hipGetStreamDeviceId(Stream* stream) { return stream ? stream->device : current_device; }
int hipStreamBeginCapture(Stream* stream, int) { return stream->capturing = true, 0; }
int hipStreamEndCapture(Stream* stream, void**) { return stream->capturing = false, 0; }
int hipStreamIsCapturing(Stream* stream, int* status) { return *status = stream && stream->capturing, 0; }
int hipThreadExchangeStreamCaptureMode(int* mode) { return std::swap(*mode, capture_mode), 0; }

int hipEventCreateWithFlags(Event** event, unsigned) { return *event = new Event{}, 0; }
int hipEventDestroy(Event* event) { return delete event, 0; }
int hipEventRecord(Event* event, Stream* stream) { return event->stream = stream, 0; }
int hipEventQuery(Event*) { return 0; }
int hipEventSynchronize(Event* event) { return standin_synchronize ? standin_synchronize(event->stream) : 0; }
int hipStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  return standin_wait ? standin_wait(stream, event->stream) : 0;
}

// Like the real runtime, these keep the caller's image, and tie a module to the device that was current.
int hipModuleLoadData(Module** module, const char* image) { return *module = new Module{current_device, image}, 0; }
int hipModuleGetFunction(Function** function, Module* module, const char* name) {
  if (module->device != current_device) abort();
  return *function = new Function{module, strdup(name)}, 0;
}

int hipModuleLaunchKernel(Function* function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                          unsigned bz, unsigned lds, Stream* stream, void** arguments, void** extra) {
  if (function->module->device != current_device || is_foreign(stream) || extra) return invalid_handle;
  const unsigned shape[] = {gx, gy, gz, bx, by, bz, lds};
  return standin_launch(function->module->image, function->name, shape, stream, current_device, arguments[0]);
}
}
