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

// What a processor holds while it runs one part of a launch.
typedef struct {
    const rf_launch *launch;
    rf_word *arguments;
    bool *contended;  // For each argument, whether other processors may be using it.
    char *shared, *frames;
    i64 *fault;  // The number of the check that failed, from 1, and then its details.
    const i64 *failed_part;
} rf_worker;

enum { RF_FAULT = -1, RF_DONE = 0, RF_NO_PART = 1 << 30 };

struct rf_launch {
    int (*run_blocks)(const rf_worker *worker, const i64 first[3], i64 count);
    void (*print)(i64 number, const rf_word *values);
    i64 argument_count, fault_words, exchange_bytes, frames_bytes;
    i64 blocks_at_once, axes[3] /* The fastest first. */, block[3];
    i64 grid[3], shared_bytes;
    i64 threads, parts, copied_arrays;
    const rf_copies *copies;
    rf_word arguments[];
};
