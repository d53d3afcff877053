/* A libnvidia-ml.so.1 with two GPUs and almost no functions, for the dynamic loader to find. */
#include <stdint.h>
#include <stdio.h>

int nvmlInit_v2(void) {
    puts("a library may print, and that must not garble the worker's responses");
    return fflush(stdout);
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = 2;
    return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *handle) {
    *handle = index + 1;
    return 0;
}

int nvmlDeviceGetUUID(uintptr_t handle, char *text, unsigned size) {
    snprintf(text, size, "GPU-minimal-%u", (unsigned)handle - 1);
    return 0;
}
