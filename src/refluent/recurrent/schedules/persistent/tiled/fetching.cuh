// Asks a sequence into the L2 cache one step early, and loads it while the products' sums travel,
// since until then those need the registers. `loop.cuh` says when each method is called.

constexpr int FETCHED_STEPS = 1;

template <class T, int Width, int Offset, int Number> struct Fetched {
  RF_INLINE void land(const Cursor<T, Width>&) {}

  RF_INLINE void start(const Cursor<T, Width>& cursor, int steps_left) {
    EACH(n, Width) prefetch(cursor.at(Offset, n), cursor.has(n) && steps_left > 0);
  }

  RF_INLINE void pick(const Cursor<T, Width>& cursor, int step, int steps) {
    EACH(n, Width)  // The cursor has passed this step and the next.
      now[n] = load_early((const T*)cursor.at(Offset, n, -2), cursor.has(n) && step < steps);
  }

  RF_INLINE void widen(Vector<Width>& vector) const {
    EACH(n, Width) vector[n] = from_bits((const T*)nullptr, now[n]);
  }

 private:
  Vector<Width, u32> now;
};
