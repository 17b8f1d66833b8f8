// A tile on Hopper: bulk copies fill the slots, and warpgroup instructions read them in place.

template <class Shape> struct Tile : TileSlots<Shape> {
  using S = TileSlots<Shape>;

  RF_INLINE void open() const {
    if (threadIdx.x <= S::CHUNKS) {
      const int n = threadIdx.x;
      create_barrier(barrier(n), n == S::CHUNKS || n < S::WEIGHT_SLOTS ? 1 : 2);
      show_shared_to_bulk_copies();
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      start_bulk_copy(S::weight_slot(0), this->packed, S::WEIGHT_SLOTS * S::WEIGHT_BYTES,
                      barrier(S::CHUNKS));
    }
    wait_for_bulk_copy(barrier(S::CHUNKS), 0);
  }

  // The loop is unrolled because working out its addresses would take longer than the products.
  RF_INLINE void multiply(const char* operands, typename S::Sums& sums) const {
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const bool is_first_lane = threadIdx.x % 32 == 0;
    show_global_to_bulk_copies();
    UNROLLED(round, (S::OPERAND_SLOTS + 7) / 8) {
      const int n = 8 * round + warp;
      if (is_first_lane && n < S::OPERAND_SLOTS) load_operands(operands, n);
    }
    const u32 weights = in_pieces(S::weight_slot(0) + warp / 4 * 64 * S::BANDS * CHUNK_BYTES);
    const u32 rows = in_pieces(S::operand_slot(0));
    UNROLLED(band, S::BANDS) keep_in_registers(sums[band]);
    UNROLLED(n, S::CHUNKS) {
      const u32 left = weights + this->of_nth(n, [](int chunk) {
        return chunk % S::WEIGHT_SLOTS * S::WEIGHT_BYTES / 16;
      });
      const u32 right = rows + n % S::OPERAND_SLOTS * S::OPERAND_BYTES / 16;
      wait_for_bulk_copy(barrier(n), this->is_odd_step);
      __syncwarp();
      begin_warpgroup_products();
      UNROLLED(quarter, 4) UNROLLED(band, S::BANDS) {
        Shape::multiply_add(sums[band],
                            swizzled_factor(left + band * 4 * CHUNK_BYTES + 2 * quarter),
                            swizzled_factor(right + 2 * quarter));
      }
      commit_warpgroup_products();
      const int next_weights = n - 1 + S::WEIGHT_SLOTS, next_operands = n - 1 + S::OPERAND_SLOTS;
      if (n > 0 && min(next_weights, next_operands) < S::CHUNKS) {
        wait_for_warpgroup_products<1>();
        __syncthreads();  // The chunk before is done with.
        if (is_first_lane && warp == 0 && next_operands < S::CHUNKS)
          load_operands(operands, next_operands);
        if (is_first_lane && warp == 5 && next_weights < S::CHUNKS) load_weights(next_weights);
      }
    }
    wait_for_warpgroup_products<0>();
    UNROLLED(band, S::BANDS) keep_in_registers(sums[band]);
  }

 private:
  // A step's `n`th chunk has barrier `n`. The one after those is for the first weights.
  static RF_INLINE u64* barrier(int n) { return (u64*)(shared_memory() + Shape::BARRIERS_AT) + n; }
  static RF_INLINE u32 in_pieces(const char* at) { return shared_address(at) / 16 % (1 << 14); }

  RF_INLINE void load_weights(int n) const {
    const char* source = this->packed + this->offset_of_nth(n, S::WEIGHT_BYTES);
    start_bulk_copy(this->of_nth(n, S::weight_slot), source, S::WEIGHT_BYTES, barrier(n));
  }

  RF_INLINE void load_operands(const char* operands, int n) const {
    const char* source = operands + this->offset_of_nth(n, S::OPERAND_BYTES);
    start_bulk_copy(S::operand_slot(n), source, S::OPERAND_BYTES, barrier(n));
  }
};
