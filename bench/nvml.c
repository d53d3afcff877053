/* A libnvidia-ml.so.1 for any plugin to load. It has BENCH_GPUS identical GPUs and instant calls. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SUCCESS, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, TIMEOUT = 10 };
enum { SAME_NUMA_NODE = 40, SAME_SYSTEM = 50 };
#define UUID "GPU-00000000-0000-4000-8000-%012u"

typedef uintptr_t Device; /* A handle is the GPU's index plus one. */
struct Pci {
    char legacy_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char id[32];
};

#define DOES_NOTHING(name) int name() { return SUCCESS; }
#define UNSUPPORTED(name) int name() { return NOT_SUPPORTED; }
#define READS(name, type, value) int name(Device gpu, type *out) { *out = (value); return SUCCESS; }
#define READS_ONE_OF(name, value) \
    int name(Device gpu, unsigned which, unsigned *out) { *out = (value); return SUCCESS; }
#define WRITES(...) snprintf(text, size, __VA_ARGS__); return SUCCESS

#define UNCOUNTED __attribute__((no_instrument_function))

/* The number of calls so far, which the benchmark reads from the file BENCH_CALLS. */
static uint64_t *calls;

UNCOUNTED __attribute__((constructor)) static void share_calls(void) {
    int file = open(getenv("BENCH_CALLS"), O_RDWR);
    calls = mmap(NULL, sizeof *calls, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (calls == MAP_FAILED) perror("BENCH_CALLS"), exit(1);
    close(file);
}

/* With -finstrument-functions, every other function calls this first. */
UNCOUNTED __attribute__((visibility("hidden")))
void __cyg_profile_func_enter(void *function, void *caller) { ++*calls; }

UNCOUNTED static unsigned count(void) { return atoi(getenv("BENCH_GPUS")); }

DOES_NOTHING(nvmlInit_v2)
DOES_NOTHING(nvmlInitWithFlags)
DOES_NOTHING(nvmlShutdown)
DOES_NOTHING(nvmlDeviceRegisterEvents)
DOES_NOTHING(nvmlEventSetFree)
UNSUPPORTED(nvmlDeviceGetMigMode)
UNSUPPORTED(nvmlDeviceGetNvLinkState)
UNSUPPORTED(nvmlDeviceGetGpuFabricInfo)
READS(nvmlDeviceGetIndex, unsigned, gpu - 1)
READS(nvmlDeviceGetMinorNumber, unsigned, gpu - 1)
READS(nvmlDeviceIsMigDeviceHandle, unsigned, 0)
READS(nvmlDeviceGetArchitecture, unsigned, 9)
READS(nvmlDeviceGetPowerUsage, unsigned, 70000 + rand() % 5000)
READS(nvmlDeviceGetPersistenceMode, unsigned, 1)
READS(nvmlDeviceGetCurrPcieLinkWidth, unsigned, 16)
READS(nvmlDeviceGetCurrPcieLinkGeneration, unsigned, 5)
READS(nvmlDeviceGetTotalEnergyConsumption, uint64_t, 1000000)
READS(nvmlDeviceGetSupportedEventTypes, uint64_t, 0xb)
READS_ONE_OF(nvmlDeviceGetTemperature, 30 + rand() % 3)
READS_ONE_OF(nvmlDeviceGetClockInfo, 1980)

const char *nvmlErrorString(int code) { return "an error of the stand-in"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { WRITES("550.163.01"); }
int nvmlSystemGetCudaDriverVersion(int *out) { *out = 12040; return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = count(); return SUCCESS; }
int nvmlDeviceGetName(Device gpu, char *text, unsigned size) { WRITES("NVIDIA H100 80GB HBM3"); }
int nvmlDeviceGetUUID(Device gpu, char *text, unsigned size) { WRITES(UUID, (unsigned)gpu); }
int nvmlEventSetCreate(uintptr_t *out) { *out = 1; return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *out) {
    *out = index + 1;
    return index < count() ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Device *out) {
    *out = atoi(strrchr(uuid, '-') + 1);
    return SUCCESS;
}

int nvmlDeviceGetPciInfo_v3(Device gpu, struct Pci *out) {
    *out = (struct Pci){.bus = 0x80 + gpu, .device_id = 0x233010de};
    snprintf(out->id, sizeof out->id, "00000000:%02X:00.0", out->bus);
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Device gpu, uint64_t total_free_used[3]) {
    total_free_used[0] = total_free_used[1] = 80ULL << 30;
    total_free_used[2] = 0;
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(Device gpu, unsigned gpu_memory[2]) {
    gpu_memory[0] = gpu_memory[1] = rand() % 100;
    return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(Device gpu, int *major, int *minor) {
    *major = 9, *minor = 0;
    return SUCCESS;
}

int nvmlDeviceGetTopologyCommonAncestor(Device one, Device other, unsigned *out) {
    *out = (one > count() / 2) == (other > count() / 2) ? SAME_NUMA_NODE : SAME_SYSTEM;
    return SUCCESS;
}

int nvmlEventSetWait_v2(uintptr_t set, void *event, unsigned milliseconds) {
    usleep(1000 * milliseconds);
    return TIMEOUT;
}
