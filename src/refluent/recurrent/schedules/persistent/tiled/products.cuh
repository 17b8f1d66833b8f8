// A product whose weights are spread over a team, as TILES x SPLITS tiles.
//
// The operands reach a tile through global memory, and its sums go back that way to the threads
// that have their features. The lowest bit of each sum tells an odd step from an even one, so a
// thread sees by itself when all of its own have come.

constexpr int INPUT_GRAIN = 64, OUTPUT_GRAIN = 32;

constexpr __device__ int padded(int width, int unit) { return (width + unit - 1) / unit * unit; }

template <class Shape> struct TiledProduct {
  RF_INLINE void open(Workspace workspace) {
    tag = workspace.earlier_steps % 2;
    tile.packed = workspace.packed + Shape::PACKED_AT + own_block() * i64(CHUNKS * WEIGHT_BYTES);
    if (has_tile()) tile.open();
  }

  template <int... Widths>
  RF_INLINE void send(Link& link, Turn, const Vector<Widths>&... operands) const {
    char* target = operands_of(link);
    ((send_one(target, operands), target += padded(Widths, INPUT_GRAIN) * ROWS * sizeof(Factor)),
     ...);
  }

  RF_INLINE void multiply(Link& link) {
    tag ^= 1;
    if (has_tile()) multiply_tile(operands_of(link), sums_of(link));
    tile.is_odd_step = !tile.is_odd_step;
  }

  template <int... Widths>
  RF_INLINE void receive(Link& link, const char*, Vector<Widths>&... results) {
    constexpr int COUNT = (Slice<Widths>::PER_LANE + ...);
    const u32* row = sums_of(link) + own_row() * ALL_OUTPUTS;
    // One word of each split is enough to wait on. The others have then most likely come too.
    const u32* first = row + own_part() * OUTPUT_GRAIN * COUNT / sizeof...(Widths) % ALL_OUTPUTS;
    while (is_stale(load_relaxed(first + own_lane() % SPLITS * ROWS * ALL_OUTPUTS) ^ tag)) {
    }
    u32 differences;
    do {
      const u32* start = row;
      differences = 0;
      ((differences |= add_up(start, results), start += padded(Widths, OUTPUT_GRAIN)), ...);
    } while (is_stale(differences));
  }

 private:
  using Factor = typename Shape::Factor;
  static constexpr int OUTPUTS = Shape::OUTPUTS, ALL_OUTPUTS = Shape::TILES * OUTPUTS;
  static constexpr int CHUNKS = Shape::CHUNKS, SPLITS = Shape::SPLITS;
  static constexpr int WEIGHT_BYTES = Tile<Shape>::WEIGHT_BYTES;
  static constexpr int OPERAND_BYTES = Tile<Shape>::OPERAND_BYTES;
  Tile<Shape> tile;
  u32 tag;

  static RF_INLINE bool has_tile() {
    return Shape::TILES * SPLITS == BLOCKS || own_block() < Shape::TILES * SPLITS;
  }
  // Floats [SPLITS][ROWS][ALL_OUTPUTS].
  static RF_INLINE u32* sums_of(Link& link) { return (u32*)(link.memory() + Shape::SUMS_AT); }

  // Two copies take turns, since a thread may go on while other tiles still read the operands.
  RF_INLINE char* operands_of(Link& link) const {
    const int copy = tile.is_odd_step * (SPLITS * CHUNKS * OPERAND_BYTES);
    return link.memory() + Shape::OPERANDS_AT + copy;
  }

  static RF_INLINE int own_split() { return own_block() % SPLITS; }

  template <int Width> static RF_INLINE void send_one(char* chunks, const Vector<Width>& vector) {
    EACH(n, Width) {
      const u32 byte = vector.feature(n) * sizeof(Factor);
      char* target =
          chunks + (byte / CHUNK_BYTES * OPERAND_BYTES + swizzled(own_row(), byte % CHUNK_BYTES));
      if (vector.has_feature(n)) *(Factor*)target = rf_narrow<Factor>(vector[n]);
    }
  }

  RF_INLINE void multiply_tile(const char* operands, u32* all_sums) const {
    constexpr int BANDS = Tile<Shape>::BANDS;
    typename Tile<Shape>::Sums sums = {};
    tile.multiply(operands + own_split() * CHUNKS * OPERAND_BYTES, sums);

    const int first_output = threadIdx.x / 128 * 64 * BANDS;
    const int lane = threadIdx.x % 32, row = own_split() * ROWS + lane % 4 * 2;
    const auto tagged = [&](float sum) { return rf_bitcast<u32>(sum) & ~1u | tag; };
    u32* target = all_sums + (row * ALL_OUTPUTS + own_block() / SPLITS * OUTPUTS + first_output +
                              threadIdx.x / 32 % 4 * 16 + lane / 4 * 2);
    UNROLLED(band, BANDS) UNROLLED(n, ROWS / 4) {
      const float* pair = sums[band] + n / 2 * 4 + n % 2;
      store_two_relaxed(target + (n / 2 * 8 + n % 2) * ALL_OUTPUTS + 64 * band, tagged(pair[0]),
                        tagged(pair[2]));
    }
  }

  static RF_INLINE bool is_stale(u32 differences) { return __any_sync(~0u, differences & 1); }

  // The lowest bit of what it gives is set if any of the sums was stale.
  template <int Width> RF_INLINE u32 add_up(const u32* start, Vector<Width>& vector) const {
    u32 differences = 0;
    EACH(n, Width) {
      const u32* first = start + (Width > 1 && vector.has_feature(n) ? vector.feature(n) : 0);
      float sums[SPLITS];
      UNROLLED(split, SPLITS) {
        const u32 untagged = load_relaxed(first + split * ROWS * ALL_OUTPUTS) ^ tag;
        differences |= untagged;
        sums[split] = rf_bitcast<float>(untagged);
      }
      vector[n] = combine<Sum, SPLITS, 1>(sums);
    }
    return differences;
  }
};

// Rearranges weights into chunks, [TILES][SPLITS][CHUNKS]. Block `n` of the launch packs chunk `n`.
template <class Shape, class T> RF_INLINE void pack(Weights<T> weights, char* packed) {
  using Factor = typename Shape::Factor;
  constexpr int OUTPUTS = Shape::OUTPUTS, PER_PIECE = 16 / sizeof(Factor);
  const int tile = blockIdx.x / (Shape::SPLITS * Shape::CHUNKS);
  const int chunk = blockIdx.x % (Shape::SPLITS * Shape::CHUNKS);
  if (tile >= Shape::TILES) return;
  char* target = packed + Shape::PACKED_AT + blockIdx.x * i64(OUTPUTS * CHUNK_BYTES);
  UNROLLED(round, 8 * OUTPUTS / THREADS) {
    // Neighbouring threads read along the axis that is contiguous.
    const int n = round * THREADS + threadIdx.x;
    const bool is_transposed = weights.output_stride == 1;
    const int row = is_transposed ? n % OUTPUTS : n / 8;
    const int piece = is_transposed ? n / OUTPUTS : n % 8;
    // A thread ends with the sums of rows `m` and `m + 8`, so those get neighbouring outputs.
    const int slot = tile * OUTPUTS + row / 16 * 16 + row % 8 * 2 + row / 8 % 2;
    const Position output =
        locate<Shape::HEADS, 1, OUTPUT_GRAIN>(typename Shape::Results(), 0, slot, false);
    float numbers[PER_PIECE];
    UNROLLED(k, PER_PIECE) {
      const Position input = locate<Shape::HEADS, 1, INPUT_GRAIN>(
          typename Shape::Operands(), 0, (chunk * 8 + piece) * PER_PIECE + k, false);
      numbers[k] = weight_at(weights, output, input);
    }
    *(Words<4>*)(target + swizzled(row, 16 * piece)) = as_piece<Factor>(numbers);
  }
}
