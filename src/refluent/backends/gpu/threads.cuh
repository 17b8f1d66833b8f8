// How threads meet, and how one reports a failed check.

#ifndef RF_HAS_BARRIER
RF_INLINE void rf_barrier() { __syncthreads(); }
#endif
RF_INLINE void rf_fence() { __threadfence(); }
RF_INLINE void rf_system_fence() { __threadfence_system(); }

// The value of another thread in the same hardware warp, by its lane modulo the width.
template <class T> RF_INLINE T rf_shuffle(T value, i32 thread) {
  const u64 bits = rf_bitcast<Bits<T>>(value);
  u64 other = rf_shuffle_word(u32(bits), thread);
  if constexpr (sizeof(T) == 8) other |= u64(rf_shuffle_word(u32(bits >> 32), thread)) << 32;
  return rf_bitcast<T>(Bits<T>(other));
}

// faults.py mirrors these two. The record is in the host's memory, where every launch can look at
// it for free. The claim is in the device's, where a million failing threads cost little.
struct FaultRecord {
  i64 kernel;  // 0 while there is no fault.
  i64 check;
  i64 details[126];
};

struct Faults {
  u32* claim;  // The kernel that failed last, or 0. The thread that finds 0 writes the record.
  volatile FaultRecord* record;
  i64 kernel;
};

RF_INLINE bool rf_has_failed(Faults faults) {
  return *(volatile u32*)faults.claim == faults.kernel;
}

// The host waits for the device before it reads the record. A fence here would do harm:
// in a kernel that has one, NVIDIA's compiler waits for the unused result of every atomic.
template <class... Details> RF_COLD void rf_record(Faults faults, i32 check, Details... details) {
  static_assert(sizeof...(details) * sizeof(i64) <= sizeof(FaultRecord::details), "too many");
  if (rf_has_failed(faults) || atomicExch(faults.claim, u32(faults.kernel))) return;
  volatile i64* next = faults.record->details;
  (void(*next++ = details), ...);
  faults.record->check = check;
  faults.record->kernel = faults.kernel;
}

template <class... Details> RF_INLINE void rf_fail(Faults faults, i32 check, Details... details) {
  rf_record(faults, check, i64(details)...);
}

// A loop might be waiting for a thread that has failed, so now and then it looks.
RF_INLINE bool rf_abandoned(Faults faults, i64 iteration) {
  return u32(iteration + 1) % 4096 == 0 && rf_has_failed(faults);
}
