// Rearranges weights into fragments, [BLOCKS][FRAGMENTS][THREADS], for `Matrix::load`. As a launch
// of its own it has the whole device to do so, and it is done once for all teams.

// Strides count elements.
template <class T> struct Weights {
  const T* data;
  i64 head_stride, output_stride, input_stride;
};

// A place along one axis of block-diagonal weights. Padding has no head.
struct Position {
  int head = -1, index = 0;
};

// The position that a block's slot stands for. With `repeat`, a vector of width 1 is in all its
// slots.
template <int Heads, int... Widths>
RF_INLINE Position locate(Side<Widths...>, int block, int slot, bool repeat) {
  Position position;
  int start = 0;
  const auto try_vector = [&](int width, int size) {
    const int feature = repeat && width == 1 ? 0 : block * size + slot, per_head = width / Heads;
    if (0 <= slot && slot < size && feature < width)
      position = {feature / per_head, start + feature % per_head};
    slot -= size;
    start += per_head;
  };
  (try_vector(Widths, Slice<Widths>::SIZE), ...);
  return position;
}

// The same for row or column `n` of a block's matrix, which spans the slots of one block or of all.
template <class Shape, class Vectors>
RF_INLINE Position locate(int block, int n, bool spans_all, bool repeat) {
  if (!spans_all) return locate<Shape::HEADS>(Vectors(), block, n, repeat);
  if (n >= BLOCKS * Vectors::SIZE) return {};
  return locate<Shape::HEADS>(Vectors(), n / Vectors::SIZE, n % Vectors::SIZE, repeat);
}

// Block `n` of the launch packs fragment `n` of the team.
template <class Shape, class T> RF_INLINE void pack(Weights<T> weights, char* workspace) {
  using Factor = typename Shape::Factor;
  constexpr int FRAGMENTS = Matrix<Shape>::FRAGMENTS, PER_WORD = 4 / sizeof(Factor);
  const int block = blockIdx.x / FRAGMENTS, fragment = blockIdx.x % FRAGMENTS;
  if (block >= BLOCKS) return;
  const int band = fragment / 4 / Shape::CHUNKS, chunk = fragment / 4 % Shape::CHUNKS;
  const Place<Shape> place(threadIdx.x);
  Words<4> words = {};
  UNROLLED(word, 4) {
    const int output = place.first_output(band) + fragment % 2 * 2 + word % 2;
    const int piece = place.first_piece(chunk) + fragment / 2 % 2 * 2 + word / 2;
    const Position row =
        locate<Shape, typename Shape::Results>(block, output, !Shape::GATHERS, true);
    UNROLLED(n, PER_WORD) {
      const int input = (piece * 4 + place.lane % 4) * PER_WORD + n;
      const Position column =
          locate<Shape, typename Shape::Operands>(block, input, Shape::GATHERS, false);
      if (row.head < 0 || row.head != column.head) continue;
      const i64 offset = row.head * weights.head_stride + row.index * weights.output_stride +
                         column.index * weights.input_stride;
      words.at[word] |=
          u32(rf_bitcast<Bits<Factor>>(rf_narrow<Factor, float>(rf_widen(weights.data[offset]))))
          << 16 * n;
    }
  }
  ((Words<4>*)(workspace + Shape::PACKED_AT))[blockIdx.x * THREADS + threadIdx.x] = words;
}
