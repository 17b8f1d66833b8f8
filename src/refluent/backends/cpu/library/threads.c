// Runs tasks on PyTorch's threads, and lets Python's signal handlers interrupt them.

#ifdef _WIN32
extern void *CreateThread(void *, __SIZE_TYPE__, void *(*)(void *), void *, unsigned, void *);
extern unsigned WaitForSingleObject(void *, unsigned milliseconds);
extern int CloseHandle(void *);
static void *start_thread(void *(*run)(void *), void *data) {
    return CreateThread(0, 0, run, data, 0, 0);
}
static void join_thread(void *thread) { WaitForSingleObject(thread, -1), CloseHandle(thread); }
#else
extern int pthread_create(void **, const void *, void *(*)(void *), void *);
extern int pthread_join(void *, void **);
static void *start_thread(void *(*run)(void *), void *data) {
    void *thread;
    return pthread_create(&thread, 0, run, data) ? 0 : thread;
}
static void join_thread(void *thread) { pthread_join(thread, 0); }
#endif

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
        threads[index] = start_thread(run_alone, &jobs[index]);
    }
    task(data, 0);
    for (i64 index = 1; index < count; index++) {
        if (threads[index]) join_thread(threads[index]);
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

// From Python's C API, and the one thread in which Python handles signals.
RF_EXPORT struct {
    void *(*release_gil)(void), (*take_gil)(void *thread_state);
    int (*check_signals)(void);
    void *(*call)(void *function, const char *format, ...), (*discard)(void *object);
    unsigned long (*this_thread)(void);
    u64 main_thread;
} rf_python;

// Taking the GIL can mean waiting for another Python thread, so it is done no oftener than this.
enum { MILLISECONDS_BETWEEN_CHECKS = 100 };

static bool is_main_thread(void) { return rf_python.this_thread() == rf_python.main_thread; }

static bool is_interrupted(rf_call *call) {
    if (is_main_thread() && !call->raised) {
        i64 now = rf_milliseconds();
        if (!call->last_check) call->last_check = now;
        if ((u64)(now - call->last_check) >= MILLISECONDS_BETWEEN_CHECKS) {
            rf_python.take_gil(call->thread_state);
            __atomic_store_n(&call->raised, rf_python.check_signals() < 0, __ATOMIC_RELAXED);
            rf_python.release_gil();
            call->last_check = rf_milliseconds();
        }
    }
    return __atomic_load_n(&call->raised, __ATOMIC_RELAXED);
}

// Runs `job` without the GIL, which the caller holds. What a signal handler raises meanwhile, such
// as KeyboardInterrupt, is left set, for ctypes to raise.
RF_EXPORT void rf_interruptibly(void (*job)(void *data, rf_call *), void *data) {
    rf_call call = {is_interrupted, rf_python.release_gil()};
    job(data, &call);
    rf_python.take_gil(call.thread_state);
}
