// A team of one block exchanges data through its shared memory. Two inboxes take turns, so that one
// barrier in each turn is enough.

struct Link {
  static constexpr int COPIES = 1;  // How often what is common to all blocks must be sent.

  RF_INLINE void open(Workspace) {
    for (int n = threadIdx.x; n < 2 * COMMON_BYTES / 4; n += THREADS) ((u32*)inbox(0))[n] = 0;
    __syncthreads();
  }

  RF_INLINE void close() {}

  // The way to a byte of an inbox.
  struct Route {
    u32 offset;
  };

  static RF_INLINE Route to_all(int, int offset) { return {pinned(offset)}; }

  RF_INLINE void send(Turn turn, Route route, int further, Words<1> word) {
    *(Words<1>*)(inbox(turn) + route.offset + further) = word;
  }

  RF_INLINE void post(Turn, int) {}

  template <int, int> RF_INLINE const char* collect(Turn turn) {
    if constexpr (THREADS == 32) __syncwarp();
    else __syncthreads();
    return inbox(turn);
  }

 private:
  static RF_INLINE char* inbox(Turn turn) { return shared_memory() + turn % 2 * COMMON_BYTES; }
};
