// The blocks of a cluster store straight into each other's shared memory.
//
// A turn's data can arrive in full only after all warps of the team have read that of the turn
// before. So nothing is overwritten too soon if no two turns in a row use the same bytes or
// barrier. The turns of a step have their own parts of an inbox. If there is only one, two inboxes
// alternate.

struct Link {
  static constexpr int COPIES = BLOCKS;  // How often what is common to all blocks must be sent.

  RF_INLINE void open(Workspace) {
    if (threadIdx.x < 2) create_barrier(barriers() + threadIdx.x);
    synchronize_cluster();
  }

  RF_INLINE void close() { synchronize_cluster(); }

  // The way to a byte of an inbox.
  struct Route {
    u32 distance, offset;
  };

  static RF_INLINE Route to_all(int copy, int offset) { return to_block(copy, offset); }
  static RF_INLINE Route to_block(int block, int offset) {
    return {pinned(distance_to_block(min(block, BLOCKS - 1))), pinned(offset)};
  }

  template <int Count>
  RF_INLINE void send(Turn turn, Route route, int further, Words<Count> words) {
    store_in_block(route.distance, inbox(turn) + route.offset + further, words,
                   barriers() + turn % 2);
  }

  // Ends this block's sending. Each block is to receive `bytes` in all.
  RF_INLINE void post(Turn turn, int bytes) {
    if (threadIdx.x == 0) expect_bytes(barriers() + turn % 2, bytes);
  }

  template <int CommonBytes, int OwnBytes> RF_INLINE const char* collect(Turn turn) {
    wait_for_phase(barriers() + turn % 2, turn / 2 % 2);
    return inbox(turn);
  }

 private:
  static RF_INLINE u64* barriers() { return (u64*)(shared_memory() + BARRIERS_AT); }
  static RF_INLINE char* inbox(Turn turn) {
    return shared_memory() + INBOXES_AT +
           (LAST_PHASE == 1 ? turn % 2 : 0) * (COMMON_BYTES + OWN_BYTES);
  }
};
