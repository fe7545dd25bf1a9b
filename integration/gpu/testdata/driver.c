/* A fake driver with two cards. The one file is libcuda.so.1, libnvidia-ml.so.1 and nvidia-smi.
 *
 * Its state is in the directory STATE, given when it is compiled:
 *
 *   cardN    A program that uses card N locks a byte of this file for each MiB. As with the real
 *            driver, the use ends with the program, and its pid is unknown in another PID namespace.
 *   nodeN    A device node, if there is one. A cgroup that denies it hides card N. It is never opened.
 *
 * FAULT, also given when it is compiled, names one way in which the parts disagree.
 */
#define _GNU_SOURCE
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "nvml.h"

#define IS(a, b) (strcmp(a, b) == 0)
#define NAME "NVIDIA Fake 16GB"
#define VERSION "580.1"
enum { CARDS = 2, FIRST_MINOR = 200, TOTAL_MIB = 15360, CONTEXT_MIB = 300, BUSY_PERCENT = 97 };

static const char *const uuids[CARDS] = {"GPU-a0a1a2a3-a4a5-a6a7-a8a9-aaabacadaeaf", "GPU-b0b1b2b3-b4b5-b6b7-b8b9-babbbcbdbebf"};
static const char *const buses[CARDS] = {"0000FA4E:0A:00.0", "0000FA4E:0B:00.0"};
static const char *const card_files[CARDS] = {STATE "/card0", STATE "/card1"};
static const char *const nodes[CARDS] = {STATE "/node0", STATE "/node1"};

/* permitted lists the cards that this process may open. */
static int permitted(int cards[CARDS]) {
	int count = 0;
	for (int card = 0; card < CARDS; card++)
		if (access(nodes[card], R_OK) == 0 || errno != EPERM || IS(FAULT, "cgroups are ignored")) cards[count++] = card;
	return IS(FAULT, "no cards") ? 0 : count;
}

struct use { int pid, mib, percent; };

static struct use use_of(int card) {
	struct flock lock = {.l_type = F_WRLCK};
	int file = open(card_files[card], O_RDONLY);
	int used = fcntl(file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
	close(file);
	if (!used || IS(FAULT, "use is not shown") || (lock.l_pid == 0 && IS(FAULT, "unlisted use is not shown"))) return (struct use){0};
	return (struct use){lock.l_pid, lock.l_len, BUSY_PERCENT};
}

/* CUDA. A device is the number of its card, and a context is the card's entry in uuids. */

enum { CUDA_ERROR_INVALID_DEVICE = 101, CUDA_ERROR_NO_DEVICE = 100, CUDA_ERROR_NOT_FOUND = 500, CUDA_ERROR_INVALID_CONTEXT = 201 };
static int visible[CARDS], visible_count;
static const char *const *current;

int cuInit(unsigned flags) {
	int cards[CARDS], count = permitted(cards);
	if (count == CARDS && IS(FAULT, "CUDA counts backwards")) cards[0] = 1, cards[1] = 0;
	const char *list = getenv("CUDA_VISIBLE_DEVICES");
	for (char *name = strtok(strdup(list ? list : "0,1"), ","); name && visible_count < CARDS; name = strtok(NULL, ",")) {
		int found = -1;
		for (int i = 0; i < count; i++)
			if (IS(name, uuids[cards[i]]) || (name[0] == '0' + i && !name[1])) found = cards[i];
		if (found < 0) break; /* the list ends at the first bad entry */
		visible[visible_count++] = found;
	}
	return visible_count ? 0 : CUDA_ERROR_NO_DEVICE;
}

int cuGetErrorName(int error, const char **name) { return asprintf((char **)name, "error %d", error) < 0; }
int cuDeviceGetCount(int *count) { *count = visible_count; return 0; }

int cuDeviceGet(int *device, int ordinal) {
	if (ordinal >= visible_count) return CUDA_ERROR_INVALID_DEVICE;
	*device = visible[ordinal];
	return 0;
}

int cuDeviceGetUuid(unsigned char *uuid, int device) {
	for (int i = 0; i < 16; i++) uuid[i] = 0xa0 + 16 * device + i;
	return 0;
}

int cuDevicePrimaryCtxRetain(const char *const **context, int device) { *context = &uuids[device]; return 0; }
int cuCtxSetCurrent(const char *const *context) { current = context; return 0; }
int cuCtxSynchronize(void) { return usleep(20000); }
int cuModuleLoadData(const void **module, const void *image) { *module = image; return current ? 0 : CUDA_ERROR_INVALID_CONTEXT; }

int cuModuleGetFunction(const void **function, const char *module, const char *name) {
	*function = strstr(module, name);
	return *function ? 0 : CUDA_ERROR_NOT_FOUND;
}

int cuMemAlloc_v2(void **memory, size_t bytes) {
	struct flock lock = {.l_type = F_RDLCK, .l_len = CONTEXT_MIB + (bytes >> 20)};
	*memory = malloc(bytes);
	return !*memory || fcntl(open(card_files[current - uuids], O_RDONLY), F_SETLK, &lock);
}

int cuMemcpyDtoH_v2(void *to, void *from, size_t bytes) { memcpy(to, from, bytes); return 0; }

int cuLaunchKernel(void *function, unsigned gridX, unsigned gridY, unsigned gridZ,
	unsigned blockX, unsigned blockY, unsigned blockZ, unsigned sharedBytes, void *stream, void **parameters, void **extra) {
	uint32_t *out = *(uint32_t **)parameters[0], factor = 1, sum = 0;
	for (uint32_t left = *(uint32_t *)parameters[1]; left > 0; left--) factor *= 1664525u, sum = sum * 1664525u + 1013904223u;
	for (uint32_t i = 0; i < gridX * blockX; i++) out[i] = factor * i + sum;
	if (IS(FAULT, "a bit flips")) out[77] ^= 4;
	return 0;
}

/* NVML. A handle is the card's entry in uuids. */

#define CARD ((const char *const *)device.handle - uuids)
#define CALL(name, parameters, ...) nvmlReturn_t name parameters { __VA_ARGS__; return NVML_SUCCESS; }

const char *nvmlErrorString(nvmlReturn_t code) { return "Unknown Error"; }
CALL(nvmlInit_v2, (void))
CALL(nvmlSystemGetDriverVersion, (char *out, unsigned size), snprintf(out, size, VERSION))
CALL(nvmlDeviceGetCount_v2, (unsigned *out), int cards[CARDS]; *out = permitted(cards))
CALL(nvmlDeviceGetHandleByIndex_v2, (unsigned i, nvmlDevice_t *out),
	int cards[CARDS];
	if (i >= permitted(cards)) return NVML_ERROR_INVALID_ARGUMENT;
	out->handle = (void *)&uuids[cards[i]])
CALL(nvmlDeviceGetUUID, (nvmlDevice_t device, char *out, unsigned size), snprintf(out, size, "%s", uuids[CARD]))
CALL(nvmlDeviceGetName, (nvmlDevice_t device, char *out, unsigned size), snprintf(out, size, NAME))
CALL(nvmlDeviceGetPciInfo_v3, (nvmlDevice_t device, nvmlPciInfo_t *out), strcpy(out->busId, buses[CARD]))
CALL(nvmlDeviceGetMinorNumber, (nvmlDevice_t device, unsigned *out), *out = FIRST_MINOR + CARD)
CALL(nvmlDeviceGetCudaComputeCapability, (nvmlDevice_t device, int *major, int *minor), *major = 7; *minor = 5)
CALL(nvmlDeviceGetComputeMode, (nvmlDevice_t device, nvmlComputeMode_t *out), *out = NVML_COMPUTEMODE_DEFAULT)
CALL(nvmlDeviceGetPersistenceMode, (nvmlDevice_t device, nvmlEnableState_t *out), *out = NVML_FEATURE_ENABLED)
CALL(nvmlDeviceGetUtilizationRates, (nvmlDevice_t device, nvmlUtilization_t *out), out->gpu = use_of(CARD).percent)
CALL(nvmlDeviceGetMemoryInfo_v2, (nvmlDevice_t device, nvmlMemory_v2_t *out),
	out->total = (unsigned long long)(IS(FAULT, "memory sizes differ") ? TOTAL_MIB / 2 : TOTAL_MIB) << 20;
	out->used = (unsigned long long)use_of(CARD).mib << 20)
CALL(nvmlDeviceGetComputeRunningProcesses_v3, (nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *out),
	struct use use = use_of(CARD);
	*count = use.pid != 0;
	if (*count) *out = (nvmlProcessInfo_t){.pid = use.pid, .usedGpuMemory = (unsigned long long)use.mib << 20})
CALL(nvmlDeviceGetTotalEccErrors, (nvmlDevice_t device, nvmlMemoryErrorType_t kind, nvmlEccCounterType_t counter, unsigned long long *out),
	*out = CARD == 1 && IS(FAULT, "a card has ECC errors"))
CALL(nvmlDeviceGetTotalEnergyConsumption, (nvmlDevice_t device, unsigned long long *out),
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	*out = IS(FAULT, "the energy counter is stuck") ? 1 : 70 * (now.tv_sec * 1000ULL + now.tv_nsec / 1000000)) /* 70 W */

/* nvidia-smi */

static void print_field(const char *field, int card) {
	struct use use = use_of(card);
	if (IS(field, "uuid") || IS(field, "gpu_uuid")) printf("%s", uuids[card]);
	else if (IS(field, "pci.bus_id")) printf("%s", buses[card]);
	else if (IS(field, "name")) printf(NAME);
	else if (IS(field, "driver_version")) printf(VERSION);
	else if (IS(field, "compute_cap")) printf("7.5");
	else if (IS(field, "compute_mode")) printf("Default");
	else if (IS(field, "persistence_mode")) printf("Enabled");
	else if (IS(field, "memory.total")) printf("%d", TOTAL_MIB);
	else if (IS(field, "memory.used")) printf("%d", use.mib);
	else if (IS(field, "pid")) printf("%d", use.pid);
	else printf("Field \"%s\" is not a valid field to query.\n", field), exit(2);
}

static void print_row(const char *query, int card) {
	const char *comma = "";
	for (char *field = strtok(strdup(strchr(query, '=') + 1), ","); field; field = strtok(NULL, ","), comma = ", ") {
		printf("%s", comma);
		print_field(field, card);
	}
	printf("\n");
}

static void print_xml(int card) {
	struct use use = use_of(card);
	printf("<gpu id=\"%s\"><product_name>" NAME "</product_name><uuid>%s</uuid><minor_number>%d</minor_number>"
		"<pci><pci_bus_id>%s</pci_bus_id></pci><fb_memory_usage><total>%d MiB</total><reserved>0 MiB</reserved><used>%d MiB</used></fb_memory_usage>"
		"<utilization><gpu_util>%d %%</gpu_util></utilization><processes>",
		buses[card], uuids[card], FIRST_MINOR + card, buses[card], TOTAL_MIB, use.mib, use.percent);
	if (use.pid) printf("<process_info><pid>%d</pid><type>C</type><used_memory>%d MiB</used_memory></process_info>", use.pid, use.mib);
	printf("</processes></gpu>\n");
}

int main(int argc, char **argv) {
	int cards[CARDS], count = permitted(cards);
	if (count == 0) return printf("No devices were found\n"), 6;
	if (argc < 2) return 2;
	if (IS(argv[1], "-q")) printf("<nvidia_smi_log><driver_version>" VERSION "</driver_version><attached_gpus>%d</attached_gpus>\n", count);
	for (int i = 0; i < count; i++) {
		if (IS(argv[1], "-L")) printf("GPU %d: " NAME " (UUID: %s)\n", i, uuids[cards[i]]);
		else if (IS(argv[1], "-q")) print_xml(cards[i]);
		else if (strstr(argv[1], "--query-gpu=")) print_row(argv[1], cards[i]);
		else if (!strstr(argv[1], "--query-compute-apps=")) return 2; /* so nothing can change a setting */
		else if (use_of(cards[i]).pid) print_row(argv[1], cards[i]);
	}
	if (IS(argv[1], "-q")) printf("</nvidia_smi_log>\n");
	return 0;
}
