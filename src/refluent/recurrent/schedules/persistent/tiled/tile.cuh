// A block's tile of a product: the weights of OUTPUTS outputs and of CHUNKS chunks of the inputs. A
// chunk is 128 bytes of each row. `warps.cuh` or `warpgroups.cuh` makes a `Tile` of this.
//
// Shared memory has slots for OPERAND_SLOTS chunks of operands and WEIGHT_SLOTS chunks of weights.
// If that is not all the weights, steps go up and down the chunks in turn: each begins with those
// that the one before ended with.

constexpr int CHUNK_BYTES = 128;

// Where a byte of a row lies in a chunk. So permuted, eight rows' pieces are in different banks.
RF_INLINE int swizzled(int row, int byte) { return row * CHUNK_BYTES + (byte ^ row % 8 * 16); }

template <class Shape> struct TileSlots {
  static constexpr int CHUNKS = Shape::CHUNKS, BANDS = Shape::OUTPUTS / 128;
  static constexpr int WEIGHT_SLOTS = Shape::WEIGHT_SLOTS, OPERAND_SLOTS = Shape::OPERAND_SLOTS;
  static constexpr int WEIGHT_BYTES = Shape::OUTPUTS * CHUNK_BYTES;
  static constexpr int OPERAND_BYTES = ROWS * CHUNK_BYTES;

  // Four warps take half of the outputs, in bands of 64. Each has 16 of a band, by all the rows.
  using Sums = float[BANDS][ROWS / 2];

  const char* packed;
  bool is_odd_step;

  static RF_INLINE char* weight_slot(int chunk) {
    return shared_memory() + Shape::SLOTS_AT + u32(chunk) % WEIGHT_SLOTS * WEIGHT_BYTES;
  }
  static RF_INLINE char* operand_slot(int n) {
    return weight_slot(0) + WEIGHT_SLOTS * WEIGHT_BYTES + u32(n) % OPERAND_SLOTS * OPERAND_BYTES;
  }

  // `place` of a step's `n`th chunk. In an unrolled loop, both choices are constants.
  template <class Place> RF_INLINE auto of_nth(int n, Place place) const {
    return WEIGHT_SLOTS < CHUNKS && is_odd_step ? place(CHUNKS - 1 - n) : place(n);
  }

  RF_INLINE int offset_of_nth(int n, int chunk_bytes) const {
    return of_nth(n, [=](int chunk) { return chunk * chunk_bytes; });
  }
};
