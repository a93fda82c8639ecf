// Loads a model on "auto", has it reply, and prints where it ran, its layers on the CPU and its bytes there.
#include "common.h"

int main(int count, char **arguments) {
    assert(count == 2);
    path = arguments[1];
    phobos_model *model = load(on("auto"));
    phobos_session *session = session_of(model);
    const char *piece;
    WORKS(phobos_session_generate(session, PROMPT, 1, NULL));
    WORKS(phobos_session_next(session, &piece, NULL));
    const char *reason = phobos_model_fallback_reason(model, NULL);
    printf("%s, %zu on the CPU\n%llu\n%s\n", phobos_model_backend(model, NULL), phobos_model_cpu_layers(model),
           (unsigned long long)phobos_model_memory(model), reason ? reason : "");
    phobos_session_free(session);
    phobos_model_free(model);
    return 0;
}
