/* A stand-in for NVML and libcuda, with one GPU and the fault that STAND_IN_FAULT names. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

static int has_fault(const char *name) {
    return getenv("STAND_IN_FAULT") && !strcmp(getenv("STAND_IN_FAULT"), name);
}

/* The real libraries create a missing device node, if they have the privilege. */
static void create_node(void) {
    if (getenv("STAND_IN_NODE")) mknod(getenv("STAND_IN_NODE"), S_IFCHR | 0600, makedev(120, 9));
}

int nvmlInit_v2(void) { create_node(); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *handle) { *handle = 1; return 0; }
int nvmlDeviceGetMinorNumber(uintptr_t handle, unsigned *minor) { *minor = 0; return 0; }
int nvmlDeviceGetTemperature(uintptr_t handle, int sensor, unsigned *celsius) { *celsius = 40; return 0; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strcpy(text, "550.163.01"); return 0; }

int nvmlDeviceGetUUID(uintptr_t handle, char *text, unsigned size) {
    strcpy(text, "GPU-2217bead-dbc4-46cb-8e81-973e0becd7b0");
    return 0;
}

int cuInit(unsigned flags) {
    create_node();
    printf("a library may print, and end without a new line");
    fflush(stdout);
    if (has_fault("hang")) sleep(60);
    if (has_fault("crash")) abort();
    if (getenv("STAND_IN_LOADS")) dlopen(getenv("STAND_IN_LOADS"), RTLD_NOW);
    return has_fault("init") ? 803 : 0;
}

int cuGetErrorName(int code, const char **name) {
    *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH";
    return 0;
}

int cuDeviceGetCount(int *count) { *count = !has_fault("blind"); return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }

/* Returns the UUID in CUDA_VISIBLE_DEVICES, which follows a GPU- or MIG- prefix. */
int cuDeviceGetUuid_v2(unsigned char *bytes, int device) {
    const char *text = getenv("CUDA_VISIBLE_DEVICES") + 4;
    for (int at = 0; at < 16; at++, text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", &bytes[at]);
    }
    bytes[0] += has_fault("other");
    return 0;
}
