// Rearranges weights into fragments, [BLOCKS][FRAGMENTS][THREADS], for `Matrix::load`. As a launch
// of its own it has the whole device to do so, and it is done once for all teams.

// The position of row or column `n` of a block's matrix, which spans the slots of one block or all.
template <class Shape, class Vectors>
RF_INLINE Position locate(int block, int n, bool spans_all, bool repeat) {
  if (spans_all && n >= BLOCKS * Vectors::SIZE) return {};
  return locate<Shape::HEADS, PARTS, GRAIN>(Vectors(), spans_all ? n / Vectors::SIZE : block,
                                            spans_all ? n % Vectors::SIZE : n, repeat);
}

// Block `n` of the launch packs fragment `n` of the team.
template <class Shape, class T> RF_INLINE void pack(Weights<T> weights, char* packed) {
  using Factor = typename Shape::Factor;
  constexpr int FRAGMENTS = Matrix<Shape>::FRAGMENTS, PER_WORD = 4 / sizeof(Factor);
  const int block = blockIdx.x / FRAGMENTS, fragment = blockIdx.x % FRAGMENTS;
  if (block >= BLOCKS) return;
  const int band = fragment / 4 / Shape::CHUNKS, chunk = fragment / 4 % Shape::CHUNKS;
  const Place<Shape> place(threadIdx.x);
  float numbers[4 * PER_WORD];
  UNROLLED(word, 4) {
    const int output = place.first_output(band) + fragment % 2 * 2 + word % 2;
    const int piece = place.first_piece(chunk) + fragment / 2 % 2 * 2 + word / 2;
    const Position row =
        locate<Shape, typename Shape::Results>(block, output, !Shape::GATHERS, true);
    UNROLLED(n, PER_WORD) {
      const int input = (piece * 4 + place.lane % 4) * PER_WORD + n;
      const Position column =
          locate<Shape, typename Shape::Operands>(block, input, Shape::GATHERS, false);
      numbers[word * PER_WORD + n] = weight_at(weights, row, column);
    }
  }
  ((Words<4>*)(packed + Shape::PACKED_AT))[blockIdx.x * THREADS + threadIdx.x] =
      as_piece<Factor>(numbers);
}
