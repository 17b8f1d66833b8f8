// Which thread holds which feature of which row, and moving vectors to and from tensors.
//
// A team of BLOCKS blocks runs ROWS rows through all steps. A row's features are cut into PARTS
// slices, and LANES neighbouring threads share a slice. Each may be one of several REPLICAS, which
// hold the same numbers, and so can split the products between them.

#define UNROLLED(n, count) _Pragma("unroll") for (int n = 0; n < (count); ++n)

constexpr int PART_THREADS = ROWS * LANES * REPLICAS;
constexpr bool IS_PART_A_BLOCK = PART_THREADS == THREADS && PARTS == BLOCKS;

RF_INLINE int own_way() { return WAYS == 1 ? 0 : blockIdx.y; }
RF_INLINE int own_team() { return blockIdx.x / BLOCKS; }
RF_INLINE int own_block() { return blockIdx.x % BLOCKS; }
RF_INLINE u32 place_in_team() { return own_block() * THREADS + threadIdx.x; }
RF_INLINE int own_part() { return IS_PART_A_BLOCK ? own_block() : place_in_team() / PART_THREADS; }
RF_INLINE int own_row() {
  return (IS_PART_A_BLOCK ? threadIdx.x : place_in_team() % PART_THREADS) / (LANES * REPLICAS);
}
RF_INLINE int own_lane() { return threadIdx.x / REPLICAS % LANES; }
RF_INLINE int own_replica() { return threadIdx.x % REPLICAS; }
RF_INLINE bool has_part() { return PARTS * PART_THREADS == BLOCKS * THREADS || own_part() < PARTS; }

template <int Width> struct Slice {
  static constexpr int SIZE = (Width + GRAIN * PARTS - 1) / (GRAIN * PARTS) * GRAIN;
  static constexpr int PER_LANE = (SIZE + LANES - 1) / LANES;

  static RF_INLINE int slot(int n) { return n * LANES + own_lane(); }
  static RF_INLINE int feature(int n) { return own_part() * SIZE + slot(n); }
  static RF_INLINE bool has_slot(int n) { return (n + 1) * LANES <= SIZE || slot(n) < SIZE; }
  static RF_INLINE bool has_feature(int n) {
    return has_slot(n) && (SIZE * PARTS == Width ? has_part() : feature(n) < Width);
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

// A float32 that one launch writes while another reads it. Until then it has all bits set, so each
// number tells by itself whether it has come, and neither side needs a fence.
enum class relayed : u32 {};
constexpr u32 NOT_YET = ~0u;

template <class T> RF_INLINE float from_bits(const T*, u32 bits) {
  return rf_widen(rf_bitcast<T>(Bits<T>(bits)));
}
RF_INLINE float from_bits(const relayed*, u32 bits) { return rf_bitcast<float>(bits); }

RF_INLINE u32 load_early(const relayed* source, bool wanted) {
  u32 bits = 0;
  reload_relaxed(bits, (const u32*)source, wanted);
  return bits;
}

// What `load_early` gave, once that is the real number.
template <class T> RF_INLINE u32 arrived(const T*, u32 bits) { return bits; }
RF_INLINE u32 arrived(const relayed* source, u32 bits) {
  while (__any_sync(~0u, bits == NOT_YET))
    reload_relaxed(bits, (const u32*)source, bits == NOT_YET);
  return bits;
}

template <class T> RF_INLINE void write_if(bool wanted, T* target, float x) {
  if constexpr (ROWS == 1) store_if(wanted, target, rf_narrow<T>(x));  // Branches would show here.
  else if (wanted) *target = rf_narrow<T>(x);
}
RF_INLINE void write_if(bool wanted, relayed* target, float x) {
  store_relaxed_if(wanted, (u32*)target, min(rf_bitcast<u32>(x), NOT_YET - 1));  // Both are NaNs.
}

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

// Global memory for a run's launches. The packing kernel clears so many bytes from `mailboxes` on.
struct Workspace {
  char *packed, *mailboxes, *counters;
  i64 cleared_bytes, earlier_steps;
};

// A thread's way through the steps of a tensor, for its segments of one width.
template <class T, int Width> struct Cursor : Slice<Width> {
  Cursor() = default;

  RF_INLINE Cursor(Tensor<T> tensor, Extent extent) : to_next_step(tensor.to_next_step) {
    const int row = extent.first_row + own_team() * ROWS + own_row();
    place =
        tensor.start + row * tensor.to_next_row + (Width == 1 ? 0 : this->feature(0)) * sizeof(T);
    has_row = ROWS == 1 || row < extent.end_row;
  }

  RF_INLINE void advance(int steps = 1) { place = afresh(place + steps * to_next_step); }

  // Its `n`th feature of the segment at `offset`, so many `steps` from here.
  RF_INLINE T* at(int offset, int n, int steps = 0) const {
    return (T*)(steps ? afresh(place + steps * to_next_step) : place) + offset + n * LANES;
  }

  RF_INLINE bool has(int n) const { return has_row && (Width == 1 || this->has_feature(n)); }

  RF_INLINE void read(Vector<Width>& vector, int offset) const {
    EACH(n, Width) vector[n] = has(n) ? rf_widen(*at(offset, n)) : 0;
  }

  RF_INLINE void write(const Vector<Width>& vector, int offset, bool wanted = true) const {
    EACH(n, Width) write_if(wanted && has_row && this->has_feature(n), at(offset, n), vector[n]);
  }

 private:
  char* place;
  i64 to_next_step;
  bool has_row;
};

// The threads of a team exchange data in turns, which are numbered from the start of the launch.
using Turn = u32;

template <int N> struct Phase {};
