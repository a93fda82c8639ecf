// What the programs that load a model share. Each sets `path` first.
#define _POSIX_C_SOURCE 200809L
#include <assert.h>
#include <phobos.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TEXT(string) string, strlen(string)
#define FAILS(call, code) check(__LINE__, call, PHOBOS_ERROR_##code)
#define WORKS(call) check(__LINE__, call, PHOBOS_OK)

static inline void check(int line, phobos_error *error, phobos_error_code code) {
    if (phobos_error_get_code(error) != code) {
        fprintf(stderr, "line %d: %s\n", line, error ? phobos_error_message(error, NULL) : "no error");
        abort();
    }
    phobos_error_free(error);
}

static const char *path;
static const uint32_t PROMPT[3] = {1, 2, 3};

static inline phobos_load_options *on(const char *device) {
    phobos_load_options *options = phobos_load_options_new();
    WORKS(phobos_load_options_set_device(options, TEXT(device)));
    phobos_load_options_set_threads(options, 1);
    phobos_load_options_set_context(options, 128);
    phobos_load_options_set_sequences(options, 4);
    return options;
}

static inline phobos_model *load(phobos_load_options *options) {
    phobos_model *model;
    WORKS(phobos_model_load(TEXT(path), options, &model));
    phobos_load_options_free(options);
    return model;
}

static inline phobos_session *session_of(const phobos_model *model) {
    phobos_session *session;
    WORKS(phobos_session_new(model, &session));
    return session;
}
