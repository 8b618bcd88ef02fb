/* The flags that choose a chat template, for the commands that render one. */
#ifndef BERTH_CLI_CHAT_FLAGS_H
#define BERTH_CLI_CHAT_FLAGS_H

#include "app/common/flags.h"

/* Their fields are those of a berth_chat_options, whose size the command's defaults must set. */
extern const flag chat_flags[];

#endif
