// Loads a model, with the KV type that may follow its path, and tells where it would run.
#include <phobos.h>
#include <stdio.h>
#include <string.h>

#define TEXT(string) string, strlen(string)

int main(int argc, char **argv) {
    phobos_model *model = NULL;
    phobos_load_options *options = phobos_load_options_new();
    phobos_error *error = argc > 2 ? phobos_load_options_set_kv_type(options, TEXT(argv[2])) : NULL;
    if (!error) error = phobos_model_load(TEXT(argv[1]), options, &model);
    if (error) return puts(phobos_error_message(error, NULL)), 1;

    const char *reason = phobos_model_fallback_reason(model, NULL);
    printf("on %s; %s\n", phobos_model_device(model, NULL), reason ? reason : "no fallback");
    phobos_model_free(model);
    phobos_load_options_free(options);
    return 0;
}
