// Which thread holds which feature of which row, and moving vectors to and from tensors.
//
// A team of BLOCKS blocks runs ROWS rows through all steps. Each block holds one
// slice of every vector's features, and LANES neighbouring threads share a row's slice.

#define UNROLLED(n, count) _Pragma("unroll") for (int n = 0; n < (count); ++n)

constexpr int ROWS = 8 * TILES, LANES = THREADS / ROWS;
constexpr int STEPS_AHEAD = 4;  // How early sequences are asked into the L2 cache.

RF_INLINE int own_team() { return blockIdx.x / BLOCKS; }
RF_INLINE int own_block() { return blockIdx.x % BLOCKS; }
RF_INLINE int own_row() { return threadIdx.x / LANES; }
RF_INLINE int own_lane() { return threadIdx.x % LANES; }

template <int Width> struct Slice {
  static constexpr int SIZE = (Width + 8 * BLOCKS - 1) / (8 * BLOCKS) * 8;
  static constexpr int PER_LANE = (SIZE + LANES - 1) / LANES;

  static RF_INLINE int slot(int n) { return n * LANES + own_lane(); }
  static RF_INLINE int feature(int n) { return own_block() * SIZE + slot(n); }
  static RF_INLINE bool has_slot(int n) { return (n + 1) * LANES <= SIZE || slot(n) < SIZE; }
  static RF_INLINE bool has_feature(int n) {
    return has_slot(n) && (SIZE * BLOCKS == Width || feature(n) < Width);
  }
};

// A thread's part of a vector. All threads of a row hold one of width 1. Where there is no such
// feature or row it holds some other number, which never reaches a sum or a tensor.
template <int Width, class T = float> struct Vector : Slice<Width> {
  T at[Slice<Width>::PER_LANE];

  RF_INLINE T& operator[](int n) { return at[Width == 1 ? 0 : n]; }
  RF_INLINE T operator[](int n) const { return at[Width == 1 ? 0 : n]; }
};

#define EACH(n, Width) UNROLLED(n, Slice<Width>::PER_LANE)

// Two steps of a sequence as they lie in memory. Nothing waits for `next` until a step has passed.
template <class T, int Width> struct Fetched {
  Vector<Width, u32> now, next;

  RF_INLINE void widen(Vector<Width>& vector) const {
    EACH(n, Width) vector[n] = rf_widen(rf_bitcast<T>(Bits<T>(now[n])));
  }
};

// Where a tensor's first step lies, and distances in bytes, which are 0 along the axes that it
// lacks.
template <class T> struct Tensor {
  char* start;
  i64 to_next_row, to_next_step;
};

// The steps and rows of one launch.
struct Extent {
  int steps, first_row, end_row;
};

// A thread's way through the steps of a tensor, for its segments of one width.
template <class T, int Width> struct Cursor : Slice<Width> {
  Cursor() = default;

  RF_INLINE Cursor(Tensor<T> tensor, Extent extent) : to_next_step(tensor.to_next_step) {
    const int row = extent.first_row + own_team() * ROWS + own_row();
    place =
        tensor.start + row * tensor.to_next_row + (Width == 1 ? 0 : this->feature(0)) * sizeof(T);
    has_row = row < extent.end_row;
  }

  RF_INLINE void advance() { place = afresh(place + to_next_step); }

  RF_INLINE void fetch(Fetched<T, Width>& fetched, int offset, int steps_left) const {
    fetched.now = fetched.next;
    EACH(n, Width) {
      const bool exists = has_row && (Width == 1 || this->has_feature(n));
      fetched.next[n] = load_early((const T*)place + offset + n * LANES, exists && steps_left > 0);
      if constexpr (TILES == 1) {  // Such steps can be shorter than the latency of device memory.
        const T* later = (const T*)afresh(place + STEPS_AHEAD * to_next_step);
        prefetch(later + offset + n * LANES, exists && steps_left > STEPS_AHEAD);
      }
    }
  }

  RF_INLINE void read(Vector<Width>& vector, int offset) const {
    EACH(n, Width) {
      const bool exists = has_row && (Width == 1 || this->has_feature(n));
      vector[n] = exists ? rf_widen(((const T*)place)[offset + n * LANES]) : 0;
    }
  }

  RF_INLINE void write(const Vector<Width>& vector, int offset) const {
    EACH(n, Width) {
      if (has_row && this->has_feature(n))
        ((T*)place)[offset + n * LANES] = rf_narrow<T>(vector[n]);
    }
  }

 private:
  char* place;
  i64 to_next_step;
  bool has_row;
};

// The blocks of a team exchange data in turns, which are numbered from the start of the launch.
using Turn = u32;

template <int N> struct Phase {};
