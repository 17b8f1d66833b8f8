// A product of one row with weights that stay in registers, as float32.
//
// GROUP neighbouring threads share the results of FEATURES lanes. Each takes every GROUP-th quad of
// four operands, and then they add up by shuffles. So a number that is loaded from shared memory
// serves several weights, even where the product has just one result.

template <class Shape> struct RowProduct {
  RF_INLINE void open(Workspace workspace) {
    const float4* packed = (const float4*)(workspace.packed + Shape::PACKED_AT) + threadIdx.x;
    UNROLLED(n, sizeof(weights) / 16) ((float4*)weights)[n] = packed[n * THREADS];
    route = Link::to_all(0, Shape::MAIL_AT + threadIdx.x / REPLICAS * 4);
    own_quads = pinned(Shape::MAIL_AT + threadIdx.x % GROUP * 16);
  }

  template <int... Widths>
  RF_INLINE void send(Link& link, Turn turn, const Vector<Widths>&... operands) const {
    int start = 0;
    const auto send_one = [&](bool is_own, float x, int width) {
      if (is_own) link.send(turn, route, 4 * start, {rf_bitcast<u32>(x)});
      start += width;
    };
    (send_one(operands.has_feature(0), operands[0], Widths), ...);
  }

  template <class... Vectors>
  RF_INLINE void receive(Link&, const char* inbox, Vectors&... results) const {
    float sums[Shape::RESULTS][FEATURES][CHAINS] = {};
    UNROLLED(quad, Shape::QUADS) {
      const float4 four = ((const float4*)(inbox + own_quads))[quad * GROUP];
      const float terms[] = {four.x, four.y, four.z, four.w};
      UNROLLED(k, Shape::TERMS) UNROLLED(result, Shape::RESULTS) UNROLLED(n, FEATURES) {
        float& sum = sums[result][n][k % CHAINS];
        const float weight = ((const float*)&weights[result][n][quad])[k];
        sum = quad == 0 && k < CHAINS ? weight * terms[k] : fmaf(weight, terms[k], sum);
      }
    }
    float totals[Shape::RESULTS][FEATURES];
    UNROLLED(result, Shape::RESULTS) UNROLLED(n, FEATURES) {
      totals[result][n] = combine<Sum, CHAINS, 1>(sums[result][n]);
    }
    add_up<GROUP / 2>(totals);
    int result = 0;
    ((results[0] = totals[result++][0]), ...);
  }

 private:
  static constexpr int GROUP = Shape::GROUP, FEATURES = Shape::FEATURES;
  static constexpr int CHAINS = Shape::CHAINS;
  float4 weights[Shape::RESULTS][FEATURES][Shape::QUADS];
  Link::Route route;
  u32 own_quads;

  // Threads of different lanes swap halves of their sums. Replicas end with the same bits.
  template <int Distance> static RF_INLINE void add_up(float (&totals)[Shape::RESULTS][FEATURES]) {
    if constexpr (Distance > 0) {
      constexpr int HALF = Distance / REPLICAS;
      UNROLLED(result, Shape::RESULTS) UNROLLED(n, HALF ? HALF : 1) {
        totals[result][n] += __shfl_xor_sync(~0u, totals[result][n + HALF], Distance);
      }
      add_up<Distance / 2>(totals);
    }
  }
};

// Block `n` of the launch packs the `n`th quad of every thread's weights.
template <class Shape, class T> RF_INLINE void pack(Weights<T> weights, char* packed) {
  const int quad = blockIdx.x % Shape::QUADS, sum = blockIdx.x / Shape::QUADS;
  if (sum >= Shape::RESULTS * Shape::FEATURES) return;
  // In this order of features, what a thread must pass on is always the upper half of its sums.
  const int feature = threadIdx.x / REPLICAS ^ sum % Shape::FEATURES;
  const Position output = locate<Shape::HEADS, 1, ALL_LANES>(
      typename Shape::Results(), 0, sum / Shape::FEATURES * ALL_LANES + feature, true);
  float four[4];
  UNROLLED(k, 4) {
    const int slot = (quad * Shape::GROUP + threadIdx.x % Shape::GROUP) * 4 + k;
    const Position input = locate<Shape::HEADS, 1, 1>(typename Shape::Operands(), 0, slot, false);
    four[k] = weight_at(weights, output, input);
  }
  ((Words<4>*)(packed + Shape::PACKED_AT))[blockIdx.x * THREADS + threadIdx.x] =
      as_piece<float>(four);
}
