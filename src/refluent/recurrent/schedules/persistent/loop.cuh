// The kernels. `Step` is generated, and has each part of each phase of a step as a method.
//
// A phase collects what the one before sent, computes, and sends. Phase 0 has nothing to collect
// and the last has nothing to send, so the last runs straight on into phase 0 of the next step.
// All traffic with tensors comes just after a send, when the block would otherwise be waiting.
//
// Sequences are read FETCHED_STEPS at a time. The loads of the next steps `start` once those of the
// present ones have come to `land`. Each step then has to `pick` its own, and `widen` them.

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, RESIDENT_BLOCKS) void

// The tensors of each direction of time that a launch runs.
struct Ways {
  Tensors of[WAYS];
};

template <int N> RF_INLINE void fetch_phase(Step& s, int step) {
  if (u32(step) % FETCHED_STEPS == 0) {
    s.land(Phase<N>());
    s.start(Phase<N>(), step + FETCHED_STEPS);
  }
}

template <int N> RF_INLINE void fetch_for(Step& s, int step) {
  fetch_phase<N>(s, step);
  if constexpr (N == LAST_PHASE) fetch_phase<0>(s, step + 1);
}

template <int N> RF_INLINE void pick_for(Step& s, int step) {
  s.pick(Phase<N>(), step);
  if constexpr (N == LAST_PHASE) s.pick(Phase<0>(), step + 1);
}

// A step that does not `exist` writes to no tensor.
RF_INLINE void begin_step(Step& s, int step, bool exists) {
  s.compute(Phase<0>());
  s.send(Phase<0>(), Turn(step) * LAST_PHASE);
  s.finish(Phase<0>(), exists);
}

template <int N> RF_INLINE void run_phases_from(Step& s, int step) {
  const Turn turn = Turn(step) * LAST_PHASE + N;
  fetch_for<N>(s, step);
  if constexpr (!PICKS_LATE) pick_for<N>(s, step);
  const char* inbox = s.collect(Phase<N - 1>(), turn - 1);
  if constexpr (PICKS_LATE) pick_for<N>(s, step);
  s.receive(Phase<N - 1>(), inbox);
  s.compute(Phase<N>());
  if constexpr (N < LAST_PHASE) {
    s.send(Phase<N>(), turn);
    s.finish(Phase<N>(), true);
    run_phases_from<N + 1>(s, step);
  } else {
    s.carry();
    // Within one block it does no harm to go on, and the compiler can then overlap the two steps.
    const bool exists = step + 1 < s.extent.steps;
    if (exists || ROWS == 1) begin_step(s, step + 1, exists);
    s.finish(Phase<N>(), true);
  }
}

// Unrolled, the steps between two fetches need no tests, and their addresses are constants.
RF_INLINE void run_steps(Step& s) {
#pragma unroll 1
  for (u32 round = 0;; ++round) {
    UNROLLED(n, UNROLLED_STEPS) {
      const int step = round * UNROLLED_STEPS + n;
      run_phases_from<1>(s, step);
      if (!(step + 1 < s.extent.steps)) return;
    }
  }
}

template <int N> RF_INLINE void start_first_step_from(Step& s) {
  s.start(Phase<N>(), 0);
  if constexpr (N < LAST_PHASE) start_first_step_from<N + 1>(s);
}

KERNEL refluent_pack_weights(Workspace workspace, const __grid_constant__ Ways ways) {
  pack_all(ways.of[own_way()], workspace.packed + own_way() * i64(PACKED_BYTES));
  const i64 thread = (own_way() * gridDim.x + blockIdx.x) * THREADS + threadIdx.x;
  for (i64 n = thread; n < workspace.cleared_bytes / 16; n += WAYS * gridDim.x * THREADS)
    ((Words<4>*)workspace.mailboxes)[n] = {};
}

KERNEL refluent_run_steps(Workspace workspace, const __grid_constant__ Ways ways, Extent extent) {
  if constexpr (WRITES_RELAYED) let_next_launch_start();
  workspace.packed += own_way() * i64(PACKED_BYTES);
  Step s = {ways.of[own_way()], extent};  // The rest starts as zeros.
  s.place_cursors();
  start_first_step_from<0>(s);
  s.open(workspace);
  s.link.open(workspace);
  fetch_for<0>(s, 0);
  pick_for<0>(s, 0);
  begin_step(s, 0, true);
  run_steps(s);
  s.close();
  s.link.close();
  if constexpr (READS_RELAYED) wait_for_launch_before();  // For the sake of the one after.
}
