/* A fake NVML. probetest.go describes the state file that drives it. */
#define _GNU_SOURCE
#define NVML_NO_UNVERSIONED_FUNC_DEFS
#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "nvml.h"

#define MAX 80
#define MIB (1024ULL * 1024)
#define IS(a, b) (strcmp(a, b) == 0)

/* A device is the lines of the state file that follow its own. devices[0] is the host. */
struct line { char key[32], value[160]; };
struct nvmlDevice_st { struct line *lines; int count, card, slices; };
static struct line lines[2048];
static struct nvmlDevice_st devices[MAX], *host = devices, *cards[MAX];
static int device_count = 1, card_count;

static const char *beside(const char *name, const char *suffix) {
	static char path[4096];
	Dl_info self;
	dladdr(lines, &self);
	snprintf(path, sizeof path, "%.*s/nvml.%s%s", (int)(strrchr(self.dli_fname, '/') - self.dli_fname), self.dli_fname, name, suffix);
	return path;
}

__attribute__((constructor)) static void load(void) {
	FILE *f = fopen(beside("state", ""), "r");
	char text[256];
	host->lines = lines;
	for (struct line *l = lines; f && l < lines + 2048 && device_count < MAX && fgets(text, sizeof text, f);) {
		if (sscanf(text, " %31s%*[ \t]%159[^\n]", l->key, l->value) < 1) continue;
		if (IS(l->key, "gpu")) cards[card_count++] = &devices[device_count];
		if (IS(l->key, "slice")) cards[card_count - 1]->slices++;
		if (IS(l->key, "gpu") || IS(l->key, "slice")) devices[device_count++] = (struct nvmlDevice_st){l, 0, card_count - 1};
		devices[device_count - 1].count++;
		l++;
	}
	if (f) fclose(f);
}

static const char *nth(struct nvmlDevice_st *d, const char *key, int n) {
	for (int i = 0; i < d->count; i++)
		if (IS(d->lines[i].key, key) && n-- == 0) return d->lines[i].value;
	return NULL;
}

static unsigned long long number(struct nvmlDevice_st *d, const char *key, unsigned long long otherwise) {
	return nth(d, key, 0) ? strtoull(nth(d, key, 0), NULL, 10) : otherwise;
}

/* anywhere finds a line of any device whose value is the given one. */
static int anywhere(const char *key, const char *value) {
	for (struct line *l = lines; l < lines + 2048 && *l->key; l++)
		if (IS(l->key, key) && (!value || IS(l->value, value))) return 1;
	return 0;
}

static nvmlReturn_t failure(struct nvmlDevice_st *d, const char *function) {
	char name[160];
	int code;
	for (int i = 0; nth(d, "fail", i); i++)
		if (sscanf(nth(d, "fail", i), "%159s %d", name, &code) == 2 && IS(name, function)) return code;
	return NVML_SUCCESS;
}

static nvmlReturn_t enter(struct nvmlDevice_st *d, const char *function) {
	FILE *calls = anywhere("trace", NULL) ? fopen(beside("calls", ""), "a") : NULL;
	if (calls) fprintf(calls, "%s\n", function), fclose(calls);
	if (IS(function, "nvmlInit_v2")) usleep(1000 * number(host, "slow", 0));
	while (anywhere("hang", function)) pause();
	if (anywhere("crash", function)) signal(SIGSEGV, SIG_DFL), raise(SIGSEGV);
	if (nth(d, "lost", 0) && !strstr(function, "GetPciInfo")) return NVML_ERROR_GPU_IS_LOST;
	return failure(d, function) ? failure(d, function) : failure(host, function);
}

/* CALL defines a function that runs its statements on device d, unless the state makes it fail. */
#define CALL(name, device, parameters, ...) \
	nvmlReturn_t name parameters { \
		struct nvmlDevice_st *d = device; \
		nvmlReturn_t failed = enter(d, __func__); \
		if (failed) return failed; \
		__VA_ARGS__; \
		return NVML_SUCCESS; \
	}
#define GETTER(name, type, key, otherwise) CALL(name, card.handle, (nvmlDevice_t card, type *out), *out = number(d, key, otherwise))

const char *nvmlErrorString(nvmlReturn_t code) {
	switch (code) {
	case NVML_ERROR_NOT_SUPPORTED: return "Not Supported";
	case NVML_ERROR_NO_PERMISSION: return "Insufficient Permissions";
	case NVML_ERROR_DRIVER_NOT_LOADED: return "Driver Not Loaded";
	case NVML_ERROR_GPU_IS_LOST: return "GPU is lost";
	case NVML_ERROR_LIB_RM_VERSION_MISMATCH: return "Driver/library version mismatch";
	default: return "Unknown Error";
	}
}

CALL(nvmlInit_v2, host, (void))
CALL(nvmlSystemGetDriverVersion, host, (char *out, unsigned size), snprintf(out, size, "%s", nth(host, "driver", 0) ?: "580.0"))
CALL(nvmlDeviceGetCount_v2, host, (unsigned *out), *out = card_count)
CALL(nvmlDeviceGetHandleByIndex_v2, host, (unsigned i, nvmlDevice_t *out),
	if (i >= card_count) return NVML_ERROR_INVALID_ARGUMENT;
	if (nth(cards[i], "gone", 0)) return NVML_ERROR_GPU_IS_LOST;
	out->handle = cards[i])

CALL(nvmlDeviceGetUUID, card.handle, (nvmlDevice_t card, char *out, unsigned size), snprintf(out, size, "%s", d->lines[0].value))
CALL(nvmlDeviceGetName, card.handle, (nvmlDevice_t card, char *out, unsigned size), snprintf(out, size, "%s", nth(d, "name", 0) ?: "NVIDIA Fake"))

static void address(struct nvmlDevice_st *d, char *out, size_t size, const char *domain) {
	if (nth(d, "bus", 0)) snprintf(out, size, "%s", nth(d, "bus", 0));
	else snprintf(out, size, "%s:%02X:00.0", domain, d->card + 1);
}
CALL(nvmlDeviceGetPciInfo_v3, card.handle, (nvmlDevice_t card, nvmlPciInfo_t *out), address(d, out->busId, sizeof out->busId, "00000000"))
CALL(nvmlDeviceGetPciInfo_v2, card.handle, (nvmlDevice_t card, nvmlPciInfo_t *out), address(d, out->busIdLegacy, sizeof out->busIdLegacy, "0000"))
GETTER(nvmlDeviceGetMinorNumber, unsigned, "minor", d->card)
CALL(nvmlDeviceGetCudaComputeCapability, card.handle, (nvmlDevice_t card, int *major, int *minor),
	*major = number(d, "capability", 80) / 10;
	*minor = number(d, "capability", 80) % 10)

CALL(nvmlDeviceGetMemoryInfo, card.handle, (nvmlDevice_t card, nvmlMemory_t *out),
	out->total = number(d, "total", 4096) * MIB;
	out->used = (number(d, "used", 0) + number(d, "reserved", 0)) * MIB)
CALL(nvmlDeviceGetMemoryInfo_v2, card.handle, (nvmlDevice_t card, nvmlMemory_v2_t *out),
	if (out->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
	out->total = number(d, "total", 4096) * MIB;
	out->reserved = number(d, "reserved", 0) * MIB;
	out->used = number(d, "used", 0) * MIB)

/* A process's memory of -1 is "not available". */
#define PROCESSES(name, type, key) CALL(name, card.handle, (nvmlDevice_t card, unsigned *count, type *out), \
	unsigned room = *count; \
	for (*count = 0; nth(d, key, *count); ++*count) { \
		long long mib = 0; \
		if (*count >= room) continue; \
		sscanf(nth(d, key, *count), "%u %lld", &out[*count].pid, &mib); \
		out[*count].usedGpuMemory = mib < 0 ? NVML_VALUE_NOT_AVAILABLE : mib * MIB; \
	} \
	if (*count > room) return NVML_ERROR_INSUFFICIENT_SIZE)
PROCESSES(nvmlDeviceGetComputeRunningProcesses, nvmlProcessInfo_v1_t, "compute")
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v3, nvmlProcessInfo_t, "compute")
PROCESSES(nvmlDeviceGetMPSComputeRunningProcesses_v3, nvmlProcessInfo_t, "mps")
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v3, nvmlProcessInfo_t, "graphics")
CALL(nvmlSystemGetProcessName, host, (unsigned pid, char *out, unsigned size),
	for (struct line *l = lines; l < lines + 2048 && *l->key; l++) {
		unsigned listed;
		char name[160];
		if ((IS(l->key, "compute") || IS(l->key, "mps") || IS(l->key, "graphics")) && sscanf(l->value, "%u %*d %159[^\n]", &listed, name) == 2 && listed == pid)
			return snprintf(out, size, "%s", name), NVML_SUCCESS;
	}
	return NVML_ERROR_NOT_FOUND)

GETTER(nvmlDeviceGetDisplayActive, nvmlEnableState_t, "display", 0)
GETTER(nvmlDeviceGetPersistenceMode, nvmlEnableState_t, "persistence", 0)
GETTER(nvmlDeviceGetTotalEnergyConsumption, unsigned long long, "energy", 0)
CALL(nvmlDeviceGetUtilizationRates, card.handle, (nvmlDevice_t card, nvmlUtilization_t *out), out->gpu = number(d, "utilization", 0))

CALL(nvmlDeviceGetComputeMode, card.handle, (nvmlDevice_t card, nvmlComputeMode_t *out),
	FILE *f = fopen(beside("mode.", d->lines[0].value), "r");
	int set = f ? fgetc(f) : EOF;
	*out = set == EOF ? number(d, "mode", 0) : set - '0';
	if (f) fclose(f))
CALL(nvmlDeviceSetComputeMode, card.handle, (nvmlDevice_t card, nvmlComputeMode_t mode),
	FILE *f = fopen(beside("mode.", d->lines[0].value), "r+") ?: fopen(beside("mode.", d->lines[0].value), "w");
	if (!f) return NVML_ERROR_NO_PERMISSION;
	fputc('0' + mode, f);
	fclose(f))

/* The last limit is kept in a file. With "limit_error", another one is read back. */
CALL(nvmlDeviceSetMemoryLimits_v1, card.handle, (nvmlDevice_t card, nvmlSetMemoryLimits_v1_t *in),
	FILE *f = fopen(beside("limit.", d->lines[0].value), "w");
	if (!f) return NVML_ERROR_NO_PERMISSION;
	fprintf(f, "%llu %llu %s", in->softLimit, in->hardLimit, in->nameSpace);
	fclose(f))
CALL(nvmlDeviceGetMemoryLimits_v1, card.handle, (nvmlDevice_t card, nvmlGetMemoryLimits_v1_t *out),
	FILE *f = fopen(beside("limit.", d->lines[0].value), "r");
	if (!f || fscanf(f, "%llu %llu", &out->softLimit, &out->hardLimit) != 2) return NVML_ERROR_NOT_FOUND;
	out->hardLimit += number(d, "limit_error", 0);
	fclose(f))

/* Corrected and lifetime counts are never zero, so that asking for the wrong one shows. */
CALL(nvmlDeviceGetTotalEccErrors, card.handle, (nvmlDevice_t card, nvmlMemoryErrorType_t kind, nvmlEccCounterType_t counter, unsigned long long *out),
	*out = kind == NVML_MEMORY_ERROR_TYPE_UNCORRECTED && counter == NVML_VOLATILE_ECC ? number(d, "ecc", 0) : 999)
CALL(nvmlDeviceGetRemappedRows, card.handle, (nvmlDevice_t card, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *broken),
	if (nth(d, "retire_pending", 0)) return NVML_ERROR_NOT_SUPPORTED;
	*corrected = *uncorrected = 7;
	*pending = number(d, "remap_pending", 0);
	*broken = number(d, "remap_failed", 0))
GETTER(nvmlDeviceGetRetiredPagesPendingStatus, nvmlEnableState_t, "retire_pending", 0)
CALL(nvmlDeviceGetFieldValues, card.handle, (nvmlDevice_t card, int count, nvmlFieldValue_t *v),
	for (; count--; v++) {
		v->nvmlReturn = v->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
		v->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
		v->value.uiVal = number(d, "recovery", 0);
	})

/* A newer caller's structure is refused by a driver whose newest form is fabric_version. */
CALL(nvmlDeviceGetGpuFabricInfoV, card.handle, (nvmlDevice_t card, nvmlGpuFabricInfoV_t *out),
	if (out->version >> 24 > number(host, "fabric_version", 3)) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
	out->state = number(d, "fabric_state", 0);
	out->status = number(d, "fabric_status", 0);
	out->healthMask = number(d, "fabric_mask", 0);
	if (out->version == nvmlGpuFabricInfo_v3) out->healthSummary = number(d, "fabric_summary", 0))
CALL(nvmlDeviceGetGpuFabricInfo, card.handle, (nvmlDevice_t card, nvmlGpuFabricInfo_t *out),
	out->state = number(d, "fabric_state", 0);
	out->status = number(d, "fabric_status", 0))
CALL(nvmlDeviceGetAddressingMode, card.handle, (nvmlDevice_t card, nvmlDeviceAddressingMode_t *out), out->value = number(d, "addressing", 0))

CALL(nvmlDeviceGetGpuInstanceId, card.handle, (nvmlDevice_t card, unsigned *out),
	if (!nth(d, "instance", 0)) return NVML_ERROR_NOT_SUPPORTED;
	*out = number(d, "instance", 0))
CALL(nvmlDeviceGetMigMode, card.handle, (nvmlDevice_t card, unsigned *current, unsigned *pending), *current = *pending = number(d, "mig", d->slices > 0))
CALL(nvmlDeviceGetMaxMigDeviceCount, card.handle, (nvmlDevice_t card, unsigned *out), *out = 7)
CALL(nvmlDeviceGetMigDeviceHandleByIndex, card.handle, (nvmlDevice_t card, unsigned i, nvmlDevice_t *out),
	if (i >= d->slices) return NVML_ERROR_NOT_FOUND;
	out->handle = d + 1 + i)

CALL(nvmlDeviceGetNvLinkState, card.handle, (nvmlDevice_t card, unsigned link, nvmlEnableState_t *out),
	if (!nth(d, "nvlink", 0)) return NVML_ERROR_NOT_SUPPORTED;
	if (link >= 18) return NVML_ERROR_INVALID_ARGUMENT;
	*out = nth(d, "nvlink", link) != NULL)
CALL(nvmlDeviceGetNvLinkRemoteDeviceType, card.handle, (nvmlDevice_t card, unsigned link, nvmlIntNvLinkDeviceType_t *out),
	*out = IS(nth(d, "nvlink", link), "switch") ? NVML_NVLINK_DEVICE_TYPE_SWITCH : NVML_NVLINK_DEVICE_TYPE_GPU)
CALL(nvmlDeviceGetNvLinkRemotePciInfo_v2, card.handle, (nvmlDevice_t card, unsigned link, nvmlPciInfo_t *out),
	const char *peer = nth(d, "nvlink", link);
	snprintf(out->busId, sizeof out->busId, "%s", IS(peer, "switch") ? "00000000:F0:00.0" : peer))
