// Reads a sequence FETCHED_STEPS at a time, since a step is far shorter than the latency of memory.
// `loop.cuh` says when each method is called.
//
// The replicas of a lane share the loads. These stay in registers while the steps before them run,
// and then land in shared memory, as floats [FETCHED_STEPS][all lanes].

constexpr int ALL_LANES = PARTS * LANES;

template <class T, int Width, int Offset, int Number> struct Fetched {
  RF_INLINE void land(const Cursor<T, Width>& cursor) {
    __syncwarp();
    UNROLLED(n, EACH_LOADS) {
      const T* source = cursor.at(Offset, 0, own_step(n) - FETCHED_STEPS);
      landed(own_step(n)) = from_bits(source, arrived(source, coming[n]));
    }
    __syncwarp();
  }

  RF_INLINE void start(const Cursor<T, Width>& cursor, int steps_left) {
    UNROLLED(n, EACH_LOADS) {
      const T* source = cursor.at(Offset, 0, own_step(n));
      coming[n] = load_early(source, cursor.has(0) && own_step(n) < steps_left);
    }
  }

  RF_INLINE void pick(const Cursor<T, Width>&, int step, int) {
    now = landed(u32(step) % FETCHED_STEPS);
  }

  RF_INLINE void widen(Vector<Width>& vector) const { vector[0] = now; }

 private:
  static constexpr int EACH_LOADS = FETCHED_STEPS / REPLICAS;
  u32 coming[EACH_LOADS];
  float now;

  static RF_INLINE int own_step(int n) { return n * REPLICAS + own_replica(); }
  static RF_INLINE float& landed(int step) {
    float* own = (float*)(shared_memory() + LANDED_AT) + threadIdx.x / REPLICAS;
    return own[(Number * FETCHED_STEPS + step) * ALL_LANES];
  }
};
