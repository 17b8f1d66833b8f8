// The kernels. `Step` is generated, and has each part of each phase of a step as a method.
//
// A phase collects what the one before sent, computes, and sends. Phase 0 has nothing to collect
// and the last has nothing to send, so the last runs straight on into phase 0 of the next step.
// All traffic with tensors comes just after a send, when the block would otherwise be waiting.

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, 1) void

// Brings the reads of a phase to `step`, and starts those of the step after.
template <int N> RF_INLINE void fetch_for(Step& s, int step) {
  s.fetch(Phase<N>(), step + 1);
  if constexpr (N == LAST_PHASE) s.fetch(Phase<0>(), step + 2);
}

RF_INLINE void begin_step(Step& s, int step) {
  s.compute(Phase<0>());
  s.send(Phase<0>(), Turn(step) * LAST_PHASE);
  s.finish(Phase<0>());
}

template <int N> RF_INLINE void run_phases_from(Step& s, int step) {
  const Turn turn = Turn(step) * LAST_PHASE + N;
  fetch_for<N>(s, step);
  s.receive(Phase<N - 1>(), turn - 1);
  s.compute(Phase<N>());
  if constexpr (N < LAST_PHASE) {
    s.send(Phase<N>(), turn);
    s.finish(Phase<N>());
    run_phases_from<N + 1>(s, step);
  } else {
    s.carry();
    if (step + 1 < s.extent.steps) begin_step(s, step + 1);
    s.finish(Phase<N>());
  }
}

template <int N> RF_INLINE void fetch_first_step_from(Step& s) {
  s.fetch(Phase<N>(), 0);
  if constexpr (N < LAST_PHASE) fetch_first_step_from<N + 1>(s);
}

KERNEL refluent_pack_weights(char* workspace, Tensors tensors) {
  pack_all(tensors, workspace);
  if (blockIdx.x == 0) {
    for (int n = threadIdx.x; n < COUNTERS; n += THREADS)
      *(u32*)(workspace + COUNTERS_AT + n * COUNTER_BYTES) = 0;
  }
}

KERNEL refluent_run_steps(char* workspace, Tensors tensors, Extent extent) {
  Step s = {tensors, extent};  // The rest starts as zeros.
  s.open(workspace);
  fetch_first_step_from<0>(s);
  fetch_for<0>(s, 0);
  if (threadIdx.x == 0) *(Words<4>*)(shared_memory() + ZEROS_AT) = {};
  s.link.open(workspace);
  begin_step(s, 0);
#pragma unroll 1
  for (int step = 0; step < extent.steps; ++step) run_phases_from<1>(s, step);
  s.close();
  s.link.close();
}
