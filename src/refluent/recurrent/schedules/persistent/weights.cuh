// Finding the weight between two slots of a product, whose sides are padded vectors end to end.

// Strides count elements.
template <class T> struct Weights {
  const T* data;
  i64 head_stride, output_stride, input_stride;
};

// The vectors on one side of a product.
template <int... Widths> struct Side {};

// A place along one axis of block-diagonal weights. Padding has no head.
struct Position {
  int head = -1, index = 0;
};

// The position that a slot stands for, where each vector is cut into `Parts` slices that are padded
// to a multiple of `Grain`. With `repeat`, a vector of width 1 is in all its slots.
template <int Heads, int Parts, int Grain, int... Widths>
RF_INLINE Position locate(Side<Widths...>, int part, int slot, bool repeat) {
  Position position;
  int start = 0;
  const auto try_vector = [&](int width) {
    const int size = (width + Grain * Parts - 1) / (Grain * Parts) * Grain;
    const int feature = repeat && width == 1 ? 0 : part * size + slot, per_head = width / Heads;
    if (0 <= slot && slot < size && feature < width)
      position = {Heads == 1 ? 0 : feature / per_head,
                  start + (Heads == 1 ? feature : feature % per_head)};
    slot -= size;
    start += per_head;
  };
  (try_vector(Widths), ...);
  return position;
}

template <class T> RF_INLINE float weight_at(Weights<T> weights, Position output, Position input) {
  if (output.head < 0 || output.head != input.head) return 0;
  return rf_widen(weights.data[output.head * weights.head_stride +
                               output.index * weights.output_stride +
                               input.index * weights.input_stride]);
}

// As many numbers as fill 16 bytes.
template <class T> RF_INLINE Words<4> as_piece(const float* numbers) {
  constexpr int COUNT = 16 / sizeof(T);
  struct {
    T at[COUNT];
  } piece;
  UNROLLED(n, COUNT) piece.at[n] = rf_narrow<T>(numbers[n]);
  return rf_bitcast<Words<4>>(piece);
}
