// A mock of NVIDIA's driver with one card, whose compute capability is MOCK_CARD, as in 86. It takes a model as
// far as being loaded, and counts launches but runs none. Its users add the functions that do nothing.
//
// MOCK_FREE is the card's free memory in bytes, and MOCK_REFUSES names one thing that it refuses. With
// MOCK_REPORTS it prints its counts at exit.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SM_COUNT = 16, MAJOR = 75, MINOR = 76, HAS_COOPERATIVE_LAUNCH = 95 };
enum { INVALID_PTX = 218, NO_COMPILER = 221, COMPILER_IS_OFF = 223, NOT_SUPPORTED = 801 };
enum { COOPERATIVE = 2 };

static _Atomic uint64_t allocated;
static _Atomic int is_in_use, replays, cooperative_launches;

static int refuses(const char *what) { return getenv("MOCK_REFUSES") && !strcmp(getenv("MOCK_REFUSES"), what); }

__attribute__((destructor)) static void report(void) {
    if (is_in_use && getenv("MOCK_REPORTS"))
        printf("graphs %d, cooperative %d\n", replays > 0, cooperative_launches > 0);
}

int cuDriverGetVersion(int *version) { return is_in_use = 1, *version = 12080, 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGetName(char *name) { return strcpy(name, "Mock"), 0; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { return *blocks = 2, 0; }
int cuMemHostAlloc(void **memory, size_t size) { return !(*memory = calloc(1, size)); }
int cuMemHostGetDevicePointer_v2(void **mapped, void *memory) { return *mapped = memory, 0; }

int cuDeviceGetAttribute(int *value, int attribute) {
    int card = atoi(getenv("MOCK_CARD"));
    *value = attribute == MAJOR ? card / 10 : attribute == MINOR ? card % 10 : attribute == SM_COUNT ? 32 : 1;
    if (attribute == HAS_COOPERATIVE_LAUNCH && refuses("cooperative attribute")) *value = 0;
    return 0;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    *total = getenv("MOCK_FREE") ? strtoull(getenv("MOCK_FREE"), NULL, 10) : 1ull << 36;
    return *free = *total - allocated, 0;
}

int cuMemAlloc_v2(uint64_t *address, size_t size) {
    size = (size + 255) / 256 * 256;
    return *address = (1ull << 40) + (allocated += size) - size, 0;
}

static int launch_cooperatively(int count) {
    if (refuses("cooperative attribute") || refuses("cooperative launch")) return NOT_SUPPORTED;
    return cooperative_launches += count, 0;
}

struct launch {
    unsigned grid[3], block[3], shared_bytes;
    void *stream;
    const int *attributes;
    unsigned attribute_count;
};

// A launch with no parameters only asks whether it is allowed.
int cuLaunchKernelEx(const struct launch *launch, void *kernel, void **parameters) {
    (void)kernel;
    return launch->attribute_count && *launch->attributes == COOPERATIVE ? launch_cooperatively(!!parameters) : 0;
}

int cuGraphKernelNodeSetAttribute(void) { return refuses("cooperative node") ? NOT_SUPPORTED : launch_cooperatively(1); }
int cuGraphCreate(void) { return refuses("graph") ? NOT_SUPPORTED : 0; }
int cuGraphInstantiateWithFlags(void) { return refuses("graph instance") ? NOT_SUPPORTED : 0; }
int cuGraphLaunch(void) { return refuses("graph launch") ? NOT_SUPPORTED : (replays++, 0); }

// The real driver can crash if it is left to open its compiler amid several threads' loads.
static _Atomic int compiler_is_open;
int cuLinkCreate_v2(void) { return refuses("compiler") ? NO_COMPILER : (compiler_is_open = 1, 0); }

int cuLibraryLoadData(void **library, const char *ptx) {
    const char *target = strstr(ptx, ".target sm_");
    (void)library;
    if (!compiler_is_open) return NO_COMPILER;
    if (refuses("ptx")) return COMPILER_IS_OFF;
    return target && atoi(target + strlen(".target sm_")) == atoi(getenv("MOCK_CARD")) ? 0 : INVALID_PTX;
}

int cuModuleLoadDataEx(void) { return INVALID_PTX; }
