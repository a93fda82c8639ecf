// libphobos: runs language models and your own GPU kernels inside your process.
//
// To answer a prompt: phobos_model_load, phobos_session_new, phobos_messages_add, phobos_session_chat,
// then phobos_session_next until it gives NULL. To run a kernel: phobos_device_new, phobos_function_new,
// phobos_buffer_new or _adopt, phobos_function_set_tensor and _set_scalar, phobos_function_launch. For its
// PTX alone: phobos_kernel_compile.
//
// Errors    A call that can fail returns a phobos_error, or NULL on success. You own the error, and free
//           it with phobos_error_free. A call that fails sets its results to NULL. No call exits or
//           unwinds into your code.
// Handles   Each has a _free function, which accepts NULL. Free them in any order and on any thread;
//           there is no call to start or shut down the library. Options and messages are only read
//           during the call that takes them, and NULL options mean the defaults.
// NULL      Where a handle or result is required, NULL is PHOBOS_ERROR_INVALID_ARGUMENT. A function that
//           returns no error does nothing with a NULL handle, or returns 0 or NULL.
// Text      Text that you pass is UTF-8 with a length in bytes, and needs no terminator. Text that you
//           get belongs to the handle that gave it, and ends in a NUL that its length leaves out. Pass
//           NULL for `length` if you do not want it.
// Threads   Any number of threads may pass a handle as const at once. A call that takes it without
//           const needs it alone. Sessions of one model may run on different threads.
//
// This file is generated from phobos-capi/src by cbindgen.

#ifndef PHOBOS_H
#define PHOBOS_H

#include <stddef.h>
#include <stdint.h>

// The kind of a failure. Later versions may add kinds.
typedef enum {
  // The code of a NULL error.
  PHOBOS_OK = 0,
  // An argument is NULL, out of range or not UTF-8.
  PHOBOS_ERROR_INVALID_ARGUMENT = 1,
  // A file cannot be read.
  PHOBOS_ERROR_IO = 2,
  // The model is damaged or incomplete.
  PHOBOS_ERROR_INVALID_MODEL = 3,
  // The model, or the call, needs something that this build lacks.
  PHOBOS_ERROR_UNSUPPORTED = 4,
  // The chat template is missing or broken, or refuses these messages.
  PHOBOS_ERROR_TEMPLATE = 5,
  // The prompt is longer than the context.
  PHOBOS_ERROR_CONTEXT_EXCEEDED = 6,
  // The model's other sessions hold the rest of the KV cache.
  PHOBOS_ERROR_CACHE_FULL = 7,
  // The model computed NaN or infinite logits.
  PHOBOS_ERROR_INVALID_LOGITS = 8,
  // There is no NVIDIA driver, or no such card.
  PHOBOS_ERROR_DEVICE_UNAVAILABLE = 9,
  // The card, or the limit set on it, has too little room.
  PHOBOS_ERROR_OUT_OF_DEVICE_MEMORY = 10,
  // The host has too little memory for the KV cache.
  PHOBOS_ERROR_OUT_OF_HOST_MEMORY = 11,
  // A kernel does not compile.
  PHOBOS_ERROR_COMPILE = 12,
  // The device failed while working.
  PHOBOS_ERROR_DEVICE = 13,
  // A bug in Phobos.
  PHOBOS_ERROR_INTERNAL = 14,
} phobos_error_code;

// A part of loading that takes time. Later versions may add stages.
typedef enum {
  // Counted in bytes.
  PHOBOS_STAGE_LOADING_WEIGHTS = 0,
  // Counted in bytes.
  PHOBOS_STAGE_QUANTIZING = 1,
  // Counted in kernels.
  PHOBOS_STAGE_COMPILING_KERNELS = 2,
} phobos_stage;

// Why a reply ended. Later versions may add reasons.
typedef enum {
  // It has not ended, or it ended in an error.
  PHOBOS_FINISH_NONE = 0,
  // The model ended its turn, or wrote a stop string.
  PHOBOS_FINISH_STOP = 1,
  // It reached the limit on tokens.
  PHOBOS_FINISH_LENGTH = 2,
  // The session's context is full.
  PHOBOS_FINISH_CONTEXT_FULL = 3,
} phobos_finish_reason;

// Who wrote a message.
typedef enum {
  PHOBOS_ROLE_SYSTEM = 0,
  PHOBOS_ROLE_USER = 1,
  PHOBOS_ROLE_ASSISTANT = 2,
  PHOBOS_ROLE_TOOL = 3,
} phobos_role;

// The type of a scalar, or of a tensor's elements.
typedef enum {
  PHOBOS_TYPE_BOOL = 0,
  PHOBOS_TYPE_I8 = 1,
  PHOBOS_TYPE_I16 = 2,
  PHOBOS_TYPE_I32 = 3,
  PHOBOS_TYPE_I64 = 4,
  PHOBOS_TYPE_U8 = 5,
  PHOBOS_TYPE_U16 = 6,
  PHOBOS_TYPE_U32 = 7,
  PHOBOS_TYPE_U64 = 8,
  PHOBOS_TYPE_F16 = 9,
  PHOBOS_TYPE_BF16 = 10,
  PHOBOS_TYPE_F32 = 11,
  PHOBOS_TYPE_F64 = 12,
} phobos_type;

// Memory on a device.
typedef struct phobos_buffer phobos_buffer;

// A card or the simulator, on which your own kernels run.
//
// A card is used through its primary context, which the CUDA runtime and PyTorch share. A `stream` is a
// CUstream or cudaStream_t of that context, or NULL for the default stream. The simulator takes only NULL.
typedef struct phobos_device phobos_device;

// Why a call failed.
typedef struct phobos_error phobos_error;

// A kernel that a device has loaded, with the arguments of its next launch.
typedef struct phobos_function phobos_function;

// How a reply is sampled and when it ends. The call that starts the reply checks the ranges. The steps
// apply in this order: penalties, top-k, top-p, min-p, temperature.
typedef struct phobos_generate_options phobos_generate_options;

// A kernel compiled for one chip: PTX for the CUDA driver, and what a launch must satisfy.
typedef struct phobos_kernel phobos_kernel;

// What to compile: `.ph` source, which of its kernels, and the settings of its constants.
typedef struct phobos_kernel_request phobos_kernel_request;

// Settings for phobos_model_load, which checks their ranges.
typedef struct phobos_load_options phobos_load_options;

// The turns of a conversation.
typedef struct phobos_messages phobos_messages;

// A model, ready on its device.
typedef struct phobos_model phobos_model;

// A conversation's place in the model's KV cache, and the reply in progress. It stays usable after an error.
typedef struct phobos_session phobos_session;

// Told how far a stage has come. It must not throw or jump out.
typedef void (*phobos_progress_callback)(void *user, phobos_stage stage, uint64_t done, uint64_t total);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "0.1.0".
const char *phobos_version(void);

// Opens "cuda", "cuda:1", "sim", "sim:sm_75", or "auto": the first card, or else the simulator.
phobos_error *phobos_device_new(const char *name, size_t length, phobos_device **device);

void phobos_device_free(phobos_device *device);

// Allocates memory, whose contents are undefined.
phobos_error *phobos_buffer_new(const phobos_device *device, size_t size, phobos_buffer **buffer);

// Wraps `size` bytes at a device pointer. They stay yours, and must outlive the launches that use them. An
// address that the card cannot reach is PHOBOS_ERROR_INVALID_ARGUMENT.
phobos_error *phobos_buffer_adopt(const phobos_device *device,
                                  uint64_t address,
                                  size_t size,
                                  phobos_buffer **buffer);

void phobos_buffer_free(phobos_buffer *buffer);

// The device pointer, for other libraries.
uint64_t phobos_buffer_address(const phobos_buffer *buffer);

// Copies `size` bytes from the host to the start of the buffer, and returns once `stream` has finished.
phobos_error *phobos_buffer_write(phobos_buffer *buffer, const void *from, size_t size, void *stream);

// Copies the first `size` bytes to the host, and returns once `stream` has finished. A fault in an earlier
// launch on a card shows here, as PHOBOS_ERROR_DEVICE.
phobos_error *phobos_buffer_read(const phobos_buffer *buffer, void *to, size_t size, void *stream);

// The kind of the failure.
phobos_error_code phobos_error_get_code(const phobos_error *error);

// A message for the user, which names the file and the cause.
const char *phobos_error_message(const phobos_error *error, size_t *length);

void phobos_error_free(phobos_error *error);

// Compiles a kernel for the device, or takes it from the cache, and loads it.
phobos_error *phobos_function_new(const phobos_device *device,
                                  const phobos_kernel_request *request,
                                  phobos_function **function);

void phobos_function_free(phobos_function *function);

// Sets the parameter at `index`, counting from 0, to a row-major tensor at the start of `buffer`. `element`
// is a phobos_type, and `shape` has `rank` sizes. The function keeps memory that Phobos allocated alive.
phobos_error *phobos_function_set_tensor(phobos_function *function,
                                         size_t index,
                                         uint32_t element,
                                         const phobos_buffer *buffer,
                                         const size_t *shape,
                                         size_t rank);

// Sets the parameter at `index` to a copy of `*value`, whose phobos_type is `element`.
phobos_error *phobos_function_set_scalar(phobos_function *function,
                                         size_t index,
                                         uint32_t element,
                                         const void *value);

// Queues the kernel on `stream`, and returns without waiting for a card. `grid` is the blocks along x, y and
// z, or NULL if the kernel states its own. Arguments that break the kernel's contract, by type, shape, size
// or alignment, are PHOBOS_ERROR_INVALID_ARGUMENT, and nothing runs.
phobos_error *phobos_function_launch(const phobos_function *function, const uint32_t *grid, void *stream);

// The defaults, which each setter names.
phobos_generate_options *phobos_generate_options_new(void);

void phobos_generate_options_free(phobos_generate_options *options);

// Divides the logits; 0 always takes the likeliest token. The default is 0.8.
void phobos_generate_options_set_temperature(phobos_generate_options *options, float temperature);

// Keeps the `k` likeliest tokens; 0 keeps all. The default is 40.
void phobos_generate_options_set_top_k(phobos_generate_options *options, size_t k);

// Keeps the fewest likeliest tokens whose probabilities sum to `p`; 1 keeps all. The default is 0.95.
void phobos_generate_options_set_top_p(phobos_generate_options *options, float p);

// Keeps the tokens at least `p` times as likely as the likeliest; 0 keeps all. The default is 0.05.
void phobos_generate_options_set_min_p(phobos_generate_options *options, float p);

// Divides a recent token's logit, or multiplies it if negative. The default, 1, changes nothing.
void phobos_generate_options_set_repeat_penalty(phobos_generate_options *options, float penalty);

// Subtracted from a recent token's logit for each time that it appeared. The default is 0.
void phobos_generate_options_set_frequency_penalty(phobos_generate_options *options, float penalty);

// Subtracted once from a recent token's logit. The default is 0.
void phobos_generate_options_set_presence_penalty(phobos_generate_options *options, float penalty);

// How many of the last tokens, of prompt and reply alike, count as recent. The default is 64.
void phobos_generate_options_set_penalty_window(phobos_generate_options *options, size_t tokens);

// Makes sampling repeatable. By default every reply draws a new seed.
void phobos_generate_options_set_seed(phobos_generate_options *options, uint64_t seed);

// Ends the reply after this many tokens; with 0 the model only reads the prompt. By default the context
// is the limit.
void phobos_generate_options_set_max_tokens(phobos_generate_options *options, size_t tokens);

// Adds a string that ends the reply and is left out of it. There may be 256, of 1 to 1,024 bytes.
phobos_error *phobos_generate_options_add_stop(phobos_generate_options *options,
                                               const char *text,
                                               size_t length);

// A request for the source in a file, which is read when it is compiled. Imports are relative to it.
phobos_error *phobos_kernel_request_from_file(const char *path,
                                              size_t length,
                                              phobos_kernel_request **request);

// A request for source in memory, which is copied. Errors call it `name`, and it imports as a file of that
// name would.
phobos_error *phobos_kernel_request_from_text(const char *name,
                                              size_t name_length,
                                              const char *source,
                                              size_t source_length,
                                              phobos_kernel_request **request);

void phobos_kernel_request_free(phobos_kernel_request *request);

// Chooses a kernel by name, which source with several needs.
phobos_error *phobos_kernel_request_set_kernel(phobos_kernel_request *request,
                                               const char *name,
                                               size_t length);

// Sets a `param` or an `@autotune` constant to a number, a bool, a type or the path of a `.ph` file.
phobos_error *phobos_kernel_request_set_constant(phobos_kernel_request *request,
                                                 const char *name,
                                                 size_t name_length,
                                                 const char *value,
                                                 size_t value_length);

// Caches the compiled kernel in this folder; an empty path turns caching off. The default is
// PHOBOS_KERNEL_CACHE_DIR, or else ~/.phobos/kernel-cache.
phobos_error *phobos_kernel_request_set_cache_dir(phobos_kernel_request *request,
                                                  const char *path,
                                                  size_t length);

// Compiles a kernel for `chip`: "sm_75", "sm_80", "sm_86", "sm_89", "sm_90" or "sm_120". It needs no GPU.
// A fault in the source is PHOBOS_ERROR_COMPILE, and its message shows the line. A library built without
// the compiler gives only kernels in the cache, and PHOBOS_ERROR_UNSUPPORTED for others.
phobos_error *phobos_kernel_compile(const phobos_kernel_request *request,
                                    const char *chip,
                                    size_t length,
                                    phobos_kernel **kernel);

void phobos_kernel_free(phobos_kernel *kernel);

// The PTX, ready for cuModuleLoadData.
const char *phobos_kernel_ptx(const phobos_kernel *kernel, size_t *length);

// The name of the kernel's function in the PTX, for cuModuleGetFunction.
const char *phobos_kernel_entry(const phobos_kernel *kernel, size_t *length);

// The launch contract as JSON: "threads" to a block, dynamic "shared_bytes", and the function's arguments,
// which are the "parameters" (a tensor is one pointer) and then the "extents".
const char *phobos_kernel_contract(const phobos_kernel *kernel, size_t *length);

// The defaults, which each setter names.
phobos_load_options *phobos_load_options_new(void);

void phobos_load_options_free(phobos_load_options *options);

// Where the model runs: "cpu", "cuda", "cuda:N", "sim:CHIP" for the simulator, or the default, "auto",
// which takes the first card if it is usable and otherwise the CPU.
phobos_error *phobos_load_options_set_device(phobos_load_options *options, const char *device, size_t length);

// Quantises the model's F32, F16 and BF16 matrices while loading. "Q8_0" is supported.
phobos_error *phobos_load_options_set_quantize(phobos_load_options *options,
                                               const char *format,
                                               size_t length);

// The threads of the CPU backend, up to 1,024. The default is one per physical core.
void phobos_load_options_set_threads(phobos_load_options *options, size_t threads);

// The most tokens in one session. The default is the model's trained context, capped at 8,192.
void phobos_load_options_set_context(phobos_load_options *options, size_t tokens);

// How many full contexts the KV cache holds, up to 4,096. The default is 1. Any number of sessions may
// share the cache, each taking what its tokens need.
void phobos_load_options_set_sequences(phobos_load_options *options, size_t sequences);

// The most bytes to allocate on the card, apart from the driver's context. The default is what is free.
void phobos_load_options_set_vram_limit(phobos_load_options *options, uint64_t bytes);

// Has phobos_model_load call `callback` with `user`, on the thread that loads. NULL turns that off.
void phobos_load_options_set_progress(phobos_load_options *options,
                                      phobos_progress_callback callback,
                                      void *user);

// Loads a GGUF file, any shard of a split one, or a Hugging Face folder. On Unix, `path` need not be
// UTF-8. The files are mapped, so they must not be changed in place while the model is alive.
phobos_error *phobos_model_load(const char *path,
                                size_t length,
                                const phobos_load_options *options,
                                phobos_model **model);

// Its memory and threads are released once its sessions are freed too.
void phobos_model_free(phobos_model *model);

// The name in the model's metadata, or else its file's.
const char *phobos_model_name(const phobos_model *model, size_t *length);

// The name of the device that the model runs on, for a person.
const char *phobos_model_device(const phobos_model *model, size_t *length);

// Why "auto" passed over the GPU, or NULL if it did not.
const char *phobos_model_fallback_reason(const phobos_model *model, size_t *length);

// The most tokens in one session.
size_t phobos_model_context(const phobos_model *model);

// The bytes that the model holds on its device, apart from the driver's own.
uint64_t phobos_model_memory(const phobos_model *model);

// An empty conversation.
phobos_messages *phobos_messages_new(void);

void phobos_messages_free(phobos_messages *messages);

// Appends a turn by `role`, a phobos_role. Its content is copied, and stays plain text even where it
// spells a control marker.
phobos_error *phobos_messages_add(phobos_messages *messages,
                                  uint32_t role,
                                  const char *content,
                                  size_t length);

// A new, empty session. It keeps the model alive.
phobos_error *phobos_session_new(const phobos_model *model, phobos_session **session);

// Cancels any reply, and gives the session's part of the KV cache back.
void phobos_session_free(phobos_session *session);

// Starts the assistant's answer to `messages`, which are the whole conversation so far, in place of any
// earlier reply. The model reads only what follows the part that the session already holds.
phobos_error *phobos_session_chat(phobos_session *session,
                                  const phobos_messages *messages,
                                  const phobos_generate_options *options);

// Starts to continue `prompt`, with no chat template. Control markers in it become control tokens, so it
// is no place for text from an untrusted source.
phobos_error *phobos_session_complete(phobos_session *session,
                                      const char *prompt,
                                      size_t length,
                                      const phobos_generate_options *options);

// Runs the model until the reply has more text, and sets `text` to that piece, or to NULL at the end.
// A piece is whole UTF-8 characters, and lasts until the next call that takes the session without const.
// The model works only inside this call, so to cancel, stop calling it.
phobos_error *phobos_session_next(phobos_session *session, const char **text, size_t *length);

// Why the latest reply ended.
phobos_finish_reason phobos_session_finish_reason(const phobos_session *session);

// Counts the latest reply's tokens: its whole prompt, the part of that which the session already held,
// and what the model has generated. Pass NULL for a count that you do not want.
void phobos_session_usage(const phobos_session *session, size_t *prompt, size_t *cached, size_t *generated);

// Forgets the conversation and any reply, and gives the session's part of the KV cache back.
void phobos_session_clear(phobos_session *session);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* PHOBOS_H */
