// Reads a sequence one step early, into registers. `loop.cuh` says when each method is called.

constexpr int FETCHED_STEPS = 1;
constexpr int STEPS_AHEAD = 4;  // How early sequences are asked into the L2 cache.

template <class T, int Width, int Offset, int Number> struct Fetched {
  RF_INLINE void land(const Cursor<T, Width>& cursor) {
    EACH(n, Width) now[n] = arrived(cursor.at(Offset, n, -1), next[n]);
  }

  RF_INLINE void start(const Cursor<T, Width>& cursor, int steps_left) {
    EACH(n, Width) {
      next[n] = load_early((const T*)cursor.at(Offset, n), cursor.has(n) && steps_left > 0);
      if constexpr (ROWS == 8)  // Such steps can be shorter than the latency of device memory.
        prefetch(cursor.at(Offset, n, STEPS_AHEAD), cursor.has(n) && steps_left > STEPS_AHEAD);
    }
  }

  RF_INLINE void pick(const Cursor<T, Width>&, int, int) {}

  RF_INLINE void widen(Vector<Width>& vector) const {
    EACH(n, Width) vector[n] = from_bits((const T*)nullptr, now[n]);
  }

 private:
  Vector<Width, u32> now, next;
};
