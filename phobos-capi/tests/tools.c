// A chat with thinking and a tool. Takes the path of a model that thinks "Hm", says "One moment." and calls add.
#include <assert.h>
#include <phobos.h>
#include <stdio.h>
#include <string.h>

#define TEXT(string) string, strlen(string)

static void refused(phobos_error *error, const char *words) {
    assert(phobos_error_get_code(error) == PHOBOS_ERROR_INVALID_ARGUMENT);
    assert(strstr(phobos_error_message(error, NULL), words));
    phobos_error_free(error);
}

// How many tokens of the prompt for `messages` the session lacked.
static size_t unread(phobos_session *session, phobos_messages *messages, phobos_generate_options *options) {
    size_t prompt, cached;
    const char *piece;
    assert(!phobos_session_chat(session, messages, options));
    do assert(!phobos_session_next(session, &piece, NULL));
    while (piece);
    phobos_session_usage(session, &prompt, &cached, NULL);
    return prompt - cached;
}

int main(int argc, char **argv) {
    phobos_model *model;
    phobos_session *session;
    phobos_load_options *loading = phobos_load_options_new();
    assert(argc == 2 && !phobos_load_options_set_device(loading, TEXT("cpu")));
    assert(!phobos_model_load(TEXT(argv[1]), loading, &model) && !phobos_session_new(model, &session));

    phobos_generate_options *options = phobos_generate_options_new();
    phobos_messages *live = phobos_messages_new(), *stored = phobos_messages_new();
    refused(phobos_generate_options_add_tool(options, TEXT("{}")), "`name`");
    assert(!phobos_generate_options_add_tool(options, TEXT("{\"name\": \"add\"}")));
    assert(!phobos_messages_add(live, PHOBOS_ROLE_DEVELOPER, TEXT("u")));
    refused(phobos_messages_set_reasoning(live, TEXT("Hm")), "assistant");

    phobos_event event;
    const char *text, *id, *name, *arguments;
    assert(!phobos_session_chat(session, live, options));
    assert(!phobos_session_next_event(session, &event, &text, NULL));
    for (; event != PHOBOS_EVENT_END; assert(!phobos_session_poll_event(session, &event, &text, NULL))) {
        if (event != PHOBOS_EVENT_PENDING) printf("%d:%s|", event, text);
    }
    assert(!text && phobos_session_finish_reason(session) == PHOBOS_FINISH_TOOL_CALLS);
    assert(phobos_session_tool_call_count(session) == 1);
    phobos_session_tool_call(session, 1, &id, NULL, NULL);
    assert(!id);
    phobos_session_tool_call(session, 0, &id, &name, &arguments);
    printf("%s%s", name, arguments);

    // The same conversation, once from the reply and once from its parts.
    assert(!phobos_messages_add_reply(live, session));
    assert(!phobos_messages_add_tool_result(live, TEXT(id), TEXT("8")));
    assert(!phobos_messages_add(stored, PHOBOS_ROLE_SYSTEM, TEXT("u")));
    assert(!phobos_messages_add(stored, PHOBOS_ROLE_ASSISTANT, TEXT("One moment.")));
    assert(!phobos_messages_set_reasoning(stored, TEXT("Hm")));
    assert(!phobos_messages_add_tool_call(stored, TEXT(id), TEXT(name), TEXT(arguments)));
    assert(!phobos_messages_add_tool_result(stored, TEXT(id), TEXT("8")));
    assert(unread(session, live, options) > 1 && unread(session, stored, options) == 1);
    assert(phobos_session_tool_call_count(session) == 1);
    phobos_generate_options_set_thinking(options, 0);
    assert(unread(session, stored, options) == strlen("</think>"));

    refused(phobos_session_next_event(session, NULL, &text, NULL), "`event` is NULL");
    refused(phobos_messages_add_reply(live, NULL), "`session` is NULL");
    phobos_session_clear(session);
    assert(!phobos_session_tool_call_count(session) && !phobos_session_tool_call_count(NULL));
    phobos_messages_free(live);
    phobos_messages_free(stored);
    phobos_generate_options_free(options);
    phobos_load_options_free(loading);
    phobos_session_free(session);
    phobos_model_free(model);
    return 0;
}
