// A Vulkan driver that is lavapipe with only ADAPTER_MIB of memory. lavapipe itself never refuses an allocation.
// It still reports all of the host's memory, as a GPU does whose memory another program has just taken.
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

// The little of vulkan.h that is needed.
enum { SUCCESS = 0, OUT_OF_DEVICE_MEMORY = -2 };
typedef struct {
    int32_t type;
    const void *next;
    uint64_t bytes;
} AllocateInfo;
typedef void *(*Lookup)(void *owner, const char *name);

static Lookup real_device_function;
static int32_t (*real_allocate)(void *, const AllocateInfo *, const void *, uint64_t *);
static void (*real_free)(void *, uint64_t, const void *);

// A slot with no bytes is empty.
enum { SLOTS = 4096 };
static struct {
    uint64_t memory;
    uint64_t bytes;
} held[SLOTS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int32_t allocate(void *device, const AllocateInfo *info, const void *callbacks, uint64_t *memory) {
    pthread_mutex_lock(&lock);
    uint64_t total = info->bytes;
    int empty = -1;
    for (int slot = 0; slot < SLOTS; slot++) {
        total += held[slot].bytes;
        if (held[slot].bytes == 0) empty = slot;
    }
    int fits = empty >= 0 && total <= (uint64_t)ADAPTER_MIB << 20;
    int32_t result = fits ? real_allocate(device, info, callbacks, memory) : OUT_OF_DEVICE_MEMORY;
    if (result == SUCCESS) {
        held[empty].memory = *memory;
        held[empty].bytes = info->bytes;
    }
    pthread_mutex_unlock(&lock);
    return result;
}

static void free_memory(void *device, uint64_t memory, const void *callbacks) {
    pthread_mutex_lock(&lock);
    for (int slot = 0; slot < SLOTS; slot++) {
        if (held[slot].memory == memory) held[slot].bytes = 0;
    }
    real_free(device, memory, callbacks);
    pthread_mutex_unlock(&lock);
}

static void *device_function(void *device, const char *name) {
    void *real = real_device_function(device, name);
    if (strcmp(name, "vkAllocateMemory") == 0) {
        real_allocate = real;
        return allocate;
    }
    if (strcmp(name, "vkFreeMemory") == 0) {
        real_free = real;
        return free_memory;
    }
    return real;
}

static void *of_lavapipe(const char *name) {
    return dlsym(dlopen(LAVAPIPE, RTLD_NOW), name);
}

int32_t vk_icdNegotiateLoaderICDInterfaceVersion(uint32_t *version) {
    int32_t (*real)(uint32_t *) = of_lavapipe(__func__);
    return real(version);
}

void *vk_icdGetInstanceProcAddr(void *instance, const char *name) {
    Lookup instance_function = of_lavapipe(__func__);
    void *real = instance_function(instance, name);
    if (real && strcmp(name, "vkGetDeviceProcAddr") == 0) {
        real_device_function = real;
        return device_function;
    }
    return real;
}
