// A stand-in for the driver's libnvidia-ml: four GPUs, of which GPU i is near CPU number MOCK_CPU_<i> alone.
#include <cstdio>
#include <cstdlib>
#include <string>

namespace {
constexpr int kSuccess = 0, kNotSupported = 3, kNoPermission = 4;
int gpus[] = {0, 1, 2, 3};
}  // namespace

extern "C" {
int nvmlInitWithFlags(unsigned) { return kSuccess; }
int nvmlShutdown() { return kSuccess; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = std::size(gpus);
  return kSuccess;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, int** gpu) {
  if (std::getenv(("MOCK_FORBIDDEN_" + std::to_string(index)).c_str())) return kNoPermission;
  *gpu = &gpus[index];
  return kSuccess;
}

int nvmlDeviceGetUUID(int* gpu, char* text, unsigned length) {
  std::snprintf(text, length, "GPU-ab%d0-cdef", *gpu);
  return kSuccess;
}

int nvmlDeviceGetName(int* gpu, char* text, unsigned length) {
  std::snprintf(text, length, "Model %d", std::getenv("MOCK_MIXED_MODELS") ? *gpu : 0);
  return kSuccess;
}

int nvmlDeviceGetCpuAffinity(int* gpu, unsigned words, unsigned long* mask) {
  const char* text = std::getenv(("MOCK_CPU_" + std::to_string(*gpu)).c_str());
  if (!text) return kNotSupported;
  unsigned cpu = std::atoi(text);
  if (cpu / 64 < words) mask[cpu / 64] = 1ul << cpu % 64;
  return kSuccess;
}
}
