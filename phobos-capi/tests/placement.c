// Loads a model on "auto", has it reply, and prints where it ran, its layers on the CPU and its bytes there.
#include "common.h"

static int has_warned;

static void note_warning(void *user, phobos_log_level level, const char *text, size_t length) {
    (void)user, (void)length;
    has_warned |= level == PHOBOS_LOG_WARNING && strstr(text, "the model will run on the CPU");
}

int main(int count, char **arguments) {
    assert(count == 2);
    path = arguments[1];
    WORKS(phobos_set_log_callback(note_warning, NULL, PHOBOS_LOG_WARNING));
    phobos_model *model = load(on("auto"));
    phobos_session *session = session_of(model);
    const char *piece;
    WORKS(phobos_session_generate(session, PROMPT, 1, NULL));
    WORKS(phobos_session_next(session, &piece, NULL));
    const char *reason = phobos_model_fallback_reason(model, NULL);
    // The mock has a card, so a fallback must not pass unnoticed.
    assert(has_warned == (reason && *reason));
    printf("%s, %zu on the CPU\n%llu\n%s\n", phobos_model_backend(model, NULL), phobos_model_cpu_layers(model),
           (unsigned long long)phobos_model_memory(model), reason ? reason : "");
    phobos_session_free(session);
    phobos_model_free(model);
    return 0;
}
