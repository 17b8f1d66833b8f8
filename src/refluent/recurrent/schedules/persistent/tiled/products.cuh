// A product on Hopper's warpgroup instructions, whose weights are spread over a team as tiles.
//
// Each of TILES x SPLITS blocks has the weights of OUTPUTS outputs and of CHUNKS chunks of the
// inputs. A chunk is 128 bytes of each row. The operands reach it through global memory, and its
// sums go back that way to the threads that have their features. The lowest bit of each sum tells
// an odd step from an even one, so a thread sees by itself when all of its own have come.
//
// Shared memory has WEIGHT_SLOTS chunks of weights. If that is not all of them, the steps go up and
// down the chunks in turn: each begins with those that the one before ended with.

constexpr int CHUNK_BYTES = 128, INPUT_GRAIN = 64, OUTPUT_GRAIN = 32;

// Where a byte of a row lies in a chunk. The instruction expects its 16-byte pieces so permuted.
RF_INLINE int swizzled(int row, int byte) { return row * CHUNK_BYTES + (byte ^ row % 8 * 16); }

constexpr __device__ int padded(int width, int grain) { return (width + grain - 1) / grain * grain; }

template <class Shape> struct TiledProduct {
  RF_INLINE void open(Workspace workspace) {
    tag = workspace.earlier_steps % 2;
    packed = workspace.packed + Shape::PACKED_AT + own_block() * i64(CHUNKS * WEIGHT_BYTES);
    if (!has_tile()) return;
    if (threadIdx.x <= CHUNKS) {
      const int n = threadIdx.x;
      create_barrier(barrier(n), n == CHUNKS || n < WEIGHT_SLOTS ? 1 : 2);
      show_shared_to_bulk_copies();
    }
    __syncthreads();
    if (threadIdx.x == 0)
      start_bulk_copy(weight_slot(0), packed, WEIGHT_SLOTS * WEIGHT_BYTES, barrier(CHUNKS));
    wait_for_bulk_copy(barrier(CHUNKS), 0);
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
    is_odd_step = !is_odd_step;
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
  static constexpr int WEIGHT_SLOTS = Shape::WEIGHT_SLOTS, OPERAND_SLOTS = Shape::OPERAND_SLOTS;
  static constexpr int WEIGHT_BYTES = OUTPUTS * CHUNK_BYTES, OPERAND_BYTES = ROWS * CHUNK_BYTES;
  const char* packed;
  bool is_odd_step;
  u32 tag;

  static RF_INLINE bool has_tile() {
    return Shape::TILES * SPLITS == BLOCKS || own_block() < Shape::TILES * SPLITS;
  }
  // Floats [SPLITS][ROWS][ALL_OUTPUTS].
  static RF_INLINE u32* sums_of(Link& link) { return (u32*)(link.memory() + Shape::SUMS_AT); }

  // Two copies take turns, since a thread may go on while other tiles still read the operands.
  RF_INLINE char* operands_of(Link& link) const {
    return link.memory() + Shape::OPERANDS_AT + is_odd_step * (SPLITS * CHUNKS * OPERAND_BYTES);
  }

  static RF_INLINE int own_split() { return own_block() % SPLITS; }

  // A step's `n`th chunk has barrier `n`. The one after those is for the first weights.
  static RF_INLINE u64* barrier(int n) { return (u64*)(shared_memory() + Shape::BARRIERS_AT) + n; }
  static RF_INLINE char* weight_slot(int chunk) {
    return shared_memory() + Shape::SLOTS_AT + u32(chunk) % WEIGHT_SLOTS * WEIGHT_BYTES;
  }
  static RF_INLINE char* operand_slot(int n) {
    return weight_slot(0) + WEIGHT_SLOTS * WEIGHT_BYTES + u32(n) % OPERAND_SLOTS * OPERAND_BYTES;
  }

  // `place` of a step's `n`th chunk. Both choices are constants, once the loop is unrolled.
  template <class Place> RF_INLINE auto of_nth(int n, Place place) const {
    return WEIGHT_SLOTS < CHUNKS && is_odd_step ? place(CHUNKS - 1 - n) : place(n);
  }

  RF_INLINE void load_weights(int n) const {
    const int offset = of_nth(n, [](int chunk) { return chunk * WEIGHT_BYTES; });
    start_bulk_copy(of_nth(n, weight_slot), packed + offset, WEIGHT_BYTES, barrier(n));
  }

  RF_INLINE void load_operands(const char* operands, int n) const {
    const int offset = of_nth(n, [](int chunk) { return chunk * OPERAND_BYTES; });
    start_bulk_copy(operand_slot(n), operands + offset, OPERAND_BYTES, barrier(n));
  }

  template <int Width> static RF_INLINE void send_one(char* chunks, const Vector<Width>& vector) {
    EACH(n, Width) {
      const u32 byte = vector.feature(n) * sizeof(Factor);
      char* target =
          chunks + (byte / CHUNK_BYTES * OPERAND_BYTES + swizzled(own_row(), byte % CHUNK_BYTES));
      if (vector.has_feature(n)) *(Factor*)target = rf_narrow<Factor>(vector[n]);
    }
  }

  // Each of the two warpgroups takes half of the outputs, in bands of 64.
  RF_INLINE void multiply_tile(const char* operands, u32* all_sums) {
    constexpr int BANDS = OUTPUTS / 128;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), first_output = warp / 4 * 64 * BANDS;
    const bool is_first_lane = threadIdx.x % 32 == 0;
    operands += own_split() * CHUNKS * OPERAND_BYTES;
    show_global_to_bulk_copies();
    UNROLLED(round, (OPERAND_SLOTS + 7) / 8) {
      const int n = 8 * round + warp;
      if (is_first_lane && n < OPERAND_SLOTS) load_operands(operands, n);
    }
    // In units of 16 bytes.
    const u32 weights = shared_address(weight_slot(0) + first_output * CHUNK_BYTES) / 16 % (1 << 14);
    const u32 rows = shared_address(operand_slot(0)) / 16 % (1 << 14);
    float sums[BANDS][ROWS / 2] = {};
    UNROLLED(band, BANDS) keep_in_registers(sums[band]);
    UNROLLED(n, CHUNKS) {
      const int left = of_nth(n, [](int chunk) { return chunk % WEIGHT_SLOTS * WEIGHT_BYTES / 16; });
      wait_for_bulk_copy(barrier(n), is_odd_step);
      __syncwarp();
      begin_warpgroup_products();
      UNROLLED(quarter, 4) UNROLLED(band, BANDS) {
        Shape::multiply_add(
            sums[band], swizzled_factor(weights + left + (band * 4 * CHUNK_BYTES + 2 * quarter)),
            swizzled_factor(rows + (n % OPERAND_SLOTS * OPERAND_BYTES / 16 + 2 * quarter)));
      }
      commit_warpgroup_products();
      const int next_weights = n - 1 + WEIGHT_SLOTS, next_operands = n - 1 + OPERAND_SLOTS;
      if (n > 0 && min(next_weights, next_operands) < CHUNKS) {
        wait_for_warpgroup_products<1>();
        __syncthreads();  // The chunk before is done with.
        if (is_first_lane && warp == 0 && next_operands < CHUNKS)
          load_operands(operands, next_operands);
        if (is_first_lane && warp == 5 && next_weights < CHUNKS) load_weights(next_weights);
      }
    }
    wait_for_warpgroup_products<0>();
    UNROLLED(band, BANDS) keep_in_registers(sums[band]);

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
    const int row = is_transposed ? n % OUTPUTS : n / 8, piece = is_transposed ? n / OUTPUTS : n % 8;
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
