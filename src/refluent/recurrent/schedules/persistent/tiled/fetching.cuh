// Asks a sequence into the L2 cache one step early, and loads it where it is used. That leaves the
// registers to the products' sums. `loop.cuh` says when each method is called.

constexpr int FETCHED_STEPS = 1;

template <class T, int Width, int Offset, int Number> struct Fetched {
  RF_INLINE void land(const Cursor<T, Width>&) {}
  RF_INLINE void pick(int) {}

  RF_INLINE void start(const Cursor<T, Width>& cursor, int steps_left) {
    EACH(n, Width) prefetch(cursor.at(Offset, n), cursor.has(n) && steps_left > 0);
  }

  RF_INLINE void widen(const Cursor<T, Width>& cursor, Vector<Width>& vector) const {
    EACH(n, Width) {
      const T* source = cursor.at(Offset, n, -2);
      vector[n] = from_bits(source, load_early(source, cursor.has(n)));
    }
  }
};
