// A tile on any chip since Ampere: all threads fill the slots, and each warp loads its own factors.

template <class Shape> struct Tile : TileSlots<Shape> {
  using S = TileSlots<Shape>;

  RF_INLINE void open() const {
    start_copies<S::WEIGHT_SLOTS * S::WEIGHT_BYTES>(S::weight_slot(0), this->packed);
    finish_copies();
  }

  // Each chunk's turn ends a group of copies, and all but the last few groups must have landed.
  RF_INLINE void multiply(const char* operands, typename S::Sums& sums) const {
    constexpr int SLOTS = S::WEIGHT_SLOTS < S::OPERAND_SLOTS ? S::WEIGHT_SLOTS : S::OPERAND_SLOTS;
    UNROLLED(n, S::OPERAND_SLOTS) {
      load_operands(operands, n);
      end_group_of_copies();
    }
#pragma unroll 1
    for (int n = 0; n < S::CHUNKS; ++n) {
      finish_groups_of_copies<(SLOTS > 2 ? SLOTS - 2 : 0)>();
      __syncthreads();  // This chunk has come, and the one before is done with.
      const int next_weights = n - 1 + S::WEIGHT_SLOTS, next_operands = n - 1 + S::OPERAND_SLOTS;
      if (n > 0) {
        if (next_operands < S::CHUNKS) load_operands(operands, next_operands);
        if (next_weights < S::CHUNKS) load_weights(next_weights);
        end_group_of_copies();
      }
      add_chunk(this->of_nth(n, S::weight_slot), S::operand_slot(n), sums);
    }
  }

 private:
  RF_INLINE void load_weights(int n) const {
    const char* source = this->packed + this->offset_of_nth(n, S::WEIGHT_BYTES);
    start_copies<S::WEIGHT_BYTES>(this->of_nth(n, S::weight_slot), source);
  }

  RF_INLINE void load_operands(const char* operands, int n) const {
    const char* source = operands + this->offset_of_nth(n, S::OPERAND_BYTES);
    start_copies<S::OPERAND_BYTES>(S::operand_slot(n), source);
  }

  static RF_INLINE void add_chunk(const char* weights, const char* rows, typename S::Sums& sums) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int output = warp / 4 * 64 * S::BANDS + warp % 4 * 16 + lane % 16;
    UNROLLED(half, 2) {
      Words<4> left[S::BANDS][2];
      UNROLLED(band, S::BANDS) UNROLLED(n, 2) {
        const int byte = 64 * half + 32 * n + lane / 16 * 16;
        left[band][n] = load_matrices(weights + swizzled(output + 64 * band, byte));
      }
      UNROLLED(eight, ROWS / 8) {
        const Words<4> right =
            load_matrices(rows + swizzled(8 * eight + lane % 8, 64 * half + lane / 8 * 16));
        UNROLLED(band, S::BANDS) UNROLLED(n, 2) {
          multiply_add(typename Shape::Factor(), *(float(*)[4])(sums[band] + 4 * eight),
                       left[band][n], {right.at[2 * n], right.at[2 * n + 1]});
        }
      }
    }
  }
};
