// A stand-in for libnvidia-ml.so.1, written from the NVML API Reference. It has not met a device.
//
// The host has three GPUs. The first is idle and another job's. The second has the UUID that drygpu
// gives, and reads its state from the file that NVML_STATE names. The third is an old one, split by MIG.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6 };
typedef struct { unsigned index; const char *uuid; } Device;
typedef struct { unsigned utilization, milliwatts, limit, mhz, celsius; unsigned long long reasons; } State;

static Device devices[] = {
    {0, "GPU-11111111-0000-0000-0000-000000000000"},
    {1, "GPU-00000000-0000-0000-0000-000000000000"},
    {2, "GPU-22222222-0000-0000-0000-000000000000"},
    {9, "MIG-33333333-0000-0000-0000-000000000000"},
};

static State state(Device *device) {
    State idle = {0, 60000, 700000, 345, 30, 0x1}, busy = {90, 400000, 700000, 1980, 60, 0};
    FILE *file = getenv("NVML_STATE") ? fopen(getenv("NVML_STATE"), "r") : NULL;
    if (file) {
        fscanf(file, "%u %u %u %u %u %llu", &busy.utilization, &busy.milliwatts, &busy.limit,
               &busy.mhz, &busy.celsius, &busy.reasons);
        fclose(file);
    }
    return device->index ? busy : idle;
}

int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetHandleByUUID(const char *uuid, Device **found) {
    for (int n = 0; n < 4; n++)
        if (!strcmp(uuid, devices[n].uuid)) return *found = &devices[n], SUCCESS;
    return NOT_FOUND;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device *instance, Device **parent) {
    return instance == &devices[3] ? (*parent = &devices[2], SUCCESS) : INVALID_ARGUMENT;
}

int nvmlDeviceGetUUID(Device *d, char *out, unsigned length) { return strncpy(out, d->uuid, length), SUCCESS; }
int nvmlDeviceGetIndex(Device *d, unsigned *out) { return *out = d->index, SUCCESS; }
int nvmlDeviceGetPowerUsage(Device *d, unsigned *out) { return *out = state(d).milliwatts, SUCCESS; }
int nvmlDeviceGetEnforcedPowerLimit(Device *d, unsigned *out) { return *out = state(d).limit, SUCCESS; }
int nvmlDeviceGetPowerManagementDefaultLimit(Device *d, unsigned *out) { return *out = 700000, SUCCESS; }
int nvmlDeviceGetTemperature(Device *d, int sensor, unsigned *out) { return *out = state(d).celsius, SUCCESS; }

// The clock of type 1 is the SMs', and that of type 2 the memory's.
int nvmlDeviceGetClockInfo(Device *d, int type, unsigned *out) { return *out = type == 2 ? 2619 : state(d).mhz, SUCCESS; }
int nvmlDeviceGetMaxClockInfo(Device *d, int type, unsigned *out) { return *out = type == 2 ? 2619 : 1980, SUCCESS; }

int nvmlDeviceGetUtilizationRates(Device *d, unsigned out[2]) {
    if (d->index == 2) return NOT_SUPPORTED;  // with MIG
    return out[0] = state(d).utilization, out[1] = 7, SUCCESS;
}

int nvmlDeviceGetMemoryInfo(Device *d, unsigned long long out[3]) {  // total, free, used
    return out[0] = 80000000000, out[1] = 60000000000, out[2] = 20000000000, SUCCESS;
}

int nvmlDeviceGetCurrentClocksEventReasons(Device *d, unsigned long long *out) {
    return d->index == 2 ? NOT_SUPPORTED : (*out = state(d).reasons, SUCCESS);
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Device *d, unsigned long long *out) {
    return *out = state(d).reasons, SUCCESS;
}

// Millijoules since the driver was loaded.
int nvmlDeviceGetTotalEnergyConsumption(Device *d, unsigned long long *out) {
    static double used = 5e9, last;
    struct timespec now;
    if (d->index == 2) return NOT_SUPPORTED;
    clock_gettime(CLOCK_MONOTONIC, &now);
    double seconds = now.tv_sec + now.tv_nsec / 1e9;
    used += last ? (seconds - last) * state(d).milliwatts : 0;
    return last = seconds, *out = used, SUCCESS;
}

const char *nvmlErrorString(int code) { return "an error of the stand-in"; }
