// Every atomic on every type: by compare-and-swap, unless an instruction does the same.
// The compiler picks an instruction's form without a result where the result is unused.

// An integer operand wraps to the element's type first. A float keeps its precision.
template <class T, class Wide> RF_INLINE T rf_operand(T, Wide x) { return T(x); }
RF_INLINE float rf_operand(f16, float x) { return x; }
RF_INLINE float rf_operand(bf16, float x) { return x; }

#define RF_RULE(Name, result)                                               \
  struct Name {                                                             \
    template <class T, class Wide> RF_INLINE T operator()(T element, Wide operand) const { \
      const auto old = rf_widen(element), x = rf_operand(element, operand); \
      return rf_narrow<T>(result);                                          \
    }                                                                       \
  };

namespace rf {
template <class T> RF_INLINE T sum(T a, T b) { return a + b; }
RF_INLINE i32 sum(i32 a, i32 b) { return rf_add(a, b); }
RF_INLINE i64 sum(i64 a, i64 b) { return rf_add(a, b); }

RF_RULE(Add, sum(old, x))
RF_RULE(Max, x > old ? x : old)
RF_RULE(Min, x < old ? x : old)
RF_RULE(Nanmax, x > old || (old != old && x == x) ? x : old)
RF_RULE(Nanmin, x < old || (old != old && x == x) ? x : old)
RF_RULE(And, old & x)
RF_RULE(Or, old | x)
RF_RULE(Xor, old ^ x)
RF_RULE(Inc, old >= x ? 0 : old + 1)
RF_RULE(Dec, old == 0 || old > x ? x : sum(old, decltype(old)(-1)))
RF_RULE(Exch, x)

struct Cas {
  template <class T, class Wide> RF_INLINE T operator()(T element, Wide expected, Wide x) const {
    return rf_widen(element) == rf_operand(element, expected) ? rf_narrow<T>(x) : element;
  }
};
}  // namespace rf

// For memory that no other thread sees.
template <class Rule, class T, class... Wide>
RF_INLINE auto rf_update(Rule rule, T* address, Wide... operands) {
  const T old = *address;
  *address = rule(old, operands...);
  return rf_widen(old);
}

// An element of one or two bytes is swapped as part of the aligned word that holds it.
template <class Rule, class T, class... Wide>
RF_INLINE auto rf_atomic(Rule rule, T* address, Wide... operands) {
  typedef typename BitsOfSize<sizeof(T) == 8 ? 8 : 4>::type Word;
  const u32 skipped = sizeof(T) < 4 ? u64(address) % 4 : 0, shift = 8 * skipped;
  Word* const word = (Word*)((char*)address - skipped);
  Word seen = *(volatile Word*)word;
  while (true) {
    const Bits<T> bits = seen >> shift;
    const T old = rf_bitcast<T>(bits);
    const Word change = Word(bits ^ rf_bitcast<Bits<T>>(rule(old, operands...))) << shift;
    const Word found = change ? atomicCAS(word, seen, seen ^ change) : seen;
    if (found == seen) return rf_widen(old);
    seen = found;
  }
}

#define RF_NATIVE(Rule, function, T, As, Wide)                \
  RF_INLINE T rf_atomic(rf::Rule, T* address, Wide operand) { \
    return function((As*)address, As(operand));               \
  }

#define RF_NATIVE_INTEGER(T, Wide)                                                \
  RF_NATIVE(Add, atomicAdd, T, Bits<T>, Wide)                                     \
  RF_NATIVE(And, atomicAnd, T, Bits<T>, Wide)                                     \
  RF_NATIVE(Or, atomicOr, T, Bits<T>, Wide)                                       \
  RF_NATIVE(Xor, atomicXor, T, Bits<T>, Wide)                                     \
  RF_NATIVE(Exch, atomicExch, T, Bits<T>, Wide)                                   \
  RF_NATIVE(Max, atomicMax, T, T, Wide)                                           \
  RF_NATIVE(Min, atomicMin, T, T, Wide)                                           \
  RF_INLINE T rf_atomic(rf::Cas, T* address, Wide expected, Wide operand) {       \
    return atomicCAS((Bits<T>*)address, Bits<T>(expected), Bits<T>(operand));     \
  }

RF_NATIVE_INTEGER(i32, i64)
RF_NATIVE_INTEGER(u32, i64)
RF_NATIVE_INTEGER(i64, i64)
RF_NATIVE_INTEGER(u64, u64)
RF_NATIVE(Inc, atomicInc, u32, u32, i64)
RF_NATIVE(Dec, atomicDec, u32, u32, i64)

// AMD's compiler makes these a swap loop on chips whose instruction can drop an update. NVIDIA's
// float32 instruction flushes subnormals in global memory, for PyTorch's own kernels too.
RF_NATIVE(Add, atomicAdd, float, float, float)
RF_NATIVE(Add, atomicAdd, double, double, double)
RF_NATIVE(Exch, atomicExch, float, float, float)

RF_INLINE double rf_atomic(rf::Exch, double* address, double operand) {
  return rf_bitcast<double>(atomicExch((u64*)address, rf_bitcast<u64>(operand)));
}

// Two adds to elements that are probably adjacent. Memory takes as long for one add as for all
// those of an instruction that fall close together, so two lanes share each lane's pair.
template <class T, class Index, class Wide>
RF_INLINE void rf_add_pair(T* array, Index i, Wide x, Index j, Wide y) {
#ifdef RF_HAS_LANE_SWAP
  if (rf_whole_warp_is_here()) {
    const bool is_odd = rf_lane_is_odd();
    const Index place = rf_swap_with_neighbour(is_odd ? i : j);
    const Wide addend = rf_swap_with_neighbour(is_odd ? x : y);
    if (is_odd) i = place, x = addend;
    else j = place, y = addend;
  }
#endif
  rf_atomic(rf::Add(), array + i, x);
  rf_atomic(rf::Add(), array + j, y);
}

// The same for two that are probably aligned too. A dialect may have one instruction for that.
template <class T, class Index, class Wide>
RF_INLINE void rf_add_channels(T* array, Index i, Wide x, Index j, Wide y) {
  rf_add_pair(array, i, x, j, y);
}

template <class T, class Index, class Wide>
RF_INLINE void rf_add_channels(T* array, Index i, Wide x, Index j, Wide y, Index k, Wide z, Index l, Wide w) {
  rf_add_channels(array, i, x, j, y);
  rf_add_channels(array, k, z, l, w);
}
