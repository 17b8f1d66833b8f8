// Spreads a launch over threads, and adds up the copies that they accumulated into.

extern void *calloc(unsigned long, unsigned long), free(void *);
extern int pthread_create(void **, const void *, void *(*)(void *), void *);
extern int pthread_join(void *, void **);

typedef void rf_task(void *data, i64 index);

// PyTorch's OpenMP runtime, or zeros where it cannot be shared.
RF_EXPORT struct {
    void (*parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
    int (*thread)(void), (*threads)(void);
} rf_openmp;

typedef struct {
    rf_task *task;
    void *data;
    i64 index;  // Or, for a whole team, the count.
} rf_job;

static void run_in_team(void *data) {
    const rf_job *job = data;
    for (i64 index = rf_openmp.thread(); index < job->index; index += rf_openmp.threads())
        job->task(job->data, index);
}

static void *run_alone(void *data) {
    const rf_job *job = data;
    job->task(job->data, job->index);
    return 0;
}

static void run_on_new_threads(rf_task *task, void *data, i64 count) {
    rf_job jobs[count];
    void *threads[count];
    for (i64 index = 1; index < count; index++) {
        jobs[index] = (rf_job){task, data, index};
        if (pthread_create(&threads[index], 0, run_alone, &jobs[index])) threads[index] = 0;
    }
    task(data, 0);
    for (i64 index = 1; index < count; index++) {
        if (threads[index]) pthread_join(threads[index], 0);
        else task(data, index);
    }
}

// Runs `task(data, 0)` to `task(data, count - 1)`, each on its own thread if there are enough.
// The team is always PyTorch's whole one, because OpenMP ends the threads that a team leaves out.
RF_EXPORT void rf_parallel(rf_task *task, void *data, i64 count) {
    rf_job team = {task, data, count};
    if (count == 1) task(data, 0);
    else if (rf_openmp.parallel) rf_openmp.parallel(run_in_team, &team, 0, 0);
    else run_on_new_threads(task, data, count);
}

typedef struct {
    const rf_launch *launch;
    i64 next_part, failed_part, *fault, merging_threads;
    bool locked;
} rf_progress;

// The earliest part's fault wins, so that the same launch always raises the same error.
static void report(rf_progress *progress, i64 part, const i64 *fault) {
    while (__atomic_test_and_set(&progress->locked, __ATOMIC_ACQUIRE)) continue;
    if (fault[0] && part < progress->failed_part) {
        for (i64 k = 0; k < progress->launch->fault_words; k++) progress->fault[k] = fault[k];
        __atomic_store_n(&progress->failed_part, part, __ATOMIC_RELAXED);
    }
    __atomic_clear(&progress->locked, __ATOMIC_RELEASE);
}

static i64 least(i64 a, i64 b) { return a < b ? a : b; }

// Where share `index` starts when `total` is cut into `count` of them.
static i64 share_start(i64 total, i64 count, i64 index) {
    return total / count * index + least(index, total % count);
}

static void run_part(rf_progress *progress, rf_worker *worker, i64 part) {
    const rf_launch *launch = progress->launch;
    for (i64 k = 0; k < launch->argument_count; k++) {
        worker->arguments[k] = launch->arguments[k];
        worker->contended[k] = launch->threads > 1;
    }
    for (const rf_copies *c = launch->copies; c < launch->copies + launch->copied_arrays; c++) {
        if (part) worker->arguments[c->argument].address = c->first + (part - 1) * c->bytes_apart;
        worker->contended[c->argument] = 0;
    }
    const i64 *axes = launch->axes, *grid = launch->grid, blocks = grid[0] * grid[1] * grid[2];
    const i64 columns = grid[axes[0]], rows = grid[axes[1]];
    i64 block = share_start(blocks, launch->parts, part);
    i64 end = share_start(blocks, launch->parts, part + 1);
    i64 at[] = {block % columns, block / columns % rows, block / columns / rows};
    while (block < end && part < __atomic_load_n(&progress->failed_part, __ATOMIC_RELAXED)) {
        i64 count = least(least(end - block, columns - at[0]), launch->blocks_at_once);
        if (launch->run_blocks(worker, at, count) == RF_FAULT)
            return report(progress, part, worker->fault);
        block += count, at[0] += count;
        if (at[0] == columns) at[0] = 0, at[1]++;
        if (at[1] == rows) at[1] = 0, at[2]++;
    }
}

static i64 whole_lines(i64 bytes) { return (bytes + 63) & -64; }

// Shared memory and frames come from the heap, because they can be of any size.
static void run_parts(void *data, i64 thread) {
    rf_progress *progress = data;
    const rf_launch *launch = progress->launch;
    rf_word arguments[launch->argument_count + 1];
    bool contended[launch->argument_count + 1];
    i64 fault[launch->fault_words], shared_bytes = whole_lines(launch->shared_bytes);
    char *memory = calloc(64 + launch->exchange_bytes + shared_bytes + launch->frames_bytes, 1);
    fault[0] = memory ? 0 : -1;
    if (!memory) return report(progress, 0, fault);
    char *shared = (char *)whole_lines((i64)memory) + launch->exchange_bytes;
    rf_worker worker = {
        launch, arguments, contended, shared, shared + shared_bytes, fault, &progress->failed_part};
    i64 part;
    while ((part = __atomic_fetch_add(&progress->next_part, 1, __ATOMIC_RELAXED)) < launch->parts)
        run_part(progress, &worker, part);
    free(memory);
}

typedef void rf_merge(void *array, char *copies, i64 bytes_apart, i64 count, i64 start, i64 end);

static void merge_share(void *data, i64 thread) {
    const rf_progress *progress = data;
    const rf_launch *launch = progress->launch;
    for (const rf_copies *c = launch->copies; c < launch->copies + launch->copied_arrays; c++) {
        i64 runs = (c->elements + RF_LANES - 1) / RF_LANES;
        i64 start = share_start(runs, progress->merging_threads, thread);
        i64 end = share_start(runs, progress->merging_threads, thread + 1);
        rf_merge *merge = c->is_float ? (c->itemsize == 4 ? rf_merge_f32 : rf_merge_f64)
                                      : (c->itemsize == 4 ? rf_merge_i32 : rf_merge_i64);
        char *array = launch->arguments[c->argument].address;
        merge(array, c->first, c->bytes_apart, launch->parts - 1, start, end);
    }
}

// Gives 0, or what it left in `fault[0]`: a check's number, or -1 if memory ran out.
RF_EXPORT int rf_run(const rf_launch *launch, i64 *fault) {
    rf_progress progress = {launch, 0, RF_NO_PART, fault};
    rf_parallel(run_parts, &progress, launch->threads);
    i64 copied_bytes = 0;
    for (i64 k = 0; k < launch->copied_arrays; k++)
        copied_bytes += launch->copies[k].bytes_apart * (launch->parts - 1);
    progress.merging_threads = copied_bytes > 1 << 17 ? launch->threads : 1;
    if (copied_bytes) rf_parallel(merge_share, &progress, progress.merging_threads);
    return fault[0];
}
