// Consecutive elements, which move in the widest pieces that their address allows.

template <class T, int Length> struct Run {
  static constexpr int bytes = Length * sizeof(T);
  static constexpr int piece_bytes = bytes % 16 == 0 ? 16 : bytes & -bytes;
  static constexpr int per_piece = piece_bytes / sizeof(T);
  struct alignas(piece_bytes) Piece { T at[per_piece]; };

  T at[Length];
};

template <int Length, class T> RF_INLINE Run<T, Length> rf_load_run(const T* first) {
  using Whole = Run<T, Length>;
  Whole run;
  if (u64(first) % Whole::piece_bytes == 0) {
#pragma unroll
    for (int start = 0; start < Length; start += Whole::per_piece) {
      const typename Whole::Piece piece = *(const typename Whole::Piece*)(first + start);
#pragma unroll
      for (int k = 0; k < Whole::per_piece; ++k) run.at[start + k] = piece.at[k];
    }
  } else {
#pragma unroll
    for (int k = 0; k < Length; ++k) run.at[k] = first[k];
  }
  return run;
}

template <int Length, class T> RF_INLINE void rf_store_run(T* first, const Run<T, Length> run) {
  using Whole = Run<T, Length>;
  if (u64(first) % Whole::piece_bytes == 0) {
#pragma unroll
    for (int start = 0; start < Length; start += Whole::per_piece) {
      typename Whole::Piece piece;
#pragma unroll
      for (int k = 0; k < Whole::per_piece; ++k) piece.at[k] = run.at[start + k];
      *(typename Whole::Piece*)(first + start) = piece;
    }
  } else {
#pragma unroll
    for (int k = 0; k < Length; ++k) first[k] = run.at[k];
  }
}
