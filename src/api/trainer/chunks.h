/* vLLM's packed stream by CUDA IPC. The sender shares one buffer on each GPU, and fills it with the
 * next chunk before each call. */
#ifndef BERTH_API_TRAINER_CHUNKS_H
#define BERTH_API_TRAINER_CHUNKS_H

#include "api/trainer/channel.h"

/* Writes one chunk, in which `listed` start. A stream's first call takes over `shared`. A failure
 * goes to the part's outcome, and ends the stream. */
void import_chunk(channel_call *call, update_part *part, const berth_handles *asked,
                  const manifest *listed, shared_tensors *shared);

/* Lets go of a stream's buffer and staging, if one is open. */
void close_chunk_stream(channel_call *call);

#endif
