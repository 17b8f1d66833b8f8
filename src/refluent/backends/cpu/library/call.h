// One call from Python into compiled code, which may run for long. `threads.c` makes it.
typedef struct rf_call {
    // Whether to stop, because Python has raised. Every thread should ask several times a second.
    bool (*is_interrupted)(struct rf_call *);
    void *thread_state;
    i64 last_check;
    bool raised;
} rf_call;

#ifdef _WIN32
extern u64 GetTickCount64(void);
extern int SwitchToThread(void);
extern void Sleep(unsigned milliseconds);
static inline i64 rf_milliseconds(void) { return GetTickCount64(); }
static inline void rf_yield(void) { SwitchToThread(); }
static inline void rf_nap(void) { Sleep(1); }
#else
extern int gettimeofday(void *, void *), sched_yield(void), usleep(unsigned);
static inline i64 rf_milliseconds(void) {
    struct { i64 seconds; int microseconds, padding; } now;
    gettimeofday(&now, 0);
    return now.seconds * 1000 + now.microseconds / 1000;
}
static inline void rf_yield(void) { sched_yield(); }
static inline void rf_nap(void) { usleep(100); }
#endif

// Gives way to other threads, in a wait that began at `start`. A long one sleeps.
RF_SMALL void rf_give_way(i64 start) {
    if (rf_milliseconds() - start < 10) rf_yield();
    else rf_nap();
}
