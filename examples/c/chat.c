// Streams a model's answer to a question. From the repository's root:
//   cargo build --release
//   cc examples/c/chat.c -Iinclude -Ltarget/release -lphobos -Wl,-rpath,"$PWD/target/release" -o chat
#include <phobos.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
    if (argc != 3) return fputs("usage: chat MODEL QUESTION\n", stderr), 2;

    phobos_model *model = NULL;
    phobos_session *session = NULL;
    phobos_messages *messages = phobos_messages_new();
    phobos_generate_options *options = phobos_generate_options_new();
    phobos_generate_options_set_temperature(options, 0);
    phobos_generate_options_set_max_tokens(options, 128);

    phobos_error *error = phobos_model_load(argv[1], strlen(argv[1]), NULL, &model);
    if (!error) error = phobos_session_new(model, &session);
    if (!error) error = phobos_messages_add(messages, PHOBOS_ROLE_USER, argv[2], strlen(argv[2]));
    if (!error) error = phobos_session_chat(session, messages, options);

    const char *piece;
    size_t length;
    while (!error && !(error = phobos_session_next(session, &piece, &length)) && piece) {
        fwrite(piece, 1, length, stdout);
        fflush(stdout);
    }
    if (error) fprintf(stderr, "error: %s\n", phobos_error_message(error, NULL));
    else putchar('\n');

    int status = error != NULL;
    phobos_error_free(error);
    phobos_generate_options_free(options);
    phobos_messages_free(messages);
    phobos_session_free(session);
    phobos_model_free(model);
    return status;
}
