// NVIDIA instructions that C++ cannot spell, for kernels written as source. Those for tensor cores
// and asynchronous copies need Ampere, and the others Volta.

template <int Count> struct alignas(4 * Count) Words {
  u32 at[Count];
};

// For storage only, like f16: a float32 whose last 13 bits are zero.
enum class tf32 : u32 {};

template <> RF_INLINE tf32 rf_narrow<tf32, float>(float x) {
  u32 y;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(y) : "f"(x));
  return tf32(y);
}

RF_INLINE char* shared_memory() {
  extern __shared__ __attribute__((aligned(1024))) char all_shared_memory[];
  return all_shared_memory;
}

RF_INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The same number, which stays in a register. Left alone, the assembler saves registers by working
// out addresses again in every round of a loop. All lanes must call it together.
RF_INLINE u32 pinned(u32 number) { return __shfl_sync(~0u, number, threadIdx.x); }

// The same pointer, which the compiler must not work out in any other way.
RF_INLINE char* afresh(char* global) {
  u64 address = __cvta_generic_to_global(global);
  asm("" : "+l"(address));
  return (char*)__cvta_global_to_generic(address);
}

// Global memory

// A load that stays where it is written, however long before its use. It zero-extends, and gives 0
// unless it is `wanted`.
template <class T> RF_INLINE u32 load_early(const T* source, bool wanted) {
  u32 bits;
#define RF_LOAD(type)                                                                       \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; mov.u32 %0, 0; @p ld.global.nc." type \
               " %0, [%1]; }"                                                               \
               : "=r"(bits)                                                                 \
               : "l"(source), "r"(u32(wanted)))
  if constexpr (sizeof(T) == 1) RF_LOAD("u8");
  if constexpr (sizeof(T) == 2) RF_LOAD("u16");
  if constexpr (sizeof(T) == 4) RF_LOAD("u32");
  return bits;
}

// A store that the compiler does not turn into a branch.
template <class T> RF_INLINE void store_if(bool wanted, T* target, T x) {
#define RF_STORE_IF(type, kind)                                                                 \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.global." type " [%0], %1; }" ::"l"( \
                   target),                                                                     \
               kind(rf_bitcast<Bits<T>>(x)), "r"(u32(wanted)))
  if constexpr (sizeof(T) == 2) RF_STORE_IF("u16", "h");
  if constexpr (sizeof(T) == 4) RF_STORE_IF("u32", "r");
}

// For words that another running block writes or reads.
RF_INLINE u32 load_relaxed(const u32* source) {
  u32 bits;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(bits) : "l"(source));
  return bits;
}

RF_INLINE void reload_relaxed(u32& bits, const u32* source, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.relaxed.gpu.global.u32 %0, [%1]; }"
               : "+r"(bits)
               : "l"(source), "r"(u32(wanted)));
}

RF_INLINE void store_two_relaxed(u32* target, u32 first, u32 second) {
  asm volatile("st.relaxed.gpu.global.v2.u32 [%0], {%1, %2};" ::"l"(target), "r"(first),
               "r"(second));
}

RF_INLINE void store_relaxed_if(bool wanted, u32* target, u32 bits) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p st.relaxed.gpu.global.u32 [%0], %1; }"
               :
               : "l"(target), "r"(bits), "r"(u32(wanted)));
}

// With Hopper, a launch that is marked as overlapping starts once all blocks of the one before have
// allowed it. It must then wait for that one to end, if the launches after it rely on that.
RF_INLINE void let_next_launch_start() { asm volatile("griddepcontrol.launch_dependents;"); }
RF_INLINE void wait_for_launch_before() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

RF_INLINE void prefetch(const void* source, bool wanted) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(source),
               "r"(u32(wanted)));
}

// Starts to copy 16 bytes to shared memory, past the L1 cache.
RF_INLINE void start_copy(void* target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(target)),
               "l"(source)
               : "memory");
}

RF_INLINE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

RF_INLINE void end_group_of_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int Pending> RF_INLINE void finish_groups_of_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

RF_INLINE void increment_releasing(u32* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

RF_INLINE u32 load_acquiring(const u32* counter) {
  u32 value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Tensor cores. Lane 4 * g + q of a warp holds:
//   of a 16 x 32-byte left factor, word q of rows g and g + 8, and then word q + 4 of both;
//   of a right factor of 8 columns, words q and q + 4 of column g;
//   of the 16 x 8 sums, columns 2 * q and 2 * q + 1 of row g, and then of row g + 8.

// Lane 8 * m + g points at 16 shared bytes, whose word q becomes word m of lane 4 * g + q.
RF_INLINE Words<4> load_matrices(const void* source) {
  Words<4> words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "r"(shared_address(source))
               : "memory");
  return words;
}

#define RF_MULTIPLY_ADD(Factor, shape)                                                   \
  RF_INLINE void multiply_add(Factor, float (&sums)[4], Words<4> left, Words<2> right) { \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." #Factor "." #Factor           \
                 ".f32 "                                                                 \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"       \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])            \
                 : "r"(left.at[0]), "r"(left.at[1]), "r"(left.at[2]), "r"(left.at[3]),   \
                   "r"(right.at[0]), "r"(right.at[1]));                                  \
  }
RF_MULTIPLY_ADD(f16, "m16n8k16")
RF_MULTIPLY_ADD(bf16, "m16n8k16")
RF_MULTIPLY_ADD(tf32, "m16n8k8")

// Clusters. A barrier in shared memory goes through phases, each of which ends once `expect_bytes`
// has been called as often as it expects, and that many bytes have been stored.

#if __CUDA_ARCH__ >= 900

// Between blocks, it orders only the creation of barriers.
RF_INLINE void synchronize_cluster() {
  __syncthreads();
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

RF_INLINE void create_barrier(u64* barrier, u32 expectations = 1) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.mbarrier_init.release.cluster;" ::"r"(
                   shared_address(barrier)),
               "r"(expectations)
               : "memory");
}

RF_INLINE void expect_bytes(u64* barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

#define RF_WAIT(scope)                                                                   \
  u32 ended;                                                                             \
  do {                                                                                   \
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire" scope ".shared.b64 " \
                 "p, [%1], %2; selp.u32 %0, 1, 0, p; }"                                  \
                 : "=r"(ended)                                                           \
                 : "r"(shared_address(barrier)), "r"(parity)                             \
                 : "memory");                                                            \
  } while (!ended)

// Other blocks release their stores at the cluster's scope, so the wait must acquire at that scope.
// A relaxed wait and a fence would spare the L1 cache, but make each step 200 ns longer.
RF_INLINE void wait_for_phase(u64* barrier, u32 parity) { RF_WAIT(".cluster"); }

// What to add to a shared address to get the same place in another block of the cluster.
RF_INLINE u32 distance_to_block(u32 block) {
  const u32 here = shared_address(shared_memory());
  u32 there;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(here), "r"(block));
  return there - here;
}

// Stores to `target` as it lies in another block, and counts the bytes on that block's `barrier`.
template <int Count>
RF_INLINE void store_in_block(u32 distance, void* target, Words<Count> words, u64* barrier) {
  const u32 to = shared_address(target) + distance, counter = shared_address(barrier) + distance;
#define RF_STORE "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
  if constexpr (Count == 1)
    asm volatile(RF_STORE ".b32 [%0], %2, [%1];" ::"r"(to), "r"(counter), "r"(words.at[0])
                 : "memory");
  if constexpr (Count == 2)
    asm volatile(RF_STORE ".v2.b32 [%0], {%2, %3}, [%1];" ::"r"(to), "r"(counter), "r"(words.at[0]),
                 "r"(words.at[1])
                 : "memory");
  if constexpr (Count == 4)
    asm volatile(RF_STORE ".v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(to), "r"(counter),
                 "r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3])
                 : "memory");
}

// Bulk copies from global to shared memory, which one thread starts.

// These have later ones see what this thread has seen, in global memory or of new barriers.
RF_INLINE void show_global_to_bulk_copies() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}
RF_INLINE void show_shared_to_bulk_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

RF_INLINE void start_bulk_copy(void* target, const void* source, u32 bytes, u64* barrier) {
  expect_bytes(barrier, bytes);
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(source), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

RF_INLINE void wait_for_bulk_copy(u64* barrier, u32 parity) { RF_WAIT(".cta"); }

// Warpgroup products, which only sm_90a has. They run while the threads go on.

// The descriptor of a factor whose rows of 128 bytes are swizzled in eights. It starts so many
// `pieces` of 16 bytes into shared memory.
RF_INLINE u64 swizzled_factor(u32 pieces) {
  u64 descriptor;
  asm volatile("mov.b64 %0, {%1, 0x40000040};" : "=l"(descriptor) : "r"(pieces));
  return descriptor;
}

RF_INLINE void begin_warpgroup_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
RF_INLINE void commit_warpgroup_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int Pending> RF_INLINE void wait_for_warpgroup_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Stops the compiler from moving other uses of these sums past this point.
template <int Count> RF_INLINE void keep_in_registers(float (&sums)[Count]) {
#pragma unroll
  for (int n = 0; n < Count; ++n) asm volatile("" : "+f"(sums[n])::"memory");
}

#endif
