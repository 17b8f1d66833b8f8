// What AMD spells in its own way. The compiler is given RF_LANES, the wavefront's width.

#define RF_KERNEL extern "C" __global__ __launch_bounds__(1024)

RF_INLINE float rf_widen(f16 x) { return rf_bitcast<_Float16>(x); }

RF_INLINE f16 rf_to_f16(float x) {
  asm("" : "+v"(x));  // Or LLVM fuses this with an fma before it, and rounds once instead of twice.
  return rf_bitcast<f16>(_Float16(x));
}

RF_INLINE float rf_fast_div(float a, float b) { return a * __builtin_amdgcn_rcpf(b); }

// A wavefront's lanes move in step, so all that is left to do is to order their memory accesses.
RF_INLINE void rf_warp_barrier() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

RF_INLINE i64 rf_ballot(bool condition) {
  rf_warp_barrier();
#if RF_LANES == 64
  return __builtin_amdgcn_ballot_w64(condition);
#else
  return __builtin_amdgcn_ballot_w32(condition);
#endif
}

RF_INLINE u32 rf_shuffle_word(u32 word, i32 thread) {
  rf_warp_barrier();
  return __builtin_amdgcn_ds_bpermute((thread & (RF_LANES - 1)) * 4, word);
}

// A barrier waits only for the wavefronts that have not ended. HIP's own count sums a slot for each
// wavefront, and would go on counting one that a failed check has ended.
RF_INLINE i64 rf_block_count(bool condition) {
  __shared__ u32 count;
  __syncthreads();
  count = 0;
  __syncthreads();
  if (condition) atomicAdd(&count, 1u);
  __syncthreads();
  return count;
}

// Most AMD chips have no such instruction.
RF_INLINE void rf_prefetch(const void*) {}

RF_INLINE i32 rf_opaque(i32 x) {
  asm volatile("" : "+v"(x));
  return x;
}
