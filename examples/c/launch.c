// Runs examples/kernels/saxpy.ph on a card or else in the simulator. Build it as chat.c says.
#include <phobos.h>
#include <stdio.h>
#include <string.h>

int main(int argc, char **argv) {
    if (argc != 2) return fputs("usage: launch saxpy.ph\n", stderr), 2;
    float a = 2, host[2][4] = {{1, 2, 3, 4}, {10, 20, 30, 40}};
    size_t shape[] = {4};
    void *stream = NULL; // or your own cudaStream_t
    phobos_device *device = NULL; phobos_kernel_request *request = NULL;
    phobos_function *saxpy = NULL; phobos_buffer *xy[2] = {NULL, NULL};
    phobos_error *error = phobos_device_new("auto", 4, &device);
    if (!error) error = phobos_kernel_request_from_file(argv[1], strlen(argv[1]), &request);
    if (!error) error = phobos_function_new(device, request, &saxpy);
    for (size_t i = 0; i < 2; i++) {
        if (!error) error = phobos_buffer_new(device, sizeof host[i], &xy[i]); // or phobos_buffer_adopt
        if (!error) error = phobos_buffer_write(xy[i], host[i], sizeof host[i], stream);
        if (!error) error = phobos_function_set_tensor(saxpy, i, PHOBOS_TYPE_F32, xy[i], shape, 1);
    }
    if (!error) error = phobos_function_set_scalar(saxpy, 2, PHOBOS_TYPE_F32, &a);
    if (!error) error = phobos_function_launch(saxpy, NULL, stream);
    if (!error) error = phobos_buffer_read(xy[1], host[1], sizeof host[1], stream);
    if (error) return fprintf(stderr, "error: %s\n", phobos_error_message(error, NULL)), 1;
    printf("%g %g %g %g\n", host[1][0], host[1][1], host[1][2], host[1][3]);
    phobos_buffer_free(xy[0]), phobos_buffer_free(xy[1]), phobos_function_free(saxpy);
    phobos_kernel_request_free(request), phobos_device_free(device);
}
