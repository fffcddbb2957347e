// Forced into a host kernel, this appends the first block's shared memory accesses to the file CK_TRACE.
#include <stdio.h>

inline void trace_access(int thread, int barriers, int at, int bytes, bool is_store) {
  static FILE* file = fopen(CK_TRACE, "ab");
  const int record[] = {thread, barriers, at, bytes, is_store};
  fwrite(record, sizeof record, 1, file);
  fflush(file);
}

#define CK_ON_SHARED_ACCESS(at, bytes, is_store) \
  if (block_index() == 0) trace_access(thread_index(), this_block->meeting.round, at, bytes, is_store)
