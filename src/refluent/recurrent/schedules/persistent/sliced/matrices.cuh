// A block's part of a product's weights, which stays on the chip, and multiplying by it.
//
// `Shape` is generated from a `ProductLayout`. The block's matrix is OUTPUTS x INPUTS. Its warps
// form an OUTPUT_WARPS x INPUT_WARPS grid, and each takes BANDS bands of 32 outputs by CHUNKS
// chunks of 64 bytes of inputs. A band by a chunk is 2 x 2 fragments for the tensor cores.

constexpr int TILES = ROWS / 8, BAND = 32, PIECE_BYTES = 16, CHUNK_PIECES = 4;

// Where a thread's fragments lie in the block's matrix.
template <class Shape> struct Place {
  int lane, output_warp, input_warp;

  RF_INLINE Place(u32 thread)
      : lane(thread % 32),
        output_warp(thread / 32 % Shape::OUTPUT_WARPS),
        input_warp(thread / 32 / Shape::OUTPUT_WARPS) {}

  RF_INLINE int band_start(int band) const {
    return (band * Shape::OUTPUT_WARPS + output_warp) * BAND;
  }
  RF_INLINE int first_piece(int chunk) const {
    return (input_warp * Shape::CHUNKS + chunk) * CHUNK_PIECES;
  }

  // Outputs are dealt so that the sums which a thread ends with are those of four neighbours.
  RF_INLINE int first_output(int band) const { return band_start(band) + lane / 4 * 4; }
  RF_INLINE int first_row() const { return lane % 4 * 2; }
};

// A float32 as the sum of two TF32s, which keeps 22 of its 24 bits. Tensor cores ignore the bits
// that `mask` clears. Rounding one factor's high half makes the product of the low halves, which is
// left out, as often negative as positive.
template <int Count> struct Halves {
  Words<Count> high, low;

  RF_INLINE Halves(Words<Count> words, u32 mask, bool rounds) {
    UNROLLED(n, Count) {
      high.at[n] = words.at[n] + (rounds ? 0x1000 : 0);
      const float rest = rf_bitcast<float>(words.at[n]) - rf_bitcast<float>(high.at[n] & mask);
      low.at[n] = rf_bitcast<u32>(rest);
    }
  }
};

template <class Shape> struct Matrix {
  using Factor = typename Shape::Factor;
  static constexpr int FRAGMENTS = Shape::BANDS * Shape::CHUNKS * 4;

  RF_INLINE void load(Workspace workspace) {
    if (threadIdx.x == 0) *(Words<4>*)(shared_memory() + ZEROS_AT) = {};
    const Words<4>* packed =
        (const Words<4>*)(workspace.packed + Shape::PACKED_AT) + own_block() * FRAGMENTS * THREADS;
    UNROLLED(n, FRAGMENTS) {
      (n < Shape::IN_REGISTERS ? held[n] : stored(n)) = packed[n * THREADS + threadIdx.x];
    }
    const Place<Shape> place(threadIdx.x);
    own_operands = pinned(place.lane % 8 * Shape::OPERAND_STRIDE +
                          (place.first_piece(0) + place.lane / 8) * PIECE_BYTES);
  }

  // Multiplies ROWS rows of operands, OPERAND_STRIDE bytes apart in shared memory. Each result goes
  // to `deliver(band, tile, sums)`, as the sums over a warp's inputs of two rows by four outputs.
  template <class Deliver> RF_INLINE void multiply(const char* operands, Deliver deliver) const {
    // If the assembler knew this constant, it would split the weights once and spill the halves.
    const u32 mask = Shape::SPLITS ? 0xffffe000 | *(volatile u32*)(shared_memory() + ZEROS_AT) : 0;
    const Place<Shape> place(threadIdx.x);
    constexpr bool HAS_IDLE_WARPS = Shape::OUTPUT_WARPS * Shape::INPUT_WARPS * 32 < THREADS;
    if (HAS_IDLE_WARPS && place.input_warp >= Shape::INPUT_WARPS) return;
    UNROLLED(band, Shape::BANDS) {
      const bool is_whole = (band + 1) * Shape::OUTPUT_WARPS * BAND <= Shape::OUTPUTS;
      if (!is_whole && place.band_start(band) >= Shape::OUTPUTS) break;
      Sums sums[TILES][2] = {};
      UNROLLED(chunk, Shape::CHUNKS) {
        add_chunk(sums, operands, band, chunk, mask);
      }
      if (!is_whole && place.first_output(band) >= Shape::OUTPUTS) continue;
      UNROLLED(tile, TILES) {
        float outputs[8];
        UNROLLED(n, 8) outputs[n] = sums[tile][n / 2 % 2].total(n % 2 * 2 + n / 4);
        deliver(band, tile, outputs);
      }
    }
  }

 private:
  Words<4> held[Shape::IN_REGISTERS ? Shape::IN_REGISTERS : 1];
  u32 own_operands;

  static RF_INLINE Words<4>& stored(int n) {
    Words<4>* fragments = (Words<4>*)(shared_memory() + Shape::STORED_AT);
    return fragments[(n - Shape::IN_REGISTERS) * THREADS + threadIdx.x];
  }

  // Two chains of sums hide each other's latency. In float32, the second takes the small terms.
  struct Sums {
    static constexpr bool HAS_SECOND = Shape::SPLITS || TILES == 1;
    float first[4], second[4];

    RF_INLINE float total(int n) const { return HAS_SECOND ? first[n] + second[n] : first[n]; }

    RF_INLINE void add(int half, Words<4> weights, Words<2> operands) {
      multiply_add(Factor(), HAS_SECOND && half ? second : first, weights, operands);
    }

    RF_INLINE void add(int, const Halves<4>& weights, const Halves<2>& operands) {
      multiply_add(tf32(), second, weights.low, operands.high);
      multiply_add(tf32(), first, weights.high, operands.high);
      multiply_add(tf32(), second, weights.high, operands.low);
    }
  };

  template <int Count>
  static RF_INLINE auto factor(Words<Count> words, u32 mask, bool rounds = false) {
    if constexpr (Shape::SPLITS) return Halves<Count>(words, mask, rounds);
    else return words;
  }

  RF_INLINE void add_chunk(Sums (&sums)[TILES][2], const char* operands, int band, int chunk,
                           u32 mask) const {
    const Place<Shape> place(threadIdx.x);
    constexpr int PIECES = Shape::INPUTS * sizeof(Factor) / PIECE_BYTES;
    const int piece = place.first_piece(chunk) + place.lane / 8;
    const bool is_whole =
        ((Shape::INPUT_WARPS - 1) * Shape::CHUNKS + chunk + 1) * CHUNK_PIECES <= PIECES;
    Words<4> loaded[TILES];
    UNROLLED(tile, TILES) {
      const char* source = operands + own_operands + 8 * tile * Shape::OPERAND_STRIDE +
                           chunk * CHUNK_PIECES * PIECE_BYTES;
      loaded[tile] =
          load_matrices(is_whole || piece < PIECES ? source : shared_memory() + ZEROS_AT);
    }
    UNROLLED(half, 2) {
      const int n = (band * Shape::CHUNKS + chunk) * 4 + half * 2;
      const auto upper = factor(fragment(n), mask), lower = factor(fragment(n + 1), mask);
      UNROLLED(tile, TILES) {
        const auto right =
            factor(Words<2>{loaded[tile].at[2 * half], loaded[tile].at[2 * half + 1]}, mask, true);
        sums[tile][0].add(half, upper, right);
        sums[tile][1].add(half, lower, right);
      }
    }
  }

  RF_INLINE Words<4> fragment(int n) const { return n < Shape::IN_REGISTERS ? held[n] : stored(n); }
};
