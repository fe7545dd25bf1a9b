/* A CUDA program that needs no toolkit: it loads the driver's library, which compiles the kernel.
 *
 *   cuda list        print the UUID of each GPU that CUDA shows
 *   cuda run         compute on each, check the result, and print its UUID
 *   cuda hold FILE   do that on the first, then keep HOLD_MIB and full load on it until FILE exists
 *
 * Without a GPU it prints nothing, and ends with 0.
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BLOCKS = 128, THREADS = 128, CELLS = BLOCKS * THREADS, STEPS = 500000, HOLD_MIB = 512 };
enum { DEADLINE_SECONDS = 240, CUDA_ERROR_NO_DEVICE = 100 };

/* Thread i starts with x = i, repeats x = 1664525 * x + 1013904223, and stores x in out[i]. */
static const char ptx[] =
	".version 6.0\n"
	".target sm_30\n"
	".address_size 64\n"
	".visible .entry fill(.param .u64 out, .param .u32 steps) {\n"
	"  .reg .pred %more;\n"
	"  .reg .u32 %block, %size, %i, %x, %left;\n"
	"  .reg .u64 %cell, %offset;\n"
	"  ld.param.u64 %cell, [out];\n"
	"  ld.param.u32 %left, [steps];\n"
	"  mov.u32 %block, %ctaid.x;\n"
	"  mov.u32 %size, %ntid.x;\n"
	"  mov.u32 %i, %tid.x;\n"
	"  mad.lo.u32 %i, %block, %size, %i;\n"
	"  mov.u32 %x, %i;\n"
	"again:\n"
	"  mad.lo.u32 %x, %x, 1664525, 1013904223;\n"
	"  sub.u32 %left, %left, 1;\n"
	"  setp.ne.u32 %more, %left, 0;\n"
	"  @%more bra again;\n"
	"  cvta.to.global.u64 %cell, %cell;\n"
	"  mul.wide.u32 %offset, %i, 4;\n"
	"  add.u64 %cell, %cell, %offset;\n"
	"  st.global.u32 [%cell], %x;\n"
	"  ret;\n"
	"}\n";

/* As in cuda.h, with int for CUresult and CUdevice, and void * for each handle. */
typedef unsigned long long CUdeviceptr;
static int (*cuInit)(unsigned flags);
static int (*cuGetErrorName)(int error, const char **name);
static int (*cuDeviceGetCount)(int *count);
static int (*cuDeviceGet)(int *device, int ordinal);
static int (*cuDeviceGetUuid)(unsigned char uuid[16], int device);
static int (*cuDevicePrimaryCtxRetain)(void **context, int device);
static int (*cuCtxSetCurrent)(void *context);
static int (*cuCtxSynchronize)(void);
static int (*cuModuleLoadData)(void **module, const void *image);
static int (*cuModuleGetFunction)(void **function, void *module, const char *name);
static int (*cuMemAlloc_v2)(CUdeviceptr *memory, size_t bytes);
static int (*cuMemcpyDtoH_v2)(void *to, CUdeviceptr from, size_t bytes);
static int (*cuLaunchKernel)(void *function, unsigned gridX, unsigned gridY, unsigned gridZ,
	unsigned blockX, unsigned blockY, unsigned blockZ, unsigned sharedBytes, void *stream, void **parameters, void **extra);

static void fail(const char *what, const char *why) {
	fprintf(stderr, "cuda: %s: %s\n", what, why);
	exit(1);
}

static void check(const char *call, int result) {
	const char *name = NULL;
	if (result == 0) return;
	cuGetErrorName(result, &name);
	fail(call, name ? name : "unknown error");
}
#define CHECK(call) check(#call, call)

static void *find(void *library, const char *name) {
	void *function = dlsym(library, name);
	if (!function) fail(name, "libcuda.so.1 does not have it");
	return function;
}
#define LOAD(name) name = find(library, #name)

static void load_driver(void) {
	void *library = dlopen("libcuda.so.1", RTLD_NOW);
	if (!library) fail("load the driver", dlerror());
	LOAD(cuInit);
	LOAD(cuGetErrorName);
	LOAD(cuDeviceGetCount);
	LOAD(cuDeviceGet);
	LOAD(cuDeviceGetUuid);
	LOAD(cuDevicePrimaryCtxRetain);
	LOAD(cuCtxSetCurrent);
	LOAD(cuCtxSynchronize);
	LOAD(cuModuleLoadData);
	LOAD(cuModuleGetFunction);
	LOAD(cuMemAlloc_v2);
	LOAD(cuMemcpyDtoH_v2);
	LOAD(cuLaunchKernel);
}

static void print_uuid(int device) {
	unsigned char uuid[16];
	CHECK(cuDeviceGetUuid(uuid, device));
	printf("GPU");
	for (int i = 0; i < 16; i++) printf(i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", uuid[i]);
	printf("\n");
	fflush(stdout);
}

struct work { void *kernel; CUdeviceptr out; };

static struct work prepare(int device, size_t bytes) {
	struct work work;
	void *context, *module;
	CHECK(cuDevicePrimaryCtxRetain(&context, device));
	CHECK(cuCtxSetCurrent(context));
	CHECK(cuModuleLoadData(&module, ptx));
	CHECK(cuModuleGetFunction(&work.kernel, module, "fill"));
	CHECK(cuMemAlloc_v2(&work.out, bytes));
	return work;
}

static void compute(struct work work) {
	uint32_t steps = STEPS;
	void *parameters[] = {&work.out, &steps};
	CHECK(cuLaunchKernel(work.kernel, BLOCKS, 1, 1, THREADS, 1, 1, 0, NULL, parameters, NULL));
	CHECK(cuCtxSynchronize());
}

/* All steps together are again a multiplication and an addition. */
static void check_result(struct work work) {
	static uint32_t cells[CELLS];
	uint32_t factor = 1, sum = 0;
	for (int step = 0; step < STEPS; step++) {
		factor *= 1664525u;
		sum = sum * 1664525u + 1013904223u;
	}
	CHECK(cuMemcpyDtoH_v2(cells, work.out, sizeof cells));
	for (uint32_t i = 0; i < CELLS; i++)
		if (cells[i] != factor * i + sum) fail("the kernel", "its result is wrong");
}

int main(int argc, char **argv) {
	int list = argc == 2 && strcmp(argv[1], "list") == 0;
	int run = argc == 2 && strcmp(argv[1], "run") == 0;
	int hold = argc == 3 && strcmp(argv[1], "hold") == 0;
	if (!list && !run && !hold) fail("usage", "cuda list | run | hold FILE");
	alarm(DEADLINE_SECONDS);
	load_driver();
	int started = cuInit(0), count, device;
	if (started == CUDA_ERROR_NO_DEVICE) return 0;
	check("cuInit", started);
	CHECK(cuDeviceGetCount(&count));
	for (int ordinal = 0; ordinal < count; ordinal++) {
		CHECK(cuDeviceGet(&device, ordinal));
		if (list) {
			print_uuid(device);
			continue;
		}
		struct work work = prepare(device, hold ? (size_t)HOLD_MIB << 20 : CELLS * sizeof(uint32_t));
		compute(work);
		check_result(work);
		print_uuid(device);
		if (hold) {
			while (access(argv[2], F_OK) != 0) compute(work);
			break;
		}
	}
	return 0;
}
