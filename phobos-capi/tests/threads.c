// A worker waits on a paused model, in each call that can, while the thread that paused it uses the same session.
// Takes the path of a tiny model, and a path to save to. The alarm ends a deadlock.
#include "common.h"

#include <glob.h>
#include <sched.h>
#include <semaphore.h>
#include <unistd.h>

enum call { NEXT, NEXT_EVENT, FEED, SCORE, CALLS };
enum ending { RESUME, CANCEL, CANCELLER, CLEAR, REPLACE, FREE, ENDINGS };

static const char *save;
static phobos_model *model;
static phobos_generate_options *greedy;

struct work {
    phobos_session *session;
    enum call call;
    sem_t begun;
    phobos_error_code code;
    // The first byte of the piece or the likeliest token, or -1 for none.
    long result;
};

static void *work(void *argument) {
    struct work *it = argument;
    size_t vocabulary = phobos_model_vocab_size(model);
    float *logits = calloc(3 * vocabulary, sizeof(float));
    const char *piece = NULL;
    phobos_event event;
    uint32_t token = 0;
    sem_post(&it->begun);
    phobos_error *error = it->call == NEXT         ? phobos_session_next(it->session, &piece, NULL)
                          : it->call == NEXT_EVENT ? phobos_session_next_event(it->session, &event, &piece, NULL)
                          : it->call == FEED       ? phobos_session_feed(it->session, PROMPT, 3, &token)
                                                   : phobos_session_score(it->session, PROMPT, 3, logits, 3 * vocabulary);
    for (uint32_t other = 0; it->call == SCORE && other < vocabulary; other++) {
        if (logits[2 * vocabulary + other] > logits[2 * vocabulary + token]) token = other;
    }
    it->code = phobos_error_get_code(error);
    it->result = error ? -1 : it->call >= FEED ? (long)token : piece ? (long)(unsigned char)*piece : -1;
    phobos_error_free(error);
    free(logits);
    return NULL;
}

static void prepare(struct work *it, enum call call) {
    *it = (struct work){.session = session_of(model), .call = call};
    sem_init(&it->begun, 0, 0);
    if (call < FEED) WORKS(phobos_session_generate(it->session, PROMPT, 3, greedy));
}

// Whether every other thread of the process sleeps, as a worker does once it is inside its call.
static int others_sleep(void) {
    glob_t threads;
    size_t awake = 0;
    assert(!glob("/proc/self/task/*/stat", 0, NULL, &threads));
    for (size_t index = 0; index < threads.gl_pathc; index++) {
        FILE *file = fopen(threads.gl_pathv[index], "r");
        int id;
        char state;
        if (!file) continue;
        awake += fscanf(file, "%d %*s %c", &id, &state) == 2 && id != getpid() && state != 'S';
        fclose(file);
    }
    globfree(&threads);
    return !awake;
}

static void use_meanwhile(phobos_session *session, enum call call) {
    size_t count;
    const char *piece;
    phobos_event event;
    phobos_session *other;
    phobos_messages *messages = phobos_messages_new();
    WORKS(phobos_session_save(session, TEXT(save)));
    WORKS(phobos_session_restore(model, TEXT(save), &other));
    phobos_session_tokens(other, NULL, 0, &count);
    assert(count == 0);
    phobos_session_free(other);
    WORKS(phobos_session_fork(session, &other));
    phobos_session_free(other);
    phobos_session_tokens(session, NULL, 0, &count);
    assert(count == 0 && phobos_session_finish_reason(session) == PHOBOS_FINISH_NONE);
    phobos_session_usage(session, &count, NULL, NULL);
    assert(count == (call < FEED ? 3 : 0) && phobos_session_tool_call_count(session) == 0);
    WORKS(phobos_messages_add_reply(messages, session));
    WORKS(phobos_session_poll(session, &piece, NULL));
    assert(call < FEED ? piece && !*piece : !piece);
    WORKS(phobos_session_poll_event(session, &event, &piece, NULL));
    assert(event == (call < FEED ? PHOBOS_EVENT_PENDING : PHOBOS_EVENT_END));
    // A wait of this thread's own is refused, and leaves the worker's alone.
    if (call < FEED) FAILS(phobos_session_next(session, &piece, NULL), PAUSED);
    if (call >= FEED) FAILS(phobos_session_feed(session, PROMPT, 1, NULL), PAUSED);
    phobos_messages_free(messages);
}

static void interrupt(enum call call, enum ending ending, long alone) {
    struct work it;
    pthread_t worker;
    phobos_canceller *canceller;
    prepare(&it, call);
    WORKS(phobos_model_pause(model));
    assert(!pthread_create(&worker, NULL, work, &it) && !sem_wait(&it.begun));
    while (!others_sleep()) sched_yield();
    use_meanwhile(it.session, call);
    WORKS(phobos_canceller_new(it.session, &canceller));

    if (ending == CANCEL) phobos_session_cancel(it.session);
    if (ending == CANCELLER) phobos_canceller_cancel(canceller);
    if (ending == CLEAR) phobos_session_clear(it.session);
    if (ending == REPLACE) WORKS(phobos_session_generate(it.session, PROMPT, 3, greedy));
    if (ending == FREE) phobos_session_free(it.session);
    // A call that goes on counts as the later of the two.
    int goes_on = ending == RESUME || ending == REPLACE || (ending == CLEAR && call >= FEED);
    if (goes_on) WORKS(phobos_model_resume(model));
    assert(!pthread_join(worker, NULL));
    WORKS(phobos_model_resume(model));

    int fails = !goes_on && (call >= FEED || ending == FREE);
    if (it.code != (fails ? PHOBOS_ERROR_CANCELLED : PHOBOS_OK) || it.result != (goes_on ? alone : -1)) {
        fprintf(stderr, "call %d, ending %d: code %d, result %ld\n", call, ending, it.code, it.result);
        abort();
    }
    if (ending != FREE) {
        size_t count;
        phobos_session_tokens(it.session, NULL, 0, &count);
        assert(call < FEED || count == (goes_on ? 3 : 0));
        WORKS(phobos_session_feed(it.session, PROMPT, 1, NULL));
        phobos_session_free(it.session);
    }
    phobos_canceller_free(canceller);
}

int main(int count, char **arguments) {
    assert(count == 3);
    alarm(300);
    path = arguments[1], save = arguments[2];
    model = load(on("cpu"));
    greedy = phobos_generate_options_new();
    phobos_generate_options_set_temperature(greedy, 0);
    for (enum call call = NEXT; call < CALLS; call++) {
        struct work alone;
        prepare(&alone, call);
        work(&alone);
        assert(alone.result >= 0);
        phobos_session_free(alone.session);
        for (enum ending ending = RESUME; ending < ENDINGS; ending++) interrupt(call, ending, alone.result);
    }
    return 0;
}
