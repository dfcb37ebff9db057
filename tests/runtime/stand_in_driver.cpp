// A stand-in for libcuda and libnvidia-ml, for machines that one real GPU cannot show. It is a driver from before 550,
// with no cuFuncGetParamInfo. The environment describes the machine:
//
//   STAND_IN_LINKS    a row of letters for each GPU: N for NVLink, P for a switch, S for one socket, X for two, and
//                     - for no peer access. The rows are separated by spaces
//   STAND_IN_VISIBLE  how many of the GPUs CUDA shows. With STAND_IN_CGROUP, NVML may not open the others either
//   STAND_IN_MIG      the GPUs are slices of one
//   STAND_IN_SM, STAND_IN_VERSION
//
// It prints each context that is opened, each module that is loaded, and each launch.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

namespace {
int number(const char* name, int otherwise) { return std::getenv(name) ? std::atoi(std::getenv(name)) : otherwise; }
int gpus() { return std::strcspn(std::getenv("STAND_IN_LINKS"), " "); }
int visible() { return number("STAND_IN_VISIBLE", gpus()); }
char link(long from, long to) { return std::getenv("STAND_IN_LINKS")[from * (gpus() + 1) + to]; }
int at_bus(const char* bus_id) { return std::strtol(bus_id + 5, nullptr, 16); }
int say(const char* what, long value) { return std::printf("%s %ld\n", what, value), std::fflush(stdout); }
thread_local std::vector<long> contexts;
}  // namespace

extern "C" {
int cuGetProcAddress_v2(const char* name, void** function, int, unsigned long long, int* found) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  if (found) *found = !*function;
  return 0;
}

int cuInit(unsigned) { return 0; }
int cuGetExportTable(void**, const void*) { return 801; }  // NVRTC asks for the driver's cache
int cuDriverGetVersion(int* version) { return *version = number("STAND_IN_VERSION", 12020), 0; }
int cuGetErrorName(int, const char** name) { return *name = "CUDA_ERROR_INVALID_DEVICE", 0; }
int cuDeviceGetCount(int* count) { return *count = visible(), 0; }
int cuDeviceGetName(char* name, int length, int) { return std::snprintf(name, length, "Stand-in"), 0; }
int cuDeviceTotalMem(size_t* bytes, int) { return *bytes = 1 << 30, 0; }
int cuDeviceGetUuid_v2(char* uuid, int gpu) { return std::memset(uuid, gpu, 16), 0; }
int cuDeviceGetUuid(char* uuid, int gpu) { return cuDeviceGetUuid_v2(uuid, number("STAND_IN_MIG", 0) ? 0 : gpu); }
int cuDeviceGetPCIBusId(char* text, int length, int gpu) {
  return std::snprintf(text, length, "0000:%02X:00.0", number("STAND_IN_MIG", 0) ? 0 : gpu), 0;
}
int cuDeviceGetByPCIBusId(int* gpu, const char* bus_id) { return (*gpu = at_bus(bus_id)) < visible() ? 0 : 101; }
int cuDeviceCanAccessPeer(int* can, int from, int to) { return *can = link(from, to) != '-', 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  int sm = number("STAND_IN_SM", 90);
  return *value = attribute == 75 ? sm / 10 : attribute == 76 ? sm % 10 : 100, 0;
}

int cuDevicePrimaryCtxRetain(long* context, int gpu) { return *context = gpu + 1, say("context", gpu); }
int cuThreadExchangeStreamCaptureMode(int*) { return 0; }
int cuCtxPushCurrent(long context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent(long* context) { return *context = contexts.back(), contexts.pop_back(), 0; }
int cuCtxGetDevice(int* gpu) { return contexts.empty() ? 201 : (*gpu = contexts.back() - 1, 0); }
int cuModuleLoadData(long* module, const char* image) {
  const char* target = image[0] == '\x7f' ? nullptr : std::strstr(image, ".target sm_");
  return *module = 1, target ? say("ptx", std::atoi(target + 11)) : say("cubin on", contexts.back() - 1);
}
int cuModuleGetFunction(long* function, long, const char*) { return *function = 1, 0; }
int cuLaunchKernelEx(const unsigned* grid, long, const long** parameters, void**) { return say("blocks", *grid), say("with", **parameters); }
int cuCtxPushCurrent_v2(long context) { return cuCtxPushCurrent(context); }
int cuCtxPopCurrent_v2(long* context) { return cuCtxPopCurrent(context); }

int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char* bus_id, long* gpu) {
  *gpu = at_bus(bus_id);
  return *gpu >= visible() && number("STAND_IN_CGROUP", 0) ? 4 : 0;
}
int nvmlDeviceGetP2PStatus(long from, long to, int ability, int* status) {
  return *status = (ability == 2 ? link(from, to) == 'N' : link(from, to) != '-') ? 0 : 5, 0;
}
int nvmlDeviceGetTopologyCommonAncestor(long from, long to, int* level) {
  return *level = link(from, to) == 'P' ? 10 : link(from, to) == 'X' ? 50 : 40, 0;
}
}
