// Declares what it calls for itself, as a binding that was written for the first header does. Never update
// these declarations. Takes the path of a tiny model, and prints its backend, why, and an answer.
#include <stdint.h>
#include <stdio.h>
#include <string.h>

void *phobos_load_options_new(void);
void phobos_load_options_set_context(void *options, size_t tokens);
void *phobos_model_load(const char *path, size_t length, const void *options, void **model);
const char *phobos_model_backend(const void *model, size_t *length);
const char *phobos_model_fallback_reason(const void *model, size_t *length);
void *phobos_generate_options_new(void);
void phobos_generate_options_set_temperature(void *options, float temperature);
void phobos_generate_options_set_max_tokens(void *options, size_t tokens);
void *phobos_session_new(const void *model, void **session);
void *phobos_session_complete(void *session, const char *prompt, size_t length, const void *options);
void *phobos_session_next(void *session, const char **text, size_t *length);
int phobos_session_finish_reason(const void *session);
enum { FINISH_LENGTH = 2 };

int main(int count, char **arguments) {
    void *loading = phobos_load_options_new(), *options = phobos_generate_options_new(), *model, *session;
    phobos_load_options_set_context(loading, 64);
    phobos_generate_options_set_temperature(options, 0);
    phobos_generate_options_set_max_tokens(options, 4);
    if (count != 2 || phobos_model_load(arguments[1], strlen(arguments[1]), loading, &model)) return 1;
    const char *reason = phobos_model_fallback_reason(model, NULL), *piece;
    printf("%s\n%s\n", phobos_model_backend(model, NULL), reason ? reason : "");
    if (phobos_session_new(model, &session) || phobos_session_complete(session, "abc", 3, options)) return 2;
    size_t length;
    while (!phobos_session_next(session, &piece, &length) && piece) fwrite(piece, 1, length, stdout);
    return phobos_session_finish_reason(session) == FINISH_LENGTH ? 0 : 3;
}
