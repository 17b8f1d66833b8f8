// What a kernel and the runtime agree on. `launch.py` packs `rf_launch` in this order.

typedef union {
    i64 integer;
    f64 real;
    char *address;
} rf_word;

// Zeroed copies of an array that is only added to, one for each part of a launch but the first.
typedef struct {
    i64 argument, is_float, itemsize, elements, bytes_apart;
    char *first;
} rf_copies;

typedef struct rf_launch rf_launch;

// What the processors share while they run a launch.
typedef struct {
    const rf_launch *launch;
    rf_call *call;
    i64 next_part, failed_part, *fault, busy_threads, merging_threads;
    u64 stalled;  // See `waiting.c`.
    bool locked;
} rf_progress;

// What one processor holds.
typedef struct rf_worker rf_worker;
struct rf_worker {
    const rf_launch *launch;
    rf_word *arguments;
    bool *contended;  // For each argument, whether other processors may be using it.
    char *shared, *frames;
    i64 *fault;  // The number of the check that failed, from 1, and then its details.
    rf_progress *progress;
    bool (*print)(rf_worker *, i64 number, const rf_word *values);  // False if Python raised.
    i64 (*refuel)(rf_worker *);  // Gives new fuel, or 0 if the launch is to stop.
    i64 fuel, part;
    // Only for kernels whose threads may wait for one another.
    struct rf_waiting *waiting;
    bool changed, progressed;
    i64 paused_loop;
};

enum { RF_WAITING = -2, RF_FAULT = -1, RF_DONE = 0, RF_NO_PART = 1 << 30 };

// Faults that are no check's. A deadlock in waiting loop `k` is `RF_DEADLOCK - k`.
enum { RF_NO_MEMORY = -1, RF_DEADLOCK = -2 };

// Fuel is the number of operations that a worker may run before it asks whether to stop.
// `RF_SPEND` is false if it must.
enum { RF_FUEL = 1 << 18 };
#define RF_SPEND(fuel, work) (RF_LIKELY((fuel -= (work)) >= 0) || (fuel = rf_refuel(worker)))

// Unless the compiler knows how rare the call is, it keeps a loop's vectors out of registers.
RF_OUTLINE __attribute__((cold)) i64 rf_refuel(rf_worker *worker) { return worker->refuel(worker); }

#define RF_WHOLE_LINES(bytes) (((bytes) + 63) & -64)

extern void *calloc(__SIZE_TYPE__, __SIZE_TYPE__), free(void *);

struct rf_launch {
    int (*run_blocks)(rf_worker *worker, const i64 first[3], i64 count);
    void (*finish_blocks)(rf_worker *worker, bool going);  // See `waiting.c`. It may be null.
    void *print;  // A Python function.
    i64 argument_count, fault_words, exchange_bytes, frames_bytes;
    i64 gang_work, block_work, blocks_at_once, axes[3] /* The fastest first. */, block[3];
    i64 grid[3], shared_bytes;
    i64 threads, parts, copied_arrays;
    const rf_copies *copies;
    rf_word arguments[];
};
