/* A program for AMD GPUs that needs no compiler of ROCm's: it loads the HIP library.
 *
 *   hip run          fill memory on each GPU that HIP shows, check it, and print the GPU's bus id
 *   hip hold FILE    do that on the first, and keep the memory until FILE exists
 *
 * Without a GPU it prints nothing, and ends with 0.
 */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BYTES = 512 << 20, PATTERN = 0x5a, DEADLINE_SECONDS = 240, HIP_ERROR_NO_DEVICE = 100, DEVICE_TO_HOST = 2 };

/* As in hip_runtime_api.h, with int for each enum. */
static int (*hipGetDeviceCount)(int *count);
static int (*hipSetDevice)(int device);
static int (*hipDeviceGetPCIBusId)(char *id, int length, int device);
static int (*hipMalloc)(void **memory, size_t bytes);
static int (*hipMemset)(void *memory, int value, size_t bytes);
static int (*hipMemcpy)(void *to, const void *from, size_t bytes, int kind);
static int (*hipFree)(void *memory);

static void check(const char *what, int result) {
	if (result == 0) return;
	fprintf(stderr, "hip: %s has failed with %d\n", what, result);
	exit(1);
}
#define CHECK(call) check(#call, call)
#define LOAD(name) check("loading " #name, !(name = dlsym(library, #name)))

static void load_library(void) {
	const char *names[] = {"libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"};
	void *library = NULL;
	for (size_t i = 0; !library && i < sizeof names / sizeof *names; i++) library = dlopen(names[i], RTLD_NOW);
	check("loading libamdhip64.so", !library);
	LOAD(hipGetDeviceCount);
	LOAD(hipSetDevice);
	LOAD(hipDeviceGetPCIBusId);
	LOAD(hipMalloc);
	LOAD(hipMemset);
	LOAD(hipMemcpy);
	LOAD(hipFree);
}

int main(int argc, char **argv) {
	const char *until = argc == 3 ? argv[2] : NULL;
	int count = 0;
	alarm(DEADLINE_SECONDS);
	load_library();
	int result = hipGetDeviceCount(&count);
	if (result == HIP_ERROR_NO_DEVICE) return 0;
	check("hipGetDeviceCount", result);
	for (int device = 0; device < (until ? 1 : count); device++) {
		char id[32], last = 0;
		void *memory;
		CHECK(hipSetDevice(device));
		CHECK(hipMalloc(&memory, BYTES));
		CHECK(hipMemset(memory, PATTERN, BYTES));
		CHECK(hipMemcpy(&last, (char *)memory + BYTES - 1, 1, DEVICE_TO_HOST));
		CHECK(last != PATTERN);
		CHECK(hipDeviceGetPCIBusId(id, sizeof id, device));
		printf("%s\n", id);
		fflush(stdout);
		while (until && access(until, F_OK) != 0) usleep(50000);
		CHECK(hipFree(memory));
	}
	return 0;
}
