// The kernels. `Step` is generated, and has each part of each phase of a step as a method.
//
// A phase collects what the one before sent, computes, and sends. Phase 0 has nothing to collect
// and the last has nothing to send, so the last runs straight on into phase 0 of the next step.
// While one slab's data travels, the block works on its other slabs.

template <int N> RF_INLINE Turn turn_after(int slab, int step) { return {slab, u32(step) * LAST_PHASE + N}; }

template <int N> RF_INLINE void fetch_for(Step& s, int slab, int step) {
  s.fetch(Phase<N>(), slab, step);
  if constexpr (N == LAST_PHASE) s.fetch(Phase<0>(), slab, step + 1);
}

template <int N> RF_INLINE void fetch_for_next(Step& s, int slab, int step) {
  if (slab + 1 < SLABS) fetch_for<N>(s, slab + 1, step);
  else if constexpr (N < LAST_PHASE) fetch_for<N + 1>(s, 0, step);
  else fetch_for<1>(s, 0, step + 1);
}

RF_INLINE void begin_step(Step& s, int slab, int step) {
  s.compute(Phase<0>(), slab);
  s.send(Phase<0>(), slab, turn_after<0>(slab, step));
  s.finish(Phase<0>(), slab);
}

template <int N> RF_INLINE void run_phases_from(Step& s, int step) {
  UNROLLED for (int slab = 0; slab < SLABS; ++slab) {
    if (SLABS > 1) fetch_for_next<N>(s, slab, step);
    s.receive(Phase<N - 1>(), slab, turn_after<N - 1>(slab, step));
    s.compute(Phase<N>(), slab);
    if constexpr (N < LAST_PHASE) {
      s.send(Phase<N>(), slab, turn_after<N>(slab, step));
    } else {
      s.carry(slab);
      if (step + 1 < s.extent.steps) begin_step(s, slab, step + 1);
    }
    if (SLABS == 1) fetch_for_next<N>(s, slab, step);  // The exchange hides it.
    s.finish(Phase<N>(), slab);
  }
  if constexpr (N < LAST_PHASE) run_phases_from<N + 1>(s, step);
}

extern "C" __global__ __launch_bounds__(THREADS) void refluent_pack_weights(char* workspace, Tensors tensors) {
  pack_all(tensors, workspace);
  if (blockIdx.x == 0) {
    for (int n = threadIdx.x; n < COUNTERS; n += THREADS) *(u32*)(workspace + COUNTERS_AT + n * COUNTER_BYTES) = 0;
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void refluent_run_steps(char* workspace, Tensors tensors, Extent extent) {
  Step s;
  s.tensors = tensors;
  s.extent = extent;
  s.open(workspace);
  UNROLLED for (int slab = 0; slab < SLABS; ++slab) {
    s.start(slab);
    s.fetch(Phase<0>(), slab, 0);
  }
  if (threadIdx.x == 0) *(Words<4>*)(shared_memory() + ZEROS_AT) = {};
  s.link.open(workspace);
  UNROLLED for (int slab = 0; slab < SLABS; ++slab) begin_step(s, slab, 0);
  fetch_for<1>(s, 0, 0);
  _Pragma("unroll 1") for (int step = 0; step < extent.steps; ++step) run_phases_from<1>(s, step);
  UNROLLED for (int slab = 0; slab < SLABS; ++slab) s.stop(slab);
  s.link.close();
}
