// Products whose weights are spread over the blocks of a team, in one of two ways. Either takes one
// exchange between blocks and one within each, and the one that sends fewer bytes is chosen.

// The vectors on one side of a product. A block's slices of them, end to end, make `SIZE` slots.
// Each thread points at the first of its own.
template <int... Widths> struct Slots : Side<Widths...> {
  static constexpr int SIZE = (Slice<Widths>::SIZE + ...);

  template <class T> static RF_INLINE void store(T* slots, const Vector<Widths>&... vectors) {
    ((store_one(slots, vectors), slots += vectors.SIZE), ...);
  }

  // Adds up `Count` sets of slots that lie `Stride` apart, in pieces that `Rows` rows share.
  template <int Count, int Stride, int Rows, class T>
  static RF_INLINE void add_up(const T* slots, Vector<Widths>&... vectors) {
    ((add_up_one<Count, Stride, Rows>(slots, vectors), slots += vectors.SIZE * Rows), ...);
  }

 private:
  template <class T, int Width>
  static RF_INLINE void store_one(T* slots, const Vector<Width>& vector) {
    EACH(n, Width) {
      if (vector.has_slot(n))
        slots[n * LANES] = rf_narrow<T>(vector.has_feature(n) ? vector[n] : 0.0f);
    }
  }

  template <int Count, int Stride, int Rows, class T, int Width>
  static RF_INLINE void add_up_one(const T* slots, Vector<Width>& vector) {
    EACH(n, Width)
      vector[n] = vector.has_slot(n) ? combine<Sum, Count, Stride>(slots + n * LANES * Rows) : 0;
    if (Width == 1) vector[0] = __shfl_sync(~0u, vector[0], 0, LANES);
  }
};

// Shared memory that is written, and read after a barrier. Two halves take turns, so that the
// barrier of one use also separates the uses before and after it.
struct LinkWithScratch : Link {
  RF_INLINE char* take_scratch() {
    offset = SCRATCH_BYTES - offset;
    return shared_memory() + SCRATCH_AT + offset;
  }

 private:
  u32 offset;
};

// Every block gets all the operands, and has the weights of its own slices of the results. A row's
// slice goes through an outbox that only its warp uses, to be sent in whole pieces.
template <class Shape> struct GatheringProduct : Matrix<Shape> {
  RF_INLINE void open(Workspace workspace) {
    this->load(workspace);
    const int outbox = OUTBOX_AT + own_row() * OUTBOX_STRIDE;
    const int slice =
        Shape::MAIL_AT + own_row() * Shape::OPERAND_STRIDE + own_block() * PIECES * PIECE_BYTES;
    UNROLLED(round, ROUNDS) {
      const int n = round * LANES + own_lane();
      pieces_out[round] = pinned(outbox + n % PIECES * PIECE_BYTES);
      routes[round] = Link::to_all(n / PIECES, slice + n % PIECES * PIECE_BYTES);
    }
    const Place<Shape> place(threadIdx.x);
    operands_in = pinned(outbox + own_lane() * sizeof(Factor));
    sums_in = pinned(
        4 * ((place.input_warp * ROWS + place.first_row()) * STRIDE + place.first_output(0)));
    sums_out = pinned(4 * (own_row() * STRIDE + own_lane()));
  }

  template <class... Vectors>
  RF_INLINE void send(Link& link, Turn turn, const Vectors&... operands) const {
    __syncwarp();
    Shape::Operands::store((Factor*)(shared_memory() + operands_in), operands...);
    __syncwarp();
    UNROLLED(round, ROUNDS) {
      const Words<4> piece = *(Words<4>*)(shared_memory() + pieces_out[round]);
      if ((round + 1) * LANES <= SENDS || round * LANES + own_lane() < SENDS)
        link.send(turn, routes[round], 0, piece);
    }
  }

  template <class... Vectors>
  RF_INLINE void receive(LinkWithScratch& link, const char* inbox, Vectors&... results) const {
    char* sums = link.take_scratch();  // Floats [INPUT_WARPS][ROWS][STRIDE].
    this->multiply(inbox + Shape::MAIL_AT, [&](int band, int tile, const float* two_rows) {
      float* target =
          (float*)(sums + sums_in) + 8 * tile * STRIDE + band * Shape::OUTPUT_WARPS * BAND;
      UNROLLED(row, 2) {
        *(Words<4>*)(target + row * STRIDE) = as_piece<float>(two_rows + 4 * row);
      }
    });
    __syncthreads();
    Shape::Results::template add_up<Shape::INPUT_WARPS, ROWS * STRIDE, 1>(
        (const float*)(sums + sums_out), results...);
  }

 private:
  using Factor = typename Shape::Factor;
  static constexpr int STRIDE = Shape::SUM_STRIDE;
  static constexpr int PIECES = Shape::Operands::SIZE * sizeof(Factor) / PIECE_BYTES;
  static constexpr int SENDS = Link::COPIES * PIECES, ROUNDS = (SENDS + LANES - 1) / LANES;
  u32 operands_in, pieces_out[ROUNDS], sums_in, sums_out;
  Link::Route routes[ROUNDS];
};

// Every block has the weights of its own slices of the operands, and sends each of the others its
// share of their results. These lie in an inbox as [BLOCKS][ROWS][SLOTS], except that where a piece
// has room for four slots of two rows, it holds both.
template <class Shape> struct ScatteringProduct : Matrix<Shape> {
  RF_INLINE void open(Workspace workspace) {
    this->load(workspace);
    const Place<Shape> place(threadIdx.x);
    UNROLLED(band, Shape::BANDS) {
      const int output = place.first_output(band), row = own_block() * ROWS + place.first_row();
      routes[band] =
          Link::to_block(output / SLOTS, Shape::MAIL_AT + offset_of(row, output % SLOTS));
    }
    operands_in = pinned(own_row() * Shape::OPERAND_STRIDE + own_lane() * sizeof(Factor));
    shares_out = pinned(Shape::MAIL_AT + offset_of(own_row(), own_lane()));
  }

  template <class... Vectors>
  RF_INLINE void send(LinkWithScratch& link, Turn turn, const Vectors&... operands) const {
    char* rows = link.take_scratch();
    Shape::Operands::store((Factor*)(rows + operands_in), operands...);
    __syncthreads();
    this->multiply(rows, [&](int band, int tile, const float* two_rows) {
#pragma unroll
      for (int row = 0; row < 2; row += PIECE_ROWS) {
        link.send(turn, routes[band], offset_of(8 * tile + row, 0),
                  as_piece<Share>(two_rows + 4 * row));
      }
    });
  }

  template <class... Vectors>
  RF_INLINE void receive(Link&, const char* inbox, Vectors&... results) const {
    Shape::Results::template add_up<BLOCKS, ROWS * SLOTS, PIECE_ROWS>(
        (const Share*)(inbox + shares_out), results...);
  }

 private:
  using Factor = typename Shape::Factor;
  using Share = typename Shape::Share;
  static constexpr int SLOTS = Shape::Results::SIZE, PIECE_ROWS = 4 / sizeof(Share);
  u32 operands_in, shares_out;
  Link::Route routes[Shape::BANDS];

  static RF_INLINE int offset_of(int row, int slot) {
    const int piece = row / PIECE_ROWS * (SLOTS / 4) + slot / 4;
    return piece * PIECE_BYTES + (row % PIECE_ROWS * 4 + slot % 4) * sizeof(Share);
  }
};
