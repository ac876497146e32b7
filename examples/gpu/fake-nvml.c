// A stand-in for libnvidia-ml.so.1. Each card is a numbered folder below $FAKE_NVML, whose files are all optional:
//
//   users        a line "PID BYTES PERCENT" for each process
//   xids         append a number to raise that Xid
//   temperature, throttle, uncorrected    a number
//   energy       millijoules so far; without it, the card has no such counter
//   lost         every query fails as for a card that has fallen off the bus
//   stuck        no query returns
//   mig          it says nothing of its processes
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, TIMEOUT = 10, LOST = 15 };
typedef unsigned long long wide;
// Its number, plus one.
typedef uintptr_t card;
struct memory { unsigned version; wide total, reserved, free, used; };
struct process { unsigned pid; wide bytes; unsigned gpu_instance, compute_instance; };
struct use { unsigned pid; wide stamp; unsigned sm, memory, encoder, decoder; };
struct event { card device; wide type, data; unsigned gpu_instance, compute_instance; };
struct listener { card device; unsigned seen; };

static FILE *open_file(card device, const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%u/%s", getenv("FAKE_NVML"), (unsigned)device - 1, name);
    return fopen(path, "re");
}

static int has(card device, const char *name) {
    FILE *file = open_file(device, name);
    return file && fclose(file) == 0;
}

// The file's number at this index, if it has one.
static wide number(card device, const char *name, unsigned index, wide otherwise) {
    FILE *file = open_file(device, name);
    wide value = 0;
    unsigned count = 0;
    while (file && count <= index && fscanf(file, "%llu", &value) == 1) count++;
    if (file) fclose(file);
    return count > index ? value : otherwise;
}

static int status(card device) {
    while (has(device, "stuck")) usleep(10000);
    return has(device, "lost") ? LOST : OK;
}

// Sets the count of users, and says whether they can be written into as much room as the count gave before.
static int count_users(card device, unsigned *count) {
    unsigned room = *count;
    for (*count = 0; number(device, "users", 3 * *count, 0); ++*count) {}
    return status(device) ? LOST : has(device, "mig") ? NOT_SUPPORTED : *count > room ? INSUFFICIENT_SIZE : OK;
}

int nvmlInit_v2(void) { return OK; }
int nvmlShutdown(void) { return OK; }
int nvmlDeviceGetCount_v2(unsigned *count) {
    for (*count = 0; has(*count + 1, "."); ++*count) {}
    return OK;
}
int nvmlDeviceGetHandleByIndex_v2(unsigned index, card *device) { return *device = index + 1, OK; }
int nvmlDeviceGetUUID(card device, char *text, unsigned room) { return snprintf(text, room, "GPU-fake-%u", (unsigned)device - 1), OK; }
int nvmlDeviceGetName(card, char *text, unsigned room) { return snprintf(text, room, "Fake card"), OK; }
int nvmlDeviceGetTemperature(card device, int, unsigned *degrees) { return *degrees = number(device, "temperature", 0, 60), status(device); }
int nvmlDeviceGetPowerUsage(card device, unsigned *milliwatts) { return *milliwatts = 250000, status(device); }
int nvmlDeviceGetTotalEnergyConsumption(card device, wide *millijoules) {
    return *millijoules = number(device, "energy", 0, 0), has(device, "energy") ? status(device) : NOT_SUPPORTED;
}
int nvmlDeviceGetCurrentClocksThrottleReasons(card device, wide *mask) { return *mask = number(device, "throttle", 0, 0), status(device); }
int nvmlDeviceGetTotalEccErrors(card device, int is_uncorrected, int, wide *count) {
    return *count = is_uncorrected ? number(device, "uncorrected", 0, 0) : 0, status(device);
}
int nvmlDeviceGetUtilizationRates(card device, unsigned percents[2]) {
    percents[0] = percents[1] = number(device, "users", 2, 0);
    return has(device, "mig") ? NOT_SUPPORTED : status(device);
}
int nvmlDeviceGetMemoryInfo_v2(card device, struct memory *memory) {
    wide total = 16ULL << 30, used = number(device, "users", 1, 0);
    *memory = (struct memory){memory->version, total, 0, total - used, used};
    return status(device);
}
int nvmlDeviceGetComputeRunningProcesses_v3(card device, unsigned *count, struct process *rows) {
    int result = count_users(device, count);
    for (unsigned at = 0; result == OK && at < *count; at++)
        rows[at] = (struct process){number(device, "users", 3 * at, 0), number(device, "users", 3 * at + 1, 0), -1, -1};
    return result;
}
int nvmlDeviceGetProcessUtilization(card device, struct use *rows, unsigned *count, wide) {
    int result = count_users(device, count);
    for (unsigned at = 0; result == OK && at < *count; at++)
        rows[at] = (struct use){number(device, "users", 3 * at, 0), time(NULL) * 1000000ULL, number(device, "users", 3 * at + 2, 0), 0, 0, 0};
    return result == OK && *count == 0 ? NOT_FOUND : result;
}

int nvmlEventSetCreate(struct listener **set) { return *set = calloc(1, sizeof **set), OK; }
int nvmlEventSetFree(struct listener *set) { return free(set), OK; }
int nvmlDeviceRegisterEvents(card device, wide, struct listener *set) { return set->device = device, OK; }
int nvmlEventSetWait_v2(struct listener *set, struct event *event, unsigned milliseconds) {
    for (unsigned waited = 0; waited < milliseconds; waited += 10, usleep(10000)) {
        wide xid = number(set->device, "xids", set->seen, 0);
        if (xid) return set->seen++, *event = (struct event){set->device, 0x8, xid, -1, -1}, OK;
    }
    return TIMEOUT;
}
