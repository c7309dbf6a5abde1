// Interposes on the OpenCL loader, to fake device properties, poison new buffers and inject faults.
// Functions that it does not define come from the loader, to which it is linked.
//
// SHIM_<hex> in the environment overrides the result of that device query, and SHIM_CRASH aborts at the first call.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
enum { EXTENSIONS = 0x1030, COPY_HOST_POINTER = 1 << 5, OUT_OF_RESOURCES = -5, ALLOCATION_FAILURE = -4 };

// The launch, the buffer or the event that finds its counter at 1 fails.
int launches_left, buffers_left, events_left;
int buffers, sources, largest_group;
int unflushed, max_unflushed;  // launches since the last flush

int clGetPlatformIDs(uint32_t size, void** platforms, uint32_t* count) {
  if (getenv("SHIM_CRASH")) abort();
  return REAL(clGetPlatformIDs)(size, platforms, count);
}

int clGetDeviceInfo(void* device, uint32_t what, size_t size, void* value, size_t* written) {
  char name[16];
  snprintf(name, sizeof name, "SHIM_%x", what);
  const char* text = getenv(name);
  if (!text) return REAL(clGetDeviceInfo)(device, what, size, value, written);
  const uint64_t number = strtoull(text, NULL, 0);
  if (written) *written = strlen(text) + 1;
  if (value) memcpy(value, what == EXTENSIONS ? (const void*)text : &number, size);
  return 0;
}

void* clCreateBuffer(void* context, uint64_t flags, size_t size, void* host, int* status) {
  if (buffers_left && --buffers_left == 0) return *status = ALLOCATION_FAILURE, NULL;
  void* nans = memset(host ? host : malloc(size), 0xff, size);
  void* buffer = REAL(clCreateBuffer)(context, host ? flags : flags | COPY_HOST_POINTER, size, nans, status);
  if (!host) free(nans);
  buffers += buffer != NULL;
  return buffer;
}

int clReleaseMemObject(void* buffer) {
  --buffers;
  return REAL(clReleaseMemObject)(buffer);
}

void* clCreateProgramWithSource(void* context, uint32_t count, const char** texts, const size_t* sizes, int* status) {
  ++sources;
  return REAL(clCreateProgramWithSource)(context, count, texts, sizes, status);
}

// The executor queries only the status.
int clGetEventInfo(void* event, uint32_t what, size_t size, void* value, size_t* written) {
  if (events_left && --events_left == 0) return *(int*)value = OUT_OF_RESOURCES, 0;
  return REAL(clGetEventInfo)(event, what, size, value, written);
}

int clEnqueueNDRangeKernel(void* queue, void* kernel, uint32_t rank, const size_t* offset, const size_t* items,
                           const size_t* group, uint32_t count, void* const* events, void** event) {
  if (launches_left && --launches_left == 0) return OUT_OF_RESOURCES;
  if ((int)group[0] > largest_group) largest_group = group[0];
  if (++unflushed > max_unflushed) max_unflushed = unflushed;
  return REAL(clEnqueueNDRangeKernel)(queue, kernel, rank, offset, items, group, count, events, event);
}

int clFlush(void* queue) {
  unflushed = 0;
  return REAL(clFlush)(queue);
}

int clFinish(void* queue) {
  unflushed = 0;
  return REAL(clFinish)(queue);
}
