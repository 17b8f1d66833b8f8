// Which thread holds which feature of which row, and moving vectors to and from tensors.
//
// A team of BLOCKS blocks runs SLABS slabs of ROWS rows through all steps. Each block holds one
// slice of every vector's features, and LANES neighbouring threads share a row's slice.

#define UNROLLED _Pragma("unroll")

constexpr int ROWS = 8 * TILES, LANES = THREADS / ROWS;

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

#define EACH(n, Width) UNROLLED for (int n = 0; n < Slice<Width>::PER_LANE; ++n)

template <class T, int Width> RF_INLINE void widen(Vector<Width>& vector, const Vector<Width, u32>& bits) {
  EACH(n, Width) vector[n] = rf_widen(rf_bitcast<T>(Bits<T>(bits[n])));
}

// Where a tensor's first step lies, and distances in bytes, which are 0 along the axes that it
// lacks. The host works them out, because a kernel's parameters take no registers.
template <class T> struct Tensor {
  char* start;
  i64 to_next_row, to_next_slab, from_last_slab_to_next_step, to_step_ahead;
};

// The steps and rows of one launch.
struct Extent {
  int steps, first_row, end_row;

  RF_INLINE int row() const { return first_row + own_team() * SLABS * ROWS + own_row(); }
};

// A thread's way through the segments of one width in a tensor: slab by slab, and then step by step.
template <class T, int Width> struct Cursor : Slice<Width> {
  RF_INLINE void open(Tensor<T> opened, Extent extent) {
    tensor = opened;
    place = tensor.start + extent.row() * tensor.to_next_row + (Width == 1 ? 0 : this->feature(0)) * sizeof(T);
    rows_left = extent.end_row - extent.row();
  }

  RF_INLINE void advance(int slab) {
    place = afresh(place + (slab + 1 < SLABS ? tensor.to_next_slab : tensor.from_last_slab_to_next_step));
  }

  // Starts to read, if there are `steps_left`. Nothing waits for it before `widen`.
  RF_INLINE void fetch(Vector<Width, u32>& bits, int offset, int slab, int steps_left) const {
    EACH(n, Width) {
      const bool exists = slab * ROWS < rows_left && (Width == 1 || this->has_feature(n));
      bits[n] = load_early((const T*)place + offset + n * LANES, exists && steps_left > 0);
      const T* later = (const T*)afresh(place + tensor.to_step_ahead) + offset + n * LANES;
      prefetch(later, exists && steps_left > STEPS_AHEAD);
    }
  }

  RF_INLINE void read(Vector<Width>& vector, int offset, int slab) const {
    Vector<Width, u32> bits;
    fetch(bits, offset, slab, 1);
    widen<T>(vector, bits);
  }

  RF_INLINE void write(const Vector<Width>& vector, int offset, int slab) const {
    EACH(n, Width) {
      if (slab * ROWS < rows_left && this->has_feature(n)) ((T*)place)[offset + n * LANES] = rf_narrow<T>(vector[n]);
    }
  }

 private:
  Tensor<T> tensor;
  char* place;
  int rows_left;
};

// For the tensors without a time axis, which are used once.
template <int Width, class T> RF_INLINE Cursor<T, Width> cursor_at(Tensor<T> tensor, Extent extent, int slab) {
  Cursor<T, Width> cursor;
  cursor.open(tensor, extent);
  UNROLLED for (int earlier = 0; earlier < slab; ++earlier) cursor.advance(earlier);
  return cursor;
}

// Blocks of a team exchange data in numbered turns, each slab on its own.
struct Turn {
  int slab;
  u32 number;
};

template <int N> struct Phase {};
