// A plug-in's life, over and over: dlopen, a reply on a worker thread, free, join and dlclose. Takes the library's
// path and a tiny model's, and prints how many KiB the heap grew after the first rounds.
#define _GNU_SOURCE
#include <assert.h>
#include <dlfcn.h>
#include <malloc.h>
#include <phobos.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

// More than the 1,024 thread keys that glibc has.
enum { WARM_ROUNDS = 50, ROUNDS = 1100 };

static void *library;

#define CALL(name) (__extension__(__typeof__(&phobos_##name)) dlsym(library, "phobos_" #name))

static void *reply(void *path) {
    phobos_load_options *loading = CALL(load_options_new)();
    phobos_generate_options *options = CALL(generate_options_new)();
    phobos_messages *messages = CALL(messages_new)();
    phobos_model *model;
    phobos_session *session;
    const char *piece;
    assert(!CALL(load_options_set_device)(loading, "cpu", 3));
    CALL(load_options_set_threads)(loading, 2);
    CALL(generate_options_set_max_tokens)(options, 2);
    assert(!CALL(model_load)(path, strlen(path), loading, &model) && !CALL(session_new)(model, &session));
    assert(!CALL(messages_add)(messages, PHOBOS_ROLE_USER, "Hi", 2) && !CALL(session_chat)(session, messages, options));
    assert(!CALL(session_poll)(session, &piece, NULL));
    do assert(!CALL(session_next)(session, &piece, NULL));
    while (piece);
    CALL(session_free)(session);
    CALL(model_free)(model);
    CALL(messages_free)(messages);
    CALL(generate_options_free)(options);
    CALL(load_options_free)(loading);
    return NULL;
}

static long heap_kib(void) {
    struct mallinfo2 heap = mallinfo2();
    return (long)(heap.uordblks + heap.hblkhd) / 1024;
}

int main(int count, char **arguments) {
    long before = 0;
    assert(count == 3);
    for (int round = 0; round < ROUNDS; round++) {
        pthread_t worker;
        if (round == WARM_ROUNDS) before = heap_kib();
        assert((library = dlopen(arguments[1], RTLD_NOW | RTLD_LOCAL)));
        assert(!pthread_create(&worker, NULL, reply, arguments[2]) && !pthread_join(worker, NULL));
        assert(!dlclose(library));
    }
    printf("%ld", heap_kib() - before);
    return 0;
}
