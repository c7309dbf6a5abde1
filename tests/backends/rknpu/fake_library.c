// A strict fake of the matmul API of Rockchip's librknnrt.so. It computes on the CPU, so its speed is meaningless.
//
// It shares no code with csrc/rknpu/: it reads structs by byte offset and matrices by their index formulas. It keeps
// separate CPU and NPU copies of each buffer, and records as a violation any call that is known to crash a board or to
// corrupt its results. A violation is printed, and sets the process's exit status to 70 even if the caller recovers.
//
// These behaviors were observed in version 2.3.2 of the real library:
//   - Creating a context sets the calling thread's nice value to -19. A context takes one file descriptor, plus one per
//     shape.
//   - The mask of a core that the chip does not have is accepted, and only the run fails.
//   - Binding B flushes the whole buffer, every time. B stays bound when the shape changes.
//   - A run syncs its own extent of A and C, but not B.
//   - A run streams all of B once for each group of rows that fits input_bytes_per_pass.
//
// Settings come from RKNN_STANDIN or fake_rknn_configure(), separated by spaces: "chip=rk3576 fault=zeros after=3".
//   chip=rk3588|rk3576
//   domain_bytes=N      the size of each memory domain; 4 GiB by default
//   fault=KIND          the fault to inject, from FAULT_NAMES below
//   after=N, times=N    how many such calls succeed first (default 0), and how many then fail (default all)
//   hang_ms=N           the duration of a hanging run; by default it lasts until the next fake_rknn_configure()
//   report=PATH         at exit, append the JSON line of fake_rknn_take_report() to this file
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define FIELD(type, record, offset) (*(type*)((char*)(record) + (offset)))
#define ARRAY_LENGTH(array) (int)(sizeof(array) / sizeof *(array))

enum { OK = 0, FAILURE = -1, TIMEOUT = -2, BAD_PARAMETER = -5, BAD_CONTEXT = -7 };
enum { A, B, C };                            // the operands of C = A * B
enum { F32 = 0, F16 = 1, I8 = 2, I32 = 6 };  // tensor types
enum { F16_MATMUL = 1, I8_MATMUL = 2 };
enum { ROW_MAJOR, NATIVE, TRANSPOSED };
enum { SYNC_TO_DEVICE = 1, SYNC_BOTH_WAYS = 3, FLAG_UNCACHED = 2, ORIGIN_ALLOCATED = 1, ORIGIN_IMPORTED = 2 };
enum { ATTRIBUTE_BYTES = 332, DOMAIN_COUNT = 16, MAX_SHAPES = 32, POISON = 0xa5 };

static const char* const FAULT_NAMES[] = {
    "none",
    "no-device",   // creating a context returns -1
    "dims",        // creating a context reports a different layout
    "allocation",  // allocating returns null
    "bind",        // binding returns -1
    "sync",        // syncing returns -1
    "submit",      // a run returns -1
    "timeout",     // a run returns -2
    "hang",        // a run does not return
    "zeros",       // a run succeeds, and writes zeros
    "stale",       // a run succeeds, and leaves C unchanged
};

typedef struct {
  int m, k, n;
} Shape;

// Buffer and Context records are never freed or reused, so that a stale pointer or handle is always detected.
typedef struct Buffer {
  _Alignas(8) char tensor_memory[40];  // the rknn_tensor_mem that the caller sees
  struct Buffer* next;
  struct Context* owner;
  char* cpu_copy;
  int descriptor;  // of a file that holds the NPU's copy, which therefore does not count toward the process's RSS
  size_t bytes;
  bool is_live, is_cached, is_imported;
  int writer_count, reader_count;
} Buffer;

typedef struct Context {
  bool is_live, is_busy;
  int type, b_layout, ac_layout, domain, core, buffer_count;
  Shape shapes[MAX_SHAPES];
  int shape_count, selected_shape;
  Buffer* bound_buffers[3];
  char* converted_b;
  int descriptors[1 + MAX_SHAPES];
  uint64_t handle;
} Context;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Context** contexts;
static uint64_t context_count;
static Buffer* buffer_list;
static int active_calls[DOMAIN_COUNT];
static uint64_t used_bytes[DOMAIN_COUNT];
static pid_t owner_process;

static struct {
  int core_count, max_k, input_bytes_per_pass, fault;
  long long domain_bytes, after, times, hang_ms;
  char report_path[4096];
} settings;
static _Atomic unsigned settings_version;

static struct {
  long long contexts, buffers, context_descriptors;
} live_counts;
static struct Counters {
  long long runs[3], macs, weight_bytes, input_bytes, output_bytes, synced_bytes, binds, creations, allocations;
  long long domain_changes, peak_descriptors, peak_bytes, faults, violations;
  unsigned domain_mask;
  char first_violation[200];
} counters;
static int last_domain;

// ---- State tracking. These functions require the lock, except where noted.

// Returns BAD_PARAMETER, for the caller to return.
static __attribute__((format(printf, 1, 2))) int record_violation(const char* format, ...) {
  char message[sizeof counters.first_violation];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  fprintf(stderr, "fake librknnrt: VIOLATION: %s\n", message);
  if (counters.violations == 0) memcpy(counters.first_violation, message, sizeof message);
  ++counters.violations;
  return BAD_PARAMETER;
}

// Counts this call toward the settings `after` and `times`.
static bool should_inject(const char* fault) {
  if (strcmp(FAULT_NAMES[settings.fault], fault) != 0) return false;
  if (settings.after-- > 0 || settings.times == 0) return false;
  --settings.times;
  ++counters.faults;
  return true;
}

static void update_peaks(void) {
  const long long descriptor_count = live_counts.buffers + live_counts.context_descriptors;
  long long total_bytes = 0;
  for (int i = 0; i < DOMAIN_COUNT; ++i) total_bytes += used_bytes[i];
  if (descriptor_count > counters.peak_descriptors) counters.peak_descriptors = descriptor_count;
  if (total_bytes > counters.peak_bytes) counters.peak_bytes = total_bytes;
}

static void switch_domain(int domain, const char* function) {
  if (getpid() != owner_process && live_counts.contexts) {
    record_violation("%s in a forked child, on its parent's device", function);
  }
  for (int other = 0; other < DOMAIN_COUNT; ++other) {
    if (other != domain && active_calls[other]) {
      record_violation("%s in domain %d while %d is busy", function, domain, other);
    }
  }
  counters.domain_changes += domain != last_domain;
  counters.domain_mask |= 1u << domain;
  last_domain = domain;
}

// Acquires the lock and marks the context busy, until `end_call`. Returns null, without the lock, for a bad handle.
static Context* begin_call(uint64_t handle, const char* function) {
  pthread_mutex_lock(&lock);
  Context* context = handle - 1 < context_count ? contexts[handle - 1] : NULL;
  if (!context || !context->is_live || context->is_busy) {
    const char* state = context && context->is_live ? "in use on another thread" : "destroyed or unknown";
    record_violation("%s on a context that is %s", function, state);
    pthread_mutex_unlock(&lock);
    return NULL;
  }
  switch_domain(context->domain, function);
  context->is_busy = true;
  ++active_calls[context->domain];
  return context;
}

// Returns `status`.
static int end_call(Context* context, int status) {
  context->is_busy = false;
  --active_calls[context->domain];
  pthread_mutex_unlock(&lock);
  return status;
}

// Records a violation and returns null unless the buffer is live and in the context's domain.
static Buffer* find_buffer(const Context* context, void* tensor_memory, const char* function) {
  Buffer* buffer = buffer_list;
  while (buffer && buffer->tensor_memory != tensor_memory) buffer = buffer->next;
  if (!buffer || !buffer->is_live) {
    record_violation("%s of a buffer that was freed or never allocated", function);
    return NULL;
  }
  if (buffer->owner->domain != context->domain) {
    record_violation("%s of a buffer from another domain", function);
    return NULL;
  }
  return buffer;
}

// Copies between `memory` and the NPU's copy. It runs without the lock.
static void transfer_bytes(Buffer* buffer, char* memory, size_t bytes, size_t offset, bool to_device) {
  while (bytes) {
    ssize_t count = to_device ? pwrite(buffer->descriptor, memory, bytes, offset)
                              : pread(buffer->descriptor, memory, bytes, offset);
    if (count < 0) {
      perror("fake librknnrt: cannot access a buffer's file in TMPDIR");
      abort();
    }
    if (count == 0) {  // the rest was never written
      memset(memory, POISON, bytes);
      count = bytes;
    }
    memory += count;
    offset += count;
    bytes -= count;
  }
}

// Reads a buffer as the NPU sees it. It runs without the lock.
static void read_device_copy(Buffer* buffer, void* target, size_t bytes, size_t offset) {
  if (buffer->is_cached) {
    transfer_bytes(buffer, target, bytes, offset, false);
  } else {
    memcpy(target, buffer->cpu_copy + offset, bytes);
  }
}

// ---- Layouts

static int get_element_bytes(int type) { return type == I8_MATMUL ? 1 : 2; }
static int get_a_tile_size(int type) { return type == I8_MATMUL ? 16 : 8; }
static int get_b_tile_size(int type) { return type == I8_MATMUL ? 32 : 16; }

static size_t get_a_index(const Context* context, Shape shape, size_t m, size_t k) {
  const size_t tile = get_a_tile_size(context->type);
  return context->ac_layout == NATIVE ? (k / tile * shape.m + m) * tile + k % tile : m * shape.k + k;
}

static size_t get_b_index(int type, Shape shape, size_t k, size_t n) {
  const size_t tile = get_b_tile_size(type);
  return ((n / tile * (shape.k / 32) + k / 32) * tile + n % tile) * 32 + k % 32;
}

static size_t get_c_index(const Context* context, Shape shape, size_t m, size_t n) {
  return context->ac_layout == NATIVE ? (n / 4 * shape.m + m) * 4 + n % 4 : m * shape.n + n;
}

static size_t get_operand_bytes(int type, Shape shape, int operand) {
  if (operand == C) return (size_t)4 * shape.m * shape.n;
  return (size_t)get_element_bytes(type) * shape.k * (operand == A ? shape.m : shape.n);
}

static void convert_b_to_native(int type, Shape shape, int layout, const char* source, char* target) {
  const size_t size = get_element_bytes(type);
  for (size_t k = 0; k < (size_t)shape.k; ++k) {
    for (size_t n = 0; n < (size_t)shape.n; ++n) {
      const size_t source_index = layout == TRANSPOSED ? n * shape.k + k : k * shape.n + n;
      memcpy(target + size * get_b_index(type, shape, k, n), source + size * source_index, size);
    }
  }
}

// Writes an rknn_matmul_tensor_attr. The context's handle is stored after the name's terminator, so that binding can
// detect the attributes of another context.
static void write_attributes(const Context* context, int shape_index, int operand, char* attributes) {
  const Shape shape = context->shapes[shape_index];
  const int m = shape.m, k = shape.k, n = shape.n;
  const int a_tile = get_a_tile_size(context->type);
  const int b_tile = get_b_tile_size(context->type);
  const bool is_transposed = context->b_layout == TRANSPOSED;
  const bool is_native = (operand == B ? context->b_layout : context->ac_layout) == NATIVE;
  const uint32_t native_dims[3][4] = {{k / a_tile, m, a_tile}, {n / b_tile, k / 32, b_tile, 32}, {n / 4, m, 4}};
  const uint32_t plain_dims[3][4] = {{m, k}, {is_transposed ? n : k, is_transposed ? k : n}, {m, n}};
  memset(attributes, 0, ATTRIBUTE_BYTES);
  attributes[0] = "ABC"[operand];
  memcpy(attributes + 248, &context->handle, 8);
  FIELD(uint32_t, attributes, 256) = !is_native ? 2 : operand == B ? 4 : 3;  // the rank
  memcpy(attributes + 260, is_native ? native_dims[operand] : plain_dims[operand], sizeof *native_dims);
  FIELD(uint32_t, attributes, 324) = get_operand_bytes(context->type, shape, operand);
  FIELD(int32_t, attributes, 328) = context->type == I8_MATMUL ? (operand == C ? I32 : I8) : (operand == C ? F32 : F16);
}

// ---- Arithmetic

// Multiplies four rows by four columns. It is written for auto-vectorization, so that full-size models are practical.
#define DEFINE_4X4_KERNEL(name, ...)                                                                       \
  __VA_ARGS__ static void name(const int16_t* rows, const int16_t* columns, size_t depth, int32_t* sums) { \
    int32_t accumulators[16] = {0};                                                                        \
    for (size_t k = 0; k < depth; ++k) {                                                                   \
      _Pragma("GCC unroll 16") for (int i = 0; i < 16; ++i) {                                              \
        accumulators[i] += rows[i / 4 * depth + k] * columns[i % 4 * depth + k];                           \
      }                                                                                                    \
    }                                                                                                      \
    memcpy(sums, accumulators, sizeof accumulators);                                                       \
  }
DEFINE_4X4_KERNEL(multiply_4x4_generic, )
#ifdef __x86_64__
DEFINE_4X4_KERNEL(multiply_4x4_avx2, __attribute__((target("avx2"))))
#endif

static void read_native_b(const Context* context, Buffer* b, void* target, size_t bytes, size_t offset) {
  if (context->converted_b) {
    memcpy(target, context->converted_b + offset, bytes);
  } else {
    read_device_copy(b, target, bytes, offset);
  }
}

static void multiply_i8(const Context* context, Shape shape, const int8_t* a, Buffer* b, int32_t* c) {
  void (*multiply_4x4)(const int16_t*, const int16_t*, size_t, int32_t*) = multiply_4x4_generic;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) multiply_4x4 = multiply_4x4_avx2;
#endif
  int16_t* rows = calloc((size_t)(shape.m + 3) * shape.k, 2);
  int16_t* columns = malloc((size_t)32 * shape.k * 2);
  int8_t* tiles = malloc((size_t)32 * shape.k);
  for (int m = 0; m < shape.m; ++m) {
    for (int k = 0; k < shape.k; k += 16) {
      const int8_t* source = a + get_a_index(context, shape, m, k);
      for (int i = 0; i < 16; ++i) rows[(size_t)m * shape.k + k + i] = source[i];
    }
  }
  for (int first_n = 0; first_n < shape.n; first_n += 32) {
    const size_t tiles_offset = get_b_index(I8_MATMUL, shape, 0, first_n);
    read_native_b(context, b, tiles, 32 * shape.k, tiles_offset);
    for (int n = 0; n < 32; ++n) {
      for (int k = 0; k < shape.k; k += 32) {
        const int8_t* source = tiles + (get_b_index(I8_MATMUL, shape, k, first_n + n) - tiles_offset);
        for (int i = 0; i < 32; ++i) columns[n * shape.k + k + i] = source[i];
      }
    }
    for (int m = 0; m < shape.m; m += 4) {
      for (int n = 0; n < 32; n += 4) {
        int32_t sums[16];
        multiply_4x4(rows + (size_t)m * shape.k, columns + n * shape.k, shape.k, sums);
        for (int i = 0; i < 4 && m + i < shape.m; ++i) {
          memcpy(c + get_c_index(context, shape, m + i, first_n + n), sums + 4 * i, 16);
        }
      }
    }
  }
  free(rows);
  free(columns);
  free(tiles);
}

static float decode_half(uint16_t half) {
  const int exponent = half >> 10 & 31;
  const int fraction = half & 1023;
  float magnitude = exponent ? (1024 + fraction) * (float)(1u << (exponent - 1)) * 0x1p-24f : fraction * 0x1p-24f;
  if (exponent == 31) magnitude = fraction ? __builtin_nanf("") : __builtin_inff();
  return half >> 15 ? -magnitude : magnitude;
}

static void multiply_f16(const Context* context, Shape shape, const uint16_t* a, Buffer* b_buffer, float* c) {
  const size_t b_bytes = get_operand_bytes(F16_MATMUL, shape, B);
  uint16_t* b = malloc(b_bytes);
  read_native_b(context, b_buffer, b, b_bytes, 0);
  for (int m = 0; m < shape.m; ++m) {
    for (int n = 0; n < shape.n; ++n) {
      float sum = 0;
      for (int k = 0; k < shape.k; ++k) {
        sum += decode_half(a[get_a_index(context, shape, m, k)]) * decode_half(b[get_b_index(F16_MATMUL, shape, k, n)]);
      }
      c[get_c_index(context, shape, m, n)] = sum;
    }
  }
  free(b);
}

// ---- Contexts

// `info` is an rknn_matmul_info.
static int validate_info(const char* info, const Shape* shapes, int shape_count) {
  const int type = FIELD(int32_t, info, 12);
  const int b_layout = FIELD(int16_t, info, 16);
  const int ac_layout = FIELD(int16_t, info, 20);
  const uint32_t domain = FIELD(uint32_t, info, 24);
  for (int offset = 30; offset < 64; ++offset) {
    if (info[offset]) return record_violation("reserved byte %d of rknn_matmul_info is not zero", offset);
  }
  if (FIELD(int16_t, info, 18) || FIELD(int16_t, info, 22) || FIELD(int16_t, info, 28)) {
    return record_violation("a quantization field is not zero");
  }
  // The chips support a few more types, but none of those is known to be safe on both.
  if (type != F16_MATMUL && type != I8_MATMUL) return BAD_PARAMETER;
  if (b_layout < ROW_MAJOR || b_layout > TRANSPOSED) return BAD_PARAMETER;
  if (ac_layout < ROW_MAJOR || ac_layout > NATIVE) return BAD_PARAMETER;
  if (domain >= DOMAIN_COUNT || shape_count < 1 || shape_count > MAX_SHAPES) return BAD_PARAMETER;
  for (int i = 0; i < shape_count; ++i) {
    const int m = shapes[i].m, k = shapes[i].k, n = shapes[i].n;
    if (m <= 0 || k <= 0 || n <= 0 || k % 32 || n % get_b_tile_size(type)) return BAD_PARAMETER;
    if (k > settings.max_k) return record_violation("K is %d, above this chip's %d", k, settings.max_k);
    if (m > 512) return record_violation("M is %d, above 512", m);
    if (k != shapes[0].k || n != shapes[0].n) return record_violation("only M may vary among dynamic shapes");
  }
  return OK;
}

static int create_context_locked(uint64_t* handle, const char* info, const Shape* shapes, int shape_count,
                                 int selected_shape, char* attributes) {
  if (!handle || !info || !shapes || !attributes) return record_violation("a null argument when creating a context");
  *handle = 0;
  if (should_inject("no-device")) return FAILURE;
  const int status = validate_info(info, shapes, shape_count);
  if (status) return status;
  Context context = {
      .is_live = true,
      .type = FIELD(int32_t, info, 12),
      .b_layout = FIELD(int16_t, info, 16),
      .ac_layout = FIELD(int16_t, info, 20),
      .domain = FIELD(int32_t, info, 24),
      .shape_count = shape_count,
      .selected_shape = selected_shape,
  };
  memcpy(context.shapes, shapes, shape_count * sizeof *shapes);
  if (!live_counts.contexts) owner_process = getpid();
  switch_domain(context.domain, "rknn_matmul_create");
  for (int i = 0; i <= shape_count; ++i) {
    context.descriptors[i] = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (context.descriptors[i] >= 0) continue;
    while (i--) close(context.descriptors[i]);
    return FAILURE;
  }
  context.handle = ++context_count;
  *handle = context.handle;
  contexts = realloc(contexts, context_count * sizeof *contexts);
  contexts[context.handle - 1] = malloc(sizeof context);
  *contexts[context.handle - 1] = context;
  for (int i = 0; i < 3 * shape_count; ++i) write_attributes(&context, i / 3, i % 3, attributes + i * ATTRIBUTE_BYTES);
  if (should_inject("dims")) {  // A gets tiles of half the size
    FIELD(uint32_t, attributes, 260) *= 2;
    FIELD(uint32_t, attributes, 268) /= 2;
  }
  ++live_counts.contexts;
  live_counts.context_descriptors += 1 + shape_count;
  ++counters.creations;
  update_peaks();
  return OK;
}

static int create_context(uint64_t* handle, const char* info, const Shape* shapes, int shape_count, int selected_shape,
                          char* attributes) {
  // The real driver needs no privilege to renice. Without one, the fake sets 19 instead, which tests can also observe.
  if (setpriority(PRIO_PROCESS, 0, -19) != 0) setpriority(PRIO_PROCESS, 0, 19);
  pthread_mutex_lock(&lock);
  const int status = create_context_locked(handle, info, shapes, shape_count, selected_shape, attributes);
  pthread_mutex_unlock(&lock);
  return status;
}

EXPORT int rknn_matmul_create(uint64_t* handle, void* info, void* attributes) {
  return create_context(handle, info, info, 1, 0, attributes);  // `info` starts with M, K and N
}

EXPORT int rknn_matmul_destroy(uint64_t handle) {
  Context* context = begin_call(handle, __func__);
  if (!context) return BAD_CONTEXT;
  if (context->buffer_count) {
    record_violation("%d buffers outlive the context that allocated them", context->buffer_count);
  }
  for (int i = 0; i <= context->shape_count; ++i) close(context->descriptors[i]);
  free(context->converted_b);
  context->is_live = false;
  --live_counts.contexts;
  live_counts.context_descriptors -= 1 + context->shape_count;
  return end_call(context, OK);
}

EXPORT int rknn_matmul_set_core_mask(uint64_t handle, int mask) {
  Context* context = begin_call(handle, __func__);
  if (!context) return BAD_CONTEXT;
  for (int core = 0; core < ARRAY_LENGTH(counters.runs); ++core) {
    if (mask != 0 && mask != 1 << core) continue;
    context->core = core;
    return end_call(context, OK);
  }
  return end_call(context, FAILURE);
}

EXPORT int rknn_matmul_set_dynamic_shape(uint64_t handle, void* shape) {
  Context* context = begin_call(handle, __func__);
  if (!context) return BAD_CONTEXT;
  for (int i = 0; i < context->shape_count; ++i) {
    if (memcmp(&context->shapes[i], shape, sizeof(Shape)) != 0) continue;
    context->selected_shape = i;
    context->bound_buffers[A] = NULL;
    context->bound_buffers[C] = NULL;
    return end_call(context, OK);
  }
  return end_call(context, record_violation("a shape that was not listed at creation"));
}

#ifndef BEFORE_2_1
EXPORT int rknn_matmul_create_dynamic_shape(uint64_t* handle, void* info, int count, void* shapes, void* attributes) {
  return create_context(handle, info, shapes, count, -1, attributes);
}

EXPORT int rknn_B_normal_layout_to_native_layout(void* source, void* target, int k, int n, void* info) {
  const Shape shape = {1, k, n};
  pthread_mutex_lock(&lock);
  const int status = validate_info(info, &shape, 1);
  pthread_mutex_unlock(&lock);
  if (status == OK) convert_b_to_native(FIELD(int32_t, info, 12), shape, ROW_MAJOR, source, target);
  return status;
}
#endif

// ---- Buffers

// Returns the new buffer's rknn_tensor_mem.
static void* register_buffer(Context* context, Buffer fields, int origin) {
  Buffer* buffer = malloc(sizeof fields);
  *buffer = fields;
  buffer->owner = context;
  buffer->is_live = true;
  buffer->next = buffer_list;
  buffer_list = buffer;
  FIELD(void*, buffer->tensor_memory, 0) = buffer->cpu_copy;
  FIELD(int32_t, buffer->tensor_memory, 16) = buffer->descriptor;
  FIELD(uint32_t, buffer->tensor_memory, 24) = buffer->bytes;
  FIELD(uint32_t, buffer->tensor_memory, 28) = origin;
  ++context->buffer_count;
  ++live_counts.buffers;
  ++counters.allocations;
  if (!buffer->is_imported) used_bytes[context->domain] += buffer->bytes;
  update_peaks();
  return buffer->tensor_memory;
}

// A buffer ends within one cache line of a guard page, so that an overrun crashes.
static size_t get_mapping_bytes(size_t bytes) { return ((bytes - 1) / getpagesize() + 2) * getpagesize(); }
static size_t get_data_offset(size_t bytes) { return (get_mapping_bytes(bytes) - getpagesize() - bytes) / 64 * 64; }

static void* allocate_buffer(Context* context, uint64_t bytes, uint64_t flags) {
  if (!bytes || bytes > UINT32_MAX) {
    record_violation("a buffer of %llu bytes", (unsigned long long)bytes);
    return NULL;
  }
  if (should_inject("allocation") || used_bytes[context->domain] + bytes > (uint64_t)settings.domain_bytes) return NULL;
  int descriptor = open(getenv("TMPDIR") ?: "/tmp", O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
  if (descriptor < 0) descriptor = syscall(SYS_memfd_create, "fake-rknn", 1);
  if (descriptor < 0) return NULL;
  const size_t mapping_bytes = get_mapping_bytes(bytes);
  char* mapping = mmap(NULL, mapping_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) {
    close(descriptor);
    return NULL;
  }
  madvise(mapping, mapping_bytes, MADV_DONTFORK);  // as the real driver does
  mprotect(mapping + mapping_bytes - getpagesize(), getpagesize(), PROT_NONE);
  char* data = memset(mapping + get_data_offset(bytes), POISON, bytes);
  const Buffer fields = {
      .cpu_copy = data, .descriptor = descriptor, .bytes = bytes, .is_cached = !(flags & FLAG_UNCACHED)};
  return register_buffer(context, fields, ORIGIN_ALLOCATED);
}

EXPORT void* rknn_create_mem2(uint64_t handle, uint64_t bytes, uint64_t flags) {
  Context* context = begin_call(handle, __func__);
  if (!context) return NULL;
  void* tensor_memory = allocate_buffer(context, bytes, flags);
  end_call(context, OK);
  return tensor_memory;
}

EXPORT void* rknn_create_mem(uint64_t handle, uint32_t bytes) { return rknn_create_mem2(handle, bytes, 0); }

EXPORT void* rknn_create_mem_from_fd(uint64_t handle, int32_t descriptor, void* data, uint32_t bytes, int32_t offset) {
  Context* context = begin_call(handle, __func__);
  if (!context) return NULL;
  void* tensor_memory = NULL;
  if (offset) {
    record_violation("a buffer imported at an offset, which is known to give wrong results");
  } else {
    const Buffer fields = {
        .cpu_copy = data, .descriptor = descriptor, .bytes = bytes, .is_cached = true, .is_imported = true};
    tensor_memory = register_buffer(context, fields, ORIGIN_IMPORTED);
  }
  end_call(context, OK);
  return tensor_memory;
}

EXPORT int rknn_destroy_mem(uint64_t handle, void* tensor_memory) {
  Context* context = begin_call(handle, __func__);
  if (!context) return BAD_CONTEXT;
  Buffer* buffer = find_buffer(context, tensor_memory, __func__);
  if (!buffer) return end_call(context, BAD_PARAMETER);
  if (buffer->owner != context) {
    return end_call(context, record_violation("a buffer is freed through another context than its own"));
  }
  if (buffer->reader_count || buffer->writer_count) {
    return end_call(context, record_violation("a buffer is freed during a run"));
  }
  if (!buffer->is_imported) {
    munmap(buffer->cpu_copy - get_data_offset(buffer->bytes), get_mapping_bytes(buffer->bytes));
    close(buffer->descriptor);
    used_bytes[context->domain] -= buffer->bytes;
  }
  buffer->is_live = false;
  --context->buffer_count;
  --live_counts.buffers;
  return end_call(context, OK);
}

EXPORT int rknn_mem_sync(uint64_t handle, void* tensor_memory, int mode) {
  Context* context = begin_call(handle, __func__);
  if (!context) return BAD_CONTEXT;
  Buffer* buffer = find_buffer(context, tensor_memory, __func__);
  if (!buffer || mode < SYNC_TO_DEVICE || mode > SYNC_BOTH_WAYS) return end_call(context, BAD_PARAMETER);
  if (!buffer->is_cached || should_inject("sync")) return end_call(context, FAILURE);
  const bool to_device = mode & SYNC_TO_DEVICE;
  if (buffer->writer_count || (buffer->reader_count && to_device)) {
    return end_call(context, record_violation("a buffer is synced during a run"));
  }
  counters.synced_bytes += buffer->bytes;
  ++buffer->writer_count;
  pthread_mutex_unlock(&lock);
  transfer_bytes(buffer, buffer->cpu_copy, buffer->bytes, 0, to_device);
  pthread_mutex_lock(&lock);
  --buffer->writer_count;
  return end_call(context, OK);
}

// ---- Matmuls

static int bind_operand(Context* context, Buffer* buffer, int operand) {
  const Shape shape = context->shapes[context->selected_shape];
  const size_t bytes = get_operand_bytes(context->type, shape, operand);
  if (buffer->bytes < bytes)
    return record_violation("%c needs %zu bytes, not %zu", "ABC"[operand], bytes, buffer->bytes);
  if (should_inject("bind")) return FAILURE;
  if (operand == B && context->b_layout != NATIVE) {
    context->converted_b = realloc(context->converted_b, bytes);
    convert_b_to_native(context->type, shape, context->b_layout, buffer->cpu_copy, context->converted_b);
  }
  if (operand == B && buffer->is_cached) {
    if (buffer->reader_count) return record_violation("a buffer is flushed by a bind during a run");
    transfer_bytes(buffer, buffer->cpu_copy, buffer->bytes, 0, true);
    counters.synced_bytes += buffer->bytes;
  }
  context->bound_buffers[operand] = buffer;
  ++counters.binds;
  return OK;
}

EXPORT int rknn_matmul_set_io_mem(uint64_t handle, void* tensor_memory, void* attributes) {
  Context* context = begin_call(handle, __func__);
  if (!context) return BAD_CONTEXT;
  Buffer* buffer = find_buffer(context, tensor_memory, __func__);
  if (!buffer) return end_call(context, BAD_PARAMETER);
  if (context->selected_shape < 0) {
    return end_call(context, record_violation("binding before a dynamic shape is selected"));
  }
  for (int operand = A; operand <= C; ++operand) {
    _Alignas(4) char expected[ATTRIBUTE_BYTES];
    write_attributes(context, context->selected_shape, operand, expected);
    if (memcmp(expected, attributes, ATTRIBUTE_BYTES) == 0) {
      return end_call(context, bind_operand(context, buffer, operand));
    }
  }
  return end_call(context, record_violation("attributes of another context or shape"));
}

EXPORT int rknn_matmul_run(uint64_t handle) {
  Context* context = begin_call(handle, __func__);
  if (!context) return BAD_CONTEXT;
  for (int operand = A; operand <= C; ++operand) {
    if (context->bound_buffers[operand] && context->bound_buffers[operand]->is_live) continue;
    return end_call(context, record_violation("a run with %c unbound or freed", "ABC"[operand]));
  }
  Buffer *a = context->bound_buffers[A], *b = context->bound_buffers[B], *c = context->bound_buffers[C];
  if (a->writer_count || b->writer_count || c->writer_count || c->reader_count || c == a || c == b) {
    return end_call(context, record_violation("a run shares a buffer that is being written"));
  }
  if (context->core >= settings.core_count || should_inject("submit")) return end_call(context, FAILURE);
  if (should_inject("timeout")) return end_call(context, TIMEOUT);
  const bool writes_zeros = should_inject("zeros");
  const bool skips_write = should_inject("stale");
  long long hang_ms = should_inject("hang") ? settings.hang_ms : 0;
  const unsigned initial_settings_version = settings_version;
  const Shape shape = context->shapes[context->selected_shape];
  const size_t a_bytes = get_operand_bytes(context->type, shape, A);
  const size_t c_bytes = get_operand_bytes(context->type, shape, C);
  ++counters.runs[context->core];
  counters.macs += (long long)shape.m * shape.k * shape.n;
  counters.input_bytes += a_bytes;
  const int rows_per_pass = settings.input_bytes_per_pass / (a_bytes / shape.m) / 2 * 2;
  const int pass_count = (shape.m + rows_per_pass - 1) / rows_per_pass;
  counters.weight_bytes += pass_count * get_operand_bytes(context->type, shape, B);
  counters.output_bytes += c_bytes;
  counters.synced_bytes += (a->is_cached ? a_bytes : 0) + (c->is_cached ? c_bytes : 0);
  ++a->reader_count;
  ++b->reader_count;
  ++c->writer_count;
  pthread_mutex_unlock(&lock);

  for (; hang_ms > 0 && settings_version == initial_settings_version; hang_ms -= 10) usleep(10000);
  // A run syncs A and C, so it can work on their CPU copies.
  if (writes_zeros) {
    memset(c->cpu_copy, 0, c_bytes);
  } else if (!skips_write && context->type == I8_MATMUL) {
    multiply_i8(context, shape, (const int8_t*)a->cpu_copy, b, (int32_t*)c->cpu_copy);
  } else if (!skips_write) {
    multiply_f16(context, shape, (const uint16_t*)a->cpu_copy, b, (float*)c->cpu_copy);
  }
  if (c->is_cached) transfer_bytes(c, c->cpu_copy, c_bytes, 0, true);

  pthread_mutex_lock(&lock);
  --a->reader_count;
  --b->reader_count;
  --c->writer_count;
  return end_call(context, OK);
}

// ---- The interface for tests

// Returns false for an unknown name or an invalid value.
static bool apply_setting(const char* name, const char* value) {
  const char* const integer_names[] = {"domain_bytes", "after", "times", "hang_ms"};
  long long* const integers[] = {&settings.domain_bytes, &settings.after, &settings.times, &settings.hang_ms};
  for (int i = 0; i < ARRAY_LENGTH(integer_names); ++i) {
    if (strcmp(name, integer_names[i]) != 0) continue;
    char* end;
    *integers[i] = strtoll(value, &end, 10);
    return *end == '\0';
  }
  for (int i = 0; i < ARRAY_LENGTH(FAULT_NAMES); ++i) {
    if (strcmp(name, "fault") != 0 || strcmp(value, FAULT_NAMES[i]) != 0) continue;
    settings.fault = i;
    return true;
  }
  if (strcmp(name, "report") == 0) {
    snprintf(settings.report_path, sizeof settings.report_path, "%s", value);
    return true;
  }
  if (strcmp(name, "chip") != 0) return false;
  if (strcmp(value, "rk3576") != 0) return strcmp(value, "rk3588") == 0;  // the default
  settings.core_count = 2;
  settings.max_k = 4096;
  settings.input_bytes_per_pass = 320 << 10;
  return true;
}

// Replaces all settings, and ends any hanging run.
EXPORT void fake_rknn_configure(const char* text) {
  pthread_mutex_lock(&lock);
  ++settings_version;
  settings = (__typeof__(settings)){.core_count = 3,
                                    .max_k = 8192,
                                    .input_bytes_per_pass = 128 << 10,
                                    .domain_bytes = 1ll << 32,
                                    .times = -1,
                                    .hang_ms = INT64_MAX};
  char* copy = strdup(text);
  char* rest;
  for (char* name = strtok_r(copy, " ", &rest); name; name = strtok_r(NULL, " ", &rest)) {
    char* value = strchr(name, '=');
    if (value) *value++ = '\0';
    if (!value || !apply_setting(name, value)) record_violation("the setting %s is unknown or has a bad value", name);
  }
  free(copy);
  pthread_mutex_unlock(&lock);
}

// Returns the live counts and the counters as JSON, and resets the counters. Violations that it has reported no longer
// affect the exit status.
EXPORT const char* fake_rknn_take_report(void) {
  static char json[1024];
  pthread_mutex_lock(&lock);
  snprintf(json, sizeof json,
           "{\"violations\": %lld, \"first_violation\": \"%s\", \"faults\": %lld, \"contexts\": %lld, "
           "\"buffers\": %lld, \"runs\": [%lld, %lld, %lld], \"macs\": %lld, \"weight_bytes\": %lld, "
           "\"input_bytes\": %lld, \"output_bytes\": %lld, \"synced_bytes\": %lld, \"binds\": %lld, "
           "\"creations\": %lld, \"allocations\": %lld, \"domains\": %d, \"domain_changes\": %lld, "
           "\"peak_descriptors\": %lld, \"peak_bytes\": %lld}",
           counters.violations, counters.first_violation, counters.faults, live_counts.contexts, live_counts.buffers,
           counters.runs[0], counters.runs[1], counters.runs[2], counters.macs, counters.weight_bytes,
           counters.input_bytes, counters.output_bytes, counters.synced_bytes, counters.binds, counters.creations,
           counters.allocations, __builtin_popcount(counters.domain_mask), counters.domain_changes,
           counters.peak_descriptors, counters.peak_bytes);
  counters = (struct Counters){0};
  update_peaks();
  pthread_mutex_unlock(&lock);
  return json;
}

static void lock_before_fork(void) { pthread_mutex_lock(&lock); }
static void unlock_after_fork(void) { pthread_mutex_unlock(&lock); }

static __attribute__((constructor)) void initialize_library(void) {
  pthread_atfork(lock_before_fork, unlock_after_fork, unlock_after_fork);
  fake_rknn_configure(getenv("RKNN_STANDIN") ?: "");
}

// A program may exit with a model open, so live allocations are not a violation here. The tests check for leaks.
static __attribute__((destructor)) void finalize_library(void) {
  const bool has_violations = counters.violations;
  FILE* file = *settings.report_path ? fopen(settings.report_path, "a") : NULL;
  if (file) {
    fprintf(file, "%s\n", fake_rknn_take_report());
    fclose(file);
  }
  if (has_violations) {
    fflush(NULL);
    _exit(70);
  }
}
