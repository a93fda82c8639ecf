// Compiles one kernel by way of the default cache.
#include <assert.h>
#include <phobos.h>
#include <string.h>

#define TEXT(string) string, strlen(string)

int main(void) {
    phobos_kernel_request *request;
    phobos_kernel *kernel;
    assert(!phobos_kernel_request_from_text(TEXT("k.ph"), TEXT("kernel k() {}"), &request));
    assert(!phobos_kernel_compile(request, TEXT("sm_75"), &kernel));
    phobos_kernel_free(kernel);
    phobos_kernel_request_free(request);
    return 0;
}
