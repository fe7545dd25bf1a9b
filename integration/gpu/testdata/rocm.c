/* A fake HIP library for two cards, which ROCm counts against bus order. SYSFS is the directory that stands for /sys.
 * With COUNTS_BY_BUS it has the other order, which the checks must notice.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef COUNTS_BY_BUS
static const int buses[] = {3, 9};
#else
static const int buses[] = {9, 3};
#endif
static int visible[2], current;
static char pattern, directory[4096], file[4200];

int hipGetDeviceCount(int *count) {
	int open_nodes[2], open_count = 0;
	for (int rank = 0; rank < 2; rank++) {
		snprintf(file, sizeof file, SYSFS "/node%d", rank);
		if (open(file, O_RDONLY) >= 0 || errno != EPERM) open_nodes[open_count++] = rank;
	}
	const char *list = getenv("CUDA_VISIBLE_DEVICES");
	*count = 0;
	for (const char *c = list ? list : "0,1"; *c && *count < 2; c++)
		if (*c >= '0' && *c - '0' < open_count) visible[(*count)++] = open_nodes[*c - '0'];
	return *count ? 0 : 100;
}

int hipSetDevice(int device) { current = visible[device]; return 0; }
int hipDeviceGetPCIBusId(char *id, int length, int device) { snprintf(id, length, "0000:%02x:00.0", buses[visible[device]]); return 0; }
int hipMemset(void *memory, int value, size_t bytes) { pattern = value; return 0; }
int hipMemcpy(void *to, const void *from, size_t bytes, int kind) { memset(to, pattern, bytes); return 0; }

int hipMalloc(void **memory, size_t bytes) {
	snprintf(directory, sizeof directory, SYSFS "/class/kfd/kfd/proc/%d", getpid());
	snprintf(file, sizeof file, "%s/vram_%d", directory, 1000 + current);
	umask(0);
	mkdir(directory, 0755);
	FILE *out = fopen(file, "w");
	*memory = NULL;
	return !out || fprintf(out, "%zu\n", bytes) < 0 || fclose(out);
}

int hipFree(void *memory) { return unlink(file) || rmdir(directory); }
