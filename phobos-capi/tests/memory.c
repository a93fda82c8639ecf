// The library in a process with little address space. Takes a model's path, a path to save to, a stage, and the MiB
// to spare from that stage on. Every call must work or report a lack of memory, and work once the limit is lifted.
// It prints how many were refused.
#include "common.h"

#include <sys/resource.h>
#include <unistd.h>

enum { TOKENS = 128, WORD_BYTES = 120 << 20 };

static const char *save;
static int is_limited, refusals;
static float *logits;

static void leave(long mib) {
    struct rlimit limit;
    long pages;
    FILE *file = fopen("/proc/self/statm", "r");
    assert(fscanf(file, "%ld", &pages) == 1 && !fclose(file) && !getrlimit(RLIMIT_AS, &limit));
    is_limited = mib >= 0;
    limit.rlim_cur = is_limited ? (rlim_t)(pages * sysconf(_SC_PAGESIZE) + (mib << 20)) : limit.rlim_max;
    assert(!setrlimit(RLIMIT_AS, &limit));
}

static int worked(int line, phobos_error *error) {
    int is_refused = is_limited && phobos_error_get_code(error) == PHOBOS_ERROR_OUT_OF_HOST_MEMORY;
    check(line, error, is_refused ? PHOBOS_ERROR_OUT_OF_HOST_MEMORY : PHOBOS_OK);
    refusals += is_refused;
    return !is_refused;
}
#define WORKED(call) worked(__LINE__, call)

static phobos_model *try_to_load(void) {
    phobos_load_options *options = on("cpu");
    phobos_model *model;
    phobos_load_options_set_threads(options, 3);
    phobos_load_options_set_context(options, 8192);
    phobos_load_options_set_sequences(options, 4096);
    phobos_load_options_set_cache_share(options, 0.25f);
    WORKED(phobos_model_load(TEXT(path), options, &model));
    phobos_load_options_free(options);
    return model;
}

static void use(const phobos_model *model) {
    phobos_session *session = session_of(model), *restored = NULL;
    phobos_messages *messages = phobos_messages_new();
    phobos_generate_options *options = phobos_generate_options_new();
    uint32_t tokens[TOKENS] = {0};
    const char *piece = "";
    phobos_generate_options_set_max_tokens(options, 3);
    phobos_generate_options_set_logprobs(options, 20);
    phobos_generate_options_set_speculate(options, 1);
    if (WORKED(phobos_messages_add(messages, PHOBOS_ROLE_USER, TEXT("Hello"))) &&
        WORKED(phobos_session_chat(session, messages, options))) {
        while (WORKED(phobos_session_poll(session, &piece, NULL)) && piece) continue;
    }
    WORKED(phobos_session_score(session, tokens, TOKENS, logits, TOKENS * phobos_model_vocab_size(model)));
    if (WORKED(phobos_session_save(session, TEXT(save))) && WORKED(phobos_session_restore(model, TEXT(save), &restored))) {
        WORKED(phobos_session_feed(restored, PROMPT, 3, NULL));
    }
    phobos_generate_options_free(options);
    phobos_messages_free(messages);
    phobos_session_free(restored);
    phobos_session_free(session);
}

static void refused(int line, phobos_error *error) {
    if (phobos_error_get_code(error) != PHOBOS_ERROR_OUT_OF_HOST_MEMORY) {
        check(line, error, PHOBOS_ERROR_CONTEXT_EXCEEDED);
    } else {
        worked(line, error);
    }
}

static void give_a_word(const phobos_model *model, const char *word) {
    phobos_session *session = session_of(model);
    phobos_messages *messages = phobos_messages_new();
    size_t count = 0;
    refused(__LINE__, phobos_session_complete(session, word, WORD_BYTES, NULL));
    refused(__LINE__, phobos_session_generate(session, (const uint32_t *)word, WORD_BYTES / 4, NULL));
    refused(__LINE__, phobos_session_feed(session, (const uint32_t *)word, WORD_BYTES / 4, NULL));
    if (WORKED(phobos_messages_add(messages, PHOBOS_ROLE_USER, word, WORD_BYTES))) {
        refused(__LINE__, phobos_session_chat(session, messages, NULL));
    }
    if (WORKED(phobos_model_tokenize(model, word, WORD_BYTES, NULL, 0, &count))) assert(count > 8192);
    phobos_messages_free(messages);
    phobos_session_free(session);
}

int main(int count, char **arguments) {
    assert(count == 5);
    alarm(600);
    path = arguments[1], save = arguments[2];
    const char *stage = arguments[3];
    char *word = strcmp(stage, "word") ? NULL : memset(malloc(WORD_BYTES), 'a', WORD_BYTES);
    // Room for any vocabulary of the tests, which costs nothing until it is written.
    logits = malloc(TOKENS * sizeof(float) << 18);

    if (!strcmp(stage, "load")) leave(atol(arguments[4]));
    phobos_model *model = try_to_load();
    if (strcmp(stage, "load")) leave(atol(arguments[4]));
    if (model) word ? give_a_word(model, word) : use(model);
    leave(-1);
    use(model ? model : try_to_load());
    printf("%d", refusals);
    return 0;
}
