// Row reductions. The result of each slice goes to all blocks, and every thread combines those in
// the same order, so that all hold the same bits.

struct Sum {
  static RF_INLINE float identity() { return 0; }
  static RF_INLINE float of(float a, float b) { return a + b; }
};

struct Max {
  static RF_INLINE float identity() { return rf_bitcast<float>(0xff800000u); }
  static RF_INLINE float of(float a, float b) { return a < b || b != b ? b : a; }
};

// Combines `Count` numbers that lie `Stride` apart as a balanced tree, which has the least latency.
template <class Kind, int Count, int Stride, class T> RF_INLINE float combine(const T* first) {
  if constexpr (Count == 1) {
    return rf_widen(*first);
  } else {
    constexpr int HALF = Count / 2;
    const float left = combine<Kind, HALF, Stride>(first);
    return Kind::of(left, combine<Kind, Count - HALF, Stride>(first + HALF * Stride));
  }
}

// The slices' results lie in an inbox as floats [ROWS][PARTS]. All reductions share the routes.
struct Reductions {
  RF_INLINE void open() {
    UNROLLED(round, ROUNDS) {
      routes[round] =
          Link::to_all(round * LANES + own_lane(), 4 * (own_row() * PARTS + own_part()));
    }
  }

  template <class Kind, int Width>
  RF_INLINE void send(Link& link, Turn turn, int mail_at, const Vector<Width>& operand) const {
    constexpr int TERMS = Slice<Width>::PER_LANE;
    float terms[TERMS];
    EACH(n, Width) terms[n] = operand.has_feature(n) ? operand[n] : Kind::identity();
    __syncwarp();  // The other lanes have read the last turn's inbox.
    const Words<1> total = {rf_bitcast<u32>(over_lanes<Kind>(combine<Kind, TERMS, 1>(terms)))};
    UNROLLED(round, ROUNDS) {
      if (round * LANES + own_lane() < Link::COPIES && has_part() && own_replica() == 0)
        link.send(turn, routes[round], mail_at, total);
    }
  }

  template <class Kind> static RF_INLINE void receive(const char* mail, Vector<1>& result) {
    const float* totals = (const float*)mail + own_row() * PARTS;
    if constexpr (PARTS <= 16) {
      result[0] = combine<Kind, PARTS, 1>(totals);
    } else {
      float total = Kind::identity();
      for (int part = own_lane(); part < PARTS; part += LANES)
        total = Kind::of(total, totals[part]);
      result[0] = over_lanes<Kind>(total);
    }
  }

 private:
  static constexpr int ROUNDS = (Link::COPIES + LANES - 1) / LANES;
  Link::Route routes[ROUNDS];

  template <class Kind> static RF_INLINE float over_lanes(float x) {
#pragma unroll
    for (int distance = REPLICAS; distance < LANES * REPLICAS; distance *= 2) {
      x = Kind::of(x, __shfl_xor_sync(~0u, x, distance));
    }
    return x;
  }
};
