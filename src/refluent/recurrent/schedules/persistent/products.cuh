// Products whose weights are spread over the blocks of a team, in one of two ways. Either takes one
// exchange between blocks and one within each, and the one that sends fewer bytes is chosen.

// The vectors on one side of a product. A block's slices of them, end to end, make `SIZE` slots.
// Each thread points at the first of its own.
template <int... Widths> struct Side {
  static constexpr int SIZE = (Slice<Widths>::SIZE + ...);

  template <class T> static RF_INLINE void store(T* slots, const Vector<Widths>&... vectors) {
    ((store_one(slots, vectors), slots += vectors.SIZE), ...);
  }

  // Adds up `Count` sets of slots that lie `Stride` apart.
  template <int Count, int Stride, class T> static RF_INLINE void add_up(const T* slots, Vector<Widths>&... vectors) {
    ((add_up_one<Count, Stride>(slots, vectors), slots += vectors.SIZE), ...);
  }

 private:
  template <class T, int Width> static RF_INLINE void store_one(T* slots, const Vector<Width>& vector) {
    EACH(n, Width) {
      if (vector.has_slot(n)) slots[n * LANES] = rf_narrow<T>(vector.has_feature(n) ? vector[n] : 0.0f);
    }
  }

  template <int Count, int Stride, class T, int Width>
  static RF_INLINE void add_up_one(const T* slots, Vector<Width>& vector) {
    EACH(n, Width) {
      const bool is_own = Width > 1 && vector.has_slot(n);
      vector[n] = combine<Sum, Count, Stride>(slots + (is_own ? n * LANES : -own_lane()));
    }
  }
};

template <class T> RF_INLINE auto as_words(const float (&numbers)[4]) {
  Words<sizeof(T)> words = {};
  UNROLLED for (int n = 0; n < 4; ++n) {
    const u32 bits = rf_bitcast<Bits<T>>(rf_narrow<T>(numbers[n]));
    words.at[n * sizeof(T) / 4] |= bits << n * sizeof(T) % 4 * 8;
  }
  return words;
}

// Shared memory that is written, and read after a barrier. Two halves take turns, so that the
// barrier of one use also separates the uses before and after it.
struct Scratch {
  u32 offset = 0;

  RF_INLINE char* take() {
    offset = SCRATCH_BYTES - offset;
    return shared_memory() + SCRATCH_AT + offset;
  }
};

// Every block gets all the operands, and has the weights of its own slices of the results. A row's
// slice goes through an outbox that only its warp uses, to be sent in whole pieces.
template <class Shape> struct GatheringProduct : Matrix<Shape> {
  RF_INLINE void open(const char* workspace) {
    this->load(workspace);
    const int outbox = OUTBOX_AT + own_row() * OUTBOX_STRIDE;
    const int slice = Shape::MAIL_AT + own_row() * Shape::OPERAND_STRIDE + own_block() * PIECES * PIECE_BYTES;
    UNROLLED for (int round = 0; round < ROUNDS; ++round) {
      const int n = round * LANES + own_lane();
      pieces_out[round] = pinned(outbox + n % PIECES * PIECE_BYTES);
      routes[round] = Link::to_all(n / PIECES, slice + n % PIECES * PIECE_BYTES);
    }
    const Place<Shape> place(threadIdx.x);
    operands_in = pinned(outbox + own_lane() * sizeof(Factor));
    sums_in = pinned(4 * ((place.input_warp * ROWS + place.first_row()) * STRIDE + place.first_output(0)));
    sums_out = pinned(4 * (own_row() * STRIDE + own_lane()));
  }

  template <class... Vectors> RF_INLINE void send(Link& link, Turn turn, Scratch&, const Vectors&... operands) const {
    __syncwarp();
    Shape::Operands::store((Factor*)(shared_memory() + operands_in), operands...);
    __syncwarp();
    UNROLLED for (int round = 0; round < ROUNDS; ++round) {
      const Words<4> piece = *(Words<4>*)(shared_memory() + pieces_out[round]);
      if ((round + 1) * LANES <= SENDS || round * LANES + own_lane() < SENDS) link.send(turn, routes[round], 0, piece);
    }
  }

  template <class... Vectors> RF_INLINE void receive(const char* inbox, Scratch& scratch, Vectors&... results) const {
    char* sums = scratch.take();  // Floats [INPUT_WARPS][ROWS][STRIDE].
    this->multiply(inbox + Shape::MAIL_AT, [&](int band, int row, const float (&four)[4]) {
      *(Words<4>*)(sums + sums_in + 4 * (row * STRIDE + band * Shape::OUTPUT_WARPS * BAND)) = as_words<float>(four);
    });
    __syncthreads();
    Shape::Results::template add_up<Shape::INPUT_WARPS, ROWS * STRIDE>((const float*)(sums + sums_out), results...);
  }

 private:
  using Factor = typename Shape::Factor;
  static constexpr int STRIDE = Shape::SUM_STRIDE, PIECES = Shape::Operands::SIZE * sizeof(Factor) / PIECE_BYTES;
  static constexpr int SENDS = Link::COPIES * PIECES, ROUNDS = (SENDS + LANES - 1) / LANES;
  u32 operands_in, pieces_out[ROUNDS], sums_in, sums_out;
  Link::Route routes[ROUNDS];
};

// Every block has the weights of its own slices of the operands, and sends each of the others its
// share of their results. These lie in an inbox as [BLOCKS][ROWS][SLOTS].
template <class Shape> struct ScatteringProduct : Matrix<Shape> {
  RF_INLINE void open(const char* workspace) {
    this->load(workspace);
    const Place<Shape> place(threadIdx.x);
    UNROLLED for (int band = 0; band < Shape::BANDS; ++band) {
      const int output = place.first_output(band), row = own_block() * ROWS + place.first_row();
      routes[band] = Link::to_block(output / SLOTS, Shape::MAIL_AT + (row * SLOTS + output % SLOTS) * sizeof(Share));
    }
    operands_in = pinned(own_row() * Shape::OPERAND_STRIDE + own_lane() * sizeof(Factor));
    shares_out = pinned(Shape::MAIL_AT + (own_row() * SLOTS + own_lane()) * sizeof(Share));
  }

  template <class... Vectors> RF_INLINE void send(Link& link, Turn turn, Scratch& scratch, const Vectors&... operands) const {
    char* rows = scratch.take();
    Shape::Operands::store((Factor*)(rows + operands_in), operands...);
    __syncthreads();
    this->multiply(rows, [&](int band, int row, const float (&four)[4]) {
      link.send(turn, routes[band], row * SLOTS * sizeof(Share), as_words<Share>(four));
    });
  }

  template <class... Vectors> RF_INLINE void receive(const char* inbox, Scratch&, Vectors&... results) const {
    Shape::Results::template add_up<BLOCKS, ROWS * SLOTS>((const Share*)(inbox + shares_out), results...);
  }

 private:
  using Factor = typename Shape::Factor;
  using Share = typename Shape::Share;
  static constexpr int SLOTS = Shape::Results::SIZE;
  u32 operands_in, shares_out;
  Link::Route routes[Shape::BANDS];
};
