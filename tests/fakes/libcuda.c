/* A fake CUDA driver that keeps device memory on the host, so that the real Python bindings run
   without a GPU. It verifies the argument and result types of tassel-edge's driver calls. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct { void *destination; const void *source; size_t size; } Copy;
typedef struct { Copy *graph; } Stream;
static __thread void *context_stack[16];
static __thread int depth;
#define CUDA_ERROR_INVALID_CONTEXT 201
#define IN_CONTEXT(work) if (!depth) return CUDA_ERROR_INVALID_CONTEXT; work; return 0

static int enqueue_copy(Copy copy, Stream *stream) {
    IN_CONTEXT(if (stream->graph) *stream->graph = copy; else memcpy(copy.destination, copy.source, copy.size));
}

int cuGetProcAddress_v2(const char *name, void **function, int version, long flags, int *status) {
    char versioned[128];
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    snprintf(versioned, sizeof versioned, "%s_v2", name);
    *function = dlsym(self, versioned) ?: dlsym(self, name);
    return 0;
}
int cuInit(unsigned flags) { return flags; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "Fake GPU"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = attribute == 75 ? 8 : 6; return 0; }
int cuDeviceComputeCapability(int *major, int *minor, int device) { *major = 8; *minor = 6; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = (void *)1; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
int cuCtxDetach(void *context) { IN_CONTEXT(--depth); }
int cuCtxPushCurrent_v2(void *context) { context_stack[depth++] = context; return 0; }
int cuCtxPopCurrent_v2(void **context) { IN_CONTEXT(*context = context_stack[--depth]); }
int cuMemAlloc_v2(void **address, size_t size) { IN_CONTEXT(*address = calloc(size, 1)); }
int cuMemHostAlloc(void **address, size_t size, unsigned flags) { IN_CONTEXT(*address = malloc(size)); }
int cuMemFree_v2(void *address) { IN_CONTEXT(free(address)); }
int cuMemFreeHost(void *address) { IN_CONTEXT(free(address)); }
int cuMemcpyHtoDAsync_v2(void *destination, void *source, size_t size, Stream *stream) { return enqueue_copy((Copy){destination, source, size}, stream); }
int cuMemcpyDtoHAsync_v2(void *destination, void *source, size_t size, Stream *stream) { return enqueue_copy((Copy){destination, source, size}, stream); }
int cuStreamCreate(Stream **stream, unsigned flags) { IN_CONTEXT(*stream = calloc(1, sizeof(Stream))); }
int cuStreamSynchronize(Stream *stream) { IN_CONTEXT(); }
int cuStreamDestroy_v2(Stream *stream) { IN_CONTEXT(free(stream)); }
int cuEventCreate(void **event, unsigned flags) { IN_CONTEXT(*event = malloc(1)); }
int cuEventRecord(void *event, Stream *stream) { IN_CONTEXT(); }
int cuEventElapsedTime(float *ms, void *start, void *end) { IN_CONTEXT(*ms = 0.25); }
int cuEventDestroy_v2(void *event) { IN_CONTEXT(free(event)); }
int cuStreamBeginCapture_v2(Stream *stream, int mode) { IN_CONTEXT(stream->graph = malloc(sizeof(Copy))); }
int cuStreamEndCapture(Stream *stream, Copy **graph) { IN_CONTEXT(*graph = stream->graph; stream->graph = 0); }
int cuGraphInstantiateWithFlags(Copy **executable, Copy *graph, long flags) { IN_CONTEXT(*executable = graph); }
int cuGraphLaunch(Copy *executable, Stream *stream) { return enqueue_copy(*executable, stream); }
int cuGraphExecDestroy(Copy *executable) { IN_CONTEXT(); }
int cuGraphDestroy(Copy *graph) { IN_CONTEXT(free(graph)); }
