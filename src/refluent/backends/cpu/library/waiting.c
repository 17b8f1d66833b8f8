// Runs a kernel whose threads may wait for one another (see `waits.py`).
//
// A block in which a thread has paused is parked: its memory is set aside, and it gets a turn in
// each round. When a round brings no progress, the worker starts more blocks, as many as it has
// room for. When no worker can progress or start a block, the launch has deadlocked.

extern void *malloc(__SIZE_TYPE__), *memcpy(void *, const void *, __SIZE_TYPE__);

enum {
    MOST_PARKED_BYTES = 1 << 27,  // For each worker.
    // A wait can look like progress, as when it takes a semaphore's count and puts it back.
    MOST_ROUNDS_WITHOUT_STARTING = 64,
    // The host may yet set what the threads wait for.
    QUIET_ROUNDS = 4, QUIET_MILLISECONDS = 2000,
    // `stalled` counts the workers that have given up, in its low bits. Any progress clears them
    // and raises the rest, which is the epoch.
    ONE_EPOCH = 1 << 20,
};

typedef struct rf_parked {
    struct rf_parked *next;
    i64 at[3];
    char *shared;
    rf_word arguments[];
} rf_parked;

typedef struct rf_waiting {
    rf_parked *first, **end;
    i64 parked, room, rounds;
    u64 epoch;
    i64 quiet_rounds, quiet_since;  // In that epoch.
    bool has_given_up;
} rf_waiting;

RF_OUTLINE int run_block(rf_worker *worker, const i64 at[3], int phase) {
    return run_blocks(worker, at, 1, phase);
}

static i64 block_bytes(const rf_launch *launch) {
    return launch->exchange_bytes + RF_WHOLE_LINES(launch->shared_bytes) + launch->frames_bytes;
}

static bool park(rf_worker *worker, const i64 at[3]) {
    const rf_launch *launch = worker->launch;
    if (!worker->waiting) {
        if (!(worker->waiting = malloc(sizeof(rf_waiting)))) return 0;
        *worker->waiting = (rf_waiting){.end = &worker->waiting->first, .room = 1, .epoch = -1};
    }
    i64 argument_bytes = launch->argument_count * sizeof(rf_word);
    rf_parked *block = malloc(sizeof(rf_parked) + argument_bytes + 64 + block_bytes(launch));
    if (!block) return 0;
    char *memory = (char *)RF_WHOLE_LINES((i64)block->arguments + argument_bytes);
    *block = (rf_parked){0, {at[0], at[1], at[2]}, memory + launch->exchange_bytes};
    memcpy(block->arguments, worker->arguments, argument_bytes);
    memcpy(memory, worker->shared - launch->exchange_bytes, block_bytes(launch));
    *worker->waiting->end = block;
    worker->waiting->end = &block->next;
    worker->waiting->parked++;
    return 1;
}

static int resume(rf_worker *worker, rf_parked *block) {
    rf_word *arguments = worker->arguments;
    char *shared = worker->shared, *frames = worker->frames;
    worker->arguments = block->arguments;
    worker->shared = block->shared, worker->frames = block->shared + (frames - shared);
    int next = run_block(worker, block->at, RF_WAITING);
    worker->arguments = arguments, worker->shared = shared, worker->frames = frames;
    return next;
}

// Gives each parked block a turn, oldest first. False if the launch is stopping.
static bool run_round(rf_worker *worker) {
    rf_waiting *waiting = worker->waiting;
    rf_parked **link = &waiting->first;
    for (rf_parked *block; (block = *link);) {
        int next = resume(worker, block);
        if (next == RF_FAULT || !RF_SPEND(worker->fuel, worker->launch->block_work)) return 0;
        if (next == RF_WAITING) {
            link = &block->next;
        } else {
            *link = block->next;
            free(block);
            waiting->parked--;
        }
    }
    waiting->end = link;
    // The thread that they wait for may have stopped at a fault.
    return __atomic_load_n(&worker->progress->failed_part, __ATOMIC_RELAXED) == RF_NO_PART;
}

static void start_epoch(rf_progress *progress) {
    u64 old = __atomic_load_n(&progress->stalled, __ATOMIC_SEQ_CST);
    while (!__atomic_compare_exchange_n(
        &progress->stalled, &old, (old | (ONE_EPOCH - 1)) + 1, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
        continue;
}

// After a round without progress, by a worker that can start no block.
static bool is_deadlocked(rf_worker *worker) {
    rf_waiting *waiting = worker->waiting;
    rf_progress *progress = worker->progress;
    // In this order, since a worker that leaves starts an epoch first.
    i64 busy = __atomic_load_n(&progress->busy_threads, __ATOMIC_SEQ_CST);
    u64 stalled = __atomic_load_n(&progress->stalled, __ATOMIC_SEQ_CST);
    if (stalled / ONE_EPOCH != waiting->epoch) {
        waiting->epoch = stalled / ONE_EPOCH;
        waiting->quiet_rounds = waiting->has_given_up = 0;
        waiting->quiet_since = rf_milliseconds();
    }
    if (waiting->has_given_up) return stalled % ONE_EPOCH >= busy;
    if (++waiting->quiet_rounds > QUIET_ROUNDS
        && rf_milliseconds() - waiting->quiet_since > QUIET_MILLISECONDS)
        waiting->has_given_up = __atomic_compare_exchange_n(
            &progress->stalled, &stalled, stalled + 1, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    return 0;
}

// Runs rounds until there is room for another block, or if none is left, until all have ended.
static bool run_rounds(rf_worker *worker, bool has_more_blocks) {
    rf_waiting *waiting = worker->waiting;
    while (waiting->parked >= (has_more_blocks ? waiting->room : 1)) {
        if (!run_round(worker)) return 0;
        bool progressed = worker->changed || worker->progressed;
        worker->changed = worker->progressed = 0;
        if (progressed) start_epoch(worker->progress);
        bool can_grow = has_more_blocks
            && 2 * waiting->room * (block_bytes(worker->launch) + 256) <= MOST_PARKED_BYTES;
        if (can_grow && (!progressed || ++waiting->rounds % MOST_ROUNDS_WITHOUT_STARTING == 0)) {
            waiting->room *= 2;
        } else if (!progressed) {
            if (is_deadlocked(worker)) return worker->fault[0] = RF_DEADLOCK - worker->paused_loop, 0;
            if (!worker->refuel(worker)) return 0;
            rf_give_way(waiting->quiet_since);
        }
    }
    return 1;
}

RF_EXPORT int rf_run_blocks(rf_worker *worker, const i64 first[3], i64 count) {
    if (worker->waiting && !run_rounds(worker, 1)) return RF_FAULT;
    int next = run_block(worker, first, 0);
    worker->progressed = 1;
    if (next == RF_WAITING && !park(worker, first)) return worker->fault[0] = RF_NO_MEMORY, RF_FAULT;
    return next;
}

// Ends the parked blocks, or only frees them if the launch is not `going` on.
RF_EXPORT void rf_finish_blocks(rf_worker *worker, bool going) {
    if (worker->waiting) {
        if (going) run_rounds(worker, 0);
        for (rf_parked *block = worker->waiting->first, *next; block; block = next) {
            next = block->next;
            free(block);
        }
        free(worker->waiting);
    }
    start_epoch(worker->progress);
}
