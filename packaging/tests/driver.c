// A mock of NVIDIA's driver with one card, whose compute capability is MOCK_CARD, as in 86. It takes a model as
// far as being loaded, and runs nothing. build_mock_driver in common.sh adds the functions that do nothing.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SM_COUNT = 16, MAJOR = 75, MINOR = 76, INVALID_PTX = 218, NO_COMPILER = 221 };

int cuDriverGetVersion(int *version) { return *version = 12080, 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGetName(char *name) { return strcpy(name, "Mock"), 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return *free = *total = 1ull << 36, 0; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { return *blocks = 2, 0; }
int cuMemHostAlloc(void **memory, size_t size) { return !(*memory = calloc(1, size)); }
int cuMemHostGetDevicePointer_v2(void **mapped, void *memory) { return *mapped = memory, 0; }

int cuDeviceGetAttribute(int *value, int attribute) {
    int card = atoi(getenv("MOCK_CARD"));
    *value = attribute == MAJOR ? card / 10 : attribute == MINOR ? card % 10 : attribute == SM_COUNT ? 32 : 1;
    return 0;
}

int cuMemAlloc_v2(uint64_t *address, size_t size) {
    static _Atomic uint64_t next = 1ull << 40;
    return *address = (next += (size | 255) + 1) - (size | 255) - 1, 0;
}

// The real driver can crash if it is left to open its compiler amid several threads' loads.
static _Atomic int compiler_is_open;
int cuLinkCreate_v2(void) { return compiler_is_open = 1, 0; }

int cuLibraryLoadData(void **library, const char *ptx) {
    const char *target = strstr(ptx, ".target sm_");
    (void)library;
    if (!compiler_is_open) return NO_COMPILER;
    return target && atoi(target + strlen(".target sm_")) == atoi(getenv("MOCK_CARD")) ? 0 : INVALID_PTX;
}

int cuModuleLoadDataEx(void) { return INVALID_PTX; }
