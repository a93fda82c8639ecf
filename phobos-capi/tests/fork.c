// The child of a fork() meets its parent's model, whose threads it lacks. Takes the path of a tiny model, and a path
// to save to. The alarms end a hang.
#include "common.h"

#include <sys/wait.h>
#include <unistd.h>

static phobos_model *on_two_threads(void) {
    phobos_load_options *options = on("cpu");
    phobos_load_options_set_threads(options, 2);
    return load(options);
}

// Polls a new reply to its end, and returns its number of tokens.
static size_t poll_reply(phobos_session *session) {
    phobos_generate_options *options = phobos_generate_options_new();
    const char *piece;
    size_t generated;
    phobos_generate_options_set_temperature(options, 0);
    phobos_generate_options_set_max_tokens(options, 4);
    WORKS(phobos_session_generate(session, PROMPT, 3, options));
    do WORKS(phobos_session_poll(session, &piece, NULL));
    while (piece);
    phobos_session_usage(session, NULL, NULL, &generated);
    phobos_generate_options_free(options);
    return generated;
}

int main(int count, char **arguments) {
    assert(count == 3);
    alarm(120);
    path = arguments[1];
    phobos_model *model = on_two_threads();
    phobos_session *session = session_of(model), *other;
    size_t generated = poll_reply(session);
    const char *piece;
    WORKS(phobos_session_generate(session, PROMPT, 2, NULL));
    WORKS(phobos_session_poll(session, &piece, NULL));

    pid_t child = fork();
    if (child == 0) {
        phobos_event event;
        alarm(120);
        FAILS(phobos_session_poll(session, &piece, NULL), UNSUPPORTED);
        FAILS(phobos_session_next_event(session, &event, &piece, NULL), UNSUPPORTED);
        FAILS(phobos_session_generate(session, PROMPT, 3, NULL), UNSUPPORTED);
        FAILS(phobos_session_feed(session, PROMPT, 3, NULL), UNSUPPORTED);
        FAILS(phobos_session_save(session, TEXT(arguments[2])), UNSUPPORTED);
        FAILS(phobos_session_restore(model, TEXT(arguments[2]), &other), UNSUPPORTED);
        FAILS(phobos_session_fork(session, &other), UNSUPPORTED);
        FAILS(phobos_session_new(model, &other), UNSUPPORTED);
        FAILS(phobos_model_pause(model), UNSUPPORTED);
        FAILS(phobos_model_resume(model), UNSUPPORTED);
        FAILS(phobos_model_set_vram_budget(model, 0), UNSUPPORTED);
        phobos_session_cancel(session);
        phobos_session_free(session);
        phobos_model_free(model);
        session = session_of(model = on_two_threads());
    }
    assert(poll_reply(session) == generated);
    phobos_session_free(session);
    phobos_model_free(model);
    int status = 0;
    assert(child == 0 || (waitpid(child, &status, 0) == child && status == 0));
    return 0;
}
